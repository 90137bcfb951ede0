from pathlib import Path

import numpy as np
import pytest

from tunefarm import TunefarmError
from tunefarm.core.trial import relative_speeds
from tunefarm.model.booster import Booster, matrix


def step_model():
    """oldest_xgboost.ubj is such a model, as saved by xgboost-cpu 2.1.1."""
    rows, names = [{"x": float(x), "kind=<[a]%3C": float(x % 2)} for x in range(40)], ["kind=<[a]%3C", "x"]
    return Booster.fit(
        matrix(rows, names), names, np.arange(40)[:, None] >= 20, np.ones_like, rounds=30, depth=1, rate=0.15
    )


def assert_is_step(model):
    assert model.predict(matrix([{"x": 3, "new": 7}, {"x": 35}], model.names))[:, 0] == pytest.approx([0, 1], abs=0.1)


def test_a_model_saved_by_the_oldest_supported_xgboost_loads():
    assert_is_step(Booster.from_bytes(Path(__file__).with_name("oldest_xgboost.ubj").read_bytes()))


def test_features_bind_by_name_after_saving():
    model = Booster.from_bytes(step_model().to_bytes())
    assert_is_step(model)
    assert model.names == ["kind=<[a]%3C", "x"]


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_what_is_no_model_is_refused(content):
    with pytest.raises(TunefarmError, match="cannot read"):
        Booster.from_bytes(content)


def test_labels_are_shares_of_the_best_speed_and_failures_are_zero():
    assert list(relative_speeds([20, None, 10])) == [0.5, 0, 1]
    assert list(relative_speeds([None])) == [0]
