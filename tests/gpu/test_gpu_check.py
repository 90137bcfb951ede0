"""`tunefarm gpu-check` on the stand-in, whose times are made up, and the import of its file."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tunefarm
from tests.gpu.stand_in.card import COLD_US, LIBRARY_US
from tests.support.commands import run, run_json
from tests.support.farms import TOKEN
from tunefarm.core.gpus import catalogued, limits_of
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.target import Problem
from tunefarm.core.trial import Outcome
from tunefarm.formats.gpu_report import Report, Timing, Trial, write_report
from tunefarm.gpu_check.cases import verified_workloads
from tunefarm.gpu_check.pytorch_attention import attention_call
from tunefarm.gpu_check.sampling import find_cases, most_varied, sample_schedules
from tunefarm.kernels.backends import space_for

SMALL, T4 = tunefarm.bmm(2, 32, 64, 32, dtype="float16"), catalogued("t4")
BRIEF = ("--device", 1, "--samples", 1, "--trials", 1, "--time", str(SMALL))
WITHOUT_THE_FARM = """
import sys
sys.modules.update(dict.fromkeys(("ray", "xgboost", "grpc", "sqlalchemy", "google.protobuf", "typer", "torch")))
"""
SANITIZER = """#!/bin/sh
tool=$2
shift 2
"$@" || exit
test "$tool" = memcheck && echo "========= ERROR SUMMARY: 0 errors" && exit
echo "========= Error: Race reported between Write access and Read access"
echo "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"
"""
# The backend's check needs more of PyTorch than the stand-in has, and tests/pytorch runs it on the CPU.
PYTORCH_WITH_A_GPU = """
import sys
if sys.orig_argv[-1] == "tunefarm.gpu_check.child":
    import torch, tunefarm
    from tests.gpu.stand_in import torch_cuda
    from tunefarm.gpu_check import pytorch_attention, pytorch_backend

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing
        def record(self):
            self.replays = replays
        def synchronize(self):
            pass
        def elapsed_time(self, end):
            return 4.0 * (end.replays - self.replays)

    def replay(graph, plain=torch_cuda.CUDAGraph.replay):
        global replays
        replays += 1
        plain(graph)

    def attention_call(workload, device, plain=pytorch_attention.attention_call):
        if workload.depth == 16:
            raise RuntimeError("out of memory")
        return plain(workload, "cpu")

    def wrong_layer(device, *_):
        raise tunefarm.TunefarmError(f"wrong on {device}")

    torch_cuda.install()
    replays, torch_cuda.CUDAGraph.replay, torch.cuda.Event = 0, replay, Event
    torch.ones = lambda *sizes, device=None, plain=torch.ones, **options: plain(*sizes, **options)
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"] == "__main__"
    pytorch_attention.attention_call, pytorch_backend.check = attention_call, wrong_layer
"""


def findings(report, status):
    return {one["name"]: one["detail"] for one in report["findings"] if one["status"] == status}


def also_at_start(folder, monkeypatch, program):
    """Every Python process that the test starts runs the program, after the stand-in's own."""
    (folder / "site").mkdir()
    own = Path(__file__).with_name("stand_in") / "site/sitecustomize.py"
    (folder / "site/sitecustomize.py").write_text(own.read_text() + program)
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)


def test_it_ends_with_one_file_of_results_times_and_versions_which_a_farm_imports(stand_in, rig):
    (folder := stand_in / "out").mkdir()
    timed = ("--time", str(SMALL), "--time", "softmax 4 64")
    printed = run("gpu-check", "--device", 1, "--samples", 4, "--trials", 3, *timed, cwd=folder).stdout
    (path,) = folder.iterdir()
    report = json.loads(path.read_text())
    assert printed.endswith("no faults on Tesla T4; the report is in gpu-check.json\n")
    assert (report["finished"], report["faults"], len(findings(report, "ok"))) == (True, 0, 4)
    assert report["versions"]["driver"] == "570.1"
    assert all(report["versions"][name] for name in ("tunefarm", "kernels", "nvrtc", "cublas", "torch"))
    assert "sees no GPU" in findings(report, "skipped")["CUDA graph capture"]
    product, rows = report["timings"]
    assert (product["library"][:6], product["library_latency_us"]) == ("cuBLAS", pytest.approx(LIBRARY_US))
    assert (product["latency_us"] <= product["default_latency_us"], rows["library"]) == (True, None)

    environment = {**os.environ, "TUNEFARM_TRACKER": rig.address, "TUNEFARM_TOKEN": TOKEN}
    first, again = (run_json("import", path, env=environment) for _ in range(2))
    assert (first["added"], again["added"]) == (6, 0)
    assert first["items"][0] == {"workload": str(SMALL), "target": T4.name, "outcomes": {"ok": 3}}
    assert rig.farm.query(SMALL, target="t4").match == "predicted"


