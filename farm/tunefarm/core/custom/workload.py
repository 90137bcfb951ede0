"""A user's own kernel, with its parameters and its arguments. `spec` checks one, and builds it."""

import functools
import json
import math
import random
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tunefarm.core.backends import BACKENDS
from tunefarm.core.custom.conflicts import why_empty
from tunefarm.core.custom.expressions import Expression, expression
from tunefarm.core.custom.points import Points
from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_json
from tunefarm.core.schedule import Config, Value
from tunefarm.core.workload import Argument, Array, Workload

CUSTOM = "custom"
USUAL_ALIGNMENT, MAX_ALIGNMENT = 16, 256
_OUTSIDE_THE_KEY = ("parameters", "restrictions", "file", "flops")
_STEPS_TO_A_DEFAULT = 400_000


@dataclass(frozen=True)
class Contents:
    """What an array starts as, and should end as. Data is named by the digests of its chunks."""

    fill: float | None = None
    data: Sequence[str] = ()
    expected: Sequence[str] = ()
    compare: str = "each"
    """Either each value must be right, or only their `sum`, as for partial sums whose number a schedule decides."""


@dataclass(frozen=True, eq=False, repr=False)
class CustomKernel(Workload):
    spec: Mapping[str, Any]
    """The description in its one spelling, as `custom_from_spec` gives it."""
    listed: tuple[Argument, ...]
    contents: tuple[Contents, ...]
    chunks: Mapping[str, bytes] = field(default_factory=dict)
    """Only the client and the agents have them."""
    custom = True

    def to_spec(self) -> dict[str, Any]:
        return dict(self.spec)

    def simplified(self) -> Self:
        """It can be named by its key, and no longer tuned."""
        kept = {name: value for name, value in self.spec.items() if name not in _OUTSIDE_THE_KEY}
        return replace(self, spec={**kept, "parameters": sorted(self.spec["parameters"])})

    @property
    def variant(self) -> str:
        return digest_json(
            [self.template, *(self.spec.get(name) for name in ("source", "flags", "defines", "threads"))]
        )

    @property
    def template(self) -> str:
        """An edited source still learns from the old one's trials, though it never takes them for its own."""
        return f"{CUSTOM}.{self.kernel}.{digest_json([self.backend, sorted(self.spec['parameters'])])[:8]}"

    @property
    def kernel(self) -> str:
        return str(self.spec["kernel"]).partition("<")[0].strip()

    @property
    def backend(self) -> str:
        return next(name for name, backend in BACKENDS.items() if self.spec["language"] in backend.languages)

    @property
    def threads(self) -> int:  # type: ignore[override]
        return int(self.spec.get("threads", 1))

    @property
    def alignment(self) -> int:
        """The bytes to which every array is aligned."""
        return int(self.spec.get("alignment", USUAL_ALIGNMENT))

    @property
    def sizes(self) -> Mapping[str, int]:
        return dict(self.spec.get("sizes", {}))

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.listed

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(max(1, abs(size)) for size in self.sizes.values())

    @property
    def flops(self) -> int:
        return self.expression(self.spec.get("flops", "0")).whole(self.constants, 0)

    @property
    def constants(self) -> dict[str, Value]:
        return {**self.spec.get("defines", {}), **self.sizes}

    @property
    def digests(self) -> list[str]:
        return list(dict.fromkeys(chunk for one in self.contents for chunk in (*one.data, *one.expected)))

    @property
    def reference(self) -> str:
        written = (one for argument, one in zip(self.listed, self.contents, strict=True) if argument.role != "in")
        return "expected" if all(one.expected for one in written) else "default"

    @property
    def judged_by_default(self) -> bool:
        return self.reference == "default"

    def expression(self, text: str) -> Expression:
        return expression(text, frozenset([*self.constants, *self.spec["parameters"]]))

    @functools.cached_property
    def points(self) -> Points:
        values = {
            name: own if isinstance(own[0], str) else sorted(own) for name, own in self.spec["parameters"].items()
        }
        return Points(values, self.constants, list(map(self.expression, self.spec.get("restrictions", ()))))

    def allows(self, config: Config) -> bool:
        return self.points.allows(config)

    @functools.cached_property
    def default(self) -> Config:
        """The first value of each parameter or, if that is not legal, a schedule near it."""
        first = {name: own[0] for name, own in self.spec["parameters"].items()}
        steps = _STEPS_TO_A_DEFAULT // self.points.step_cost
        found = self.points.near(first, steps // 8) or next(self.points.draws(random.Random(0), steps), None)
        if found is None:
            raise why_empty(self.points, first, _STEPS_TO_A_DEFAULT)
        return found

    def array(self, argument: Argument, digests: Sequence[str]) -> Array:
        content = b"".join(self.chunks[digest] for digest in digests)
        if len(content) != math.prod(argument.shape) * argument.item_bytes:
            raise InputError(f"the data of {argument.name} does not fit its shape")
        return np.frombuffer(content, argument.dtype).reshape(argument.shape)

    @functools.cached_property
    def _text(self) -> str:
        return json.dumps(self.spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomKernel) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the compiled expressions, which Ray cannot send."""
        return {name: value for name, value in vars(self).items() if name != "points"}

    def __str__(self) -> str:
        words = [self.spec.get("file", self.kernel), *(f"--size={name}={size}" for name, size in self.sizes.items())]
        threads = f" --threads {self.threads}" if self.threads > 1 else ""
        return shlex.join(words).replace("--size=", "--size ") + threads
