"""Users' CUDA kernels, through the agent's real driver code, in the interpreter."""

import json
import os
import subprocess
import sys

import pytest

import tunefarm
from tests.support.commands import running
from tests.support.farms import TOKEN
from tests.support.jobs import EXAMPLES, t1_job
from tests.support.programs import need, until
from tunefarm.core.gpus import catalogued
from tunefarm.core.target import Problem
from tunefarm_tracker.workers.tasks import build

REDUCTION = EXAMPLES / "reduction/job.toml"


@pytest.fixture
def farm(stand_in, rig):
    with running(
        "agent", "--tracker", rig.address, "--allow-custom-kernels", env=os.environ | {"TUNEFARM_TOKEN": TOKEN}
    ):
        until(lambda: len(rig.farm.devices()) == 2)
        yield rig.farm


def test_the_reduction_example_and_a_t1_job_tune_export_and_load(farm, tmp_path):
    reduction, filtering = tunefarm.read_job(REDUCTION, {"n": 3000}), tunefarm.read_job(t1_job(tmp_path))
    for job in [farm.submit(reduction, target="v100", trials=6), farm.submit(filtering, target="t4", trials=6)]:
        assert job.wait().outcomes == {"ok": 6}, [one.message for one in job.trials()]
    farm.export(reduction, tmp_path / "out", target="v100")
    farm.export(filtering, tmp_path / "out", target="t4")
    first, second = json.loads((tmp_path / "out/manifest.json").read_text())["kernels"]
    assert first["steps"][0] == {"zero": "total"} and first["steps"][1]["launch"].startswith("_Z6reduceILi")
    assert (first["arguments"][2]["value"], second["arguments"][2]["symbol"]) == (3000, "d_filter")
    script = f"""
import numpy as np, tunefarm
reduce, smooth = tunefarm.load({str(tmp_path / "out")!r}).values()
print([reduce(np.ones(3000, "f")).item() for _ in range(2)])
print(set(smooth(np.zeros(320, "f"), np.ones(336, "f"), np.float32([1, 2, 4])).tolist()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3000.0, 3000.0]\n{7.0}\n"
    for kernel in (first, second):
        subprocess.run([need("nvcc"), "-arch=sm_75", "-c", kernel["source"]], cwd=tmp_path / "out", check=True)


def built(source, target="v100", block=32, value=None, **more):
    arguments = [{"name": "out", "dtype": "float16", "shape": [256], "role": "out"}, *([value] if value else [])]
    launch = {"grid": [1], "block": ["block"]}
    workload = tunefarm.custom_kernel(
        "f", source, parameters={"block": [block]}, arguments=arguments, launch=launch, **more
    )
    return build(Problem(workload, catalogued(target)), workload.default)


def test_half_and_wmma_headers_compile_beside_macros_that_they_use_as_names():
    source = """#include <cuda_fp16.h>
    #include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void f(half *out) {
        fragment<accumulator, n, n, n, half> sums;
        fill_fragment(sums, __float2half(1.0f));
        store_matrix_sync(out, sums, n, mem_row_major);
    }"""
    assert (
        built(source, sizes={"n": 16}, flags=["--use_fast_math", "-O3"]).binary.entrypoint.steps[0].symbol
        == "_Z1fP6__half"
    )


def test_what_cannot_run_is_never_sent():
    scalar, plain = {"name": "x", "dtype": "int32", "value": 1}, "__global__ void f(short *out) {}"
    assert "takes 1 arguments, and the job passes 2" in built(plain, value=scalar).message
    assert (
        "x is int32, but the kernel takes a float"
        in built("__global__ void f(short *out, float x) {}", value=scalar).message
    )
    assert "2,048 threads in a block" in built(plain, block=2048).message
    assert "whole number of 1 or more" in built(plain, block=0).message
