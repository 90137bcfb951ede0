import contextlib
import json
import math
import sqlite3
import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest

import tunefarm
from tests.support.farms import TOKEN, Rig
from tests.support.programs import until
from tests.support.recordings import backwards, made_up, score, write_recording
from tests.support.training_logs import read_log
from tunefarm.client.models import Models
from tunefarm.core.recording import Recorded
from tunefarm.formats.model_folder import write_bundle
from tunefarm.formats.recordings.reading import read_recording
from tunefarm.search import pool
from tunefarm.search.pool import TemplateId
from tunefarm.search.replay import Replay, sample_recordings
from tunefarm.search.training import TrainingSet
from tunefarm_agent.devices import replay_device
from tunefarm_agent.replay import Replayed
from tunefarm_tracker.learning.policy import Policy
from tunefarm_tracker.store.queries import pool as stored_pool
from tunefarm_tracker.workers import tasks

STENCIL, TEMPLATE = Recorded("stencil"), "recording.stencil"


@pytest.fixture
def models(rig):
    with Models(rig.address, TOKEN) as models:
        yield models


def settle(rig):
    until(lambda: not rig.tracker.busy)


def pooled(rig, models, *recordings):
    models.import_trials(recordings)
    settle(rig)


def serve(rig, recording, **options):
    rig.add_agent(device=replay_device(Replayed(recording, **options))).joined.wait(30)
    return recording


def rows_of(rig, recording, result):
    return [recording.find(trial.config) for trial in rig.farm.job(result.job).trials()]


def bundle_of(*recordings):
    return TrainingSet(sample_recordings(recordings)).train().to_bundle(TEMPLATE, 1)


@pytest.mark.parametrize("devices", [(), (1, 2)])
def test_a_job_on_a_replay_device_takes_the_course_that_a_replay_takes(rig, models, tmp_path, devices):
    others = [made_up(tmp_path, device) for device in devices]
    pooled(rig, models, *others)
    rig.workers.count = 1
    recording = serve(rig, made_up(tmp_path))
    result = rig.farm.tune(STENCIL, trials=14, seed=5)
    rows = rows_of(rig, recording, result)
    assert rows == Replay(recording, others).run(14, 5)
    assert {trial.origin for trial in rig.farm.job(result.job).trials()} == {"replayed"}
    best = rig.farm.query(STENCIL, exact=True)
    assert (best.origin, best.verified, best.gflops) == ("replayed", False, None)
    assert best.latency_us == min(row.result.latency_us or math.inf for row in rows)


def test_a_job_with_no_budget_stops_by_itself(rig, tmp_path):
    recording = serve(rig, made_up(tmp_path))
    result = rig.farm.tune(STENCIL, seed=0)
    assert "had plateaued" in result.message
    assert sum(result.outcomes.values()) < 128
    assert score(recording, rows_of(rig, recording, result)) > 0.97


def test_a_replay_device_takes_its_delay_and_adds_its_noise(rig, tmp_path):
    recording = serve(rig, made_up(tmp_path), delay_s=0.05, noise=0.1)
    result = rig.farm.tune(STENCIL, trials=20, seed=0)
    timed = [trial for trial in rig.farm.job(result.job).trials() if trial.latency_us]
    errors = [math.log(trial.latency_us / recording.find(trial.config).result.latency_us) for trial in timed]
    assert 0.02 < np.std(errors) < 0.3
    assert rig.farm.tune(STENCIL, trials=2, run_timeout=0.01).outcomes == {"run_timeout": 2}


def test_imported_rows_guide_but_are_never_exact_and_never_change_a_real_devices_answers(rig, models, tmp_path):
    recording = made_up(tmp_path)
    assert [models.import_trials([recording])[0] for _ in range(2)] == [len(recording.rows), 0]
    settle(rig)
    guess = rig.farm.query(STENCIL)
    assert (guess.match, guess.verified, guess.latency_us) == ("predicted", False, None)
    assert score(recording, [recording.find(guess.config)]) > 0.95
    with pytest.raises(tunefarm.CacheMissError):
        rig.farm.query(STENCIL, exact=True)
    with pytest.raises(tunefarm.InputError, match="no code to load"):
        rig.farm.load(STENCIL, allow_unverified=True)
    assert rig.farm.cache() == []
    serve(rig, recording), rig.add_puppet().serve()
    assert rig.farm.tune(tunefarm.matmul(8, 8, 8), trials=1).best.origin == "measured"
    assert rig.farm.tune(STENCIL, trials=3).outcomes == {"ok": 3}


