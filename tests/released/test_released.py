"""What commit 9b7a6cb made still works: its state folder, its export and its model bundles. make.py saved them."""

import json
import platform

import pytest

import tunefarm
from tests.released.workloads import CPU, REWRITTEN, V100, WORKLOADS, assert_computes
from tests.support.farms import TOKEN
from tunefarm.client.models import Models
from tunefarm.core.trial import DEVICE_FEATURE, drift_corrected, relative_speeds
from tunefarm.formats.model_folder import read_bundle
from tunefarm.kernels.backends import space_for
from tunefarm.model.quality import ranking_quality
from tunefarm.model.shared import SharedModel
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.store.queries import pool

UNCHANGED = ["cpu.contraction", "cpu.attention", "cpu.rows", "cuda.rows"]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the saved kernels are for AVX2")


def listed(export):
    kernels = json.loads((export / "manifest.json").read_text())["kernels"]
    return {kernel["binary"]: kernel for kernel in kernels}


def test_its_state_folder_gives_exact_hits_and_exports_the_same_kernels(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_HOME", str(saved / "state"))
    with tunefarm.connect() as farm:
        for workload in WORKLOADS:
            for target in (CPU, V100):
                hit = farm.query(workload, target=target)
                assert (hit.match, hit.verified, hit.target) == ("exact", True, target), workload
                farm.export(workload, tmp_path / "again", target=target)
    old, new = listed(saved / "export"), listed(tmp_path / "again")
    assert new.keys() == old.keys()
    for name, kernel in old.items():
        for field in ("workload", "sha256", "symbol", "arguments", "workspace_bytes", "requires", "steps"):
            assert new[name].get(field) == kernel.get(field), (name, field)
        for file in (kernel["source"], kernel["binary"]):
            assert (tmp_path / "again" / file).read_bytes() == (saved / "export" / file).read_bytes()


@on_x86
def test_its_export_loads_and_computes(saved):
    bundle = tunefarm.load(saved / "export")
    assert len(bundle) == len(WORKLOADS)
    for workload in WORKLOADS:
        schedule = bundle[workload].schedule
        assert (schedule.match, schedule.verified, schedule.target) == ("exact", True, CPU)
        assert_computes(bundle[workload])


@on_x86
def test_its_export_takes_a_new_kernel_and_keeps_the_old(saved, old_tracker):
    export, added = saved / "export", tunefarm.softmax(5, 77)
    before = listed(export)
    old_tracker.farm.export(added, export, target=CPU, allow_unverified=True)
    after, header = listed(export), (export / "tunefarm_kernels.h").read_text()
    assert len(after) == len(before) + 1
    assert {name: after[name] for name in before} == before
    assert all(kernel["symbol"] in header for kernel in after.values())
    for workload in (added, *WORKLOADS):
        assert_computes(tunefarm.load(export)[workload])


@pytest.mark.parametrize("template", UNCHANGED)
def test_its_model_finds_every_feature_and_still_ranks_its_trials(saved, old_tracker, template):
    """A feature that is no longer given would count as 0, in silence."""
    bundle = read_bundle(saved / "bundles" / template)
    model, given, rankings = SharedModel.from_bundle(bundle), set(), []

    async def samples():
        return await old_tracker.tracker.context.database.read(
            pool.sample, TemplateId(template, bundle.template_version)
        )

    for sample in (one for raw in old_tracker.run(samples()) for one in raw.parse()):
        space, device = space_for(sample.problem), sample.problem.target.name
        trials = drift_corrected([trial.observation for trial in sample.trials])
        features = [space.features(trial.config, trial.resources) for trial in trials]
        given.update([DEVICE_FEATURE + device], *features)
        rankings.append((model.predict(features, device).speed, relative_speeds([one.latency_us for one in trials])))
    assert {tensor.name for tensor in bundle.inputs} - given == set()
    assert ranking_quality(rankings).pairs_in_order > 0.7


def test_its_models_are_promoted_in_a_new_farm(saved, rig):
    templates = [*UNCHANGED, *REWRITTEN]
    with Models(rig.address, TOKEN) as models:
        for template in templates:
            models.adopt(read_bundle(saved / "bundles" / template), force=False)
        assert {one.family: one.state for one in models.all()} == dict.fromkeys(templates, "promoted")


def test_its_stored_models_predict_for_a_new_workload_unless_their_template_was_rewritten(old_tracker):
    for target in (CPU, V100):
        for workload in (tunefarm.bmm(3, 500, 300, 700), tunefarm.softmax(900, 5000)):
            assert old_tracker.farm.query(workload, target=target).match == "predicted"
    loaded = old_tracker.tracker.context.learner._promoted
    assert {template.name for template, model in loaded.items() if model} == {
        "cpu.contraction",
        "cpu.rows",
        "cuda.rows",
    }
