"""Reads what `--from` names. Each line means what its words would on the command line."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import typer

from tunefarm.cli import options as o
from tunefarm.cli.usage import complaint
from tunefarm.cli.workloads import (
    JOB_FILE_OPTIONS,
    JOB_FILE_SUFFIXES,
    MODEL_OPTIONS,
    MODEL_SUFFIX,
    TAKES_WORKLOAD,
    ListFile,
    flag_of,
    read_words,
    takes_words,
)
from tunefarm.client.window import SEARCHING_AT_ONCE
from tunefarm.core.budget import Budget
from tunefarm.core.errors import InputError
from tunefarm.core.network import Network
from tunefarm.core.operators.catalogue import OPERATORS
from tunefarm.core.sizes import named_texts
from tunefarm.core.workload import Workload
from tunefarm.formats.text import STANDARD_INPUT, any_case, read_standard_input, read_text
from tunefarm.formats.workload_lists import MAX_BYTES, MAX_LINES, numbered_lines, words_of
from tunefarm.search.task_scheduler import TuningTask, share_trials

_MAX_BAD_LINES = 10
_OF_THE_COMMAND = ("--from", "--json", "--tracker", "--token-file", "--exact", "--output", "-o", "--allow-unverified")


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    asked: Workload | Network
    budget: Budget
    target: str | None

    @property
    def workloads(self) -> Sequence[Workload]:
        return list(self.asked.workloads) if isinstance(self.asked, Network) else [self.asked]

    def jobs(self) -> Iterator[tuple[Workload, Budget, str | None]]:
        """A model's workloads divide its trials by their arithmetic, and its seconds by the turns that they take."""
        shares = dict.fromkeys(self.workloads, self.budget.trials)
        if isinstance(self.asked, Network) and (trials := self.budget.trials):
            if trials < len(shares):
                warnings.warn(
                    f"--trials {trials} reaches only {trials:,} of the model's {len(shares):,} workloads", stacklevel=1
                )
            tasks = {one: TuningTask(count * one.flops, 0) for one, count in self.asked.workloads.items()}
            more = share_trials(tasks, trials - len(shares))
            shares = {one: 1 + more.get(one, 0) for one in self.workloads[:trials]}
        seconds = self.budget.seconds and self.budget.seconds / math.ceil(len(shares) / SEARCHING_AT_ONCE)
        for workload, share in shares.items():
            yield workload, replace(self.budget, trials=share, seconds=seconds), self.target


def read_list(listed: ListFile, budget: Budget | None = None, target: str | None = None) -> list[Line]:
    """Checks every line, and returns those that repeat no earlier one. A line's own options replace the command's."""
    if listed.name == "-":
        name, folder, text = STANDARD_INPUT, Path(), read_standard_input(MAX_BYTES)
    else:
        name, text = listed.name, read_text(path := Path(listed.name), MAX_BYTES)
        folder = path.parent if path.is_file() and path.parts[:2] != ("/", "dev") else Path()
    texts = list(itertools.islice(numbered_lines(text), MAX_LINES + 1))
    if len(texts) > MAX_LINES:
        raise InputError(f"{name} has more than {MAX_LINES:,} lines; split it")
    reader, bad = _Reader(name, folder, listed.options, budget or Budget(), target), dict[int, InputError]()
    for number, line in texts:
        try:
            reader.add(number, words_of(line))
        except InputError as error:
            bad[number] = error
            if len(bad) > _MAX_BAD_LINES:
                break
    if bad:
        first, *others = bad
        more = f" (also bad: line {', '.join(map(str, others))}{', ...' if len(bad) > _MAX_BAD_LINES else ''})"
        heading = first == texts[0][0] and not re.search(r"[0-9]|\.[a-z]", texts[0][1], re.IGNORECASE)
        cause = "it is no workload; if it is a heading, start it with #" if heading else bad[first]
        raise InputError(f"{name}, line {first}: {cause}{more if others else ''}")
    if not reader.lines:
        raise InputError(f"{name} lists no workload; write one a line, such as matmul 128 768 768")
    for option in listed.options.keys() - reader.defaults_taken:
        raise InputError(f"no workload in {name} takes {flag_of(option)}; leave it out")
    return list(reader.lines.values())


