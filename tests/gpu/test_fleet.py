"""Whole jobs through the tracker and the agent's real driver code, on a stand-in V100 and T4. Times are made up."""

import dataclasses
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

import tunefarm
from tests.gpu.conftest import build_library
from tests.support.commands import read_until, run, run_json, running
from tests.support.farms import TOKEN
from tests.support.programs import until
from tests.support.scraping import fetch, total
from tunefarm.core.gpus import catalogued
from tunefarm.kernels.cuda.contraction.space import CudaContraction

HALF = tunefarm.bmm(2, 40, 72, 48, dtype="float16", out_dtype="float32")
FAULTS = [
    ("x = values[v];", "x = values[v] + 1;"),
    ("const Index k0", "while (threadIdx.x < 999) __syncthreads();\n    const Index k0"),
    ("(out + ", "(out + 99999999 + "),
]


@pytest.fixture
def fleet(stand_in, rig):
    with running("agent", "--tracker", rig.address, env={**os.environ, "TUNEFARM_TOKEN": TOKEN}) as agent:
        until(lambda: [device.state for device in rig.farm.devices()] == ["idle"] * 2 or agent.poll() is not None)
        yield rig
    assert agent.returncode == 0


def test_a_mixed_fleet_tunes_through_a_wrong_kernel_a_hang_and_a_sticky_error(fleet, monkeypatch):
    render, planted = CudaContraction.render, {}

    def faulty(space, config):
        source, faults = render(space, config), planted.setdefault(space.sm, {})
        if space.workload == HALF and config != space.default() and len(faults) < len(FAULTS):
            faults.setdefault(str(config), FAULTS[len(faults)])
        old, new = faults.get(str(config), ("", ""))
        return dataclasses.replace(source, text=source.text.replace(old, new))

    monkeypatch.setattr(CudaContraction, "render", faulty)
    devices = {device.target: device.id for device in fleet.farm.devices()}
    assert set(devices) == {catalogued("v100").name, catalogued("t4").name}
    with pytest.raises(tunefarm.InputError, match="--target: t4, v100"):
        fleet.farm.submit(HALF)
    jobs = {family: fleet.farm.submit(HALF, target=family, trials=7, run_timeout=15) for family in ("V100", "sm_75")}
    for family, job in jobs.items():
        result, trials = job.wait(), job.trials()
        assert result.outcomes == {"ok": 4, "wrong_result": 1, "run_timeout": 1, "crashed": 1}
        assert "CUDA_ERROR_ILLEGAL_ADDRESS" in next(trial.message for trial in trials if trial.outcome == "crashed")
        assert Counter(trial.device for trial in trials) == {devices[result.best.target]: 7}
        assert result.best == fleet.farm.query(HALF, target=family, exact=True)
        assert (result.best.template, result.best.library[:6]) == ("cuda.tensor_contraction", "cuBLAS")
    assert [device.state for device in fleet.farm.devices()] == ["idle"] * 2


def test_beside_a_busy_tenant_nothing_is_recorded_and_the_job_says_why(fleet, stand_in):
    (stand_in / "nvml").write_text("0 2 80")
    job = fleet.farm.submit(tunefarm.matmul(16, 32, 8, epilogue="relu"), target="t4", trials=1)
    until(lambda: "another process is using the GPU" in job.info().message)
    assert job.trials() == []
    (stand_in / "nvml").write_text("0 2 0")
    result = job.wait()
    assert (result.outcomes, result.best.library) == ({"ok": 1}, None)


def test_visible_devices_are_respected_and_keep_their_ids(stand_in, rig):
    environment = {**os.environ, "TUNEFARM_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": "1"}
    assert (
        "usable GPUs: cuda:0"
        in run("agent", "--tracker", rig.address, "--device", "cuda:1", status=2, env=environment).stderr
    )
    with running("agent", "--tracker", rig.address, env=environment) as agent:
        read_until(agent.stderr, "joined")
    (device,) = rig.farm.devices()
    assert (device.target, device.id) == (catalogued("t4").name, "GPU-01010101-0101-0101-0101-010101010101")


