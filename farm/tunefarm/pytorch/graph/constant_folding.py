"""Constant folding: the tensors that depend on nothing but sizes and numbers, as masks and scales often do."""

from typing import Any

import torch
from torch import fx

from tunefarm.core.workload import Array
from tunefarm.pytorch.graph.flops import name_of
from tunefarm.pytorch.graph.sizes import Sizes, example_of

KNOWN_NAMESPACES = ("aten", "prims", "tunefarm")
"""Operators of any other namespace are custom ones, which may do anything."""
_MAX_FOLDED_ELEMENTS = 1 << 14


def is_pure(source: fx.Node) -> bool:
    """Whether it is one of PyTorch's own operators, and its result depends on its arguments alone."""
    target = source.target
    if not isinstance(target, torch._ops.OpOverload):
        return source.op == "call_function" and name_of(source) == "getitem"
    own = target.namespace in KNOWN_NAMESPACES and not target._schema.is_mutable
    return own and torch.Tag.nondeterministic_seeded not in target.tags and "empty" not in name_of(source)


def may_alias(source: fx.Node) -> bool:
    return bool(getattr(source.target, "is_view", True)) or "unsafe" in name_of(source)


class KnownValues:
    def __init__(self, module: fx.GraphModule, sizes: Sizes, floats: dict[fx.Node, float]) -> None:
        """`floats` has the inputs that are Python's floats in the model, which Dynamo passes as tensors."""
        self._sizes = sizes
        self._values: dict[fx.Node, Any] = {
            source: torch.tensor(value, dtype=example_of(source).dtype, device=example_of(source).device)
            for source, value in floats.items()
        }
        self._known = set(self._values)
        for source in module.graph.nodes:
            if source.op == "get_attr" and all(name_of(user) == "lift_fresh_copy" for user in source.users):
                self._values[source] = getattr(module, str(source.target))  # A literal in the model's code.
                self._known.add(source)
            elif is_pure(source) and self._known.issuperset(sizes.tensors_read(source)):
                self._known.update([] if any(map(sizes.varies, source.all_input_nodes)) else [source])

    def of(self, source: fx.Node) -> Array | None:
        example = example_of(source)
        if source not in self._known or not isinstance(example, torch.Tensor) or example.is_complex():
            return None
        if example.is_meta:
            return None
        values: Array = self._evaluate(source).cpu().double().numpy()
        return values

    def foldable(self, source: fx.Node) -> torch.Tensor | None:
        """A small known tensor that may be kept from call to call, since its users give it no alias."""
        example, users = example_of(source), [user for user in source.users if user not in self._known]
        if source.op != "call_function" or source not in self._known or not isinstance(example, torch.Tensor):
            return None
        small = (count := self._sizes.of(example.numel())) is not None and count <= _MAX_FOLDED_ELEMENTS
        if small and users and all(is_pure(user) and not may_alias(user) for user in users):
            tensor: torch.Tensor = self._evaluate(source)
            return tensor
        return None

    def _evaluate(self, source: fx.Node) -> Any:
        needed, waiting = set(), [source]
        while waiting:
            if (one := waiting.pop()) not in needed and one not in self._values:
                needed.add(one)
                waiting += self._sizes.tensors_read(one)
        with torch._C._DisableAutocast():  # The graph's casts are explicit.
            for one in sorted(needed):
                args, kwargs = fx.map_arg(self._sizes.fixed((one.args, one.kwargs)), self._values.__getitem__)
                self._values[one] = one.target(*args, **kwargs)  # type: ignore[operator]
        return self._values[source]
