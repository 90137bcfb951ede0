"""What commit 9b7a6cb made still works: its state folder, its export and its model bundles. make.py saved them."""

import contextlib
import json
import platform
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tunefarm
from tests.support.einsums import assert_right
from tests.support.farms import TOKEN, Rig
from tests.support.transformers import assert_as_pytorch
from tunefarm.client.models import Models
from tunefarm.core.trial import DEVICE_FEATURE, drift_corrected, relative_speeds
from tunefarm.formats.model_folder import read_bundle
from tunefarm.kernels.backends import space_for
from tunefarm.model.quality import ranking_quality
from tunefarm.model.shared import SharedModel
from tunefarm.search.pool import TemplateId
from tunefarm_tracker.store import pool

CPU, V100 = "intel-6-85-avx2-c37292", "v100-sxm2-16gb-sm70-dbe624"
PLAIN = tunefarm.bmm(2, 24, 40, 16)
FUSED = tunefarm.matmul(16, 40, 32, dtype="float16", epilogue="bias,gelu", constant="b")
WORKLOADS = [
    PLAIN,
    FUSED,
    tunefarm.attention(1, 2, 24, 16, mask=True),
    tunefarm.attention(1, 1, 72, 64, causal=True, dtype="float16"),
    tunefarm.softmax(6, 200),
    tunefarm.layernorm(6, 200),
]
TEMPLATES = [
    *("cpu.contraction", "cpu.attention", "cpu.rows"),
    *("cuda.contraction", "cuda.tensor_contraction", "cuda.attention", "cuda.rows"),
]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the saved kernels are for AVX2")


@pytest.fixture
def saved(tmp_path):
    with tarfile.open(Path(__file__).with_name("9b7a6cb.tar.xz")) as archive:
        archive.extractall(tmp_path / "saved", filter="data")
    return tmp_path / "saved"


@pytest.fixture
def old_tracker(saved):
    with contextlib.closing(Rig(saved / "state/tunefarm.db")) as rig:
        yield rig


def listed(export):
    kernels = json.loads((export / "manifest.json").read_text())["kernels"]
    return {kernel["binary"]: kernel for kernel in kernels}


def assert_computes(kernel):
    workload, rng = kernel.workload, np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, one.shape).astype(one.dtype) for one in workload.arguments[:-1]]
    if workload == FUSED:
        assert_right(workload, inputs, kernel(inputs[0], kernel.pack(inputs[1]), inputs[2]))
    elif workload == PLAIN:
        assert_right(workload, inputs, kernel(*inputs))
    else:
        assert_as_pytorch(workload, inputs, kernel(*inputs))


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


@pytest.mark.parametrize("template", TEMPLATES)
def test_its_model_finds_every_feature_and_still_ranks_its_trials(saved, old_tracker, template):
    """A feature that is no longer given would count as 0, in silence."""
    bundle = read_bundle(saved / "bundles" / template)
    model, given, rankings = SharedModel.from_bundle(bundle), set(), []

    async def samples():
        return await old_tracker.tracker.context.database.read(
            pool.sample, TemplateId(template, bundle.template_version)
        )

    for sample in (raw.parse() for raw in old_tracker.run(samples())):
        space, device = space_for(sample.problem), sample.problem.target.name
        trials = drift_corrected([trial.observation for trial in sample.trials])
        features = [space.features(trial.config, trial.resources) for trial in trials]
        given.update([DEVICE_FEATURE + device], *features)
        rankings.append((model.predict(features, device).speed, relative_speeds([one.latency_us for one in trials])))
    assert {tensor.name for tensor in bundle.inputs} - given == set()
    assert ranking_quality(rankings).pairs_in_order > 0.7


def test_its_models_are_promoted_in_a_new_farm(saved, rig):
    with Models(rig.address, TOKEN) as models:
        for template in TEMPLATES:
            models.adopt(read_bundle(saved / "bundles" / template), force=False)
        assert {one.family: one.state for one in models.all()} == dict.fromkeys(TEMPLATES, "promoted")


def test_its_stored_models_predict_for_a_new_workload(old_tracker):
    for target in (CPU, V100):
        assert old_tracker.farm.query(tunefarm.bmm(3, 500, 300, 700), target=target).match == "predicted"
    loaded = old_tracker.tracker.context.learner._promoted
    assert {template.name for template, model in loaded.items() if model} == {"cpu.contraction", "cuda.contraction"}
