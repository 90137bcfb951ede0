"""Checks the PyTorch backend with a small BERT layer on a padded batch. Its kernels come from an export."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from tunefarm.core.errors import TunefarmError
from tunefarm.core.operators.attention.workload import attention
from tunefarm.core.operators.contraction.workload import matmul
from tunefarm.core.operators.rows.workload import layernorm
from tunefarm.core.target import Target
from tunefarm.core.trial import Origin
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.writing import write_export
from tunefarm.gpu_check.building import default_kernel
from tunefarm.pytorch.backend import backend
from tunefarm.pytorch.state import backend_reports
from tunefarm_agent.bench import Bench
from tunefarm_agent.timing import BRIEF

_BATCH, _LENGTH, _HEADS, _WIDTH = 2, 100, 4, 256


def check(device: str, target: Target, bench_for: Callable[[Workload], Bench], dtype: str = "float16") -> str:
    """Says what was found right, or raises."""
    place: dict[str, Any] = {"device": device, "dtype": getattr(torch, dtype)}
    q, k, v, out = (torch.nn.Linear(_WIDTH, _WIDTH, **place) for _ in range(4))
    norm = torch.nn.LayerNorm(_WIDTH, **place)

    def layer(x: torch.Tensor, mask: torch.Tensor) -> Any:
        queries, keys, values = (one(x).view(_BATCH, _LENGTH, _HEADS, -1).transpose(1, 2) for one in (q, k, v))
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
        return norm(x + functional.gelu(out(attended.transpose(1, 2).reshape(x.shape))))

    x, lengths = torch.randn(_BATCH, _LENGTH, _WIDTH, **place), torch.tensor([_LENGTH, 37], device=device)
    mask, workloads = torch.arange(_LENGTH, device=device) < lengths.view(-1, 1, 1, 1), _workloads(dtype)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        _export_defaults(workloads, target, bench_for, folder)
        for compare in (True, False):
            fast = torch.compile(layer, backend=backend, options={"bundle": folder, "compare": compare})
            found, expected = fast(x, mask), layer(x, mask)
            if not torch.allclose(found, expected, atol=0.02, rtol=0.01):
                raise TunefarmError(
                    f"the layer differs from eager PyTorch by {float((found - expected).abs().max()):.3g}"
                )
    if (statuses := [use.status for use in backend_reports()[-1].kernels]) != ["hit"] * len(workloads):
        raise TunefarmError(f"the layer should use {len(workloads)} kernels, and they were: {', '.join(statuses)}")
    return f"right on all {len(workloads)} kernels of a BERT layer"


def _workloads(dtype: str) -> list[Workload]:
    rows = _BATCH * _LENGTH
    return [
        *(matmul(rows, _WIDTH, _WIDTH, epilogue=steps, constant="b", dtype=dtype) for steps in ("bias", "bias,gelu")),
        layernorm(rows, _WIDTH, residual=True, dtype=dtype),
        attention(_BATCH, _HEADS, _LENGTH, _WIDTH // _HEADS, mask=True, layout="bshd", dtype=dtype),
    ]


def _export_defaults(
    workloads: Iterable[Workload], target: Target, bench_for: Callable[[Workload], Bench], folder: str
) -> None:
    """Each is verified as an agent would."""
    for workload in workloads:
        kernel = default_kernel(workload, target)
        result = bench_for(workload).measure(kernel.binary, None, None, BRIEF)
        if not result.latency_us:
            raise TunefarmError(f"{workload}: {result.message}")
        schedule = replace(
            kernel.schedule, match="exact", verified=True, latency_us=result.latency_us, origin=Origin.MEASURED
        )
        write_export(folder, [replace(kernel, schedule=schedule)])
