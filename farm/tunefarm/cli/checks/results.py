"""The result of one check."""

from collections.abc import Callable
from dataclasses import dataclass

from tunefarm.core.errors import TunefarmError


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    """The status is ok, warning, failed or skipped."""
    detail: str
    fix: str = ""


def attempt(name: str, check: Callable[..., str], *arguments: object, failure: str = "failed") -> Check:
    """A check says what it found, or raises an error that gives the cause and then, after a semicolon, the fix."""
    try:
        return Check(name, "ok", check(*arguments))
    except TunefarmError as error:
        cause, _, fix = str(error).partition("; ")
        return Check(name, failure, cause, fix or "fix that, and run doctor again")
    except ImportError as error:
        return Check(name, failure, str(error), "install tunefarm again, with its dependencies")
