"""From an ONNX file to a tuned model, through a real farm."""

import ctypes
import json
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tunefarm
from benchmarks import gpu_backend
from tests.gpu.interpreted import interpret, space_on
from tests.support.commands import run, run_json
from tests.support.kernels import default_build, loaded
from tests.support.models import small, to_onnx
from tests.support.programs import need
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.signature import Packed
from tunefarm_agent.cpu.bench import CpuBench
from tunefarm_agent.timing import Timer


@pytest.fixture
def farm(named_rig, one_thread):
    named_rig.add_agent()
    with torch.no_grad():
        yield named_rig.farm


def statuses():
    return [use.status for use in tunefarm.backend_reports()[-1].kernels]


def test_what_is_tuned_from_onnx_is_found_by_pytorch_in_the_cache_and_in_an_export(farm, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.LayerNorm(48), nn.Tanh()).eval(), torch.randn(8, 32)
    words = [to_onnx(model, (x,), tmp_path / "m.onnx", axes={0: "rows"}), "--dim", "rows=8"]
    assert "--dim rows=128" in run("tune", words[0], status=2).stderr
    report = run_json("tune", *words, "--trials", 5)
    assert (report["state"], report["outcomes"], report["left_out"][0]["operator"]) == ("done", {"ok": 5}, "Tanh")
    assert sum(one["share"] for one in report["workloads"]) == pytest.approx(1)
    assert "trials: none" in run("tune", *words).stdout
    jobs = len(farm.jobs())
    assert_close(torch.compile(model, backend="tunefarm", options={"trials": 2, "compare": False})(x), model(x))
    assert (statuses(), len(farm.jobs())) == (["hit"] * 2, jobs)

    run("export", *words, "-o", tmp_path / "out")
    kernels = json.loads((tmp_path / "out/manifest.json").read_text())["kernels"]
    library = ctypes.CDLL(next((tmp_path / "out").glob("libtunefarm-*.so")))
    assert all(library[name] for name in (*(one["symbol"] for one in kernels), kernels[0]["arguments"][1]["pack"]))
    subprocess.run(
        [need("cc"), "-Wall", "-Werror", "example.c", f"./{kernels[0]['binary']}"], cwd=tmp_path / "out", check=True
    )
    assert subprocess.check_output(["./a.out"], cwd=tmp_path / "out", text=True) == "out[0] = 33\n"
    monkeypatch.setenv("TUNEFARM_TRACKER", "no address")
    torch.compiler.reset()
    assert_close(
        torch.compile(model, backend="tunefarm", options={"bundle": tmp_path / "out", "compare": False})(x), model(x)
    )
    assert statuses() == ["hit"] * 2


def test_a_new_shape_is_tuned_only_if_trials_are_given(farm, caplog):
    layer, x = nn.Linear(16, 24), torch.randn(4, 16)
    with caplog.at_level(logging.WARNING, "tunefarm"):
        assert_close(torch.compile(layer, backend="tunefarm")(x), layer(x))
    assert (statuses(), farm.jobs()) == (["miss"], [])
    assert "0 hits, 1 misses" in caplog.text
    assert_close(torch.compile(layer, backend="tunefarm", options={"trials": 2, "compare": False})(x), layer(x))
    assert (statuses(), [job.outcomes for job in farm.jobs()]) == (["hit"], [{"ok": 2}])


def test_the_budget_goes_where_the_time_is(rig):
    heavy, light = tunefarm.matmul(64, 64, 64), tunefarm.matmul(48, 64, 64)
    rig.add_puppet().serve()
    info = rig.farm.tune_network(tunefarm.Network({light: 1, heavy: 50}), trials=24)
    made = [sum(len(rig.farm.job(job).trials()) for job in one.jobs) for one in info.workloads]
    assert ([one.workload for one in info.workloads], made) == ([str(heavy), str(light)], [20, 4])


@pytest.mark.parametrize("target", ["sm_70", "sm_75"])
def test_a_float16_bert_with_a_padded_batch_runs_on_cuda_kernels_in_the_interpreter(target, one_thread, monkeypatch):
    ran = set()

    class Interpreted:
        def __init__(self, workload):
            self.workload, space = workload, space_on(target, workload)
            self.source = space.render(space.default())

        def pack(self, weight):
            return Packed(self, 0, weight)

        def __call__(self, *inputs):
            ran.add(self.workload)
            arrays = [(one.memory if isinstance(one, Packed) else one).numpy() for one in inputs]
            return torch.from_numpy(interpret(self.source, self.workload, arrays))

    monkeypatch.setattr(
        KernelProvider, "kernels", lambda _, workloads, device: {one: Interpreted(one) for one in workloads}
    )
    monkeypatch.setattr(
        "tunefarm.pytorch.rewriting.graph.join_chains", lambda *_: None
    )  # Only a CPU's own kernels chain.
    model, inputs = small("bert", length=20)
    with torch.no_grad():
        expected = model(*inputs)
        out = torch.compile(model.half(), backend="tunefarm", options={"compare": False})(*inputs)
    assert_close(out.float(), expected, atol=0.02, rtol=0)
    assert sorted(str(one.simplified()).split()[0] for one in ran) == ["attention", *["layernorm"] * 2, *["matmul"] * 3]


def test_a_constant_may_be_packed_once_from_any_layout():
    workload = tunefarm.einsum("mk,nk->mn", m=9, n=70, k=33, constant="b")
    kernel, other = (loaded(workload, default_build(workload).binary) for _ in range(2))
    a, b = workload.make_inputs(np.random.default_rng(0))
    for weight in (b, kernel.pack(b), kernel.pack(torch.from_numpy(b))):
        assert_close(kernel(torch.from_numpy(a), weight).numpy(), a @ b.T, atol=1e-4, rtol=0)
    with pytest.raises(tunefarm.InputError, match="packed for another kernel"):
        kernel(a, other.pack(b))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_kernels_use_pytorchs_own_threads(compiler, monkeypatch):
    script = """
import os, torch, tunefarm
from tests.support.kernels import default_build, loaded
torch.set_num_threads(2)
workload, ones = tunefarm.matmul(256, 256, 256, threads=2), torch.ones(256, 256)
kernel = loaded(workload, default_build(workload).binary)
expected, threads = (ones @ ones).tanh() * 256, os.listdir("/proc/self/task")
assert torch.equal(kernel(ones, ones), expected) and os.listdir("/proc/self/task") == threads
"""
    monkeypatch.setenv("CC", need(compiler))
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_gpu_checks_own_code_passes_on_the_cpu(one_thread):
    assert "right" in gpu_backend.check("cpu", cpu_target(), lambda workload: CpuBench(workload, Timer()))
