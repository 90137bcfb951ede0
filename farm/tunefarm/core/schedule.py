"""A schedule, and the kernel that is built from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tunefarm.core.keys import digest_bytes, digest_json

Value = int | float | bool | str
Config = Mapping[str, Value]


@dataclass(frozen=True)
class Schedule:
    template: str
    version: int
    config: Config

    @cached_property
    def digest(self) -> str:
        return digest_json([self.template, self.version, dict(self.config)])

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True)
class Entrypoint:
    """What a caller must know about a binary."""

    symbol: str
    workspace_bytes: int
    requires: tuple[str, ...]


@dataclass(frozen=True)
class Binary:
    entrypoint: Entrypoint
    content: bytes

    @cached_property
    def digest(self) -> str:
        return digest_bytes(self.content)


@dataclass(frozen=True)
class Build:
    binary: Binary
    source: str
    compiler: str
