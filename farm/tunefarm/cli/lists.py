"""What commands do with a list. Each reports on every workload, and returns the exit status."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from tunefarm.cli.display import print_export, print_json, print_left_out, print_table, say, warn_of_unverified
from tunefarm.cli.list_reading import Line
from tunefarm.cli.progress import INTERRUPTED, show_progress
from tunefarm.client.farm import Farm
from tunefarm.client.window import JobWindow, Start
from tunefarm.core.budget import Budget
from tunefarm.core.errors import AccessDeniedError, CacheMissError, InputError, TunefarmError, UnreachableError
from tunefarm.core.network import Network
from tunefarm.core.reports import JobInfo, ScheduleInfo
from tunefarm.core.wording import tally, timed
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.writing import write_export

Found = TypeVar("Found")

_MAX_NAMED_LINES = 10


def check_targets(farm: Farm, lines: Sequence[Line]) -> None:
    """Only the farm knows its targets' names, so it is asked about each before any job is submitted."""
    firsts: dict[object, Line] = {}
    for line in lines:
        firsts.setdefault((line.target, line.workloads[0].recorded, line.workloads[0].backend), line)
    for line in firsts.values():
        try:
            with contextlib.suppress(CacheMissError):
                if line.target:
                    farm.query(line.workloads[0], target=line.target, exact=True)
        except InputError as error:
            raise InputError(f"{line.file}, line {line.number}: {error}") from None


def tune_list(farm: Farm, lines: Sequence[Line], as_json: bool) -> int:
    check_targets(farm, lines)
    jobs = [(line, *job) for line in lines for job in line.jobs()]
    infos, refusals = dict[int, JobInfo](), list[TunefarmError]()

    def refused(place: int, error: TunefarmError) -> None:
        if isinstance(error, AccessDeniedError) and not jobs[place][1].custom:  # Only source needs a role of its own.
            raise error
        refusals.append(error)
        infos[place] = _without_job(*jobs[place][1:], "failed", str(error))

    def starts(places: Iterator[int]) -> Iterator[tuple[int, Start]]:
        return ((place, farm._prepare(*jobs[place][1:])) for place in places)

    def report() -> list[JobInfo]:
        found = [
            infos.get(place) or _without_job(*job[1:], "cancelled", "stopped before it had a result")
            for place, job in enumerate(jobs)
        ]
        _print_tuned(lines, found, as_json)
        return found

    say(f"the list has {len(jobs):,} workload{'' if len(jobs) == 1 else 's'}")
    window = JobWindow[int](infos.__setitem__, refused)
    try:
        with show_progress() as show:

            def progress(info: JobInfo) -> None:
                ended = f"{len(infos):,} of {len(jobs):,} workloads have ended"
                show(replace(info, trials=None, seconds=None, message=" · ".join(filter(None, [ended, info.message]))))

            # Jobs that share a device would also share their seconds, so a line that has some runs alone.
            for _, places in itertools.groupby(range(len(jobs)), lambda at: jobs[at][2].seconds and jobs[at][0].number):
                window.run(starts(places), progress)
    except KeyboardInterrupt:
        report()
        return INTERRUPTED
    except TunefarmError:
        if infos:
            report()
        raise
    if len(refusals) == len(jobs) and len(set(map(str, refusals))) == 1:
        raise refusals[0]
    if undone := [job[0].number for job, info in zip(jobs, report(), strict=True) if info.state != "done"]:
        say(f"error: no result for {len(undone):,} of {len(jobs):,} workloads ({_named(undone)}); the report says why")
    return 1 if undone else 0


def _named(numbers: Iterable[int]) -> str:
    lines = list(dict.fromkeys(numbers))
    return f"line {', '.join(map(str, lines[:_MAX_NAMED_LINES]))}{', ...' if len(lines) > _MAX_NAMED_LINES else ''}"


def _without_job(workload: Workload, budget: Budget, target: str | None, state: str, message: str) -> JobInfo:
    return JobInfo(
        job=None,
        state=state,
        outcomes={},
        best=None,
        message=message,
        workload=str(workload),
        target=target,
        trials=budget.trials,
        seconds=budget.seconds,
        spent_s=0.0,
        created_unix_s=time.time(),
    )


