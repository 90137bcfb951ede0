"""Answers and exports with no GPU, and loaded kernels on the stand-in's."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tunefarm
from tests.support.commands import run, run_json
from tests.support.programs import need
from tunefarm.runtime.cuda.driver import SIGNATURES

WORDS = ("bmm", 16, 384, 384, 64, "--dtype", "float16", "--out-dtype", "float32")
FEW_ROWS = tunefarm.matmul(16, 32, 2048, dtype="float16", epilogue="bias")


def test_a_gpu_that_is_not_here_gets_a_prediction_that_is_plainly_marked(tmp_path):
    with tunefarm.connect():
        for target in ("V100", "t4", "rtx2080ti", "sm_86"):
            answer = run_json("query", *WORDS, "--target", target)
            assert (answer["match"], answer["origin"], answer["verified"], answer["latency_us"]) == (
                "predicted",
                "predicted",
                False,
                None,
            )
        assert "neither measured nor verified" in run("query", *WORDS, "--target", answer["target"]).stdout
        export = ("export", *WORDS, "--target", "v100", "--target", "t4", "-o", tmp_path / "out")
        run(*export, status=3)
        assert run(*export, "--allow-unverified").stderr.count("neither measured nor verified") == 2
    kernels = json.loads((tmp_path / "out/manifest.json").read_text())["kernels"]
    assert [kernel["requires"] for kernel in kernels] == [["sm_70"], ["sm_75"]]
    for kernel in kernels:
        assert (tmp_path / "out" / kernel["binary"]).read_bytes().startswith(b"\x7fELF")
        assert [set(step) for step in kernel["steps"]] == [{"launch", "grid", "block", "shared_bytes"}]
        assert [argument["alignment"] for argument in kernel["arguments"]] == [16] * 3


@pytest.mark.parametrize(
    "workload",
    [
        FEW_ROWS,
        tunefarm.matmul(300, 200, 100, epilogue="gelu,residual"),
        tunefarm.matmul(64, 64, 64, dtype="bfloat16", out_dtype="float32", epilogue="silu"),
        tunefarm.rmsnorm(8, 576, dtype="bfloat16", residual=True),
        tunefarm.matmul(range(1, 4097), 768, 768, dtype="float16", epilogue="bias", constant="b"),
        tunefarm.matmul(range(1, 17), 4096, 4096, dtype="float16", weights="int4", group=128),
        tunefarm.matmul(1, 100, 131, dtype="bfloat16", constant="b", epilogue="silu,gate"),
        tunefarm.matmul(2048, 4096, 4096, dtype="bfloat16", weights="int8"),
        tunefarm.attention(range(1, 9), 12, range(1, 513), 64, dtype="float16", mask=True),
    ],
    ids=str,
)
def test_nvcc_builds_the_example_as_its_comment_says(rig, tmp_path, workload):
    need("nvcc")
    rig.farm.export(workload, tmp_path / "out", target="t4", allow_unverified=True)
    command = (tmp_path / "out/example.cu").read_text().splitlines()[2].strip(" *").partition(" &&")[0]
    subprocess.run([*command.split(), "-Werror", "all-warnings"], cwd=tmp_path / "out", check=True)
    assert (tmp_path / "out/example").exists()


def test_our_signatures_are_those_of_nvidias_header_for_cuda_12():
    settings = subprocess.run([need("nvcc"), "--dryrun", "-c", "a.cu"], capture_output=True, text=True).stderr
    header = (Path(re.search(r'INCLUDES="-I([^"]+)"', settings)[1]) / "cudaTypedefs.h").read_text()
    narrow = {"int": 4, "unsigned int": 4, "unsigned char": 1, "CUdevice_v1": 4, "CUresult": 4}
    narrow |= dict.fromkeys(("CUdevice_attribute", "CUfunction_attribute", "CUstreamCaptureMode"), 4)
    for name, kinds in SIGNATURES.items():
        versions = {int(version): text for version, text in re.findall(rf"\*PFN_{name}_v(\d+)\)\((.*)\);", header)}
        parameters = versions[max(version for version in versions if version <= 12_000)].split(",")
        sizes = [8 if "*" in one else narrow.get(one.strip().rpartition(" ")[0], 8) for one in parameters]
        assert list(map(ctypes.sizeof, kinds)) == sizes, name


LOADED = """
import sys, numpy as np, tunefarm
from tests.gpu.stand_in.driver import DRIVER
from tests.gpu.stand_in.tensors import Tensor
from tests.support.einsums import assert_right

(workload, kernel), = tunefarm.load(sys.argv[1]).items()
inputs = workload.make_inputs(np.random.default_rng(0))
for gpu, sm in enumerate((70, 75)):
    out, DRIVER.launches = Tensor(np.zeros((16, 32), "f2"), gpu), []
    kernel(*(Tensor(values, gpu) for values in inputs), out=out)
    assert_right(workload, inputs, out.array)
    assert {one.sm for one in DRIVER.launches} == {sm}

launches = len(DRIVER.launches)
assert_right(workload, inputs, kernel(*inputs))
assert len(DRIVER.launches) == launches, "numpy arrays go to the export's CPU kernel"
"""


def test_a_loaded_kernel_picks_its_binary_by_where_the_tensors_lie(stand_in, rig, monkeypatch):
    rig.add_agent().joined.wait(60)
    rig.farm.export(FEW_ROWS, stand_in / "all", target=["v100", "t4", "cpu"], allow_unverified=True)
    subprocess.run([sys.executable, "-c", LOADED, stand_in / "all"], check=True, timeout=300)
    rig.farm.export(FEW_ROWS, stand_in / "ampere", target="sm_80", allow_unverified=True)
    script = "import sys, tunefarm; list(tunefarm.load(sys.argv[1]).values())"
    refused = subprocess.run([sys.executable, "-c", script, stand_in / "ampere"], capture_output=True, text=True)
    assert "built for sm_80" in refused.stderr
