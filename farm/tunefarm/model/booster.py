"""XGBoost, behind features that bind by name. No other module imports it."""

import contextlib
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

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
    "subsample": 0.8,
    "colsample_bytree": 0.7,
    "min_child_weight": 2,
    "lambda": 5,
    "max_bin": 64,
    "nthread": 1,
    "verbosity": 0,
}
_EXACT_TREE = {"subsample": 1, "colsample_bytree": 1, "min_child_weight": 0, "lambda": 0, "eta": 1}
_STARTS_FROM = "starts_from"
_STEPS_DEPTH = 8
_BASE_SCORE = 0.7
_LARGEST = 1e30


class Line(NamedTuple):
    """The first output as a multiple of one feature, between two of its values."""

    feature: str
    slope: float
    low: float
    high: float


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
        start: Line | None = None,
    ) -> Self:
        """`labels` has a column for each output. In each round, `weigh` gives their weights from the predictions.

        With a `start`, the first tree is that line, in small steps. A saved model then needs no base margin.
        """
        safe = [re.sub(r"[%<\[\]]", lambda found: f"%{ord(found[0]):02X}", name) for name in names]
        data = xgboost.DMatrix(inputs, labels, feature_names=safe, nthread=1)

        def squared_error(predictions: Array, _: object) -> tuple[Array, Array]:
            weights = weigh(predictions := predictions.reshape(labels.shape))
            return weights * (predictions - labels), weights

        first, settings = None, {**_SETTINGS, "max_depth": depth, "eta": rate}
        if start:
            grid, wanted = (np.zeros((2**_STEPS_DEPTH, width)) for width in (len(names), labels.shape[1]))
            steps = grid[:, names.index(start.feature)] = np.linspace(start.low, start.high, len(grid))
            wanted[:, 0] = start.slope * steps
            exact = {**_SETTINGS, **_EXACT_TREE, "max_depth": _STEPS_DEPTH, "max_bin": len(grid)}
            first = xgboost.train(exact, xgboost.DMatrix(grid, wanted, feature_names=safe, nthread=1), 1)
        else:
            settings["base_score"] = _BASE_SCORE
        trees = xgboost.train(settings, data, rounds, obj=squared_error, xgb_model=first)
        trees.set_attr(**{_STARTS_FROM: start.feature if start else None})
        return cls(trees)

    def attribute(self, name: str) -> str | None:
        return self._trees.attr(name)

    def set_attribute(self, name: str, value: str) -> None:
        """An attribute is saved with the model."""
        self._trees.set_attr(**{name: value})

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
        learned = (
            self._trees[1:] if self.attribute(_STARTS_FROM) and self._trees.num_boosted_rounds() > 1 else self._trees
        )
        scores = learned.get_score(importance_type="total_gain")
        keys = self._trees.feature_names or [f"f{number}" for number in range(self.inputs)]
        importances = np.array([np.sum(scores.get(key, 0.0)) for key in keys], np.float64)
        return np.asarray(importances / max(importances.sum(), 1e-30))
