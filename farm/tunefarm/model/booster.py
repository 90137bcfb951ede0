"""XGBoost, behind features that bind by name. No other module imports it."""

import contextlib
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Array


@contextlib.contextmanager
def _without(package: str) -> Iterator[None]:
    """Makes a package that is not loaded yet seem absent."""
    hidden = sys.modules.setdefault(package, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules[package]


# Where scikit-learn is installed, XGBoost would load it for wrappers that are not used here: over a second a process.
with _without("sklearn"):
    import xgboost

Features = Mapping[str, float]

_SETTINGS = {
    "objective": "reg:squarederror",
    "base_score": 0.7,
    "subsample": 0.8,
    "colsample_bytree": 0.7,
    "min_child_weight": 2,
    "lambda": 5,
    "max_bin": 64,
    "nthread": 1,
    "verbosity": 0,
}
_LARGEST = 1e30


def matrix(rows: Sequence[Features], names: Sequence[str]) -> Array:
    """Builds a matrix with a column for each name. Other features are ignored, and absent ones count as 0."""
    values = np.array([[row.get(name, 0.0) for name in names] for row in rows], np.float64)
    return np.asarray(values.reshape(len(rows), len(names)).clip(-_LARGEST, _LARGEST), np.float32)


class Booster:
    def __init__(self, trees: xgboost.Booster) -> None:
        self._trees, self.inputs = trees, trees.num_features()
        weakref.finalize(self, trees.__del__)  # Left until the interpreter is torn down, it prints a traceback.
        self.names = [
            re.sub("%(25|3C|5B|5D)", lambda code: chr(int(code[1], 16)), one) for one in trees.feature_names or ()
        ]
        """These name the model's inputs, in order. The list is empty if it was trained without names."""
        self.outputs = self.predict(np.zeros((1, self.inputs), np.float32)).shape[1]

    @classmethod
    def fit(
        cls,
        inputs: Array,
        names: Sequence[str],
        labels: Array,
        weigh: Callable[[Array], Array],
        *,
        rounds: int,
        depth: int,
        rate: float,
    ) -> Self:
        """`labels` has a column for each output. In each round, `weigh` gives their weights from the predictions."""
        safe = [re.sub(r"[%<\[\]]", lambda found: f"%{ord(found[0]):02X}", name) for name in names]
        data = xgboost.DMatrix(inputs, labels, feature_names=safe, nthread=1)

        def squared_error(predictions: Array, _: object) -> tuple[Array, Array]:
            weights = weigh(predictions := predictions.reshape(labels.shape))
            return weights * (predictions - labels), weights

        return cls(xgboost.train({**_SETTINGS, "max_depth": depth, "eta": rate}, data, rounds, obj=squared_error))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            if content:  # XGBoost aborts the process on an empty buffer.
                return cls(xgboost.Booster({"nthread": 1, "verbosity": 0}, model_file=bytearray(content)))
        except (xgboost.core.XGBoostError, UnicodeDecodeError):
            pass
        raise InputError("XGBoost cannot read the model")

    def to_bytes(self) -> bytes:
        """Serialises the model in XGBoost's own format, which later versions read."""
        return bytes(self._trees.save_raw("ubj"))

    def predict(self, inputs: Array) -> Array:
        """Returns the predictions, with a column for each output."""
        outputs = self._trees.inplace_predict(inputs, validate_features=False)
        return np.asarray(outputs, np.float64).reshape(len(inputs), -1)

    def importances(self) -> Array:
        """Returns each input's feature importance: its share of the total gain of the splits."""
        scores = self._trees.get_score(importance_type="total_gain")
        keys = self._trees.feature_names or [f"f{number}" for number in range(self.inputs)]
        importances = np.array([np.sum(scores.get(key, 0.0)) for key in keys], np.float64)
        return np.asarray(importances / max(importances.sum(), 1e-30))
