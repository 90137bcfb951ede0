import shutil

import pytest

import tunefarm
from tests.support.commands import run, run_json
from tests.support.jobs import EXAMPLES, scale_job
from tunefarm_agent.devices import find_cpu


@pytest.fixture
def farm(named_rig):
    named_rig.add_agent(device=find_cpu().taking_custom()).joined.wait(60)
    return named_rig.farm


def test_a_tuned_kernel_is_placed_under_floors_that_were_measured_and_lends_them(farm):
    best = farm.tune(tunefarm.matmul(96, 96, 256), trials=2).best
    facts = run_json("explain", "matmul", 96, 96, 256, "--source")
    assert facts["schedule"]["config"] == best.config and facts["trials"] == 2 and "int tunefarm_" in facts["source"]
    assert (
        facts["roofline"]["origin"] == "measured" and facts["roofline"]["memory_floor_us"] == best.memory_floor_us > 0
    )
    assert any("--constant b" in line for line in facts["advice"])
    printed = run("explain", "matmul", 96, 96, 256).stdout
    assert all(words in printed for words in ("registers", "bound by", "numpy")) and "int tunefarm_" not in printed
    for workload in (tunefarm.softmax(64, 64), tunefarm.layernorm(8, 64), tunefarm.attention(1, 2, 32, 16)):
        guess = farm.explain(workload)
        assert (guess.roofline.origin, guess.roofline.share) == ("borrowed", None) and "a guess" in guess.advice[0]


def test_a_prediction_for_a_gpu_needs_none(rig):
    single = rig.farm.explain(tunefarm.bmm(16, 384, 384, 64), target="v100", source=True)
    assert (
        single.schedule.match == "predicted" and single.roofline.origin == "published" and "__global__" in single.source
    )
    assert single.occupancy.registers > 16 and {one.origin for one in single.knobs} == {"predicted"}
    assert any("float16 would use this GPU's tensor cores" in line for line in single.advice)
    for workload in (
        tunefarm.bmm(16, 384, 384, 64, dtype="float16"),
        tunefarm.attention(1, 2, 64, 64, dtype="float16"),
    ):
        half = rig.farm.explain(workload, target="t4")
        assert "tensor cores" in half.words[0] and not any("float16 would" in line for line in half.advice)
    assert rig.farm.explain(tunefarm.softmax(4096, 1024), target="v100").roofline.bound == "memory"


def test_failures_come_grouped_with_a_real_message(farm, tmp_path):
    job = scale_job(tmp_path, "way = [0]", "way = [0, 3]", "step = [1, 2, 3]", "step = [1, 2]")
    (tmp_path / "scale.c").write_text(
        "void scale(float *x, int n) { for (int i = 0; i < n; i += 1) x[i] *= 2 + way * step; }"
    )
    farm.tune(tunefarm.read_job(job), trials=10)
    printed = run("explain", job).stdout
    assert (
        "2 × wrong_result: 64 of 64 outputs are wrong; x[" in printed
        and "raise rtol" in printed
        and "Give expected data" in printed
    )


def test_a_source_that_never_compiled_is_explained_too(farm, tmp_path):
    job = scale_job(tmp_path, 'role = "inout"', 'role = "inout"\ndata = "x.npy"\nexpected = "y.npy"')
    (tmp_path / "scale.c").write_text("void scale(float *x, int n) { undeclared_thing = 1; }")
    run("tune", job, status=1)
    facts = farm.explain(tunefarm.read_job(job))
    assert "undeclared_thing" in facts.failures[0].message and "Every trial has failed" in facts.advice[0]


def test_a_prediction_says_why_it_has_no_occupancy_and_names_its_job_as_it_was_typed(rig, tmp_path):
    job = shutil.copytree(EXAMPLES / "reduction", tmp_path / "reduction") / "job.toml"
    next(job.parent.glob("*.cu")).write_text("__global__ void reduce() { undeclared_thing = 1; }")
    facts = rig.farm.explain(tunefarm.read_job(job), target="v100")
    assert facts.occupancy is None and "undeclared_thing" in facts.advice[-1]
    assert f"`tunefarm tune {job} " in facts.advice[0]
