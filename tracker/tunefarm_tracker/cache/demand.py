"""The built-in operators' fixed shapes that users have lately queried or tuned."""

from tunefarm.core.target import Problem

_KEPT = 256


class Demand:
    def __init__(self) -> None:
        self._latest: dict[str, Problem] = {}

    def note(self, problem: Problem) -> None:
        workload = problem.workload
        if not (workload.ranges or workload.custom or workload.recorded):
            self._latest.pop(key := problem.key, None)
            self._latest[key] = problem
            if len(self._latest) > _KEPT:
                del self._latest[next(iter(self._latest))]

    def on(self, target: str) -> list[Problem]:
        """Returns those of one target, the latest first."""
        return [one for one in reversed(self._latest.values()) if one.target.name == target]
