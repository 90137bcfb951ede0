"""Users' C kernels, through a real tracker and a real agent."""

import json
import subprocess

import numpy as np
import pytest

import tunefarm
from tests.support.commands import run, run_json
from tests.support.farms import TOKEN
from tests.support.jobs import EXAMPLES, scale_job
from tests.support.own_kernels import built
from tests.support.programs import need, until
from tunefarm_agent.devices import find_cpu
from tunefarm_tracker.jobs import pipeline

OUT = {"name": "out", "dtype": "float32", "shape": [4], "role": "out"}


@pytest.fixture
def farm(rig, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TRACKER", rig.address)
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    rig.add_agent(device=find_cpu().taking_custom())
    return rig.farm


def test_the_stencil_example_tunes_on_an_embedded_farm_and_exports(tmp_path):
    words = [EXAMPLES / "stencil/job.toml", "--size", "rows=24"]
    printed = run("tune", *words, "--trials", 4).stdout
    assert "4 ok" in printed and "against the default schedule's output" in printed
    run("export", *words, "-o", tmp_path / "out")
    image, weights = (np.random.default_rng(0).random(shape, np.float32) for shape in ((28, 772), 25))
    expected = np.lib.stride_tricks.sliding_window_view(image, (5, 5)).reshape(24, 768, 25) @ weights
    kernel = tunefarm.load(tmp_path / "out")[tunefarm.read_job(words[0], {"rows": 24})]
    np.testing.assert_allclose(kernel(image, weights), expected, rtol=1e-5)
    subprocess.run([need("cc"), "example.c", *(tmp_path / "out").glob("*.so")], cwd=tmp_path / "out", check=True)
    assert subprocess.check_output(["./a.out"], cwd=tmp_path / "out", text=True) == "out[0] = 25\n"


def test_changed_lists_measure_only_what_is_new_and_serve_nothing_outside_them(farm, tmp_path):
    def job(steps, ways="[0]"):
        data = '"inout"\ndata = "x.npy"\nexpected = "y.npy"'
        return tunefarm.read_job(scale_job(tmp_path, "[1, 2, 3]", steps, "[0]", ways, '"inout"', data))

    first = farm.tune(job("[1, 2, 3]"), trials=9)
    assert (first.outcomes, first.best.reference) == ({"ok": 2}, "expected")
    with pytest.raises(tunefarm.CacheMissError):
        farm.query(job("[8]"), exact=True)
    assert farm.query(job("[8]")).config == {"step": 8, "way": 0}
    assert farm.tune(job("[8]")).best.config == {"step": 8, "way": 0}
    x = np.ones(64, np.float32)
    assert farm.load(job("[8]"))(x) is x and (x == 2).all()
    assert farm.query(job("[1, 2]"), exact=True).config["step"] in (1, 2)
    wider = farm.submit(job("[1, 8]", "[0, 3]"), trials=9)
    assert wider.wait().best.config["way"] == 0
    assert {(one.config["way"], one.outcome) for one in wider.trials() if one.config["step"] == 1} == {
        (3, "wrong_result")
    }
    assert all(one.config["way"] == 3 for one in wider.trials())


def test_every_kind_of_parameter_reaches_templated_cpp_given_with_arrays(farm):
    source = """#include <vector>
    namespace own { template <class T> void fill(T *out, unsigned char *flags, const long long *x, double by) {
        std::vector<kind> parts(count, half);
        for (int i = 0; i < 4; i++) out[i] = x[i] * by + (exact ? parts[0] : 0.501f), flags[i] = ONE;
    } }"""
    x = np.arange(4)
    workload = tunefarm.custom_kernel(
        "own::fill<float>",
        source,
        language="c++",
        parameters={"count": [2], "half": [0.5], "kind": ["float"], "exact": [True, False]},
        defines={"ONE": 1},
        atol=0.01,
        arguments=[
            {"name": "out", "role": "out", "expected": np.float32(2 * x + 0.5)},
            {"name": "flags", "role": "out", "dtype": np.uint8, "shape": [4]},
            {"name": "x", "data": x},
            {"name": "by", "value": np.float64(2)},
        ],
    )
    assert farm.tune(workload, trials=2).outcomes == {"ok": 2}
    out, flags = farm.load(workload)(x)
    assert np.allclose(out, 2 * x + 0.5, atol=0.01) and flags.tolist() == [1] * 4


def test_faults_are_contained_and_a_kernel_sees_no_token(farm, monkeypatch):
    source = """#include <stdlib.h>
    #include <string.h>
    #include <unistd.h>
    void f(float *out) {
        int private = !getenv("TUNEFARM_TOKEN") && !getenv("TUNEFARM_TRACKER");
        private &= 0 != strstr(getenv("HOME"), "tunefarm-run-");
        for (int i = 0; i < 4 + (way == 1); i++) out[i] = private;
        while (way == 2) sleep(1);
        if (way == 3) { char *volatile p = malloc(6L << 30); *p = 1; out[0] = *p; }
    }"""
    workload = tunefarm.custom_kernel(
        "f", source, parameters={"way": range(4)}, arguments=[{**OUT, "expected": np.ones(4)}]
    )
    job = farm.submit(workload, trials=4, run_timeout=2)
    job.wait()
    assert {one.config["way"]: one.outcome for one in job.trials()} == dict(
        enumerate(["ok", "wrong_result", "run_timeout", "crashed"])
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void f(float *out) {\n out[0] = missing; }", "compile_error: f:2:.*missing"),
        ("void g(float *out) {}", "implicit declaration"),
        ("void f(double *out) { *out = 1; }", "incompatible pointer"),
        ("void f(float *out) {}", "it wrote no output"),
        ("void f(float *out) { *(volatile int *)((long)out % 16) = 1; }", "aligned to 16 bytes.*alignment = 64"),
    ],
)
def test_a_default_that_fails_stops_the_job_at_once(farm, source, message):
    workload = tunefarm.custom_kernel("f", source, parameters={"way": range(50)}, arguments=[OUT])
    with pytest.raises(tunefarm.JobFailedError, match=message) as failure:
        farm.tune(workload)
    assert sum(failure.value.info.outcomes.values()) == 1 and farm.cache() == []