def test_make_needs_no_farm_and_writes_its_table_and_recordings(stand_in, monkeypatch):
    also_at_start(stand_in, monkeypatch, WITHOUT_THE_FARM)
    options = ["--device", "1", "--shape", "2", "32", "64", "32", "--samples", "2", "--trials", "3", "--no-sanitizer"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", *options, "-o", stand_in / "out"]
    subprocess.run(command, check=True, timeout=600)
    assert (stand_in / "out/table.md").read_text().count("| `bmm 2 32 64 32") == 3
    assert json.loads((stand_in / "out/gpu-check.json").read_text())["finished"]
    recordings = sorted((stand_in / "out").glob("*/Tesla_T4.csv"))
    assert len(recordings) == 3
    for recording in recordings:
        assert [row["status"] for row in csv.DictReader(recording.read_text().splitlines())] == ["ok"] * 3


def test_a_constant_is_timed_flushed(stand_in):
    flags = ("--samples", 1, "--trials", 1, "--time", "einsum 'mk,kn->mn' m=16 n=32 k=8 --constant b")
    (timing,) = run_json("gpu-check", *flags, cwd=stand_in)["timings"]
    assert (timing["timing"], timing["library_latency_us"]) == ("flushed", pytest.approx(LIBRARY_US + COLD_US))


def test_integer_weights_are_verified_and_timed_with_their_bandwidth(stand_in):
    words = "matmul 1 256 256 --dtype float16 --weights int4 --group 128"
    printed = run("gpu-check", "--samples", 1, "--trials", 2, "--time", words, cwd=stand_in).stdout
    (timing,) = json.loads((stand_in / "gpu-check.json").read_text())["timings"]
    assert (timing["template"], timing["timing"], timing["library"]) == ("cuda.narrow_contraction", "flushed", None)
    assert [trial["outcome"] for trial in timing["trials"]] == ["ok"] * 2
    assert f"{(256 * 128 + 2 * 256 * 3) / timing['latency_us'] / 1e3:.0f} GB/s of weights" in printed


def test_on_an_exclusive_gpu_the_sanitizer_gets_its_turn_and_its_report_counts(stand_in, monkeypatch):
    (stand_in / "compute-sanitizer").write_text(SANITIZER)
    (stand_in / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(stand_in), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_STAND_IN_COMPUTE_MODE", "3")
    report = run_json("gpu-check", *BRIEF, cwd=stand_in, status=1)
    assert findings(report, "ok")["compute-sanitizer's memcheck"] == "no fault in 1 of 1 schedules"
    ((name, detail),) = findings(report, "failed").items()
    assert (name, "Race reported" in detail, len(report["timings"])) == ("compute-sanitizer's racecheck", True, 1)


def test_with_pytorch_it_checks_the_backend_and_a_capture_and_times_attention_beside_it(stand_in, monkeypatch):
    also_at_start(stand_in, monkeypatch, PYTORCH_WITH_A_GPU)
    monkeypatch.setenv("CUDA_STAND_IN_COMPUTE_MODE", "3")
    timed = ("--time", "attention 1 1 16 32", "--time", "attention 1 1 16 16")
    report = run_json("gpu-check", "--samples", 1, "--trials", 1, *timed, cwd=stand_in, status=1)
    assert findings(report, "failed") == {"the PyTorch backend": "wrong on cuda:0"}
    assert "CUDA graph capture" in findings(report, "ok")
    beside, alone = report["timings"]
    assert (beside["library"][:7], beside["library_latency_us"], alone["library"]) == ("PyTorch", 4000 / 8, None)
    assert "out of memory" in findings(report, "skipped")[f"PyTorch beside {alone['workload']}"]


def test_a_sticky_error_is_one_fault_and_the_check_goes_on(stand_in):
    (stand_in / "fault").write_text("cuModuleLoadData 700")
    report = run_json("gpu-check", "--samples", 3, "--verify-only", cwd=stand_in, status=1)
    (fault,) = [one for one in report["findings"] if one["status"] == "failed"]
    assert "ILLEGAL_ADDRESS" in fault["detail"] and fault["config"]
    assert (report["finished"], len(findings(report, "ok"))) == (True, 2)


def test_a_busy_gpu_is_verified_and_is_timed_only_with_the_override(stand_in):
    (stand_in / "nvml").write_text("64 1 0")
    waited, forced = (run_json("gpu-check", *BRIEF, *flags, cwd=stand_in) for flags in ([], ["--if-busy", "time"]))
    assert "overheating" in findings(waited, "skipped")[f"timing {SMALL}"]
    assert (len(findings(waited, "ok")), waited["timings"]) == (1, [])
    assert "overheating" in forced["timings"][0]["conditions"]


def test_a_gpu_that_cannot_be_used_stops_it_with_the_remedy_and_still_leaves_a_file(stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_COMPUTE_MODE", "2")
    assert "-c DEFAULT" in run("gpu-check", cwd=stand_in, status=1).stderr
    report = json.loads((stand_in / "gpu-check.json").read_text())
    assert (report["finished"], report["faults"], report["versions"]["driver"]) == (False, 1, "570.1")


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--device", 2], 1, "there is no GPU 2"),
        (["--samples", 0], 2, "--samples is 0"),
        (["--time", "bmm 1 2"], 2, "bmm takes 4 sizes"),
        (["--time", "bmm 1 2 3 4 --casual"], 2, "did you mean --causal"),
        (["--time", "attention 1 2 3 4 --keys many"], 2, "keys is 'many'"),
        (["--time", "einsum 'mk,kn->mn"], 2, "No closing quotation"),
        (["--time", "recording gemm"], 2, "own operators"),
        (["--time", ""], 2, "WORKLOAD"),
        (["-o", "."], 2, "not a plain file"),
    ],
)
def test_bad_usage_ends_in_one_line(stand_in, flags, status, words):
    (line,) = run("gpu-check", *flags, cwd=stand_in, status=status).stderr.splitlines()
    assert words in line


@pytest.mark.parametrize(("gpu", "sms"), [("v100", {70}), ("t4", {70, 75}), ("sm_90", {70, 75, 90})])
def test_every_engine_is_sampled_in_the_source_for_the_gpu_and_for_older_ones(gpu, sms):
    workloads = [SMALL, tunefarm.attention(1, 2, 70, 64, dtype="float16"), tunefarm.bmm(2, 256, 256, 256)]
    cases, refused = find_cases(workloads, catalogued(gpu))
    samples = sample_schedules(cases, 4 * len(cases))
    wanted = {
        (workload, sm, engine)
        for workload in workloads
        for sm in sms
        for knob in space_for(Problem(workload, catalogued(f"sm_{sm}"))).knobs
        if knob.name == "engine"
        for engine in knob.values
    }
    sources = [sample.render().entrypoint for sample in samples]
    found = {(one.case.workload, source.sm, one.config["engine"]) for one, source in zip(samples, sources, strict=True)}
    assert (found, refused) == (wanted, {})
    most_bytes = limits_of(catalogued(gpu)).shared_bytes_per_block
    assert max(step.shared_bytes for source in sources for step in source.steps) <= most_bytes


@pytest.mark.parametrize("gpu", ["v100", "t4"])
def test_the_sanitizer_gets_each_path_of_the_tensor_core_kernels(gpu):
    cases, _ = find_cases(verified_workloads(), catalogued(gpu))
    chosen = most_varied(sample_schedules(cases, 2 * len(cases)), 96)
    on_tensor_cores = [one for one in chosen if one.case.engine in ("m8n8k4", "mma")]
    assert any(one.case.workload.ranges for one in on_tensor_cores)
    assert {one.config.get("method") for one in on_tensor_cores} == {None, "streaming", "tiles", "tiled", "decoding"}
    plain = [
        one for one in on_tensor_cores if not one.case.workload.ranges and one.config.get("method") in (None, "tiled")
    ]
    plans = [one.case.space.plan(one.config) for one in plain]
    products = [plan for plan in plans if not isinstance(plan.workload, Attention)]
    assert {one.case.space.template for one in chosen} == {case.space.template for case in cases}
    assert any(plan.splits > 1 for plan in products) and any(plan.depth_warps > 1 for plan in products)
    assert any(plan.block_batch > 1 for plan in products) and any(plan.workload.constant for plan in products)
    assert any(plan.left.unaligned for plan in products) and any(plan.out_unaligned for plan in products)
    assert any(plan.chunks > 1 for plan in plans if plan not in products)


def test_the_head_dimensions_are_all_asked_for_and_one_that_is_refused_has_its_reason():
    assert {one.depth for one in verified_workloads() if isinstance(one, Attention)} >= {32, 64, 80, 128, 256}
    cases, refused = find_cases([tunefarm.attention(1, 1, 16, 4096)], catalogued("v100"))
    assert (cases, ["head dimension" in reason for reason in refused.values()]) == ([], [True])


@pytest.mark.parametrize("options", [{}, {"causal": True, "keys": 9}, {"mask": True, "causal": True, "layout": "bshd"}])
def test_pytorch_is_given_the_same_attention(options):
    workload = tunefarm.attention(2, 3, 20, 16, **options)
    expected, _ = workload.reference(workload.make_inputs(np.random.default_rng(0)))
    np.testing.assert_allclose(attention_call(workload, "cpu")(), expected, atol=1e-4)


@pytest.fixture
def saved(tmp_path, named_rig):
    """Returns a report's data, and a function that imports that data as it then is."""
    space = space_for(Problem(SMALL, T4))
    times = {"latency_us": 9.0, "default_latency_us": 9.0, "peak_gflops": 1.0, "timing": "warm"}
    names = {"workload": SMALL, "template": space.template, "template_version": space.version}
    blank = dict.fromkeys(("library", "library_latency_us", "conditions"))
    timing = Timing(config=space.default(), trials=[Trial(space.default(), Outcome.OK, 9.0)], **times, **names, **blank)
    write_report(path := tmp_path / "report.json", Report(T4, {}, timings=[timing]))
    data = json.loads(path.read_text())

    def send(*words, status=0):
        path.write_text(json.dumps(data, sort_keys=True))
        return run(*(words or ["import"]), path, status=status)

    return data, send


def test_trials_of_another_version_of_a_template_are_left_out_with_a_warning(saved):
    data, send = saved
    data["timings"].append({**data["timings"][0], "template_version": 0})
    done = send()
    assert ("left out 1 of 2" in done.stderr, "imported 1 trials" in done.stdout) == (True, True)
    assert "tunefarm import" in send("replay", status=2).stderr


def test_a_report_with_faults_or_slowed_times_is_imported_with_a_warning(saved):
    data, send = saved
    assert "warning" not in send().stderr
    data["faults"], data["timings"][0]["conditions"] = 9, "timed while the GPU was slowed by its thermal limit"
    said = send().stderr
    assert "found faults (9)" in said and "1 of 1 workloads were timed while the GPU was slowed" in said


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data, trial: trial["config"].update(block_rows=17), "has no schedule"),
        (lambda data, trial: trial["config"].update(block_rows=[16]), "numbers or text"),
        (lambda data, trial: trial.update(latency_us=-1), "impossible"),
        (lambda data, trial: trial.pop("outcome"), "damaged report"),
        (lambda data, trial: data["target"]["properties"].pop("sms"), "needs sms"),
        (lambda data, trial: data.update(timings=[]), "holds no timings"),
        (lambda data, trial: data.update(gpu_check_format=2), "upgrade tunefarm"),
    ],
)
def test_a_damaged_report_is_refused(saved, damage, words):
    data, send = saved
    damage(data, data["timings"][0]["trials"][0])
    assert words in send(status=2).stderr
