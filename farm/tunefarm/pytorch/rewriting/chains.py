"""Joins CPU kernels that follow each other in a rewritten graph into one call, whose buffers are planned once."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tunefarm.pytorch.graph.sizes import Factors, Sizes
from tunefarm.pytorch.rewriting.calls import SiteCall, Step
from tunefarm.runtime.chain import Chain, Link
from tunefarm.runtime.torch_tensors import plain_address

Read = tuple[SiteCall, Sequence[int]]
"""A call, and the number of each of its sources: the chain's inputs come first, and then its calls' results."""


def join_chains(
    graph: fx.Graph,
    calls: Mapping[fx.Node, SiteCall],
    views: Collection[fx.Node],
    pure: Collection[fx.Node],
    sizes: Sizes,
) -> None:
    """A chain ends where PyTorch needs one of its results, or changes something. `views` only reshape their input."""
    held: dict[fx.Node, fx.Node] = {}
    """The open chain's calls and their views, each with the call whose bytes it is."""
    for node in list(graph.nodes):
        call, reads = calls.get(node), not held.keys().isdisjoint(node.all_input_nodes)
        if call and call.may_chain:
            sources: Any = node.args[1:]
            if any(
                source in held and _needs_copy(call, place, calls.get(source)) for place, source in enumerate(sources)
            ):
                _close(graph, held, calls, sizes, before=node)
            held[node] = node
        elif reads and node in views and (viewed := node.args[0]) in held:
            held[node] = held[viewed]
        elif held and (reads or node not in pure):
            _close(graph, held, calls, sizes, before=node)


def _needs_copy(call: SiteCall, place: int, maker: SiteCall | None) -> bool:
    return bool(call.copies[place]) and not (maker and call.reads_in_place(place, maker.strides))


def _close(
    graph: fx.Graph, held: dict[fx.Node, fx.Node], calls: Mapping[fx.Node, SiteCall], sizes: Sizes, before: fx.Node
) -> None:
    members, needed = [node for node in held if node in calls], set[fx.Node]()
    for node in reversed(held):
        if any(user not in held or (user in needed and user not in calls) for user in node.users):
            needed.add(node)
    sources: list[Any] = [node.args[1:] for node in members]
    inputs = list(dict.fromkeys(one for own in sources for one in own if one not in held))
    numbers = {node: number for number, node in enumerate([*inputs, *members])}
    reads = [
        (calls[node], [numbers[held.get(one, one)] for one in own]) for node, own in zip(members, sources, strict=True)
    ]
    results = [node for node in members if node in needed]
    chain = ChainCall(reads, len(inputs), [numbers[node] for node in results], sizes)
    with graph.inserting_before(before):
        whole = graph.call_function(chain.function, (members[0].args[0], *inputs))
        taken = [graph.call_function(operator.getitem, (whole, place)) for place in range(len(results))]
    for node, result in zip(results, taken, strict=True):
        node.replace_all_uses_with(result)
    for view in (node for node in held if node in needed and node not in calls):
        before.prepend(view)
    for node in reversed(held):
        if node in calls or node not in needed:
            graph.erase_node(node)
    held.clear()


