"""Times a kernel against the PyTorch operators that it would replace."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.core.graph.nodes import Site
from tunefarm.core.operators.attention.workload import MASK_PLACE
from tunefarm.pytorch.devices import HOST
from tunefarm.pytorch.graph.flops import name_of
from tunefarm.pytorch.graph.ranged_sizes import RangedSizes
from tunefarm.pytorch.graph.sizes import Factors, Sizes, example_of, span_of
from tunefarm.pytorch.planning.needs import kernel_sizes
from tunefarm.pytorch.rewriting.calls import SiteCall, has_mask, mask_call, sources_of, takes_any_strides
from tunefarm.pytorch.rewriting.chains import ChainCall
from tunefarm.pytorch.rewriting.graph import copy_node
from tunefarm.runtime.kernel import Kernel

_MIN_ROUNDS, _MAX_ROUNDS = 5, 50
_RACE_S, _LOSING_RACE_S = 0.1, 1.0
_RACED_SIZES = (4, 32, 256)
"""A range is raced near these products of its sizes, whatever the first call's are."""
_LINKS, _MAX_CHAINED_FLOPS = 4, 2e7
"""A short kernel of a graph that has several is raced as a chain of so many, since a chain's links share its Python."""


def race_key(site: Site, kernel: Kernel, sizes: Sizes) -> Hashable:
    """Sites with one key share a race. One size of a range, such as a single row, does not decide for the others."""
    own = kernel_sizes(kernel.workload, site.workload) or []
    varies = isinstance(sizes, RangedSizes) and any(map(sizes.symbols_in, own))
    return kernel if varies else (kernel, *own)


def speed_up(site: Site, kernel: Kernel, sizes: Sizes, kernels_in_graph: int, free: Collection[fx.Node]) -> float:
    """PyTorch's time over the kernel's, on made-up tensors with the real ones' strides. A range's is a mean.

    `free` has the tensors that may have any strides, which kernels pass on in their own layout.
    """
    call = SiteCall(site, kernel, sizes, site.result.origin in free)
    race = functools.partial(_race, call, sizes, min(_LINKS, kernels_in_graph), free)
    if not isinstance(sizes, RangedSizes):
        return race(sizes, ())
    raced = dict.fromkeys(_values_near(call, sizes, product) for product in _RACED_SIZES)
    try:
        return statistics.geometric_mean(race(sizes.at(one), sizes.factors(one)) for one in raced)
    except (RuntimeError, ValueError, ArithmeticError):  # The graph may hold only for sizes that agree in some way.
        return race(sizes.current, sizes.factors(sizes.values))


def _values_near(call: SiteCall, sizes: RangedSizes, product: int) -> tuple[Any, ...]:
    """Doubles or halves one symbol at a time, for as long as that comes nearer and stays in the kernel's range."""
    read, ranges = sizes.shape_reader(call.kernel_sizes), call.kernel.workload.ranges
    symbols = set().union(*map(sizes.symbols_in, call.kernel_sizes))

    def distance(values: Sequence[Any]) -> float:
        if (factors := sizes.factors_if_valid(values)) is None:
            return math.inf
        own = read(factors)
        inside = all(one.low <= size <= one.high for one, size in zip(ranges, own, strict=True))
        return abs(math.log(math.prod(own) / product)) if inside else math.inf

    values = tuple(sizes.values)
    while (nearest := min([values, *sizes.neighbours(symbols, values)], key=distance)) != values:
        values = nearest
    return values


