"""What a backend needs in order to build kernels: its spaces, its compiler and its probes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from tunefarm.core.dispatch import TableRow
from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Build, Config
from tunefarm.core.target import Problem, Target
from tunefarm.core.trial import Measurement
from tunefarm.core.workload import Workload
from tunefarm.kernels.space import Source, Space


class Toolchain(ABC):
    spaces: ClassVar[Mapping[type, Callable[[Any, Target], Space]]] = {}
    templates: ClassVar[Mapping[str, int]] = {}
    """The version of each built-in template."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def space(self, problem: Problem) -> Space:
        for kind, make in self.spaces.items():
            if isinstance(problem.workload, kind) and self.target.suits(problem.workload):
                return make(problem.workload, self.target)
        raise InputError(f"no template builds {problem.workload} for {self.target.backend}; choose another target")

    @abstractmethod
    def check(self) -> None:
        """Raises an error that says what to install, unless this host can compile for the target."""

    @abstractmethod
    def compile(self, source: Source) -> Build | Measurement:
        """The binary, or the outcome that says why there is none."""

    def join(self, workload: Workload, variants: Sequence[tuple[Config, Source]], table: Sequence[TableRow]) -> Source:
        """A range's kernel, from its variants' sources."""
        raise InputError(f"{self.target.name} takes no ranges")

    def peak_probe(self, workload: Workload) -> tuple[Source, int]:
        """A kernel that runs at the arithmetic peak that bounds this workload, and its operations in one call."""
        raise InputError(f"{self.target.name} runs no probes")

    def memory_probe(self, workload: Workload) -> Source:
        """A kernel whose time is what this workload's bytes alone cost, in whichever cache or memory they lie."""
        raise InputError(f"{self.target.name} runs no probes")
