"""Has AOTAutograd functionalise Dynamo's graph, unless the result might not do just what eager PyTorch does."""

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import aot_module_simplified
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional

from tunefarm.core.graph.nodes import NotTakenError
from tunefarm.pytorch.devices import KERNEL_DEVICES
from tunefarm.pytorch.graph.constant_folding import KNOWN_NAMESPACES
from tunefarm.pytorch.graph.flops import name_of
from tunefarm.pytorch.graph.sizes import Sizes, example_of
from tunefarm.runtime.torch_tensors import is_dense, is_lazy

NEEDS_GRADIENT = "it needs a gradient (for inference, use torch.no_grad())"
_HAS_TANGENTS = "forward-mode differentiation or a torch.func transform is under way"
_SHARES_MEMORY = "the graph writes to an input that shares memory with another"
_RESHAPES_INPUT = "the graph changes an input's shape or storage in place"
_GUARDS_EVERY_WEIGHT = torch.__version__ >= "2.13"  # Earlier, a module's tensor may be known by its identity alone.
_TRACES_INFERENCE_MODE = torch.__version__ >= "2.13"
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)
_storage_address = torch._C._data_address  # type: ignore[attr-defined]


class Capture:
    """One of Dynamo's graphs in ATen's operators. It changes no tensor in place, until it ends by writing to inputs.

    Raises `NotTakenError` for a graph that must stay as it is.
    """

    module: fx.GraphModule

    def __init__(self, original: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        _check(original.graph, example_inputs)
        _drop_noop_dropouts(original)
        _check_effects(original.graph)
        self._autocast = _autocast_dtypes()
        self._current = threading.local()
        self._wrapper = self._trace(original, example_inputs)
        _tie_key_lengths(self.module.graph)
        # AOTAutograd passes the tensors that Dynamo's graph holds as attributes first, and then its arguments.
        named = original.named_parameters(remove_duplicate=False), original.named_buffers(remove_duplicate=False)
        self._held = tuple(tensor for kind in named for _, tensor in kind)
        inputs, given = (one.graph.find_nodes(op="placeholder") for one in (self.module, original))
        if extra := len(inputs) - len(self._held) - len(given):
            raise NotTakenError("the graph has side effects" if extra > 0 else _SHARES_MEMORY)
        if len(_outputs(self.module)) != len(_outputs(original)):
            raise NotTakenError(_RESHAPES_INPUT)
        self._outputs = list(zip(_outputs(original), _outputs(self.module), strict=True))
        self.inputs = inputs[len(self._held) :]
        """A placeholder for each of the original graph's inputs."""
        written = {one.args[0] for one in self.module.graph.nodes if name_of(one) == "copy_"}
        static = [ours for ours, theirs in zip(self.inputs, given, strict=True) if _is_static(theirs)]
        self.weights = {*inputs[: len(self._held)], *static} - written
        """The parameters and buffers that the graph never writes."""
        # A view that is made with gradients off could not later be changed in place with them on.
        trained = any(one.users and getattr(example_of(one), "requires_grad", False) for one in given)
        self._keeps_gradients_on = torch.is_grad_enabled() and not (
            trained or any(one.requires_grad for one in self._held)
        )
        self._written = [place for place, one in enumerate(inputs) if one in written]
        self._tensors = [place for place, one in enumerate(inputs) if _is_tensor(one)]
        unguarded = {*inputs[: len(self._held)], *(() if _GUARDS_EVERY_WEIGHT else static)}
        self._traced_metadata = {
            place: _metadata(example_of(one))
            for place, one in enumerate(inputs)
            if one in unguarded and not example_of(one)._has_symbolic_sizes_strides
        }

    def _trace(self, original: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        def keep(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            def run(arguments: list[Any]) -> Any:
                if not self._keeps_gradients_on:
                    return self._current.body(*arguments)
                with torch.enable_grad():
                    return self._current.body(*arguments)

            self.module, run._boxed_call = module, True  # type: ignore[attr-defined]
            return run

        def refuse(*_: Any) -> Callable[..., Any]:
            raise NotTakenError(NEEDS_GRADIENT)

        try:
            compilers: Any = {"fw_compiler": refuse, "inference_compiler": keep}
            wrapper = aot_module_simplified(original, example_inputs, **compilers, keep_inference_input_mutations=True)
        except (NotTakenError, RestartAnalysis):
            raise
        except Exception as error:  # It refuses in many ways, and eager PyTorch can still run the graph.
            cause = str(error).strip().partition("\n")[0][:120] or type(error).__name__
            raise NotTakenError(f"PyTorch cannot functionalise the graph ({cause})") from error
        if any(name_of(one) in ("set_", "resize_storage_bytes_") for one in self.module.graph.nodes):
            raise NotTakenError(_RESHAPES_INPUT)
        return wrapper

    def check_strides(self, sizes: Sizes) -> None:
        """An operator that works in place keeps its tensor's strides, which its functional form may not."""
        for theirs, ours in self._outputs:
            if _is_tensor(theirs) and _is_tensor(ours) and sizes.strides(theirs) != sizes.strides(ours):
                raise NotTakenError("functionalising the graph would change an output's strides")

    def spurious_views(self) -> set[fx.Node]:
        """The outputs that became views when a write through a view was functionalised."""
        return {
            ours
            for theirs, ours in self._outputs
            if _is_tensor(theirs) and not example_of(theirs)._is_view() and getattr(ours.target, "is_view", False)
        }

    def obstacle(self, arguments: Sequence[Any]) -> str:
        """Why the graph does not hold for this call, if it does not. Dynamo's guards miss these cases."""
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return _HAS_TANGENTS
        if self._autocast != _autocast_dtypes():
            return "autocast's type changed after tracing"
        inputs = (*self._held, *arguments) if self._held else arguments
        if self._traced_metadata and any(
            _metadata(inputs[place]) != form for place, form in self._traced_metadata.items()
        ):
            return "a weight's shape, strides or type changed in place after tracing"
        if self._written:
            spans = [_storage_span(inputs[place]) for place in self._tensors]
            starts, ends = map(sorted, zip(*(span for span in spans if span[0] < span[1]), (0, 0), strict=True))
            for start, end in (_storage_span(inputs[place]) for place in self._written):
                if bisect.bisect_left(starts, end) - bisect.bisect_right(ends, start) > 1:
                    return _SHARES_MEMORY
        return ""

    def call(self, body: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a rewritten `module` inside AOTAutograd's wrapper, which restores outputs that alias inputs."""
        self._current.body = body
        return self._wrapper(*arguments)


def needs_gradient(source: fx.Node) -> bool:
    return source.op != "placeholder" and any(one.grad_fn is not None for one in _examples(source))


def _check(graph: fx.Graph, example_inputs: Sequence[Any]) -> None:
    if any(name_of(one) == "_enter_dual_level" for one in graph.nodes):
        raise NotTakenError(_HAS_TANGENTS)
    given = [one for one in example_inputs if isinstance(one, torch.Tensor)]
    for tensor in (*given, *(tensor for source in graph.nodes for tensor in _examples(source))):
        if type(tensor) not in _PLAIN_TYPES and not _is_plain_parameter(tensor):
            raise NotTakenError(f"the graph has a {type(tensor).__name__}, which is a subclass of Tensor")
        if not is_dense(tensor):
            raise NotTakenError("the graph has a tensor that is not dense")
        if is_lazy(tensor):
            raise NotTakenError("the graph has a tensor that is lazily negated, conjugated or zero")
    if any(map(needs_gradient, graph.nodes)):
        raise NotTakenError(NEEDS_GRADIENT)


def _check_effects(graph: fx.Graph) -> None:
    """Tracing drops what no output needs, and runs what is left with gradients and autocast off."""
    unused, names = _unused(graph), set(map(name_of, graph.nodes))
    if any(map(_is_random, unused)):
        raise NotTakenError("the graph draws random numbers that it may not use, which tracing would skip")
    if any(map(_is_custom, graph.nodes if _autocast_dtypes() or "_enter_autocast" in names else unused)):
        raise NotTakenError("the graph calls a custom operator for its effect, or under autocast")
    switches = (one.args[0] for one in graph.nodes if name_of(one) == "_set_grad_enabled")
    if not torch.is_grad_enabled() and any(switches):
        raise NotTakenError(NEEDS_GRADIENT)
    if "_enter_inference_mode" in names and not _TRACES_INFERENCE_MODE:
        raise NotTakenError("the graph enters inference mode, which this PyTorch cannot functionalise")


def _tie_key_lengths(graph: fx.Graph) -> None:
    """A cache's keys and values come with a symbol each. Comparing those makes them one, under a guard of Dynamo's."""
    for source in graph.nodes:
        if name_of(source).startswith("_scaled_dot_product"):
            k, v = (example_of(one).shape[-2] for one in source.args[1:3])
            masks = (example_of(one) for one in source.all_input_nodes if one not in source.args[:3])
            for length in (v, *(one.shape[-1] for one in masks if isinstance(one, torch.Tensor) and one.dim())):
                if {type(k), type(length)} == {torch.SymInt} and not free_unbacked_symbols((k, length)):
                    bool(k == length)


def _is_custom(source: fx.Node) -> bool:
    operator = getattr(source.target, "overloadpacket", source.target)
    return getattr(operator, "_qualified_op_name", "aten::").partition("::")[0] not in KNOWN_NAMESPACES


def _autocast_dtypes() -> tuple[torch.dtype, ...]:
    return tuple(map(torch.get_autocast_dtype, KERNEL_DEVICES)) if torch._C._is_any_autocast_enabled() else ()


def _storage_span(tensor: torch.Tensor) -> tuple[int, int]:
    start = _storage_address(tensor)
    return start, start + tensor.untyped_storage().nbytes()


def _drop_noop_dropouts(module: fx.GraphModule) -> None:
    """Outside training, eager dropout returns its input itself. Traced, it would become a copy."""
    for source in list(module.graph.nodes):
        if source.target in (functional.dropout, torch.dropout):
            given = dict(zip(("input", "p", "training"), source.args, strict=False)) | source.kwargs
            if given.get("training", given.get("train")) is False or given.get("p") == 0:
                source.replace_all_uses_with(given["input"])
                module.graph.erase_node(source)
    module.recompile()


def _unused(graph: fx.Graph) -> set[fx.Node]:
    """The operators whose results reach no output, unless by a write in place."""
    unused = set[fx.Node]()
    for source in reversed(graph.nodes):
        if source.op.startswith("call") and unused.issuperset(source.users):
            unused.add(source)
    return unused


def _is_random(source: fx.Node) -> bool:
    name = name_of(source)
    operator: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, one) for one in operator.overloads()] if hasattr(operator, "overloads") else []
    return "dropout" in name or any(torch.Tag.nondeterministic_seeded in one.tags for one in overloads)


def _is_plain_parameter(tensor: torch.Tensor) -> bool:
    kind, usual = type(tensor), torch.nn.Parameter
    return kind.__torch_function__ is usual.__torch_function__ and kind.__torch_dispatch__ is usual.__torch_dispatch__


def _metadata(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()


def _is_static(source: fx.Node) -> bool:
    marks = source.meta.get("tensor_dict", ())
    return isinstance(example_of(source), torch.nn.Parameter) or "_dynamo_static_input_type" in marks


def _is_tensor(output: Any) -> bool:
    return isinstance(output, fx.Node) and isinstance(example_of(output), torch.Tensor)


def _examples(source: fx.Node) -> Iterator[torch.Tensor]:
    example = example_of(source)
    listed = example if isinstance(example, tuple | list) else (example,)
    return (one for one in listed if isinstance(one, torch.Tensor))


def _outputs(module: fx.GraphModule) -> Sequence[Any]:
    outputs: Sequence[Any] = module.graph.find_nodes(op="output")[0].args[0]
    return outputs
