"""XGBoost, behind features that bind by name. No other module imports it."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import xgboost

from tunefarm.core.errors import TunefarmError
from tunefarm.core.workload import Array

Features = Mapping[str, float]

_SETTINGS = {
    "objective": "reg:squarederror",
    "base_score": 0.0,
    "eta": 0.15,
    "subsample": 0.8,
    "colsample_bytree": 0.7,
    "min_child_weight": 0.5,
    "max_bin": 64,
    "nthread": 1,
    "verbosity": 0,
}


class Booster:
    """Features that it was not trained on are ignored, and those that are absent count as 0."""

    def __init__(self, trees: xgboost.Booster) -> None:
        self._trees, self._names = trees, list(trees.feature_names or ())

    @classmethod
    def fit(
        cls, rows: Sequence[Features], labels: Array, weights: Array, *, rounds: int, depth: int, seed: int = 0
    ) -> Self:
        names = sorted({name for row in rows for name in row})
        data = xgboost.DMatrix(_matrix(rows, names), labels, weight=weights, feature_names=names, nthread=1)
        return cls(xgboost.train({**_SETTINGS, "max_depth": depth, "seed": seed}, data, rounds))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            if content:  # XGBoost aborts the process on an empty buffer.
                return cls(xgboost.Booster({"nthread": 1, "verbosity": 0}, model_file=bytearray(content)))
        except (xgboost.core.XGBoostError, UnicodeDecodeError):
            pass
        raise TunefarmError("XGBoost cannot read the stored cost model")

    def to_bytes(self) -> bytes:
        """XGBoost's own model format, which later versions read."""
        return bytes(self._trees.save_raw("ubj"))

    def predict(self, rows: Sequence[Features]) -> Array:
        return np.asarray(self._trees.inplace_predict(_matrix(rows, self._names), validate_features=False), np.float64)


def _matrix(rows: Sequence[Features], names: Sequence[str]) -> Array:
    return np.array([[row.get(name, 0.0) for name in names] for row in rows], np.float32)
