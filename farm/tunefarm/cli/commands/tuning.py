"""The commands that start, follow and list jobs."""

import json
import signal
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, cast

import typer

from tunefarm.cli import options as o
from tunefarm.cli.display import print_job, print_json, print_network, print_table, say, when
from tunefarm.cli.progress import INTERRUPTED, show_progress
from tunefarm.cli.workloads import ListFile, takes_workloads
from tunefarm.core.errors import InputError
from tunefarm.core.reports import ENDED_STATES, JobFailedError, JobInfo, TrialInfo
from tunefarm.core.wording import job_state, knobs, summary, tally, timed

if TYPE_CHECKING:
    from tunefarm.client.farm import JobOptions
    from tunefarm.core.network import Network
    from tunefarm.core.workload import Workload


@takes_workloads
def tune(
    workload: "Workload | Network | ListFile",
    trials: o.Trials = None,
    seconds: o.Seconds = None,
    seed: o.Seed = None,
    target: o.TargetName = None,
    run_timeout: o.RunTimeout = None,
    priority: o.Priority = 0,
    remeasure: o.Remeasure = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Tune a workload and print the best kernel.

    With no budget given, a workload that is tuned already is answered from the cache. Ctrl-C cancels the job.
    """
    from tunefarm.core.budget import Budget
    from tunefarm.core.network import Network

    budget = Budget(trials, seconds, seed, run_timeout, priority, remeasure)  # A bad one starts no farm.
    options = _job_options(target, trials, seconds, seed, run_timeout, priority, remeasure)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(workload, ListFile):
        from tunefarm.cli.list_reading import read_list
        from tunefarm.cli.lists import tune_list

        lines = read_list(workload, budget, target)
        with o.open_farm(tracker, token_file) as farm:
            raise typer.Exit(tune_list(farm, lines, as_json))
    with o.open_farm(tracker, token_file) as farm:
        if not isinstance(workload, Network):
            result = _follow(lambda show: farm.tune(workload, progress=show, **options), as_json)
            if workload.custom and result.job and result.outcomes.keys() - {"ok"}:
                _say_failures(farm.job(result.job).trials())
            return
        say(f"the model has {len(workload.workloads)} workloads, in {sum(workload.workloads.values())} calls")
        with show_progress() as show:
            info = farm.tune_network(workload, progress=show, **options)
    print_network(info, as_json)
    if info.state != "done":
        raise typer.Exit(1)


@takes_workloads
def submit(
    workload: "Workload | Network | ListFile",
    trials: o.Trials = None,
    seconds: o.Seconds = None,
    seed: o.Seed = None,
    target: o.TargetName = None,
    run_timeout: o.RunTimeout = None,
    priority: o.Priority = 0,
    remeasure: o.Remeasure = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Start a job, print its id, and leave it running.

    Of a model's or a list's jobs, all are started or none.
    """
    from tunefarm.core.budget import Budget
    from tunefarm.core.network import Network

    budget = Budget(trials, seconds, seed, run_timeout, priority, remeasure)
    if isinstance(workload, ListFile | Network):
        from tunefarm.cli.list_reading import Line, read_list
        from tunefarm.cli.lists import check_targets

        lines = (
            [Line("", 0, workload, budget, target)]
            if isinstance(workload, Network)
            else read_list(workload, budget, target)
        )
        with o.open_farm(tracker, token_file) as farm:
            if isinstance(workload, ListFile):
                check_targets(farm, lines)
            found = farm._submit_all(job for line in lines for job in line.jobs())
        _print_jobs(found, as_json)
        if count := sum(1 for info in found if info.job):
            say(f"submitted {count:,} job{'' if count == 1 else 's'}; `tunefarm jobs` shows how far they are")
        return
    with o.open_farm(tracker, token_file) as farm:
        info = farm._prepare(workload, budget, target)().info()
    if as_json or not info.job:
        print_job(info, as_json)
    else:
        print(info.job)
    if info.job:
        say(f"{info.message or info.state}; follow it with `tunefarm watch {info.job}`")


def watch(
    job: o.JobId, tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False
) -> None:
    """Follow a job to its end, and print its result. Ctrl-C leaves it running."""
    with o.open_farm(tracker, token_file) as farm:
        _follow(lambda show: farm.job(job).wait(progress=show), as_json)


def cancel(
    job: Annotated[str | None, typer.Argument(metavar="JOB", help="A job's id.", show_default=False)] = None,
    all_: Annotated[bool, typer.Option("--all", help="Stop all of your unfinished jobs.")] = False,
    everyone: Annotated[bool, typer.Option("--everyone", help="With --all, for an admin: others' jobs too.")] = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Stop a job. Its finished trials are kept, and later jobs build on them."""
    if (job is not None) == all_:
        raise InputError("give either a job's id, as `tunefarm jobs` lists it, or --all")
    if everyone and not all_:
        raise InputError("--everyone goes with --all; an admin needs no flag to cancel one job")
    with o.open_farm(tracker, token_file) as farm:
        if job is None:
            ids = farm._cancel_all(everyone)
            text = f"cancelled {len(ids):,} job{'' if len(ids) == 1 else 's'}"
            print(json.dumps({"cancelled": ids}, indent=2) if as_json else text)
            return
        info = farm.job(job).cancel()
    if info.state != "cancelled":
        say(f"job {info.job} had already ended as {info.state}")
    print_job(info, as_json)


def jobs(tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False) -> None:
    """List jobs, newest first."""
    with o.open_farm(tracker, token_file) as farm:
        _print_jobs(farm.jobs(), as_json)


def _print_jobs(found: list[JobInfo], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    rows = [
        (
            info.job,
            when(info.created_unix_s),
            info.submitter or None,
            job_state(info),
            info.workload,
            info.target,
            tally(info.outcomes),
            info.best
            and f"{timed(info.best.latency_us, info.best.timing)}{'' if info.state == 'done' else ' in a trial'}",
            info.message,
        )
        for info in found
    ]
    headings = ("JOB", "SUBMITTED", "BY", "STATE", "WORKLOAD", "TARGET", "TRIALS", "BEST", "NOTE")
    print_table(headings, rows, "no jobs yet; try `tunefarm tune bmm 16 384 384 64`")


class TrialFormat(StrEnum):
    CSV = "csv"
    T4 = "t4"
    KERNEL_TUNER = "kernel-tuner"


def trials(
    job: o.JobId,
    form: Annotated[
        TrialFormat | None, typer.Option("--format", case_sensitive=False, help="Print them as a file for other tools.")
    ] = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """List the trials that a job added."""
    with o.open_farm(tracker, token_file) as farm:
        info, found = (own := farm.job(job)).info(), own.trials()
    if form:
        from tunefarm.formats.recordings.writing import write_trials

        if as_json and form is TrialFormat.CSV:
            raise InputError("a CSV is not JSON; give either --format csv or --json")
        print(write_trials(form, info, found), end="")
        return
    if as_json:
        print_json(found)
        return
    rows = [
        (one.outcome, timed(one.latency_us, one.timing), one.origin, one.device, knobs(one.config), one.message[:200])
        for one in found
    ]
    print_table(("OUTCOME", "TIME", "ORIGIN", "DEVICE", "SCHEDULE", "MESSAGE"), rows, "this job has no finished trial")
    if found and info.state == "done" and info.best:
        best = timed(info.best.latency_us, info.best.timing)
        say(f"these times are as measured, and drift with the device; the final round timed the winner at {best}")


def _job_options(*values: object) -> "JobOptions":
    names = ("target", "trials", "seconds", "seed", "run_timeout", "priority", "remeasure")
    return cast("JobOptions", dict(zip(names, values, strict=True)))


def _follow(wait: Callable[[Callable[[JobInfo], None]], JobInfo], as_json: bool) -> JobInfo:
    latest: dict[str, JobInfo] = {}
    try:
        with show_progress() as show:

            def note(info: JobInfo) -> None:
                latest["info"] = info
                show(info)

            result = wait(note)
    except JobFailedError as error:
        print_job(error.info, as_json)
        raise
    except KeyboardInterrupt:
        if info := latest.get("info"):
            print_job(info, as_json)
            if info.state == "cancelled":
                say(f"job {info.job} is cancelled; its finished trials are kept")
            elif info.state not in ENDED_STATES:
                say(f"job {info.job} is not cancelled; `tunefarm cancel {info.job}` stops it")
        raise typer.Exit(INTERRUPTED) from None
    print_job(result, as_json)
    if result.state != "done":
        raise typer.Exit(1)
    return result


def _say_failures(trials: Sequence[TrialInfo]) -> None:
    """In a user's own kernel, the schedules that fail may be the fastest, and their cause is the user's to mend."""
    for outcome, trial in {one.outcome: one for one in reversed(trials) if one.outcome != "ok"}.items():
        say(f"{outcome} with {knobs(trial.config)}: {summary(trial.message)}")