def test_source_needs_the_role_and_a_willing_agent(rig, tmp_path):
    workload, submitter = tunefarm.read_job(scale_job(tmp_path)), rig.connect_as("submitter")
    agent = rig.add_agent()
    until(agent.joined.is_set)
    for call in (submitter.submit, lambda one: submitter.load(one, allow_unverified=True)):
        with pytest.raises(tunefarm.AccessDeniedError, match="--role kernel-author"):
            call(workload)
    with pytest.raises(tunefarm.InputError, match="--allow-custom-kernels"):
        rig.connect_as("kernel-author").submit(workload)
    with pytest.raises(tunefarm.InputError, match="is for a CPU"):
        rig.farm.submit(workload, target="v100")


def test_imported_rows_guide_the_job_at_another_size_and_are_never_served(farm, tmp_path):
    path = scale_job(tmp_path, "[1, 2, 3]", "[1, 2, 4, 8, 16, 32]")
    cache = {str(step): {"STEP": step, "time": 1 + (step != 16)} for step in (1, 2, 4, 8, 16)}
    (tmp_path / "cache.json").write_text(json.dumps({"tune_params_keys": ["STEP"], "cache": cache}))
    words = ["import", tmp_path / "cache.json", "--job", path, "--target", "cpu"]
    until(farm.devices)
    (tmp_path / "bad.json").write_text('{"tune_params_keys": ["x"], "cache": {"1": {"x": 1, "time": 1}}}')
    assert "bad.json: the rows have no step" in run(*words, tmp_path / "bad.json", status=2).stderr
    assert [run_json(*words)["added"] for _ in range(2)] == [5, 0]
    assert run_json("query", path)["match"] == "predicted"
    job = run_json("tune", path, "--size", "n=128", "--trials", 2)["job"]
    exported = json.loads(run("trials", job, "--format", "kernel-tuner").stdout)
    assert (list(exported["cache"]), exported["problem_size"]) == (["1,0", "16,0"], [128])
    assert len(run_json("replay", *words[1:], "--trials", 3)["runs"][0]) == 3


def test_an_explanation_keeps_imported_trials_apart_from_the_farms_own(farm, tmp_path):
    path = scale_job(tmp_path, "[1, 2, 3]", str(list(range(1, 17))))
    cache = {str(step): {"STEP": step, "time": step} for step in range(1, 16)}
    cache["16"] = {"STEP": 16, "time": "CompilationFailedConfig"}
    (tmp_path / "cache.json").write_text(json.dumps({"tune_params_keys": ["STEP"], "cache": cache}))
    until(farm.devices)
    farm.tune(workload := tunefarm.read_job(path), trials=1)
    assert run_json("import", tmp_path / "cache.json", "--job", path, "--target", "cpu")["added"] == 16
    facts = farm.explain(workload)
    assert (facts.trials, list(facts.failures), list(facts.knobs)) == (1, [], [])


