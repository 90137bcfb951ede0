"""Cards as real hosts have them: hot, shared, exclusive, split by MIG, or failing. They are stand-ins."""

import contextlib
import fcntl
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tunefarm
from tests.support.commands import read_until, run, run_json, running
from tests.support.farms import TOKEN
from tests.support.programs import until
from tunefarm.core.host.ownership import try_lock

SMALL = tunefarm.matmul(16, 32, 8)


@pytest.fixture
def join(stand_in, rig):
    with contextlib.ExitStack() as agents:

        def join(*flags, **variables):
            environment = {**os.environ, "TUNEFARM_TOKEN": TOKEN, "CUDA_STAND_IN_GPUS": "t4", **variables}
            agent = agents.enter_context(running("agent", "--tracker", rig.address, *flags, env=environment))
            read_until(agent.stderr, "joined")
            return agent

        yield join


@contextlib.contextmanager
def holding(stand_in):
    """Takes the first GPU as another process would, and says whether it got it."""
    with (stand_in / "gpu0").open("a") as lock:
        yield try_lock(lock, fcntl.LOCK_EX)


def is_free(stand_in):
    with holding(stand_in) as got:
        return got


@pytest.mark.parametrize("fault", ["cuMemAlloc 700", "cublasGemmEx 700"], ids=["set-up", "final round"])
def test_after_a_sticky_error_that_is_no_trials_the_job_goes_on_in_a_new_context(join, rig, stand_in, fault):
    join()
    (stand_in / "fault").write_text(fault)
    result = rig.farm.tune(SMALL, trials=2)
    assert (result.outcomes, result.best.library[:6]) == ({"ok": 2}, "cuBLAS")
    assert result.best.default_latency_us, "the first finalist was blamed for the dead context"
    assert not (stand_in / "fault").exists()


def test_garbage_that_holds_gpu_memory_does_not_break_a_capture(stand_in):
    program = """
import gc
from tunefarm.runtime.cuda.program import Allocation
from tunefarm_agent.gpu.session import GpuSession
session = GpuSession(0)
gc.collect()
cycle = [Allocation(session.gpu, 8)]
cycle.append(cycle)
del cycle
session.sampler(lambda: [[] for _ in range(100_000)], "warm")(1)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.quick
def test_a_cublas_that_cannot_be_captured_costs_only_the_baseline(join, rig, stand_in):
    join()
    (stand_in / "fault").write_text("cublasGemmStridedBatchedEx 1 captured")
    assert rig.farm.tune(tunefarm.bmm(2, 16, 32, 8), trials=1).best.library is None


@pytest.mark.parametrize(
    ("state", "flags", "words"),
    [("32 1 0", [], "its thermal limit"), ("0 2 3", [], "3% busy"), ("64 2 80", ["--if-busy", "time"], "80% busy")],
)
def test_a_card_that_stays_hot_or_shared_is_timed_and_every_figure_says_so(join, rig, stand_in, state, flags, words):
    (stand_in / "nvml").write_text(state)
    agent, job = join(*flags), rig.farm.submit(SMALL, trials=1)
    assert words in job.wait().best.conditions
    assert words in job.trials()[0].message
    assert words in read_until(agent.stderr, "timed while")
    environment = {**os.environ, "TUNEFARM_TOKEN": TOKEN}
    assert re.search(
        f"caveat .*{words}", run("query", *str(SMALL).split(), "--tracker", rig.address, env=environment).stdout
    )


@pytest.mark.parametrize("there_first", [True, False])
def test_another_client_of_mps_is_noticed(join, rig, stand_in, there_first):
    """NVML lists the server as the only process, and the workload's first baseline is slow already."""
    (stand_in / "nvml").write_text("0 1 80 2" if there_first else "0 1 0 1")
    join()
    (stand_in / "nvml").write_text("0 1 80 2")
    job = rig.farm.submit(SMALL, trials=1)
    until(lambda: "another process is using the GPU" in job.info().message or job.trials())
    assert job.trials() == []


def test_a_tenant_that_nvml_does_not_list_is_noticed_before_a_workloads_first_trial(stand_in):
    program = """
import pathlib, tunefarm
from tunefarm_agent.bench import Setup
from tunefarm_agent.gpu.bench import _session_on, bench_on
from tunefarm_agent.timing import Timer
monitor = _session_on(0, (setup := Setup(0)).if_busy).monitor
monitor.require_exclusive()
pathlib.Path("nvml").write_text("0 1 95")
bench_on(tunefarm.matmul(16, 32, 8), Timer(), setup)
monitor.require_exclusive()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=stand_in, timeout=300)
    assert "another process is using the GPU (95% busy)" in done.stderr


def test_under_mig_a_process_in_the_same_instance_is_noticed(join, rig, stand_in):
    (stand_in / "nvml").write_text("0 2 0")
    join(CUDA_STAND_IN_MIG="1")
    assert "another process" in rig.farm.tune(SMALL, trials=1).best.conditions


def test_an_exclusive_gpu_is_held_only_during_work_and_waited_for_when_taken(join, rig, stand_in):
    join(CUDA_STAND_IN_COMPUTE_MODE="3")
    with holding(stand_in) as got:
        assert got
        job = rig.farm.submit(SMALL, trials=2)
        until(lambda: re.search("exclusive-process mode.* nvidia-smi -i 0000:00:00.0 -c DEFAULT$", job.info().message))
    assert job.wait().outcomes == {"ok": 2}
    assert is_free(stand_in)


def test_an_idle_agent_gives_up_its_context_on_any_gpu(join, stand_in):
    join()
    until(lambda: is_free(stand_in))


@pytest.mark.parametrize(("mode", "words"), [("3", "another process holds it"), ("2", "prohibits all use")])
def test_an_embedded_farm_that_is_locked_out_fails_with_the_remedy(stand_in, monkeypatch, mode, words):
    monkeypatch.setenv("CUDA_STAND_IN_COMPUTE_MODE", mode)
    with holding(stand_in):
        assert re.search(f"{words}.* -c DEFAULT", run("tune", *str(SMALL).split(), status=1).stderr)


def test_an_embedded_farm_touches_only_the_first_gpu_unless_another_model_is_named(stand_in, monkeypatch):
    def touched():
        return sorted(path.name for path in stand_in.glob("gpu?"))

    monkeypatch.setenv("CUDA_STAND_IN_GPUS", "v100,v100,t4,t4")
    run("tune", *str(SMALL).split(), "--trials", 1)
    assert (len(run_json("devices")["items"]), touched()) == (2, ["gpu0"])
    run("tune", *str(SMALL).split(), "--trials", 1, "--target", "t4")
    assert touched() == ["gpu0", "gpu2"]


def test_a_running_embedded_farm_says_that_it_cannot_take_an_override(stand_in):
    with tunefarm.connect():
        assert "warning" not in run("jobs").stderr
        assert "TUNEFARM_IF_BUSY is ignored" in run("jobs", env={**os.environ, "TUNEFARM_IF_BUSY": "time"}).stderr


def test_a_driver_that_cannot_load_its_uvm_module_says_how_to(stand_in, rig, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_INIT_ERROR", "999")
    (line,) = run("agent", "--tracker", rig.address, status=1).stderr.splitlines()
    assert ("nvidia-modprobe -u -c 0" in line) != Path("/dev/nvidia-uvm").exists()
