import json

import numpy as np
import pytest
import xgboost

from tunefarm import InputError
from tunefarm.core.reports import ModelReport, Quality
from tunefarm.formats.model_folder import read_bundle, write_bundle
from tunefarm.model.quality import deserves_promotion, ranking_quality
from tunefarm.model.shared import Examples, SharedModel

ROWS = [{"x": x, "y": x % 3} for x in range(1, 60)] * 30
SPEEDS = np.array([0 if row["y"] == 2 else row["x"] / 59 for row in ROWS])
MODEL = SharedModel.train([Examples("a", ROWS, SPEEDS)])


@pytest.fixture
def folder(tmp_path):
    write_bundle(MODEL.to_bundle("family", 1), tmp_path / "bundle")
    return tmp_path / "bundle"


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def load(folder):
    return SharedModel.from_bundle(read_bundle(folder))


def test_it_learns_speed_and_failure_and_says_which_features_matter():
    prediction = MODEL.predict(ROWS, "a")
    assert prediction.speed == pytest.approx(SPEEDS, abs=0.15)
    assert list(prediction.failure > 0.5) == list(SPEEDS == 0)
    assert list(MODEL.top_features(9)) == ["y", "x"]


def test_a_known_device_gets_its_own_forecast_and_a_new_one_the_mean():
    model = SharedModel.train([Examples("a", ROWS, SPEEDS), Examples("b", ROWS, SPEEDS / 2)])
    speeds = [model.predict([{"x": 57, "y": 0}], device).speed[0] for device in "abc"]
    assert speeds == pytest.approx([0.97, 0.48, 0.72], abs=0.1)


def test_features_bind_by_name_whatever_the_order_of_the_spec_or_the_features_of_the_code(folder):
    edit(folder / "input_spec.json", list.reverse)
    edit(folder / "input_spec.json", lambda spec: spec[0].update(type="int64"))
    newer = [{"added": 5, **row} for row in ROWS]
    assert list(load(folder).predict(newer, "a").speed) == list(MODEL.predict(ROWS, "a").speed)
    assert load(folder).predict([{"x": 57}], "a").speed == MODEL.predict([{"x": 57, "y": 0}], "a").speed


def test_a_model_trained_elsewhere_takes_its_names_from_the_spec(folder):
    inputs = np.array([[1, row["x"], row["y"]] for row in ROWS])
    (folder / "model.ubj").unlink()
    xgboost.train({}, xgboost.DMatrix(inputs, SPEEDS), 30).save_model(folder / "model.json")
    with pytest.raises(InputError, match=r"entry 2 \('failure'\): this model has no output failure"):
        load(folder)
    edit(folder / "output_spec.json", list.pop)
    assert load(folder).predict(ROWS, "a").speed == pytest.approx(SPEEDS, abs=0.05)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("input_spec", lambda spec: spec[1].pop("port"), r"input_spec.json, entry 2 \('x'\): it has no port"),
        ("input_spec", lambda spec: spec[1].update(type="half"), r"entry 2 \('x'\): unknown type 'half'"),
        ("input_spec", lambda spec: spec[1].update(shape=[2]), r"entry 2 \('x'\): its shape is \[2\]"),
        ("input_spec", lambda spec: spec[1].update(name="z"), r"entry 2 \('z'\): the model has no such input"),
        ("input_spec", lambda spec: spec.append(spec[1]), r"entry 4 \('x'\): that name is taken"),
        ("input_spec", lambda spec: spec.append(7), r"entry 4: it has no name"),
        ("input_spec", lambda spec: spec.pop(1), "lacks the model's input 'x'"),
        ("output_spec", list.clear, "output_spec.json is not an array of one or more"),
        ("output_spec", list.reverse, r"entry 1 \('failure'\): the first entry is the decision"),
        ("output_spec", lambda spec: spec[1].pop("tensor_spec"), r"entry 2 \('failure'\): it has no tensor_spec"),
        ("output_spec", lambda spec: spec[1]["tensor_spec"].update(name="heat"), "entry 2 .* no output 'heat'"),
        ("output_spec", lambda spec: spec[1]["tensor_spec"].update(type="int8_t"), "entry 2 .* cannot be int8_t"),
        ("output_spec", lambda spec: spec[1].update(logging_name="x"), r"entry 2 \('x'\): an input has that name"),
        ("bundle", lambda about: about.update(format=2), "upgrade"),
        ("bundle", lambda about: about.pop("family"), "does not say what the model is for"),
    ],
)
def test_a_bad_spec_is_refused_naming_the_entry(folder, file, change, message):
    edit(folder / f"{file}.json", change)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize("file", ["model.ubj", "input_spec.json", "output_spec.json", "bundle.json"])
def test_a_cut_off_or_missing_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:40])
    with pytest.raises(InputError, match=file):
        load(folder)
    (folder / file).unlink()
    with pytest.raises(InputError, match=f"{file} is missing"):
        load(folder)


def test_an_export_fills_an_empty_folder_and_leaves_any_other_alone(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    write_bundle(read_bundle(folder), tmp_path / "empty")
    assert read_bundle(tmp_path / "empty") == read_bundle(folder)
    with pytest.raises(InputError, match="not empty"):
        write_bundle(read_bundle(folder), folder)


def test_ranking_quality_counts_pairs_that_differ_and_ties_as_half():
    speeds = np.array([1, 0.995, 0.5, 0])
    assert ranking_quality([(np.array([2, 3, 1, 0]), speeds)]) == Quality(4, 1, 0.995)
    assert ranking_quality([(-speeds, speeds)]) == Quality(4, 0, 0)
    assert ranking_quality([(np.ones(4), speeds)]).pairs_in_order == 0.5
    assert ranking_quality([(speeds, np.ones(4))]) is None


@pytest.mark.parametrize(
    ("ours", "incumbent", "analytic", "promoted"),
    [
        (0.8, 0.8, 0.9, True),
        (0.79, 0.8, 0.5, False),
        (0.7, None, 0.6, True),
        (0.5, None, 0.6, False),
        (None, None, None, True),
    ],
)
def test_a_model_is_promoted_only_if_it_ranks_no_worse(ours, incumbent, analytic, promoted):
    held_out, incumbent, analytic = (pairs and Quality(9, pairs, 1) for pairs in (ours, incumbent, analytic))
    report = ModelReport(held_out=held_out, incumbent=incumbent, analytic=analytic, batch=None, features={})
    assert deserves_promotion(report) == promoted
