"""Decides which cache entries a search finds, and in what order. It does no I/O."""

import contextlib
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from tunefarm.core.errors import InputError
from tunefarm.core.ranges import corners, sizes_within
from tunefarm.core.target import FLUSHED, WARM, Problem, Target
from tunefarm.core.workload import Workload
from tunefarm.formats.workload_words import read_remote_line, split_line

_SIZE = re.compile(r"[0-9]+(\.\.[0-9]+)?")


class Match(StrEnum):
    """How an entry answers a search, from the best."""

    SAME = "this workload"
    RANGE = "its range holds these sizes"
    SIZES = "these sizes"
    RANGE_OF_OTHER_OPTIONS = "holds these sizes, with other options"
    WORDS = ""


class Label(NamedTuple):
    text: str
    """These are the entry's words in lower case, with a space at each end."""
    sizes: str
    """These are its sizes as they are spelt, in order, with a space at each end."""
    shape: tuple[type, tuple[int, ...]]
    """Its operator and extents are the same however it is spelt. A range's extents are those at its upper ends."""
    ranged: tuple[Workload, tuple[int, ...]] | None
    """A range has its workload here, with its extents at its lower ends."""


def label_for(workload: Workload, *more: str) -> Label:
    words = str(workload).lower()
    tags = {*(one.dtype for one in workload.arguments), "range" if workload.ranges else ""}
    sizes = filter(_SIZE.fullmatch, words.replace("=", " ").split())
    ranged = (workload, workload.at(corners(workload)[0]).extents) if workload.ranges else None
    text = " ".join(["", words, *more, *tags, ""]).lower()
    return Label(text, f" {' '.join(sizes)} ", (type(workload), workload.extents), ranged)


def ranked(asked: str, labels: Mapping[str, Label], targets: Collection[Target]) -> dict[str, Match]:
    """Returns the keys that match, best first. Among equals, the later label comes first."""
    try:
        words = split_line(asked)
    except InputError:
        words = asked.split()
    words = [part for word in words if word != "--target" for part in _parted(word)]
    sizes, spelt = [word for word in words if _SIZE.fullmatch(word)], _having(labels, words)
    together = f" {' '.join(sizes)} "
    by_match = {Match.WORDS: sorted(spelt, key=lambda key: together not in labels[key].sizes)}
    if named := _named(words):
        by_match |= _by_meaning(*named, labels, targets)
    found: dict[str, Match] = {}
    for match in Match:
        for key in by_match.get(match, ()):
            found.setdefault(key, match)
    return found


def _parted(word: str) -> list[str]:
    """Takes apart 64x64x64, and --dtype=float16."""
    if re.fullmatch("[0-9]+([xX×][0-9]+)+", word):
        return re.split("[xX×]", word)
    return word.split("=", 1) if word.startswith("--") else [word]


def _named(words: Sequence[str]) -> tuple[Workload, Sequence[str], Sequence[str]] | None:
    """Returns the workload that the longest run of first words names, its options, and the words after those."""
    for count in range(len(words), 1, -1):
        with contextlib.suppress(InputError):
            workload = read_remote_line(shlex.join(words[:count]))
            first_option = next((at for at in range(count) if words[at].startswith("--")), count)
            return workload, words[first_option:count], words[count:]
    return None


def _by_meaning(
    workload: Workload,
    options: Sequence[str],
    rest: Sequence[str],
    labels: Mapping[str, Label],
    targets: Collection[Target],
) -> dict[Match, list[str]]:
    own = label_for(workload)
    lows = own.ranged[1] if own.ranged else workload.extents

    def spans(label: Label) -> bool:
        assert label.ranged
        ends = zip(label.ranged[1], lows, workload.extents, label.shape[1], strict=False)
        return label.shape[0] is own.shape[0] and all(low <= least and most <= high for low, least, most, high in ends)

    keys = (Problem(workload, target, timing).key for target in targets for timing in (WARM, FLUSHED))
    ranges = {key: one for key, one in labels.items() if one.ranged and spans(one)}
    holding = {
        key: one
        for key, one in ranges.items()
        if one.ranged and sizes_within(one.ranged[0].simplified(), workload) is not None
    }
    alike = {key: one for key, one in labels.items() if one.shape == own.shape and not one.ranged}
    return {
        Match.SAME: _having({key: labels[key] for key in keys if key in labels}, rest),
        Match.RANGE: _having(holding, rest),
        Match.SIZES: [] if workload.ranges else _having(alike, [*options, *rest]),
        Match.RANGE_OF_OTHER_OPTIONS: _having(ranges, [*options, *rest]),
    }


def _having(labels: Mapping[str, Label], words: Sequence[str]) -> list[str]:
    """Returns the keys that have every word, and the sizes in the order given, with the latest first."""
    parts, sizes = set(), []
    for before, word in zip(["", *words], map(str.lower, words), strict=False):
        if not _SIZE.fullmatch(word):
            parts.add(f"{word} " if "=" in word else word)  # m=64 is not to find m=640.
        elif before.startswith("--"):
            parts.add(f"{before.lower()} {word} ")
        else:
            sizes.append(word)
    keys = list(reversed(list(labels)))
    for size in {f" {size} " for size in sizes}:
        keys = [key for key in keys if size in labels[key].sizes]
    for part in parts:
        begins_a_word = re.compile(rf"(?<![^\W_]){re.escape(part)}").search  # int8 is not to find uint8.
        keys = [key for key in keys if part in labels[key].text and begins_a_word(labels[key].text)]
    return [key for key in keys if _in_order(sizes, labels[key].sizes.split())] if sizes[1:] else keys


def _in_order(wanted: Sequence[str], sizes: Sequence[str]) -> bool:
    rest = iter(sizes)
    return all(size in rest for size in wanted)
