"""An export where it is deployed: with no tunefarm, on other sizes and processors, and from many threads."""

import os
import platform
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import tunefarm
from tests.support.commands import run, run_json
from tests.support.farms import TOKEN
from tests.support.kernels import made_up_target
from tests.support.onnx_models import (
    assert_same_results,
    default_kernel,
    export,
    kinds,
    node,
    random_feeds,
    saved,
    session,
    value,
    weight,
)
from tests.support.programs import need
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.devices import find_cpu

OLDEST = ["onnxruntime==1.17.0", "numpy<2"]
RANGES = {"batch": "1..4", "length": "1..300"}
_USER = """
import importlib.util, numpy, onnxruntime
assert not importlib.util.find_spec("tunefarm") and not importlib.util.find_spec("onnx")
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("out/libtunefarm_ops.so")
ours, theirs = onnxruntime.InferenceSession("out/model.onnx", options), onnxruntime.InferenceSession("source.onnx")
for shape in (1, 1), (3, 77):
    x = {"x": numpy.random.default_rng(0).standard_normal((*shape, 64), numpy.float32)}
    numpy.testing.assert_allclose(ours.run(None, x)[0], theirs.run(None, x)[0], atol=1e-4)
print(onnxruntime.__version__)
"""


def layers(folder, length="length", **options):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("LayerNormalization", ["h", "scale", "shift"], ["y"])]
    weights = [weight("w", 64, 96), weight("scale", 96), weight("shift", 96)]
    return saved(folder, nodes, [value("x", ["batch", length, 64])], weights, **options)


def test_the_commands_export_runs_where_only_the_oldest_onnx_runtime_is_installed(rig, tmp_path):
    rig.add_agent(device=find_cpu()).joined.wait(60)
    options = {"cwd": tmp_path, "env": os.environ | {"TUNEFARM_TRACKER": rig.address, "TUNEFARM_TOKEN": TOKEN}}
    threads = min(2, len(find_cpu().cores))
    words = [layers(tmp_path).name, "--dim", "batch=1..4", "--dim", "length=1..80", "--threads", threads]
    run("tune", *words, "--trials", 2, **options)
    assert "runs 2 of its nodes on kernels" in run("export", *words, "-o", "out", "--no-compare", **options).stdout
    assert run_json("export", *words, "-o", "raced", **options)["model"]["target"] == cpu_target().name
    venv.create(tmp_path / "clean", symlinks=True)
    python = tmp_path / "clean/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", "--no-deps"]
    subprocess.run([*install, *OLDEST], check=True)
    assert subprocess.check_output([python, "-I", "-c", _USER], cwd=tmp_path, text=True) == "1.17.0\n"


def host_program(folder, compiler="cc"):
    program = folder / "host"
    subprocess.run([need(compiler), Path(__file__).with_name("host.c"), "-o", program, "-ldl"], check=True)
    return program


def test_a_processor_without_the_instructions_or_an_older_runtime_gets_an_error(tmp_path):
    folder, _ = export(layers(tmp_path), RANGES, made_up_target("avx2"))
    native = platform.machine() == "x86_64"
    program = host_program(tmp_path, "cc" if native else "x86_64-linux-gnu-gcc")

    def said(cpu, version):
        emulator = [need("qemu-x86_64"), *([] if native else ["-L", "/usr/x86_64-linux-gnu"]), "-cpu", cpu]
        return subprocess.run(
            [*emulator, program, folder / "libtunefarm_ops.so", version], capture_output=True, text=True, check=True
        ).stdout

    assert said("max", "17") == "registered\n"
    assert "need avx2, which this processor lacks" in said("Nehalem", "17")
    assert "need fma" in said("max,-fma", "17")
    assert "need ONNX Runtime 1.17 or newer" in said("Nehalem", "16")


@pytest.mark.parametrize("isa", ["avx512", "neon"])
def test_the_library_builds_for_other_hosts_with_no_openmp(tmp_path, isa):
    folder, report = export(layers(tmp_path), RANGES, made_up_target(isa), threads=2)
    assert report.operators == 2 and b"libgomp" not in (folder / "libtunefarm_ops.so").read_bytes()


