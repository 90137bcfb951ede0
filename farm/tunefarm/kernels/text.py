"""Small pieces for writing readable C."""

from collections.abc import Iterable

Lines = list[str]


def block(head: str, body: Iterable[str]) -> Lines:
    return [f"{head} {{".lstrip(), *(f"    {line}" if line else "" for line in body), "}"]


def function(comment: str, signature: str, body: Iterable[str]) -> Lines:
    return [*([f"/* {comment} */"] if comment else []), *block(signature, body), ""]


def plus(*terms: str | int) -> str:
    """A sum with its constants folded and its zeros left out."""
    constant = sum(term for term in terms if isinstance(term, int))
    parts = [term for term in terms if isinstance(term, str) and term != "0"]
    return " + ".join([*parts, str(constant)] if constant or not parts else parts)


def times(term: str | int, factor: int) -> str | int:
    if isinstance(term, int):
        return term * factor
    if factor == 0 or term == "0":
        return 0
    return term if factor == 1 else f"{grouped(term)} * {factor}"


def grouped(term: str) -> str:
    return f"({term})" if " " in term else term


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
