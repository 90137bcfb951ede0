"""What commit 9b7a6cb stored for templates that have been rewritten since, and whose knobs are now others."""

import contextlib
import html
import json
import re
import sqlite3
import subprocess
import sys

import pytest

import tunefarm
from tests.gpu.stand_in import ptx_store
from tests.released.workloads import CAUSAL, FUSED, PLAIN, REWRITTEN, V100
from tests.support.commands import run
from tests.support.farms import TOKEN, Rig
from tests.support.programs import until
from tests.support.scraping import fetch
from tunefarm.client.models import Models
from tunefarm.core.target import Problem
from tunefarm.formats.model_folder import read_bundle
from tunefarm.formats.recordings.writing import write_trials
from tunefarm.kernels.backends import TEMPLATES, space_for
from tunefarm.kernels.cuda.nvrtc import find_nvrtc
from tunefarm_tracker.learning.policy import Policy

each_workload = pytest.mark.parametrize("workload", REWRITTEN.values(), ids=REWRITTEN)


def sql(saved, statement, *values):
    with contextlib.closing(sqlite3.connect(saved / "state/tunefarm.db", isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def v100_of(rig):
    return next(target for target in rig.tracker.context.fleet.real_targets if target.name == V100)


def old_job(rig, workload):
    return next(job for job in reversed(rig.farm.jobs()) if (job.workload, job.target) == (str(workload), V100))


def assert_current(rig, workload, configs):
    space = space_for(Problem(workload, v100_of(rig)))
    assert configs and all(config == space.adapt(config) for config in configs)


def command(rig, monkeypatch, *words):
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    return run(*words, "--tracker", rig.address)


LOADED = """
import sys, numpy as np, tunefarm
from tests.gpu.stand_in.tensors import Tensor
from tests.released.workloads import WORKLOADS, assert_computes, with_packed

def on_the_gpu(inputs):
    out = Tensor(np.full(workload.arguments[-1].shape, np.nan, workload.arguments[-1].dtype))
    kernel(*with_packed(kernel, list(map(Tensor, inputs))), out=out)
    return out.array.copy()

for workload in WORKLOADS:
    assert_computes(kernel := tunefarm.load(sys.argv[1])[workload], on_the_gpu)
"""


def test_its_export_computes_on_a_gpu(saved, stand_in):
    """The stand-in runs PTX, so each saved cubin is given that of the source beside it."""
    for cubin in (saved / "export").glob("*.cubin"):
        ptx = find_nvrtc(70).compile(cubin.with_suffix(".cu").read_text(), 70).ptx
        ptx_store._path(cubin.read_bytes()).write_text(ptx)
    subprocess.run([sys.executable, "-c", LOADED, saved / "export"], check=True, timeout=300)


@each_workload
def test_an_entry_is_explained_from_its_own_trials_and_source(old_tracker, workload):
    facts = old_tracker.farm.explain(workload, target=V100, source=True)
    engine = "fma" if workload == PLAIN else "wmma"
    assert (facts.schedule.match, facts.schedule.config["engine"]) == ("exact", engine)
    assert f"engine is {engine}" in facts.words[0]
    assert ("wmma" in facts.source) == (engine == "wmma")
    assert facts.occupancy.registers and facts.trials >= 16
    assert "version 1 of" in facts.advice[0] and f"tunefarm tune {workload} --target v100 --trials" in facts.advice[0]


def test_an_entry_with_a_damaged_binary_is_rebuilt_from_its_source(saved, old_tracker, tmp_path):
    if sql(saved, "SELECT compiler FROM entries WHERE template = 'cuda.attention'")[0] != (str(find_nvrtc(70)),):
        pytest.skip("another NVRTC gives other bytes")
    sql(saved, "UPDATE artifacts SET content = x'00' WHERE digest IN (SELECT binary FROM entries)")
    with pytest.warns(match="rebuilt"):
        old_tracker.farm.export(CAUSAL, tmp_path / "again", target=V100)
    (cubin,) = (tmp_path / "again").glob("*.cubin")
    assert cubin.read_bytes() == (saved / "export" / cubin.name).read_bytes()


def test_a_neighbour_gets_a_prediction_and_not_the_old_knobs(old_tracker, tmp_path):
    for near in (
        tunefarm.bmm(2, 24, 48, 16),
        tunefarm.matmul(16, 48, 32, dtype="float16", epilogue="bias,gelu", constant="b"),
        tunefarm.attention(1, 1, 80, 64, causal=True, dtype="float16"),
    ):
        (guess,) = old_tracker.farm.export(near, tmp_path / "near", target=V100, allow_unverified=True)
        assert guess.match == "predicted"
        assert_current(old_tracker, near, [guess.config])
    assert old_tracker.farm.query(tunefarm.softmax(6, 220), target=V100).match == "nearest"


@each_workload
@pytest.mark.parametrize("beaten", [False, True], ids=["kept", "beaten"])
def test_a_new_job_keeps_the_entry_until_it_is_beaten(saved, old_tracker, workload, beaten):
    farm, puppet = old_tracker.farm, old_tracker.add_puppet(target=v100_of(old_tracker))
    old, binaries = farm.query(workload, target=V100), sql(saved, "SELECT binary FROM entries")
    puppet.latency_us = lambda one, _: 200.0 if beaten and (one.kernel.sha256,) in binaries else 100.0
    puppet.serve()
    assert farm.tune(workload, target=V100).best == old
    done = farm.tune(workload, target=V100, trials=2)
    assert_current(old_tracker, workload, [trial.config for trial in farm.job(done.job).trials()])
    assert (done.outcomes, done.best.config != old.config) == ({"ok": 2}, beaten)
    facts = farm.explain(workload, target=V100)
    assert (facts.schedule.config, "version 1 of" in str(facts.advice)) == (done.best.config, not beaten)


@pytest.mark.parametrize(
    ("workload", "budget"), [(PLAIN, {"trials": 2}), (FUSED, {"trials": 2}), (CAUSAL, {"trials": 2, "seconds": 300})]
)
def test_an_unfinished_job_starts_its_budget_again(saved, old_tracker, workload, budget):
    job, stored = old_job(old_tracker, workload).job, sql(saved, "SELECT count(*) FROM trials WHERE version = 1")
    old_tracker.stop()
    unfinish = "UPDATE jobs SET state = 'running', best = NULL, spent_s = 300, budget = ? WHERE id = ?"
    sql(saved, unfinish, json.dumps(budget), job)
    old_tracker.start()
    old_tracker.add_puppet(target=v100_of(old_tracker)).serve()
    until(old_tracker._answers)
    done, trials = old_tracker.farm.job(job).wait(), old_tracker.farm.job(job).trials()
    assert (done.state, done.outcomes) == ("done", {"ok": 2})
    assert "started again" in done.message
    assert_current(old_tracker, workload, [trial.config for trial in trials])
    assert sql(saved, "SELECT count(*) FROM trials WHERE version = 1") == stored


def test_old_trials_do_not_use_up_a_new_jobs_warm_start(old_tracker):
    puppet, near = old_tracker.add_puppet(target=v100_of(old_tracker)), tunefarm.bmm(2, 24, 40, 32)
    puppet.serve()
    tried = old_tracker.farm.job(old_tracker.farm.tune(near, target=V100, trials=3, seed=0).job).trials()
    space = space_for(Problem(PLAIN, v100_of(old_tracker)))
    hints = [config for trial in tried if (config := space.adapt(trial.config)) != space.default()]
    first = old_tracker.farm.job(old_tracker.farm.tune(PLAIN, target=V100, trials=2, seed=1).job).trials()
    assert any(trial.config in hints for trial in first)


def test_a_store_with_both_versions_trains_on_the_current_one_alone(old_tracker):
    old_tracker.add_puppet(target=v100_of(old_tracker)).serve()
    with Models(old_tracker.address, TOKEN) as models:
        old = models.find("cuda.contraction")
        with pytest.raises(tunefarm.TunefarmError, match="current version"):
            models.train(old.family)
        assert {one.family for one in models.train(None)}.isdisjoint(REWRITTEN)
        old_tracker.farm.tune(PLAIN, target=V100, trials=16)
        (new,) = models.train(old.family)
        assert (new.template_version, new.trials <= 16) == (TEMPLATES[old.family], True)
        assert models.evaluate(old).report.held_out is None
        models.roll_back(str(old.id))
        assert models.find(old.family).id == new.id
    assert "guides no job" not in fetch(f"{old_tracker.tracker.http}/model?family={old.family}", TOKEN)


def test_a_model_imports_lists_and_exports_with_a_warning(saved, rig, tmp_path, monkeypatch):
    bundle = saved / "bundles/cuda.tensor_contraction"
    for words in (("import", bundle), ("list",), ("show",), ("eval", bundle), ("export", "-o", tmp_path / "again")):
        done = command(rig, monkeypatch, "model", *words, "--json")
        assert json.loads(done.stdout) and done.stderr.count("guides no job") == 1, words
    assert read_bundle(tmp_path / "again").to_files() == read_bundle(bundle).to_files()


def test_a_model_under_training_takes_no_part_and_the_job_says_so(saved, caplog):
    policy = Policy.from_flags(saved / "bundles/cuda.attention", None, True, saved / "training.log")
    assert "guides no job" in caplog.text
    with contextlib.closing(Rig(saved / "state/tunefarm.db", policy=policy)) as rig:
        rig.add_puppet(target=v100_of(rig)).serve()
        assert "guides no job" in rig.farm.tune(CAUSAL, target=V100, trials=2).message


def test_the_pages_show_each_old_kernels_own_source(old_tracker):
    def page(path):
        return html.unescape(fetch(old_tracker.tracker.http + path, TOKEN))

    for template, workload in REWRITTEN.items():
        source = old_tracker.farm.explain(workload, target=V100, source=True).source
        job = page(f"/jobs/{old_job(old_tracker, workload).job}")
        assert source.strip() in job and source.strip() in page(re.search('href="(/cache/[^"]+)"', job)[1])
        assert "guides no job" in page(f"/model?family={template}")
    assert "guides no job" not in page("/model?family=cuda.rows")
    assert all(map(page, ("/", "/jobs", "/cache?q=cuda", f"/roofline?target={V100}", "/metrics")))


@each_workload
def test_a_job_whose_entry_has_gone_shows_no_source_of_another_version(saved, old_tracker, workload):
    sql(saved, "DELETE FROM entries")
    page = fetch(f"{old_tracker.tracker.http}/jobs/{old_job(old_tracker, workload).job}", TOKEN)
    assert "engine=" in page and "__global__" not in page


@pytest.mark.parametrize(("form", "suffix"), [("csv", "csv"), ("t4", "json"), ("kernel-tuner", "json")])
def test_old_trials_are_written_and_imported_as_a_recording(old_tracker, tmp_path, monkeypatch, form, suffix):
    job, path = old_job(old_tracker, CAUSAL), tmp_path / f"attention_v100.{suffix}"
    path.write_text(write_trials(form, job, old_tracker.farm.job(job.job).trials()))
    assert "wmma" in path.read_text()
    assert json.loads(command(old_tracker, monkeypatch, "import", path, "--json").stdout)["added"] == 16
