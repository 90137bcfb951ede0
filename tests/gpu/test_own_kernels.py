"""Users' CUDA kernels, through the agent's real driver code, in the interpreter."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import space_on
from tests.gpu.ptx.machine import launch
from tests.gpu.ptx.parser import parse
from tests.support.commands import running
from tests.support.farms import TOKEN
from tests.support.jobs import EXAMPLES, t1_job
from tests.support.own_kernels import array, own_kernel
from tests.support.programs import need, until
from tunefarm.core.gpus import catalogued
from tunefarm.core.target import Problem
from tunefarm.kernels.custom.cuda_compiler import run_nvrtc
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


def computed(headers, expression, prelude=""):
    """What each of 32 threads makes of x, which holds its number plus one, on a V100 in the interpreter."""
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    source += f"""__global__ void f(float *y, const float *in) {{
        const float x = in[threadIdx.x];
        {prelude};
        y[threadIdx.x] = {expression};
    }}"""
    arguments = [array("y", "out", [32]), array("in", shape=[32])]
    names = {"parameters": {"BLOCK_THREADS": [32], "T": [2]}, "sizes": {"n": 3}}  # Headers use them all.
    workload = own_kernel(source, "f", arguments, launch={"grid": [1], "block": [32]}, **names)
    compiled = run_nvrtc(space_on("v100", workload).render(workload.default).text, workload, 70)
    assert compiled.cubin, compiled.log
    arrays = [np.zeros(32, "f"), np.arange(1, 33, dtype="f")]
    ptx = re.sub(r"(?m)^\.global .*", "", compiled.ptx)  # libcu++ declares constants, which no code reads.
    launch(parse(ptx)[compiled.symbol], (1, 1, 1), (32, 1, 1), 0, [one.ctypes.data for one in arrays], arrays)
    return arrays[0]


def test_the_c_librarys_constants_and_functions_have_their_values():
    headers = "cmath cfloat climits cstdint cstddef cstdlib cstdio cstring cassert algorithm iostream"
    checks = """using namespace std;
    constexpr float lowest = -INFINITY;
    static_assert(lowest < -FLT_MAX && 1 + FLT_EPSILON > 1 && 1 + FLT_EPSILON / 2 == 1 && DBL_MANT_DIG == 53, "");
    static_assert(FLT_MIN == 0x1p-126f && FLT_MIN_EXP == -125 && DBL_MAX == 0x1.fffffffffffffp1023, "");
    static_assert(SHRT_MIN == -32768 && UINT_MAX + 1 == 0 && INT64_MIN < 0 && SIZE_MAX == std::size_t(-1), "");
    static_assert(sizeof(std::pow(x, 2.0)) == 8 && sizeof(std::sqrt(x)) == 4 && sizeof(std::sqrt(2)) == 8, "");
    long *same = (std::int64_t *)nullptr"""
    got = computed(headers, "std::clamp(std::abs(-x), 2.0f, 4.0f) * (float)M_SQRT1_2 + std::isnan(NAN) * n", checks)
    np.testing.assert_allclose(got, np.clip(np.arange(1, 33), 2, 4) * 0.5**0.5 + 3, rtol=1e-6)


def test_what_nvcc_gives_with_no_include_is_there():
    prelude = 'static_assert(INT_MAX == RAND_MAX && uint(-1) > 0 && INFINITY > M_PI && offsetof(int2, y) == 4, "")'
    assert computed("", "x + offsetof(float2, y)", prelude)[0] == 5


def test_cub_cooperative_groups_and_the_cpp_library_work_together():
    headers = "stdint.h cmath limits type_traits cub/cub.cuh cooperative_groups.h"
    prelude = """using Reduce = cub::BlockReduce<float, BLOCK_THREADS>;
    __shared__ Reduce::TempStorage room;
    static_assert(std::is_integral<int64_t>::value && std::numeric_limits<int8_t>::max() == 127, "");
    const float total = Reduce(room).Sum(x);
    auto warp = cooperative_groups::tiled_partition<32>(cooperative_groups::this_thread_block())"""
    assert computed(headers, "warp.shfl(total, 0) * T + warp.shfl_xor(x, 1)", prelude)[:2].tolist() == [1058, 1057]


def test_a_header_that_is_missing_is_named_first():
    message = built('#include "mine.h"\n__global__ void f(short *out) {}').message
    assert message.startswith("error: there is no mine.h") and "-I" in message