def test_clang_builds_it_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need("clang"))
    assert_same_results(path := layers(tmp_path), export(path, RANGES, threads=2)[0], [{"batch": 2, "length": 99}])


def test_a_size_outside_the_range_is_named_and_the_session_goes_on(tmp_path):
    name = 'the "length" %s \\ ü'
    ours = session(export(layers(tmp_path, name), {"batch": [1, 4], name: "2..300"})[0])
    for shape, message in (
        ((2, 8), "batch is 2, but the model was exported for 1,4"),
        ((1, 301), f"{name} is 301"),
        ((1, 0), "for 2..300"),
    ):
        with pytest.raises(Exception, match="tunefarm") as caught:
            ours.run(None, {"x": np.ones((*shape, 64), np.float32)})
        assert message in str(caught.value)
    assert ours.run(None, {"x": np.ones((4, 300, 64), np.float32)})[0].shape == (4, 300, 96)


@pytest.mark.parametrize("shape", [(2, 3, 8), (90, 2, 8), (1, 1, 8)])
def test_inputs_that_disagree_in_a_size_get_an_error(tmp_path, shape):
    nodes = [node("MatMul", [name, "w"], [name.upper()]) for name in "xz"]
    path = saved(tmp_path, nodes, [value(name, ["a", "b", 8]) for name in "xz"], [weight("w", 8, 8)], "XZ")
    with pytest.raises(Exception, match="share a symbolic size"):
        session(export(path, {"a": "1..90", "b": "1..90"})[0]).run(
            None, {"x": np.ones((2, 90, 8), "f"), "z": np.ones(shape, "f")}
        )


@pytest.mark.parametrize("pool", [1, 2, 5])
def test_many_threads_run_two_exports_sessions_at_once(tmp_path, pool):
    theirs, cases = session(path := layers(tmp_path)), []
    for threads in (1, 3):
        ours = session(export(path, RANGES, folder=tmp_path / str(threads), threads=threads)[0], pool)
        cases += [
            (ours, random_feeds(theirs, {"batch": 1 + length % 4, "length": length})) for length in range(1, 300, 11)
        ]
    with ThreadPoolExecutor(6) as runners:
        results = list(runners.map(lambda case: case[0].run(None, case[1])[0], cases * 5))
    for found, (_, feeds) in zip(results, cases * 5, strict=True):
        np.testing.assert_allclose(found, theirs.run(None, feeds)[0], atol=1e-4)


def test_a_model_is_refused_by_the_library_of_another_and_two_can_be_registered_together(tmp_path):
    one, other = (export(layers(tmp_path), RANGES | {"batch": size}, folder=tmp_path / str(size))[0] for size in (1, 2))
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(one / "libtunefarm_ops.so"))
    with pytest.raises(Exception, match="not a registered"):
        onnxruntime.InferenceSession(other / "model.onnx", options)
    options.register_custom_ops_library(str(other / "libtunefarm_ops.so"))
    assert onnxruntime.InferenceSession(other / "model.onnx", options).run(None, {"x": np.ones((2, 3, 64), "f")})


