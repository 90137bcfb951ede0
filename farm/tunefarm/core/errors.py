"""Errors that a user can act on. Each message is one line that names the cause and the next step."""

import difflib
from collections.abc import Iterable


class TunefarmError(Exception):
    """The job or command failed."""

    exit_status = 1


class InputError(TunefarmError, ValueError):
    """A workload, option or file is not acceptable."""

    exit_status = 2


class CacheMissError(TunefarmError, LookupError):
    """No schedule of the kind asked for is known."""

    exit_status = 3


class UnreachableError(TunefarmError):
    """The tracker does not answer."""

    exit_status = 4


class AccessDeniedError(TunefarmError):
    """The tracker refused the token or its role, or is not the one that the address pins."""

    exit_status = 4


class DiskFullError(TunefarmError):
    """There is no room for temporary files. It is no candidate's fault, so jobs and agents wait."""

    PREFIX = "the compiler has no room for its files "


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Returns "did you mean ...?" for a misspelt word, or nothing if no choice is near it."""
    spelt = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).lower()[:100], spelt, 1)
    return f"did you mean {spelt[near[0]]}?" if near else ""