def test_a_missing_old_or_broken_driver_says_what_to_install(stand_in, rig, monkeypatch):
    def complaint(*words):
        (line,) = run("agent", "--tracker", rig.address, *words, status=1).stderr.splitlines()
        return line

    monkeypatch.setenv("CUDA_STAND_IN_INIT_ERROR", "803")
    assert re.search("does not start .CUDA_ERROR_SYSTEM_DRIVER_MISMATCH.*--device cpu", complaint())
    assert "--target cpu" in run("tune", "matmul", 8, 8, 8, status=1).stderr
    assert run_json("query", "matmul", 8, 8, 8, "--target", "cpu")["template"] == "cpu.contraction"
    build_library(stand_in, "libcuda", 1, "-DTOO_OLD")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in))
    assert re.search("too old .* 525 or newer", complaint())
    (stand_in / "libcuda.so.1").write_bytes(b"")
    assert re.search("no CUDA driver .* install NVIDIA's driver", complaint("--device", "cuda"))


def test_an_embedded_farm_takes_the_local_gpu_and_its_kernel_takes_numpy_arrays(stand_in):
    script = """
import numpy as np, tunefarm
workload = tunefarm.matmul(24, 40, 32)
with tunefarm.connect() as farm:
    best = farm.tune(workload, trials=3).best
    a, b = workload.make_inputs(np.random.default_rng(0))
    print(best.target, best.library[:6], np.allclose(farm.load(workload)(a, b), a @ b, atol=1e-5), len(farm.devices()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == [catalogued("v100").name, "cuBLAS", "True", "2"], done.stderr


def test_a_gpu_agent_reports_its_driver_its_heat_and_its_clocks(stand_in, rig):
    environment = {**os.environ, "TUNEFARM_TOKEN": TOKEN, "CUDA_STAND_IN_GPUS": "v100"}
    with running("agent", "--tracker", rig.address, "--http", "127.0.0.1:0", env=environment) as agent:
        url = read_until(agent.stderr, "serving metrics").split()[-1]
        (device,) = until(rig.farm.devices)
        (stand_in / "nvml").write_text("32 1 0")
        text = fetch(url)
    assert device.driver == "570.1"
    assert total(text, "tunefarm_agent_gpu_temperature_celsius", device=device.id) == 61
    assert total(text, "tunefarm_agent_gpu_clock_hertz", clock="sm") == 1530e6
    assert total(text, "tunefarm_agent_gpu_throttled") == 1


def test_a_range_with_integer_weights_is_tuned_and_verified(fleet):
    workload = tunefarm.matmul(range(1, 4), 32, 64, dtype="float16", weights="int4", group=32)
    result = fleet.farm.submit(workload, target="v100", trials=2, run_timeout=60).wait()
    assert (result.outcomes, result.best.template, result.best.verified) == ({"ok": 2}, "cuda.narrow_contraction", True)


def test_a_range_is_tuned_on_a_gpu_and_a_fault_at_one_remainder_is_caught(fleet, monkeypatch):
    render, tried = CudaContraction.render, []

    def faulty(space, config):
        source = render(space, config)
        tried.extend([config] if space.workload.ranges and config not in tried else [])
        if config not in tried[1:2]:
            return source
        assert "m < num_rows" in source.text
        return dataclasses.replace(source, text=source.text.replace("m < num_rows", "m < num_rows - (num_rows == 6)"))

    monkeypatch.setattr(CudaContraction, "render", faulty)
    workload = tunefarm.matmul(range(1, 11), 32, 32, dtype="float16", constant="b")
    job = fleet.farm.submit(workload, target="t4", trials=3, run_timeout=200)
    best, trials = job.wait().best, job.trials()
    assert [trial.message.partition(",")[0] for trial in trials if trial.outcome != "ok"] == ["at num_rows=6"]
    assert (6,) not in [one.sizes for one in best.range.timings] and tried[1] not in best.range.variants
    facts = fleet.farm.explain(workload.at([6]), target="t4")
    assert (facts.schedule.match, facts.schedule.timing) == ("range", "flushed") and facts.occupancy.blocks >= 1
