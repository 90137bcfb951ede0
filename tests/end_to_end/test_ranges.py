"""A range on a real agent: its job, its verification, the cache, exports and the pool."""

import contextlib
import dataclasses
import json
import subprocess

import numpy as np
import pytest

import tunefarm
from tests.support.commands import run, run_json
from tests.support.einsums import assert_right
from tests.support.farms import TOKEN
from tests.support.programs import need, until
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.kernels.cpu.contraction.space import CpuContraction
from tunefarm.runtime.host import cpu_target
from tunefarm.search.pool import TemplateId
from tunefarm.search.variants import TableBuilder
from tunefarm.wire.channel import Channel
from tunefarm.wire.messages import write_workload
from tunefarm_api.v1.cache_pb2 import QueryRequest
from tunefarm_api.v1.cache_pb2_grpc import CacheStub
from tunefarm_tracker.store.queries import pool
from tunefarm_tracker.store.queries.hints import hints

LINEAR = tunefarm.matmul(range(1, 101), 48, 32, constant="b", epilogue="bias")
TEMPLATE = TemplateId(CpuContraction.template, CpuContraction.version)
PROGRAM = """
#include "tunefarm_kernels.h"
static float a[101 * 32], b[32 * 48], bias[48], out[101 * 48];
static _Alignas(64) char packed[UPPER_PACKED_BYTES], workspace[UPPER_WORKSPACE_BYTES + 1];
int main(void) {
    for (int i = 0; i < 101 * 32; i++) a[i] = 1, b[i % (32 * 48)] = 2;
    void *const both[] = {b, packed};
    SYMBOL_pack(both, 0);
    if (SYMBOL_call(a, packed, bias, out, 101, workspace) != TUNEFARM_OUT_OF_RANGE || out[0]) return 1;
    if (SYMBOL_call(a, packed, bias, out, 0, workspace) != TUNEFARM_OUT_OF_RANGE) return 2;
    if (SYMBOL_workspace_bytes((long[]){37}) > UPPER_WORKSPACE_BYTES) return 3;
    if (SYMBOL_workspace_bytes((long[]){101}) != -1) return 4;
    return SYMBOL_call(a, packed, bias, out, 37, workspace) || out[37 * 48 - 1] != 64 || out[37 * 48];
}
"""


def words(rows):
    return ["matmul", rows, 48, 32, "--constant", "b", "--epilogue", "bias"]


@pytest.fixture
def farm(named_rig):
    named_rig.add_agent().joined.wait(60)
    return named_rig.farm


def test_one_job_serves_every_size_in_its_range(farm, rig):
    job = run_json("tune", *words("1..100"), "--trials", 5)
    whole = job["best"]["range"]
    assert (job["outcomes"], job["best"]["match"], whole["table"][-1]["up_to"]) == ({"ok": 5}, "exact", [100])
    timed = {one["sizes"][0]: one for one in whole["timings"]}
    assert {1, 100} < timed.keys() and 77 not in timed and 1 <= len(whole["variants"]) <= 6

    untimed, seen = run_json("query", *words(77)), run_json("query", *words(100))
    assert (untimed["match"], untimed["verified"], untimed["latency_us"]) == ("range", True, None)
    assert untimed["config"] in whole["variants"] and untimed["workload"].startswith("matmul 77 ")
    assert (seen["match"], seen["latency_us"]) == ("range", timed[100]["latency_us"])
    assert [run_json("query", *words(rows))["match"] for rows in ("1..100", "5..50", 101)] == [
        "exact",
        "range",
        "predicted",
    ]
    run("query", *words(77), "--exact", status=3)
    assert "answered from the cache" in run("tune", *words("1..100")).stdout
    for rows in ("1..100", 77):
        assert all(text in run("explain", *words(rows)).stdout for text in ("NUM_ROWS", "GFLOP/S", "100: variant"))

    inputs = LINEAR.at([77]).make_inputs(np.random.default_rng(0))
    for workload in (LINEAR, LINEAR.at([77])):
        assert_right(LINEAR.at([77]), inputs, farm.load(workload)(*inputs))
    with pytest.raises(tunefarm.CacheMissError):
        farm.load(LINEAR.at([101]))

    older = QueryRequest(workload_json=write_workload(LINEAR.at([77])), with_kernel=True)
    with contextlib.closing(Channel(rig.address, TOKEN)) as channel:
        assert channel.call(CacheStub, "Query", older).schedule.match == "predicted"
    farm.tune(LINEAR.at([77]), trials=1)
    assert farm.query(LINEAR.at([77])).match == "exact"
    again = farm.tune(LINEAR, trials=2)
    assert again.outcomes == {"ok": 2} and again.best == farm.query(LINEAR) == farm.job(again.job).info().best


