"""The points of a product of lists that meet some restrictions. They are searched for, and never all listed."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tunefarm.core.custom.expressions import FAILURES, Expression, Names
from tunefarm.core.schedule import Config, Value

_Order = Callable[[str], Iterable[Value]]
_STEPS_BEFORE_RESTART = 256
_CHARACTERS_A_STEP = 200


class Points:
    def __init__(self, values: Mapping[str, Sequence[Value]], fixed: Names, restrictions: Sequence[Expression]) -> None:
        """Names are chosen in an order that lets each condition be tested as early as possible."""
        self.values, self.fixed, self.restrictions = values, fixed, restrictions
        self._sets = {name: set(map(_typed, own)) for name, own in values.items()}
        waiting = [(names & values.keys(), test) for one in restrictions for names, test in one.conditions]
        self._tests = [test for _, test in waiting]
        self._possible = _all_hold([test for names, test in waiting if not names], fixed)
        self._levels: list[tuple[str, list[Callable[[Names], Any]]]] = []
        chosen: set[str] = set()
        while len(chosen) < len(values):
            waiting = [(names, test) for names, test in waiting if not names <= chosen]
            nearest = min((names - chosen for names, _ in waiting), key=len, default=values.keys() - chosen)
            chosen.add(name := next(one for one in values if one in nearest))
            self._levels.append((name, [test for names, test in waiting if names <= chosen]))
        self.count = math.prod(map(len, values.values()))
        """This counts the whole product, including the points that break a restriction."""
        self.step_cost = 1 + sum(len(one.text) for one in restrictions) // _CHARACTERS_A_STEP
        """A long search divides its steps by this, so that its time does not grow with the restrictions' length."""

    def allows(self, config: Config) -> bool:
        listed = config.keys() == self._sets.keys() and all(
            _typed(value) in self._sets[name] for name, value in config.items()
        )
        return listed and _all_hold(self._tests, {**self.fixed, **config})

    def walk(self, order: _Order, steps: int) -> Iterator[Config]:
        """Yields legal points depth first, with values in the given order, until all are seen or `steps` run out."""
        if not self._possible:
            return
        names, stack = dict(self.fixed), [iter(order(self._levels[0][0]))]
        while stack:
            name, tests = self._levels[len(stack) - 1]
            for names[name] in stack[-1]:
                if (steps := steps - 1) < 0:
                    return
                if not tests or _all_hold(tests, names):
                    if len(stack) < len(self._levels):
                        stack.append(iter(order(self._levels[len(stack)][0])))
                        break
                    yield {one: names[one] for one in self.values}
            else:
                stack.pop()

    def shuffled(self, rng: random.Random) -> _Order:
        def order(name: str) -> Iterator[Value]:
            own = self.values[name]
            start, stride = int(rng.random() * len(own)), 1 + int(rng.random() * len(own))
            yield own[start]
            while math.gcd(stride, len(own)) > 1:
                stride += 1
            yield from (own[(start + step * stride) % len(own)] for step in range(1, len(own)))

        return order

    def draws(self, rng: random.Random, steps: int) -> Iterator[Config]:
        """Yields random legal points. A search that meets a long dead end is restarted."""
        order, each = self.shuffled(rng), _STEPS_BEFORE_RESTART + len(self.values)
        for _ in range(max(1, steps // each)):
            yield from itertools.islice(self.walk(order, each), 1)

    def near(self, config: Config, steps: int) -> Config | None:
        def order(name: str) -> Iterator[Value]:
            own = self.values[name]
            yield config[name]
            here = own.index(config[name])
            places = (here + sign * step for step in range(1, len(own)) for sign in (1, -1))
            yield from (own[place] for place in places if 0 <= place < len(own))

        return next(self.walk(order, steps), None)


def _typed(value: Value) -> tuple[Value, bool]:
    """Pairs a value with whether it is a float, since 1 and 1.0 differ as macros."""
    return value, isinstance(value, float)


def _all_hold(tests: Sequence[Callable[[Names], Any]], names: Names) -> bool:
    """Checks every condition. One that cannot be evaluated, as for a division by zero, does not hold."""
    try:
        for test in tests:
            if not test(names):
                return False
    except FAILURES:
        return False
    return True