def test_a_job_waits_for_a_device_that_has_its_own_kernel(rig, tmp_path):
    serve(rig, made_up(tmp_path, kernel="other"))
    job = rig.farm.submit(STENCIL, target="recording:GPU0", trials=2)
    assert "--device replay:FILE" in job.info().message
    serve(rig, made_up(tmp_path))
    assert sum(job.wait().outcomes.values()) == 2


def test_the_store_gives_a_bounded_sample_and_the_one_that_a_replay_uses(rig, models, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MAX_TRIALS", 200)
    recordings = [made_up(tmp_path, device) for device in (1, 2)]
    pooled(rig, models, *recordings)

    async def read():
        return await rig.tracker.context.database.read(stored_pool.sample, TemplateId(TEMPLATE, 1))

    stored, replayed = (
        [(one.problem.key, [(trial.digest, trial.observation) for trial in one.trials]) for one in samples]
        for samples in ([one for raw in rig.run(read()) for one in raw.parse()], sample_recordings(recordings))
    )
    assert stored == replayed
    assert [len(trials) for _, trials in stored] == [100, 100]
    assert 150 < models.find(None).trials < 200


def test_a_batch_is_scored_before_it_is_learned_from(rig, models, tmp_path):
    pooled(rig, models, made_up(tmp_path, 1))
    pooled(rig, models, contrary := made_up(tmp_path, 2, time_ms=backwards))
    new, old = models.all()
    assert (new.state, old.state) == ("promoted", "retired")
    assert new.report.batch.trials == len(contrary.rows)
    assert new.report.batch.pairs_in_order < 0.3 < 0.8 < new.report.held_out.pairs_in_order
    assert models.evaluate(old).report.held_out == new.report.incumbent


def test_a_model_that_ranks_worse_is_not_promoted_unless_forced_and_can_be_rolled_back(rig, models, tmp_path):
    recording = made_up(tmp_path, 1)
    pooled(rig, models, recording)
    good, bad = models.find(TEMPLATE), bundle_of(made_up(tmp_path, 2, time_ms=backwards))

    def guess():
        return score(recording, [recording.find(rig.farm.query(STENCIL).config)])

    assert (models.evaluate(bad).state, len(models.all())) == ("unstored", 1)
    assert (models.adopt(bad, force=False).state, models.find(None), guess() > 0.95) == ("rejected", good, True)
    assert (models.adopt(bad, force=True).state, guess() < 0.5) == ("promoted", True)
    assert models.bundle(models.find(None)) == bad
    assert (models.roll_back(None), guess() > 0.95) == (good, True)
    rig.restart()
    assert [one.state for one in models.all()] == ["withdrawn", "rejected", "promoted"]
    assert guess() > 0.95
    with pytest.raises(tunefarm.TunefarmError, match="no earlier model"):
        models.roll_back(TEMPLATE)


def test_a_trained_model_that_ranks_worse_is_rejected_and_the_history_is_bounded(rig, models, tmp_path, monkeypatch):
    pooled(rig, models, made_up(tmp_path, 1))
    good, bad = models.find(None), TrainingSet(sample_recordings([made_up(tmp_path, 2, time_ms=backwards)])).train()
    monkeypatch.setattr(TrainingSet, "train", lambda _: bad)
    assert [models.train(None)[0].state for _ in range(5)] == ["rejected"] * 5
    assert (models.find(None), len(models.all())) == (good, 4)


def test_training_holds_up_no_job_and_no_query(rig, models, tmp_path, monkeypatch):
    go_on, train = threading.Event(), tasks.train
    monkeypatch.setattr(tasks, "train", lambda *args: go_on.wait(60) and train(*args))
    models.import_trials([made_up(tmp_path, 1)])
    recording = serve(rig, made_up(tmp_path))
    assert rig.farm.query(STENCIL).match == "predicted"
    assert score(recording, rows_of(rig, recording, rig.farm.tune(STENCIL, trials=2))) > 0.95
    assert models.all() == []
    go_on.set()
    until(models.all)


def test_jobs_on_built_in_kernels_train_a_model_and_a_damaged_one_is_passed_over(rig, models):
    rig.add_puppet().serve()
    for rows in (40, 50):
        rig.farm.tune(tunefarm.matmul(rows, 64, 32), trials=9)
    settle(rig)
    assert [(one.family, one.state) for one in models.all()] == [("cpu.contraction", "promoted")]
    with contextlib.closing(sqlite3.connect(rig.database, timeout=30)) as connection, connection:
        connection.execute(
            "UPDATE artifacts SET content = substr(content, 1, 99) WHERE digest IN (SELECT artifact FROM models)"
        )
    rig.restart()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [rig.farm.query(tunefarm.matmul(900, 900, 900)).match for _ in range(2)] == ["predicted"] * 2
    assert ["model is damaged" in str(warning.message) for warning in caught] == [True]
    assert models.train(None)[0].state == "promoted"


def logged_job(tmp_path, **flags):
    """Six trials, on a farm whose own pool is right."""
    flags = {"folder": None, "output_spec": None, "inference": True, "log": tmp_path / "log"} | flags
    with (
        contextlib.closing(Rig(tmp_path / "farm.db", policy=Policy.from_flags(**flags))) as rig,
        Models(rig.address, TOKEN) as models,
    ):
        pooled(rig, models, made_up(tmp_path, 1))
        serve(rig, made_up(tmp_path))
        result = rig.farm.tune(STENCIL, trials=6, seed=0)
        trials = rig.farm.job(result.job).trials()
    return result.job, trials


def test_the_training_log_has_features_outputs_both_scores_and_the_result(tmp_path):
    job, trials = logged_job(tmp_path)
    ((context, rows),) = read_log(tmp_path / "log").items()
    assert (context, list(rows[0])[-5:]) == (job, ["failure", "model_used", "analytic_score", "speed", "calls_per_s"])
    for trial, row in zip(trials, rows, strict=True):
        assert (row["knob:block_x"], row[f"knob:way={trial.config['way']}"], row["model_used"]) == (
            trial.config["block_x"],
            1,
            1,
        )
        assert row["calls_per_s"] == pytest.approx(1e6 / trial.latency_us)
        assert (row["analytic_score"], row["speed"]) == (
            row["estimate"],
            pytest.approx(1000 / trial.latency_us, abs=0.15),
        )
    again, _ = logged_job(tmp_path)
    assert list(read_log(tmp_path / "log")) == [job, again]


def test_with_no_inference_the_analytic_policy_decides_and_another_header_gets_another_file(tmp_path):
    (tmp_path / "log").write_text("something else\n")
    logged_job(tmp_path, inference=False)
    (rows,) = read_log(tmp_path / "log.1").values()
    assert {(row["model_used"], "failure" in row) for row in rows} == {(0, False)}
    assert all(row["speed"] == row["analytic_score"] > 0.9 for row in rows)
    assert (tmp_path / "log").read_text() == "something else\n"


def test_a_model_under_training_decides_and_the_override_names_what_is_logged(tmp_path):
    write_bundle(bundle_of(read_recording(write_recording(tmp_path, 2, time_ms=backwards))), tmp_path / "bundle")
    spec = json.loads((tmp_path / "bundle/output_spec.json").read_text())
    spec[0]["logging_name"], spec[1]["logging_name"], spec[1]["tensor_spec"]["type"] = "choice", "risk", "double"
    (tmp_path / "override.json").write_text(json.dumps(spec))
    _, trials = logged_job(tmp_path, folder=tmp_path / "bundle", output_spec=tmp_path / "override.json")
    (rows,) = read_log(tmp_path / "log").values()
    inputs = [entry["name"] for entry in json.loads((tmp_path / "bundle/input_spec.json").read_text())]
    assert list(rows[0])[: len(inputs)] == inputs
    assert list(rows[0])[-5:-1] == ["risk", "model_used", "analytic_score", "choice"]
    assert all(row["choice"] < 0.5 for row in rows[:2]), "the pool's best come first, and this model dislikes them"
    assert max(trial.latency_us or math.inf for trial in trials) > 3000


def test_knobs_may_have_any_name(rig, models, tmp_path):
    path = write_recording(tmp_path)
    path.write_text(path.read_text().replace("block_x,block_y,tile,way", "speed,estimate,model_used,device", 1))
    pooled(rig, models, recording := read_recording(path))
    assert score(recording, [recording.find(rig.farm.query(STENCIL).config)]) > 0.9


def test_a_model_that_no_job_would_use_is_refused_and_training_on_nothing_new_adds_none(rig, models, tmp_path):
    pooled(rig, models, recording := made_up(tmp_path))
    bundle = bundle_of(recording)
    for wrong, message in (
        (replace(bundle, template="recordng.a"), "no template"),
        (replace(bundle, template_version=7), "version 7"),
    ):
        write_bundle(wrong, folder := tmp_path / message)
        with pytest.raises(tunefarm.InputError, match=message):
            models.adopt(wrong, force=True)
        with pytest.raises(tunefarm.InputError, match=message):
            Policy.from_flags(folder, None, True, None)
    assert models.train(None) == models.all()
