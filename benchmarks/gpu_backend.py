"""Checks the PyTorch backend on a real GPU, with a small float16 BERT layer on a padded batch. It needs no farm."""

import importlib.util
import sys
import tempfile

import tunefarm
from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.target import Problem
from tunefarm.formats.export import ExportedKernel, write_export
from tunefarm.kernels.backends import compile_for, space_for
from tunefarm_agent.gpu import GpuBench, GpuSession
from tunefarm_agent.timing import Timer


def workloads(batch, length, heads, width, dtype):
    rows, common = batch * length, {"dtype": dtype, "constant": "b"}
    return [
        tunefarm.matmul(rows, width, width, epilogue="bias", **common),
        tunefarm.matmul(rows, width, width, epilogue="bias,gelu", **common),
        tunefarm.layernorm(rows, width, residual=True, dtype=dtype),
        tunefarm.attention(batch, heads, length, width // heads, mask=True, layout="bshd", dtype=dtype),
    ]


def export_defaults(wanted, target, bench_for, folder):
    """Each is verified as an agent would."""
    for workload in wanted:
        space = space_for(Problem(workload, target))
        build = compile_for(target, space.render(space.default()))
        result = bench_for(workload).measure(build.binary)
        if not result.latency_us:
            raise tunefarm.TunefarmError(f"{workload}: {result.message}")
        names = {"template": space.template, "workload": str(workload), "target": target.name}
        schedule = ScheduleInfo(
            match="exact",
            verified=True,
            latency_us=result.latency_us,
            origin="measured",
            config=space.default(),
            **names,
        )
        write_export(folder, [ExportedKernel(workload, schedule, build.binary, build.source, build.compiler)])


def check(device, target, bench_for, dtype="float16"):
    import torch
    from torch.nn import functional

    from tunefarm.pytorch.backend import backend

    batch, length, heads, width = 2, 100, 4, 256
    place = {"device": device, "dtype": getattr(torch, dtype)}
    q, k, v, out = (torch.nn.Linear(width, width, **place) for _ in range(4))
    norm = torch.nn.LayerNorm(width, **place)

    def layer(x, mask):
        split = (one(x).view(batch, length, heads, -1).transpose(1, 2) for one in (q, k, v))
        attended = functional.scaled_dot_product_attention(*split, mask).transpose(1, 2).reshape(x.shape)
        return norm(x + functional.gelu(out(attended)))

    x, lengths = torch.randn(batch, length, width, **place), torch.tensor([length, 37], device=device)
    mask = torch.arange(length, device=device) < lengths.view(-1, 1, 1, 1)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        export_defaults(workloads(batch, length, heads, width, dtype), target, bench_for, folder)
        for compare in (True, False):
            fast = torch.compile(layer, backend=backend, options={"bundle": folder, "compare": compare})
            torch.testing.assert_close(fast(x, mask), layer(x, mask), atol=0.02, rtol=0.01)
    assert [use.status for use in tunefarm.backend_reports()[-1].kernels] == ["hit"] * 4
    return "right on all 4 kernels of a BERT layer"


def main():
    if not (importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()):
        print("not run, since there is no PyTorch for CUDA here")
        return
    station = GpuSession(int(sys.argv[1]))
    print(check(f"cuda:{sys.argv[1]}", station.gpu.target, lambda workload: GpuBench(workload, Timer(), station)))


if __name__ == "__main__":
    main()