def test_an_export_takes_its_sizes_in_c_and_in_python(farm, tmp_path):
    farm.tune(LINEAR, trials=4)
    farm.tune(fixed := tunefarm.softmax(4, 8), trials=1)
    farm.export(fixed, tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 1
    run("export", *words(77), "-o", out := tmp_path / "out")
    manifest = json.loads((out / "manifest.json").read_text())
    (kernel,) = manifest["kernels"]
    assert (manifest["format"], kernel["arguments"][0]["shape"]) == (2, ["num_rows", 32])
    (out / "main.c").write_text(PROGRAM.replace("SYMBOL", kernel["symbol"]).replace("UPPER", kernel["symbol"].upper()))
    flags = (out / kernel["source"]).read_text().partition("Build with gcc or clang: ")[2].partition("\n")[0].split()
    for files in (["main.c", f"./{kernel['binary']}"], ["example.c", kernel["source"], *flags]):
        subprocess.run([need("cc"), "-Wall", "-Werror", "-Wno-unused-variable", *files], cwd=out, check=True)
        subprocess.run(["./a.out"], cwd=out, check=True)

    bundle, inputs = tunefarm.load(out), LINEAR.at([9]).make_inputs(np.random.default_rng(0))
    assert list(bundle) == [LINEAR] and LINEAR.at([101]) not in bundle
    assert bundle[LINEAR.at([9])].schedule.match == "range"
    for workload in (LINEAR, LINEAR.at([9])):
        assert_right(LINEAR.at([9]), inputs, bundle[workload](*inputs))
    for damage in (
        lambda own: own["table"][-1].update(up_to=[999]),
        lambda own: own["table"][0].update(variant=9),
        lambda own: own["variants"][0].update(workspace_bytes="exit()"),
        lambda own: own.pop("sizes"),
    ):
        damaged = json.loads(json.dumps(manifest))
        damage(damaged["kernels"][0]["range"])
        (out / "manifest.json").write_text(json.dumps(damaged))
        with pytest.raises(tunefarm.InputError, match="is damaged"):
            tunefarm.load(out)


def plant(monkeypatch, is_faulty):
    """A faulty variant leaves out its last row, but only where its tiles leave one row short of a whole one."""
    render, right = CpuContraction.render, "part_rows, num_rows);"

    def faulty(space, config):
        source, tile = render(space, config), config["tile_rows"]
        if not (space.workload.ranges and is_faulty(config)):
            return source
        assert right in source.text
        wrong = f"part_rows, num_rows - (num_rows % {tile} == {tile - 1}));"
        return dataclasses.replace(source, text=source.text.replace(right, wrong))

    monkeypatch.setattr(CpuContraction, "render", faulty)


def test_a_fault_at_one_remainder_fails_its_trial(farm, monkeypatch):
    sound = space_for(Problem(LINEAR, cpu_target())).default()
    plant(monkeypatch, lambda config: config != sound)
    job = farm.submit(LINEAR, trials=4)
    best, (default, *others) = job.wait().best, job.trials()
    assert [trial.outcome for trial in (default, *others)] == ["ok", *["wrong_result"] * 3]
    for trial in others:
        rows = int(trial.message.removeprefix("at num_rows=").partition(",")[0])
        assert rows % trial.config["tile_rows"] == trial.config["tile_rows"] - 1
    assert best.range.variants == (default.config,)


def test_one_that_trials_cannot_afford_to_look_for_is_caught_in_the_final_round(farm, monkeypatch):
    plant(monkeypatch, lambda _: True)
    workload = tunefarm.matmul(range(840, 1009), 48, 32, constant="b")  # Any usual tile divides both ends.
    job = farm.submit(workload, trials=1)
    with pytest.raises(tunefarm.JobFailedError, match=r"no finalist passed .*wrong_result: at num_rows=84\d"):
        job.wait()
    assert [trial.outcome for trial in job.trials()] == ["ok"] and farm.cache() == []


def test_a_variant_that_fails_only_past_the_timed_sizes_is_replaced(farm, monkeypatch):
    build, render, faulty = TableBuilder.build, CpuContraction.render, []

    def build_and_note(builder):
        variants, table = build(builder)
        faulty[:] = faulty or [variants[table[-1].variant]]
        return variants, table

    def render_with_fault(space, config):
        source, wrong = render(space, config), "part_rows, num_rows - (num_rows == 9000));"
        text = source.text.replace("part_rows, num_rows);", wrong) if config in faulty else source.text
        return dataclasses.replace(source, text=text)

    monkeypatch.setattr(TableBuilder, "build", build_and_note)
    monkeypatch.setattr(CpuContraction, "render", render_with_fault)
    job = farm.tune(tunefarm.matmul(range(1, 9001), 48, 32, constant="b"), trials=3)
    assert "at num_rows=9000" in job.message and faulty[0] not in job.best.range.variants


def test_a_limit_for_one_trial_does_not_cut_short_the_verification_of_the_whole_range(farm, rig, monkeypatch):
    fleet, limits_s = rig.tracker.context.fleet, {}
    add = fleet.scheduler.add

    def add_and_note(queue, work):
        limits_s[work.final] = queue.run_limit_s
        return add(queue, work)

    monkeypatch.setattr(fleet.scheduler, "add", add_and_note)
    best = farm.tune(tunefarm.softmax(range(1, 9), 8), trials=1, run_timeout=20).best
    assert limits_s[False] == 20 < limits_s[True]
    assert best.default_latency_us == best.latency_us  # Its only variant is the default.


def test_a_ranges_trials_and_those_of_fixed_sizes_share_the_pool(farm, rig):
    def read(function, *given):
        async def call():
            return await rig.tracker.context.database.read(function, *given)

        return rig.run(call())

    space = CpuContraction(LINEAR, cpu_target())
    fixed = farm.tune(LINEAR.at([60]), trials=6).best.config
    guidance = rig.run(rig.tracker.context.learner.guidance(Problem(LINEAR, cpu_target()), []))
    assert guidance.band_hints[-1][0] == fixed
    variants = farm.tune(LINEAR, trials=12).best.range.variants
    assert all(space.repair(one) == one for one in variants)
    samples = [one for raw in read(pool.sample, TEMPLATE) if raw.problem.workload.ranges for one in raw.parse()]
    assert len(samples) > 2 and all(len(one.trials) == 12 and not one.problem.workload.ranges for one in samples)
    assert read(hints, Problem(LINEAR.at([3]), cpu_target()), TEMPLATE)[0] in variants
    assert run_json("model", "train")["items"][0]["trials"] > 18


def test_an_older_agent_is_given_no_range(rig):
    old = rig.add_puppet(target=cpu_target(), takes_ranges=False)
    with pytest.raises(tunefarm.InputError, match="upgrade tunefarm on its host"):
        rig.farm.submit(LINEAR)
    old.serve()
    rig.add_agent().joined.wait(60)
    job = rig.farm.submit(tunefarm.softmax(range(1, 9), 8), trials=2)
    until(lambda: job.info().state == "done")
    assert old.seen == []


def test_a_range_that_the_device_cannot_hold_is_refused_at_once(farm):
    refused = run("tune", "matmul", "1..2000000000", 768, 768, status=2).stderr
    assert refused.count("\n") == 1 and "use a narrower range" in refused