def test_a_job_ends_when_its_schedules_all_compile_to_one_kernel(farm, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_REPEATS", 5)
    source = "void f(float *out) { for (int i = 0; i < 4; i++) out[i] = i; }"
    workload = tunefarm.custom_kernel("f", source, parameters=dict.fromkeys("uvwxyz", range(10)), arguments=[OUT])
    result = farm.tune(workload, trials=20)
    assert result.outcomes == {"ok": 1} and "compiled to kernels that were measured already" in result.message


def test_nothing_that_an_old_default_approved_outlives_a_new_one_that_disagrees(farm):
    def listing(*ways):
        source = "void f(float *out) { volatile int own = way; for (int i = 0; i < 4; i++) out[i] = own == 1; }"
        return tunefarm.custom_kernel("f", source, parameters={"way": ways}, arguments=[OUT])

    assert farm.tune(listing(1, 0, 2)).outcomes == {"ok": 1, "wrong_result": 2}
    assert farm.query(listing(3, 1)).match != "exact" and farm.query(listing(0, 1, 2)).match != "exact"
    assert farm.tune(listing(0, 1, 2)).outcomes == {"ok": 2, "wrong_result": 1}
    best = farm.query(listing(2, 1, 0), exact=True).config["way"]
    assert best != 1 and farm.query(listing(1)).match != "exact"
    assert farm.query(listing(2.0, 1.0, 0.0)).match != "exact"


def test_a_default_must_write_all_of_an_out_even_if_its_values_look_like_poison(farm):
    def writing(count):
        source = f"void f(int *out) {{ for (int i = 0; i < {count}; i++) out[i] = -1 + (i == 0); }}"
        return tunefarm.custom_kernel("f", source, parameters={"way": [0]}, arguments=[OUT | {"dtype": "int32"}])

    assert farm.tune(writing(4)).best.verified
    with pytest.raises(tunefarm.JobFailedError, match="left 1 of 4 values of out unwritten"):
        farm.tune(writing(3))


def test_macros_stay_out_of_standard_headers_and_keep_their_lines(farm):
    source = """#include <algorithm>
    #include <random>
    void f(float *out) {
        static_assert(__LINE__ == 4);
        #pragma GCC unroll N // of them
        for (int i = 0; i < 4; i++) out[i] = std::max(N, i);
    }"""
    out = OUT | {"shape": [np.int64(4)], "expected": np.float32([2, 2, 2, 3])}
    workload = tunefarm.custom_kernel("f", source, language="c++", parameters={"N": np.array(2)}, arguments=[out])
    assert farm.tune(workload).outcomes == {"ok": 1}


def test_tune_says_why_some_schedules_failed(farm, tmp_path):
    path = scale_job(tmp_path, "[1, 2, 3]", "[1, 2]")
    (tmp_path / "scale.c").write_text("void scale(float *x, int n) { *(step == 1 ? x : (volatile float *)0) = n; }")
    said = run("tune", path, "--trials", 2).stderr
    assert "crashed with step=2 way=0: the kernel ended its process: segmentation fault" in said
    assert "put alignment = 64 in the job" in said


def test_infinities_alignment_and_sums_pass_through_a_farm(farm):
    source = "void f(float *out, float *x, float low) { out[way] = (low < -1e38) + (x[0] != x[0]) + (long)x % 64; }"
    x, low = {**OUT, "name": "x", "role": "in", "fill": np.nan}, {"name": "low", "value": np.float32("-inf")}
    out = OUT | {"fill": 0, "compare": "sum", "expected": np.float32([2, 0, 0, 0])}
    workload = tunefarm.custom_kernel("f", source, parameters={"way": [0, 1]}, arguments=[out, x, low], alignment=64)
    assert farm.tune(workload).outcomes == {"ok": 2}
    assert farm.load(workload)(np.ones(4, "f")).sum() == 1


def test_remeasuring_replaces_an_overrunning_kernel_that_an_earlier_agent_passed(rig):
    source = "void f(float *out, float *x) { for (int i = 0; i < count; i++) out[i] = 2 * x[i]; }"
    arguments = [OUT, OUT | {"name": "x", "role": "in"}]
    workload = tunefarm.custom_kernel("f", source, parameters={"count": [4, 5]}, arguments=arguments)
    cpu = find_cpu().taking_custom()
    earlier = rig.add_puppet(target=cpu.description.target, takes_custom=True)
    default = built(workload, cpu.description.target).binary.digest
    earlier.latency_us = lambda one, _: 100.0 if one.kernel.sha256 == default else 50.0
    earlier.serve()
    assert rig.farm.tune(workload).best.config == {"count": 5}
    rig.admin.manage_device("puppet", "drain")
    rig.add_agent(device=cpu)
    again = rig.farm.tune(workload, remeasure=True)
    assert "the cached kernel now fails (wrong_result: it wrote outside out)" in again.message
    assert rig.farm.query(workload, exact=True).config == {"count": 4}