class ChainCall:
    """Takes the factors and the chain's inputs, and gives the results that something else needs."""

    def __init__(self, reads: Sequence[Read], inputs: int, results: Sequence[int], sizes: Sizes) -> None:
        self._reads, self._results = reads, results
        self._plain: list[tuple[int, torch.dtype, Callable[[Factors], int]]] = []
        self._copied: list[tuple[int, Step]] = []
        self._packed: list[tuple[int, Step]] = []
        given: dict[object, tuple[int, int]] = {}
        """For each input as a call takes it, which of those lists it is in, and where."""
        keys = []
        for call, numbers in reads:
            keys.append([(call, at) if call.copies[at] and one < inputs else one for at, one in enumerate(numbers)])
            for place, (key, number) in enumerate(zip(keys[-1], numbers, strict=True)):
                if number < inputs and key not in given:
                    given[key] = self._take(call, place, number, sizes)
        firsts = 0, len(self._plain), len(self._plain) + len(self._copied)
        buffers: dict[object, int] = {key: firsts[kind] + place for key, (kind, place) in given.items()}
        buffers |= {number: len(given) + place for place, number in enumerate(results)}
        self._outputs = [_allocator(reads[number - inputs][0], sizes) for number in results]
        scratch_bytes = _plan_scratch(reads, inputs, buffers)
        own_sizes = list(dict.fromkeys(size for call, _ in reads for size in call.size_parameters))
        self._scratch_bytes, self._sizes = sizes.shape_reader(scratch_bytes), sizes.shape_reader(own_sizes)
        links = [
            Link(
                call.kernel._on_host(),
                [*map(buffers.__getitem__, (*own, inputs + turn))],
                [*map(own_sizes.index, call.size_parameters)],
            )
            for turn, ((call, _), own) in enumerate(zip(reads, keys, strict=True))
        ]
        self._chain = Chain(links, len(given) + len(results) + len(scratch_bytes))

    def _take(self, call: SiteCall, place: int, number: int, sizes: Sizes) -> tuple[int, int]:
        argument, copy = call.arguments[place], call.copies[place]
        if copy is None:
            self._plain.append((number, getattr(torch, argument.dtype), sizes.reader(argument.size_bytes)))
            return 0, len(self._plain) - 1
        kind, steps = (1, self._copied) if argument.pack_order is None else (2, self._packed)
        steps.append((number, copy))
        return kind, len(steps) - 1

    @property
    def function(self) -> Callable[..., Sequence[torch.Tensor]]:
        def tunefarm_chain(factors: Factors, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
            return self.run(factors, inputs)

        return tunefarm_chain

    def run(self, factors: Factors, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        addresses = [
            plain_address(inputs[number], dtype, size_bytes(factors)) for number, dtype, size_bytes in self._plain
        ]
        copies = [copy(factors, inputs[number]) for number, copy in self._copied]
        addresses += [plain_address(one, one.dtype, one.nbytes) for one in copies]
        packed = [pack(factors, inputs[number]) for number, pack in self._packed]
        outputs = [make(factors) for make in self._outputs]
        addresses += [*[one.address for one in packed], *[plain_address(one, one.dtype, None) for one in outputs]]
        if not all(addresses):
            return self._one_by_one(factors, inputs)
        self._chain.run(addresses, self._scratch_bytes(factors), self._sizes(factors))
        return outputs

    def _one_by_one(self, factors: Factors, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Each kernel's own call takes an unusual tensor, or names its fault."""
        values = list(inputs)
        for call, numbers in self._reads:
            sources = [values[number] for number in numbers]
            for place, number in enumerate(numbers):
                if number >= len(inputs):  # A view may have lain between.
                    sources[place] = sources[place].reshape(call.source_shapes[place](factors))
            values.append(call.tunefarm_kernel(factors, *sources))
        return [values[number] for number in self._results]


def _allocator(call: SiteCall, sizes: Sizes) -> Callable[[Factors], torch.Tensor]:
    shape, strides = sizes.shape_reader(call.site.result.sizes), sizes.shape_reader(call.strides)
    options: dict[str, Any] = {"dtype": getattr(torch, call.arguments[-1].dtype), "device": "cpu"}
    return lambda factors: torch.empty_strided(shape(factors), strides(factors), **options)


def _plan_scratch(reads: Sequence[Read], inputs: int, buffers: dict[object, int]) -> list[int]:
    """Gives each result that stays in the chain a buffer, and returns their bytes. A free one is used again."""
    last_use = {number: turn for turn, (_, numbers) in enumerate(reads) for number in numbers}
    first, size_bytes, free = len(buffers), list[int](), defaultdict[int, list[int]](list)
    for turn, (call, numbers) in enumerate(reads):
        if inputs + turn not in buffers:
            if not free[needed := call.arguments[-1].size_bytes]:
                free[needed].append(first + len(size_bytes))
                size_bytes.append(needed)
            buffers[inputs + turn] = free[needed].pop()
        for number in set(numbers):
            if number >= inputs and last_use[number] == turn and buffers[number] >= first:
                free[size_bytes[buffers[number] - first]].append(buffers[number])
    return size_bytes