def _print_tuned(lines: Sequence[Line], infos: Sequence[JobInfo], as_json: bool) -> None:
    if as_json:
        print_json(list(infos))
        return
    rows = []
    for info in infos:
        best = info.best if info.state == "done" else None
        gain = best and best.latency_us and best.default_latency_us and best.default_latency_us / best.latency_us
        figures = best and timed(best.latency_us, best.timing), f"{gain:.2f}×" if gain else None, tally(info.outcomes)
        rows.append((info.workload, info.target, info.state, *figures, info.job, info.message))
    print_table(("WORKLOAD", "TARGET", "STATE", "TIME", "SPEEDUP", "TRIALS", "JOB", "NOTE"), rows, "")
    _print_left_out(lines)


def _print_left_out(lines: Sequence[Line]) -> None:
    for line in lines:
        if isinstance(line.asked, Network):
            print_left_out(line.asked.left_out)


@dataclass(frozen=True)
class _Asked:
    line: int
    workload: Workload
    target: str | None


def query_list(farm: Farm, lines: Sequence[Line], exact: bool, as_json: bool) -> int:
    answers = _ask(lines, [None], lambda workload, target: farm.query(workload, target=target, exact=exact))
    _print_answers(answers, as_json)
    if not as_json:
        _print_left_out(lines)
    return _status(answers, "the report says why")


def export_list(
    farm: Farm, lines: Sequence[Line], folder: Path, targets: Sequence[str], allow_unverified: bool, as_json: bool
) -> int:
    """Writes every kernel or none, since an export that lacks some looks like a whole one."""
    answers = _ask(
        lines, targets or [None], lambda workload, target: farm._exported(workload, target, allow_unverified)
    )
    kernels = {(one.workload, one.schedule.target): one for one in answers.values() if not isinstance(one, Exception)}
    if any(isinstance(one, TunefarmError) for one in answers.values()):
        found = {asked: one if isinstance(one, TunefarmError) else one.schedule for asked, one in answers.items()}
        _print_answers(found, as_json)
        advice = "" if allow_unverified else "; `tune --from` tunes them, or pass --allow-unverified"
        return _status(found, f"nothing was exported{advice}")
    schedules = write_export(folder, list(kernels.values()), as_library=True)
    warn_of_unverified(schedules)
    if as_json:
        print(json.dumps({"items": list(map(asdict, schedules)), "missing": []}, indent=2))
    else:
        print_export(schedules, folder)
    return 0


def _ask(
    lines: Sequence[Line], targets: Sequence[str | None], ask: Callable[[Workload, str | None], Found]
) -> dict[_Asked, Found | TunefarmError]:
    """Asks once for each workload and target. `targets` are for the lines that name none."""
    firsts: dict[tuple[Workload, str | None], _Asked] = {}
    for line in lines:
        for workload, target in itertools.product(line.workloads, [line.target] if line.target else targets):
            firsts.setdefault((workload, target and target.lower()), _Asked(line.number, workload, target))
    answers: dict[_Asked, Found | TunefarmError] = {}
    for asked in firsts.values():
        try:
            answers[asked] = ask(asked.workload, asked.target)
        except (UnreachableError, AccessDeniedError):
            raise
        except TunefarmError as error:
            answers[asked] = error.with_traceback(None)
    return answers


def _print_answers(answers: dict[_Asked, ScheduleInfo | TunefarmError], as_json: bool) -> None:
    if as_json:
        items = [asdict(one) for one in answers.values() if isinstance(one, ScheduleInfo)]
        missing = [
            {"workload": str(asked.workload), "target": asked.target, "message": str(one)}
            for asked, one in answers.items()
            if isinstance(one, TunefarmError)
        ]
        print(json.dumps({"items": items, "missing": missing}, indent=2))
        return
    rows = [
        (one.workload, one.target, one.match, timed(one.latency_us, one.timing), "")
        if isinstance(one, ScheduleInfo)
        else (asked.workload, asked.target, None, None, one)
        for asked, one in answers.items()
    ]
    print_table(("WORKLOAD", "TARGET", "MATCH", "TIME", "NOTE"), rows, "")


def _status(answers: dict[_Asked, ScheduleInfo | TunefarmError], advice: str) -> int:
    """It is a cache miss's only if nothing worse happened."""
    if not (errors := {asked: one for asked, one in answers.items() if isinstance(one, TunefarmError)}):
        return 0
    lines = _named(asked.line for asked in errors)
    say(f"error: no schedule for {len(errors):,} of {len(answers):,} workloads ({lines}); {advice}")
    return min(one.exit_status for one in errors.values())
