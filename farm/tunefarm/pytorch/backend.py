"""`torch.compile(model, backend="tunefarm")`. Each range, or set of sizes, gets a copy of the graph with kernels."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.optim.optimizer import register_optimizer_step_post_hook

from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import NotTakenError
from tunefarm.pytorch import cuda_graphs
from tunefarm.pytorch.graph.capture import NEEDS_GRADIENT, Capture
from tunefarm.pytorch.graph.frozen import with_frozen_start
from tunefarm.pytorch.graph.ranged_sizes import size_symbols
from tunefarm.pytorch.graph.sizes import Symbols, example_of
from tunefarm.pytorch.planning.fixed import plan, report_refusal
from tunefarm.pytorch.planning.ranged import RangePlan, RangePlanner
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.pytorch.state import STATE

_MAX_PLANS = 1024
_NOT_WARMED_UP = "a CUDA graph was captured before any call with these sizes"


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode:
        raise InputError(f"tunefarm has no mode {mode!r}; give options, as in options={{'trials': 64}}")
    return CompiledGraph(module, example_inputs, KernelProvider.from_options(options or {})).run


class CompiledGraph:
    """Wherever no kernel would run, Dynamo's graph runs as it is, and so does just what eager PyTorch does."""

    def __init__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        provider: KernelProvider,
        symbols: Symbols | None = None,
    ) -> None:
        self._module, self._provider, self._symbols = module, provider, symbols or Symbols(module.graph)
        self._plans: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._capture, self._refusal = None, ""
        self._on_gpu = any(getattr(example_of(one), "is_cuda", False) for one in module.graph.nodes)
        try:
            self._capture = Capture(module, example_inputs)
        except NotTakenError as error:
            self._refusal = str(error)
        self._range_plans: dict[tuple[Any, ...], list[RangePlan]] = {}
        # With dynamic=True, a graph whose sizes are all 1 has no symbol, and the next graph will.
        dynamic = size_symbols(self._symbols) or not torch._dynamo.config.assume_static_by_default
        self._planner = RangePlanner(self._capture, self._symbols, provider) if self._capture and dynamic else None
        if self._refusal == NEEDS_GRADIENT and symbols is None:
            self._module = with_frozen_start(
                module, lambda start: CompiledGraph(start, example_inputs, provider, self._symbols).run
            )

    def run(self, *arguments: Any) -> Any:
        obstacle = self._capture.obstacle(arguments) if self._capture else self._refusal
        values = self._symbols.read(arguments)
        state = (STATE.generation, STATE.arrivals if self._provider.background else 0), torch.get_num_threads()
        call = self._in_range(state, values) if self._range_plans and not obstacle else None
        key = *state, obstacle, values
        call = call or self._plans.get(key)
        if self._on_gpu and cuda_graphs.is_capturing():
            # Planning waits for the GPU, which would break the capture. A plan owns tensors that the graph will read.
            cuda_graphs.keep_alive(call := call or self._plan(obstacle or _NOT_WARMED_UP, values, arguments))
        elif call is None:
            with STATE.planning:
                for plans in (self._plans, self._range_plans):
                    if len(plans) >= _MAX_PLANS or any(other[0] != key[0] for other in plans):
                        plans.clear()
                call = self._plans.get(key) or (None if obstacle else self._plan_range(state, values, arguments))
                if call is None:
                    call = self._plans[key] = self._plan(obstacle, values, arguments)
        return call(*arguments)

    def _in_range(self, state: tuple[Any, ...], values: Sequence[Any]) -> Callable[..., Any] | None:
        assert self._planner and self._capture
        for one in self._range_plans.get((*state, self._planner.pinned(values)), ()):
            if (factors := one.factors(values)) is not None:
                if one.body is None:
                    return self._module.forward
                return functools.partial(self._capture.call, functools.partial(one.body, factors))
        return None

    def _plan_range(
        self, state: tuple[Any, ...], values: Sequence[Any], arguments: Sequence[Any]
    ) -> Callable[..., Any] | None:
        if self._planner is None:
            return None
        with contextlib.suppress(NotTakenError):  # The plan for these sizes alone may yet be possible, or says why not.
            if call := self._in_range(state, values):  # Another thread has just made it.
                return call
            if (new := self._planner.plan(values, self._symbols.floats(arguments))) and new.factors(values) is not None:
                key = *state, self._planner.pinned(values)
                self._range_plans[key] = sorted([*self._range_plans.get(key, ()), new], key=lambda one: one.misses)
                return self._in_range(state, values)
        return None

    def _plan(self, obstacle: str, values: Sequence[Any], arguments: Sequence[Any]) -> Callable[..., Any]:
        sizes = self._symbols.bind(values)
        try:
            if obstacle or self._capture is None:
                raise NotTakenError(obstacle)
            return plan(self._capture, sizes, self._symbols.floats(arguments), self._provider) or self._module.forward
        except NotTakenError as error:
            report_refusal(self._module.graph, sizes, str(error))
            return self._module.forward


def _forget_stepped_weights(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser moves no version counter, and its step may change no element that is sampled."""
    for group in optimiser.param_groups:
        for weight in group["params"]:
            STATE.weights.forget(weight)


register_optimizer_step_post_hook(_forget_stepped_weights)
