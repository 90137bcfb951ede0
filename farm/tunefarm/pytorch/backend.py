"""`torch.compile(model, backend="tunefarm")`. Each set of sizes gets a copy of the graph with its own kernels."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_post_hook

from tunefarm.core.errors import InputError
from tunefarm.core.graph.nodes import VIEWS, Node, Site
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.workload import Workload
from tunefarm.formats.graphs.sites import Left, find_sites, network_of
from tunefarm.pytorch.calling import same_strides
from tunefarm.pytorch.lowering import Lowering
from tunefarm.pytorch.rewriting import rewrite, speed_up
from tunefarm.pytorch.sizes import Sizes, Symbols, example_of
from tunefarm.pytorch.state import STATE, GraphReport, KernelUse
from tunefarm.pytorch.supply import Supply
from tunefarm.runtime.kernel import Kernel

log = logging.getLogger("tunefarm")
_MAX_PLANS = 1024

# A fused optimiser writes to its weights without moving their version counters.
register_optimizer_step_post_hook(
    lambda optimiser, *_: STATE.forget(one for group in optimiser.param_groups for one in group["params"])
)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode:
        raise InputError(f"tunefarm has no mode {mode!r}; give options, as in options={{'trials': 64}}")
    supply, symbols = Supply.from_options(options or {}), Symbols(module.graph)
    if forward_ad._current_level >= 0:  # Tangents travel unseen beside their tensors, and kernels would drop them.
        return module.forward
    plans: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def run(*arguments: Any) -> Any:
        key = (STATE.generation, torch.get_num_threads(), *symbols.read(arguments))
        if (plan := plans.get(key)) is None:
            with STATE.planning:
                if len(plans) >= _MAX_PLANS or any(other[0] != key[0] for other in plans):
                    plans.clear()
                plan = plans[key] = plans.get(key) or _plan(module, symbols.bind(key[2:]), supply)
        return plan(*arguments)

    return run


def sites_of(nodes: Sequence[Node], sizes: Sizes) -> tuple[list[Site], Left]:
    def options(node: Node) -> dict[str, Any]:
        on_gpu = example_of(node.origin or node.users[0].origin).is_cuda
        return {"dtype": node.dtype, "threads": 1 if on_gpu else torch.get_num_threads()}

    found, left = find_sites(nodes, options)
    reasons = {site: _obstacle(site, sizes) for site in found}
    left.update(
        (next(one.label for one in site.covered if one.label and one.op not in VIEWS), why)
        for site, why in reasons.items()
        if why
    )
    return [site for site in found if not reasons[site]], left


def _obstacle(site: Site, sizes: Sizes) -> str:
    """A weight is packed anyway, and attention's operands are often slices of one tensor, so those may be strided."""
    sources = [one.source for one in site.operands]
    if not all(node.origin for node in (site.result, *sources)):
        return "its bias is broadcast in another way than along the last axis"
    for place, source in enumerate(sources):
        strides, device = sizes.strides(source.origin), example_of(source.origin).device
        if source.refusal or strides is None or device != _device(site):
            return source.refusal or "its tensors are on several devices"
        dense = torch.empty(source.sizes, device="meta").stride()
        if not (
            same_strides(source.sizes, strides, dense)
            or place == site.workload.constant_place
            or isinstance(site.workload, Attention)
        ):
            return "an input is not contiguous"
    return ""


def _device(site: Site) -> torch.device:
    device: torch.device = example_of(site.result.origin).device
    return device


def _plan(module: fx.GraphModule, sizes: Sizes, supply: Supply) -> Callable[..., Any]:
    nodes = Lowering(module.graph, sizes).nodes
    sites, left = sites_of(nodes, sizes)
    chosen: dict[Site, Kernel] = {}
    uses: Counter[tuple[Workload, str, float | None]] = Counter()
    for device in {_device(site) for site in sites}:
        own = [site for site in sites if _device(site) == device]
        kernels = supply.kernels(dict.fromkeys(site.workload for site in own), device)
        for site in own:
            kernel, gain = kernels.get(site.workload), None
            if kernel and supply.compare:
                gain = STATE.speed_ups[kernel] = STATE.speed_ups.get(kernel) or speed_up(site, kernel, sizes)
            if kernel and (gain is None or gain > 1):
                chosen[site] = kernel
            uses[site.workload.simplified(), "hit" if site in chosen else "slower" if kernel else "miss", gain] += 1
    kernel_uses = (
        KernelUse(workload=str(one), count=count, status=status, speed_up=gain)
        for (one, status, gain), count in uses.items()
    )
    _report(GraphReport(kernels=tuple(kernel_uses), left_out=tuple(network_of([], left).left_out)), supply)
    return rewrite(module, sizes, nodes, chosen) if chosen else module.forward


def _report(report: GraphReport, supply: Supply) -> None:
    STATE.note(report)
    counts = Counter(use.status for use in report.kernels)
    message = f"tunefarm: {counts['hit']} hits, {counts['miss']} misses, {counts['slower']} slower than PyTorch"
    if missed := [use.workload for use in report.kernels if use.status == "miss"]:
        remedy = "export them" if supply.bundle else "pass options={'trials': 64} to tune them"
        log.warning("%s; %s: %s", message, remedy, "; ".join(missed))
    elif not report.kernels and any("gradient" in one.reason for one in report.left_out):
        log.warning("tunefarm leaves to PyTorch whatever needs a gradient; for inference, use torch.no_grad()")
    else:
        log.info("%s", message)