def _race(
    call: SiteCall, planned: Sizes, links: int, free: Collection[fx.Node], sizes: Sizes, factors: Factors
) -> float:
    site = call.site
    replaced, read = _replaced(site, sizes)
    graph, given = fx.Graph(), {one: _random_like(one, sizes) for one in read}
    copies = {one: graph.placeholder(f"given{number}") for number, one in enumerate(given)}
    for source in replaced:
        copies[source] = copy_node(graph, source, sizes, copies)
    graph.output(copies[site.result.origin])
    inputs = [given[one] for one in sources_of(site)]
    for place, (source, operand) in enumerate(zip(sources_of(site), site.operands, strict=True)):
        if source in free and source.op != "placeholder" and takes_any_strides(site, place, planned):
            inputs[place] = _laid_out(inputs[place], operand.order if operand.shape == operand.source.sizes else None)
    if site.norm:
        inputs[2] = inputs[2].to(getattr(torch, site.result.dtype))
    if has_mask(site):
        inputs[MASK_PLACE] = mask_call(site, planned)(factors, inputs[MASK_PLACE])
    if (constant := site.workload.constant_place) is not None:
        with torch.inference_mode(False):  # Like a usual weight, it has a version counter and a storage of its own.
            inputs[constant] = torch.nn.Parameter(_random_like(sources_of(site)[constant], sizes), requires_grad=False)
    theirs: Callable[[], object] = functools.partial(fx.GraphModule(torch.nn.Module(), graph).forward, *given.values())
    on_gpu = not call.on_cpu
    ours: Callable[[], object] = functools.partial(call.tunefarm_kernel, factors, *inputs)
    repeats = [8, 8] if on_gpu else [1, 1]
    if call.may_chain:
        own_sizes, workload = planned.shape_reader(call.kernel_sizes)(factors), call.kernel.workload
        repeats[0] = links if workload.at(own_sizes).flops <= _MAX_CHAINED_FLOPS else 1
        reads = [(call, range(len(inputs)))] * repeats[0]
        chain = ChainCall(reads, len(inputs), [len(inputs) + len(reads) - 1], planned)
        ours = functools.partial(chain.run, factors, inputs)
    if site.result.origin in free and (pool := _pooling_after(site, sizes)):
        ours, repeats[0] = pool(functools.partial(call.tunefarm_kernel, factors, *inputs)), repeats[1]
        theirs = pool(theirs)
    wait = functools.partial(torch.cuda.synchronize, inputs[0].device) if on_gpu else lambda: None
    times: tuple[list[float], list[float]] = [], []
    with torch.no_grad(), torch._C._DisableAutocast():
        while not _is_settled(*times):
            for contender, count, own in zip((theirs, ours), repeats, times, strict=True):
                own.append(_seconds(contender, wait, count))
    return _ratio(*times)


def _pooling_after(site: Site, sizes: Sizes) -> Callable[[Callable[[], object]], Callable[[], object]] | None:
    """PyTorch pools many times faster with the channels last, so a pooling that follows is part of both runs."""
    user, *others = site.result.origin.users
    if others or "pool" not in name_of(user):
        return None
    arguments, options = sizes.fixed((user.args[1:], user.kwargs))
    return lambda run: lambda: user.target(run(), *arguments, **options)


def _laid_out(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """The same values, with the axes in that order in memory."""
    order = order or range(tensor.dim())
    return tensor.permute(*order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _replaced(site: Site, sizes: Sizes) -> tuple[list[fx.Node], set[fx.Node]]:
    """The operators that the kernel stands for, in order, and the tensors that they or it read."""
    sources = set(sources_of(site))
    outside = {one.origin for node in site.covered for one in node.inputs if one not in site.covered and not one.weight}
    replaced, read, waiting = set(), set(sources), [site.result.origin]
    while waiting:
        if (one := waiting.pop()) in sources or one in outside or one.op != "call_function":
            read.add(one)
        elif one not in replaced:
            replaced.add(one)
            waiting += sizes.tensors_read(one)
    return sorted(replaced), read


def _ratio(theirs: list[float], ours: list[float]) -> float:
    """A ratio within a round cancels whatever slowed the whole round."""
    return statistics.median(other / own for other, own in zip(theirs, ours, strict=True))


def _is_settled(theirs: list[float], ours: list[float]) -> bool:
    """A kernel that seems slower races on, since the farm that has just tuned it may still be busy on these cores."""
    if len(ours) < _MIN_ROUNDS:
        return False
    limit_s = _RACE_S if _ratio(theirs, ours) > 1 else _LOSING_RACE_S
    return len(ours) >= _MAX_ROUNDS or sum(theirs) + sum(ours) >= limit_s


def _seconds(call: Callable[[], object], wait: Callable[[], object], repeats: int) -> float:
    """On a GPU, calls in a row overlap their launches with their work, as in a model."""
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return time.perf_counter() - started


def _random_like(source: fx.Node, sizes: Sizes) -> torch.Tensor:
    """Makes a random tensor with the node's shape and strides, and leaves the user's random numbers alone."""
    example = example_of(source)
    shape, strides = sizes.of(example.shape), sizes.strides(source) or ()
    count = span_of(shape, strides)
    values = torch.rand(count, generator=torch.Generator(HOST).manual_seed(0), device=HOST, dtype=torch.float)
    return (values + 0.01).to(example.device, example.dtype).as_strided_(shape, strides)