def test_a_model_of_over_2_gb_takes_its_weights_along(tmp_path):
    rows, w = 2**23 + 8, weight("w", 64, 96)
    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, 64], data_location=TensorProto.EXTERNAL)
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * 256)
        file.write(np.ones(64, np.float32).tobytes())
    nodes = [node("Gather", ["table", "ids"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    options = {"save_as_external_data": True, "location": "w.bin"}
    path = saved(tmp_path, nodes, [value("ids", [2], TensorProto.INT64)], [table, w], **options)
    folder, _ = export(path)
    for name in ("table.bin", "w.bin", path.name):
        (tmp_path / name).unlink()
    (found,) = session(folder).run(None, {"ids": np.array([0, rows - 1])})
    (folder / "model.tunefarm.data").unlink()
    assert "matmul" in kinds(folder)
    np.testing.assert_allclose(
        found, np.array([[0], [1]]) * onnx.numpy_helper.to_array(weight("w", 64, 96)).sum(0), atol=1e-5
    )


@pytest.mark.parametrize(
    ("damage", "message"), [(Path.unlink, "cannot read .*w.bin"), (lambda path: os.truncate(path, 9), "cut off")]
)
def test_without_its_weights_no_model_is_written(tmp_path, damage, message):
    path = layers(tmp_path, save_as_external_data=True, location="w.bin")
    damage(tmp_path / "w.bin")
    with pytest.warns(UserWarning, match=message):
        folder, report = export(path, RANGES)
    assert report is None and not list(folder.iterdir())


def test_only_an_earlier_export_is_replaced(tmp_path):
    path = layers(tmp_path).rename(tmp_path / "model.onnx")
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="is not part of an export"):
        export(path, RANGES, folder=tmp_path)
    assert path.read_bytes() == before
    folder, _ = export(path, RANGES)
    with pytest.warns(UserWarning, match="was the export of model.onnx, and is now that of source.onnx"):
        export(layers(tmp_path), {"batch": 1, "length": 2})
    assert_same_results(path, folder, [{"batch": 1, "length": 2}])


def planted(faults):
    """Kernels of the operators named run some C after their own work."""

    def kernel_of(workload, target):
        kernel = default_kernel(workload, target)
        symbol, after = kernel.binary.entrypoint.symbol, faults.get(str(workload).split()[0], "")
        wrapper = f"\nint {symbol}(void *const *a, void *w) {{ good(a, w); {after}; return 0; }}"
        return replace(kernel, source=kernel.source.replace(f"int {symbol}(", "static int good(") + wrapper)

    return kernel_of


def test_a_kernel_that_is_slower_or_disagrees_is_left_out(tmp_path):
    faults = {"matmul": "extern int usleep(unsigned); usleep(20000)", "layernorm": "((float *)a[3])[5] += 100"}
    path = layers(tmp_path)
    folder, report = export(path, {"batch": 1, "length": 3}, compare=True, kernel_of=planted(faults))
    assert {(one.operator, one.reason) for one in report.left_out} == {
        ("MatMul", "ONNX Runtime is as fast"),
        ("LayerNormalization", "its results differ from ONNX Runtime's"),
    }
    assert kinds(folder) == ["LayerNormalization", "MatMul"]
    assert_same_results(path, folder, [{"batch": 1, "length": 3}])


def test_a_kernel_stays_where_onnx_runtime_has_none_of_its_own(tmp_path):
    casts = [node("Cast", [name], [name.upper()], to=TensorProto.BFLOAT16) for name in "xw"]
    nodes = [
        *casts,
        node("Einsum", ["X", "W"], ["h"], equation="mk,kn"),
        node("Cast", ["h"], ["y"], to=TensorProto.FLOAT),
    ]
    folder, _ = export(saved(tmp_path, nodes, [value("x", [2, 8]), value("w", [8, 8])], opset=17), compare=True)
    ones = {"x": np.ones((2, 8), "f"), "w": np.ones((8, 8), "f")}
    np.testing.assert_array_equal(session(folder).run(None, ones)[0], np.full((2, 8), 8))


def test_for_another_host_the_library_beside_the_kernel_decides(tmp_path):
    def timed(workload, target):
        kernel = default_kernel(workload, target)
        times = {"latency_us": 10.0, "library_latency_us": 9.0 if "matmul" in str(workload) else 11.0}
        return replace(kernel, schedule=replace(kernel.schedule, **times))

    with pytest.warns(UserWarning, match="not timed against ONNX Runtime, since they are for test"):
        folder, _ = export(layers(tmp_path), RANGES, made_up_target(), compare=True, kernel_of=timed)
    assert {"MatMul", "layernorm"} <= set(kinds(folder))


def test_a_network_that_was_made_by_hand_exports_its_kernels_alone(rig, tmp_path):
    rig.add_agent(device=find_cpu()).joined.wait(60)
    rig.farm.export(tunefarm.Network({tunefarm.softmax(2, 3): 1}), tmp_path / "out", allow_unverified=True)
    assert (tmp_path / "out/manifest.json").exists() and not (tmp_path / "out/model.onnx").exists()
