"""PyTorch's fused attention as the library beside ours. It is timed in the same way, as a replayed CUDA graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tunefarm.core.index import largest
from tunefarm.core.operators.attention.workload import LAYOUTS, Attention
from tunefarm_agent.gpu.bench import Library

_CALLS_IN_A_GRAPH = 8


def attention_call(workload: Attention, device: str) -> Callable[[], torch.Tensor]:
    """The call computes the workload on its seeded inputs, with the kernel that PyTorch chooses."""
    order, inputs = LAYOUTS[workload.layout], workload.make_inputs(np.random.default_rng(0))
    q, k, v, *masks = (
        torch.from_numpy(values.astype(np.float32)).to(device, getattr(torch, workload.dtype)) for values in inputs
    )
    mask, causal = next(iter(masks), None), workload.is_causal and largest(workload.diagonal) < workload.keys - 1
    if causal and (mask is not None or workload.diagonal):  # PyTorch's flag allows no mask, and no other diagonal.
        mask, causal = _with_later_keys_hidden(workload, mask, q), False
    q, k, v = (tensor.permute(order) for tensor in (q, k, v))
    grouped = workload.group > 1
    return lambda: scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=workload.scale, enable_gqa=grouped
    ).permute(order)


def _with_later_keys_hidden(workload: Attention, mask: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor:
    mask = q.new_zeros(workload.queries, workload.keys) if mask is None else mask
    return mask.masked_fill(torch.ones_like(mask, dtype=torch.bool).triu(1 + largest(workload.diagonal)), -torch.inf)


class _Replayed:
    def __init__(self, call: Callable[[], object], stream: torch.cuda.Stream) -> None:
        self._call, self._stream, self._graph = call, stream, torch.cuda.CUDAGraph()  # The call keeps the inputs alive.
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()  # What it sets up on a first call cannot be captured.
        with torch.cuda.graph(self._graph, stream=stream):
            for _ in range(_CALLS_IN_A_GRAPH):
                call()

    def sample(self, repeats: int) -> float:
        replays = max(1, repeats // _CALLS_IN_A_GRAPH)
        with torch.cuda.stream(self._stream):
            self._graph.replay()  # While this runs, the host queues the rest.
            self._start.record()
            for _ in range(replays):
                self._graph.replay()
            self._end.record()
        self._end.synchronize()
        return 1e3 * float(self._start.elapsed_time(self._end)) / (replays * _CALLS_IN_A_GRAPH)


def attention_library(workload: Attention, ordinal: int) -> Library:
    with torch.cuda.device(ordinal):
        replayed = _Replayed(attention_call(workload, f"cuda:{ordinal}"), torch.cuda.Stream())  # type: ignore[no-untyped-call]
    return f"PyTorch {torch.__version__}", replayed.sample
