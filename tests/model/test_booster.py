from pathlib import Path

import numpy as np
import pytest

from tunefarm import TunefarmError
from tunefarm.model.booster import Booster
from tunefarm.model.speeds import relative_speeds


def step_model():
    """oldest_xgboost.ubj is this model, as saved by xgboost-cpu 2.1.1."""
    rows = [{"x": float(x), "kind=a": float(x % 2)} for x in range(40)]
    return Booster.fit(rows, np.arange(40) >= 20, np.ones(40), rounds=30, depth=1)


def assert_is_step(model):
    assert model.predict([{"x": 3}, {"x": 35}]) == pytest.approx([0, 1], abs=0.1)


def test_a_model_saved_by_the_oldest_supported_xgboost_loads():
    assert_is_step(Booster.from_bytes(Path(__file__).with_name("oldest_xgboost.ubj").read_bytes()))


def test_features_bind_by_name_after_saving():
    model = Booster.from_bytes(step_model().to_bytes())
    assert_is_step(model)
    assert model.predict([{"new": 7, "x": 35, "kind=a": 0}]) == model.predict([{"x": 35}])


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_what_is_no_model_is_refused(content):
    with pytest.raises(TunefarmError, match="cannot read"):
        Booster.from_bytes(content)


def test_labels_are_shares_of_the_best_speed_and_failures_are_zero():
    assert list(relative_speeds([20, None, 10])) == [0.5, 0, 1]
    assert list(relative_speeds([None])) == [0]