@dataclass(frozen=True)
class _Parsed:
    words: list[str]
    options: dict[str, Any]
    budget: dict[str, Any]
    target: str | None


class _Reader:
    def __init__(
        self, file: str, folder: Path, defaults: Mapping[str, Any], budget: Budget, target: str | None
    ) -> None:
        self._folder, self._defaults, self._budget, self._target = folder, defaults, budget, target
        self._file = file
        self.lines: dict[object, Line] = {}
        self.defaults_taken = set[str]()
        self._seen = set[tuple[str, ...]]()
        self._parsed: dict[tuple[str, ...], _Parsed] = {}
        app = typer.Typer(add_completion=False)
        app.command(context_settings=TAKES_WORKLOAD, add_help_option=False)(takes_words(_line))
        self._command = typer.main.get_command(app)

    def add(self, number: int, words: list[str]) -> None:
        if not words or tuple(words) in self._seen:
            return
        first_flag = next((place for place, word in enumerate(words) if word.startswith("-")), len(words))
        parsed = self._parse(tuple(words[first_flag:]))
        asked = self._read([*words[:first_flag], *parsed.words], parsed.options)
        line = Line(self._file, number, asked, replace(self._budget, **parsed.budget), parsed.target or self._target)
        self.lines.setdefault((*line.workloads, line.budget, line.target and line.target.lower()), line)
        self._seen.add(tuple(words))

    def _parse(self, flags: tuple[str, ...]) -> _Parsed:
        """Parsing is slow, and most lines differ only in their sizes. So it is given a stand-in for those."""
        if flags not in self._parsed:
            for flag in set(flags).intersection(_OF_THE_COMMAND):
                raise InputError(f"{flag} is for the whole list; give it on the command line")
            try:
                with self._command.make_context("", ["", *flags]) as context:
                    self._parsed[flags] = self._command.invoke(context)
            except typer.TyperException as error:
                raise InputError(complaint(error)) from None
        return self._parsed[flags]

    def _read(self, words: list[str], options: dict[str, Any]) -> Workload | Network:
        name, taken = words[0].lower() if words else "", tuple[str, ...]()
        if name in OPERATORS:
            taken = ("dtype", "threads", *OPERATORS[name].options)
        elif name.endswith((MODEL_SUFFIX, *JOB_FILE_SUFFIXES)):
            taken = MODEL_OPTIONS if name.endswith(MODEL_SUFFIX) else JOB_FILE_OPTIONS
            words = [str(_find(self._folder, words[0])), *words[1:]]
        defaults = {option: value for option, value in self._defaults.items() if option in taken}
        self.defaults_taken.update(defaults)
        merged = defaults | options
        for option in {"dim", "size"} & defaults.keys() & options.keys():
            sizes = named_texts(defaults[option]) | named_texts(options[option])
            merged[option] = [f"{size}={text}" for size, text in sizes.items()]
        return read_words(words, merged)


def _line(
    named: tuple[list[str], dict[str, Any]],
    target: o.TargetName = None,
    trials: o.Trials = None,
    seconds: o.Seconds = None,
    seed: o.Seed = None,
    run_timeout: o.RunTimeout = None,
    priority: int | None = None,
    remeasure: o.Remeasure = False,
) -> _Parsed:
    budget = {"trials": trials, "seconds": seconds, "seed": seed, "run_timeout_s": run_timeout, "priority": priority}
    given = {name: value for name, value in (budget | {"remeasure": remeasure or None}).items() if value is not None}
    return _Parsed(named[0][1:], named[1], given, target)


def _find(folder: Path, typed: str) -> Path:
    path = Path(typed.replace("\\", "/"))
    return any_case(folder / (path.expanduser() if path.parts[0] == "~" else path))
