"""Finds which restrictions leave a space with no legal point."""

import bisect
import random
from collections.abc import Sequence

from tunefarm.core.custom.expressions import Expression
from tunefarm.core.custom.fields import FieldError
from tunefarm.core.custom.points import Points
from tunefarm.core.schedule import Config

_MAX_NAMED = 4
_SEARCHES = 8
"""The steps are shared by about so many searches that fail."""


def why_empty(points: Points, first: Config, steps: int) -> FieldError:
    """Names a smallest set of restrictions that no point meets. It raises for one that cannot be evaluated."""

    def has_point(restrictions: Sequence[Expression]) -> bool:
        used = _names(restrictions)
        values = {name: own for name, own in points.values.items() if name in used} or points.values
        part = Points(values, points.fixed, restrictions)
        own = steps // _SEARCHES // part.step_cost
        return bool(part.near(first, own) or next(part.draws(random.Random(0), own), None))

    needed, others = list[Expression](), list(points.restrictions)
    while others and len(needed) < _MAX_NAMED and has_point(needed):
        # The last of the shortest run that leaves nothing is part of the conflict.
        count = bisect.bisect_left(
            range(len(others) - 1), True, key=lambda at: not has_point([*needed, *others[: at + 1]])
        )
        needed, others = [others[count], *needed], others[:count]
    if len(needed) == 1:
        needed[0]({**points.fixed, **first})
    texts = " and ".join(one.shown for one in needed)
    more = " and the restrictions before them" if others and has_point(needed) else ""
    fixed = ", ".join(f"{name} is {value}" for name, value in points.fixed.items() if name in _names(needed))
    return FieldError(
        f"restrictions: no schedule was found that meets {texts}{more}{' at once' if len(needed) > 1 else ''}"
        f"{f', where {fixed}' if fixed else ''}; change {'one' if len(needed) > 1 else 'it'} or the lists of values, "
        "or list a legal schedule's values first",
        needed[-1].text,
    )


def _names(restrictions: Sequence[Expression]) -> set[str]:
    return {name for one in restrictions for names, _ in one.conditions for name in names}
