import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tunefarm
from tests.support.einsums import assert_right
from tests.support.kernels import default_build, made_up_target
from tests.support.programs import need
from tunefarm.formats.exports.writing import ExportedKernel, write_export
from tunefarm.runtime.host import cpu_target

WORKLOAD = tunefarm.bmm(2, 33, 70, 40)
FUSED = tunefarm.matmul(200, 300, 64, dtype="float16", epilogue="bias,relu", threads=2)

FROM_THE_MANIFEST = """
import ctypes, json, numpy as np
(kernel,) = json.load(open("manifest.json"))["kernels"]
function = getattr(ctypes.CDLL("./" + kernel["binary"]), kernel["symbol"])
room = np.empty(kernel["workspace_bytes"] + 64, np.uint8)
workspace = ctypes.c_void_p(room.ctypes.data + -room.ctypes.data % 64)
for _ in range(2):
    arrays = [np.random.rand(*one["shape"]).astype(one["dtype"]) for one in kernel["arguments"]]
    assert function((ctypes.c_void_p * 3)(*[array.ctypes.data for array in arrays]), workspace) == 0
    print(np.allclose(arrays[2], arrays[0] @ arrays[1], rtol=1e-4))
"""


def export(folder, workload=WORKLOAD, target=None):
    build, name = default_build(workload, target), (target or cpu_target()).name
    unverified = {"match": "predicted", "verified": False, "latency_us": None, "origin": "predicted"}
    schedule = tunefarm.ScheduleInfo(**unverified, template="t", config={}, workload=str(workload), target=name)
    write_export(folder, [ExportedKernel(workload, schedule, build.binary, build.source, build.compiler)])
    return folder


def output(*command, cwd, **options):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True, **options).stdout


def test_it_runs_twice_in_a_fresh_process_from_the_manifest_alone(tmp_path):
    assert output(sys.executable, "-c", FROM_THE_MANIFEST, cwd=export(tmp_path)).split() == ["True", "True"]


@pytest.mark.parametrize(
    ("workload", "printed"),
    [
        (WORKLOAD, "40"),
        (FUSED, "0x5410 (float16)"),
        (tunefarm.matmul(range(1, 17), 40, 96, weights="int4", group=32), "96"),
        (tunefarm.matmul(40, 40, 96, weights="int8", group=48, dtype="float16", out_dtype="float32"), "96"),
        (tunefarm.attention(1, 4, 1, 16, keys=range(1, 600), kv_heads=1, threads=2), "1"),
        (tunefarm.rotary(3, 2, 16), "0"),
    ],
)
def test_the_example_builds_as_its_comment_says_and_from_the_source(tmp_path, workload, printed):
    command = (export(tmp_path, workload) / "example.c").read_text().splitlines()[2].strip(" *")
    assert (
        output("sh", "-c", command.replace("cc ", "cc -Wall -Wextra -Werror "), cwd=tmp_path) == f"out[0] = {printed}\n"
    )
    (source,) = tmp_path.glob("tunefarm_*.c")
    flags = source.read_text().partition("gcc or clang: ")[2].splitlines()[0].split()
    output(need("cc"), *flags, "-Wall", "-Werror", "example.c", source.name, "-o", "rebuilt", cwd=tmp_path)
    assert output("./rebuilt", cwd=tmp_path) == f"out[0] = {printed}\n"


def test_loading_needs_no_tracker_ray_compiler_or_state_folder(tmp_path, home):
    script = (
        "import sys, numpy as np, tunefarm; kernel = tunefarm.load('.')[tunefarm.bmm(2, 33, 70, 40)];"
        "print(kernel(np.ones((2, 33, 40), 'f'), np.ones((2, 40, 70), 'f')).mean(),"
        " {'grpc', 'ray', 'xgboost', 'sqlalchemy'} & set(sys.modules))"
    )
    environment = {"PATH": "", "TUNEFARM_HOME": str(home)}
    assert output(sys.executable, "-c", script, cwd=export(tmp_path), env=environment) == "40.0 set()\n"
    assert not home.exists()


def test_exports_add_up_and_loading_picks_what_this_host_can_run(tmp_path):
    foreign = made_up_target("avx2" if cpu_target().properties["isa"] == "neon" else "neon")
    need(f"{'aarch64' if foreign.properties['isa'] == 'neon' else 'x86_64'}-linux-gnu-gcc")
    with pytest.raises(tunefarm.TunefarmError, match="which this host lacks"):
        tunefarm.load(export(tmp_path, target=foreign))[WORKLOAD]
    for workload in (WORKLOAD, FUSED, WORKLOAD):
        export(tmp_path, workload)
    assert len(json.loads((tmp_path / "manifest.json").read_text())["kernels"]) == 3
    bundle = tunefarm.load(tmp_path)
    assert list(bundle) == [WORKLOAD, FUSED]
    for workload, kernel in bundle.items():
        inputs = workload.make_inputs(np.random.default_rng(0))
        assert_right(workload, inputs, kernel(*inputs))
    with pytest.raises(KeyError, match="has no kernel for matmul 1 2 3; it has bmm 2 33 70 40"):
        bundle[tunefarm.matmul(1, 2, 3)]


def test_a_manifest_in_format_1_still_opens():
    assert list(tunefarm.load(Path(__file__).with_name("format_1"))) == [tunefarm.matmul(4, 8, 2)]


@pytest.mark.parametrize("name", ["manifest.json", "example.c"])
def test_a_users_own_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(tunefarm.InputError, match="another folder"):
        export(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, '{"mine": 1}')]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "upgrade tunefarm"),
        ('"kernels": [', '"kernels": [[', "not valid JSON"),
        ('"symbol"', '"cymbal"', "kernel 1 .* has no 'symbol'"),
        ('"binary": "', '"binary": "../', "binary is '../"),
        ('"M": 33', '"M": 34', "not the one that its binary was built for"),
    ],
)
def test_a_damaged_manifest_is_refused_with_the_cause(tmp_path, old, new, message):
    manifest = export(tmp_path) / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(tunefarm.InputError, match=message):
        tunefarm.load(tmp_path)


def test_a_cut_off_binary_is_never_loaded(tmp_path):
    (binary,) = export(tmp_path).glob("*.so")
    binary.write_bytes(binary.read_bytes()[:5000])
    with pytest.raises(tunefarm.InputError, match="does not match its sha256"):
        tunefarm.load(tmp_path)[WORKLOAD]


def test_an_unverified_kernel_never_replaces_a_verified_one(tmp_path):
    manifest = export(tmp_path) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"verified": false', '"verified": true'))
    with pytest.warns(UserWarning, match="verified kernel .* stays"):
        assert tunefarm.load(export(tmp_path))[WORKLOAD].schedule.verified


def test_a_full_disk_leaves_an_earlier_export_as_it_was(tmp_path):
    before = {path: path.read_bytes() for path in export(tmp_path).iterdir()}
    (tmp_path / ".manifest.json.part").symlink_to("/dev/full")
    with pytest.raises(tunefarm.InputError, match="No space left"):
        export(tmp_path, FUSED)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
