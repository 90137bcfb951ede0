"""The commands that start, follow and list jobs."""

import signal
from collections.abc import Callable

import typer

from tunefarm.cli import options as o
from tunefarm.cli.display import duration, knobs, print_job, print_json, print_table, say, tally, when
from tunefarm.cli.progress import show_progress
from tunefarm.core.reports import ENDED_STATES, JobFailedError, JobInfo

INTERRUPTED = 130


def tune(
    words: o.Words,
    trials: o.Trials = None,
    seconds: o.Seconds = None,
    seed: o.Seed = None,
    dtype: o.Dtype = "float32",
    out_dtype: o.OutDtype = None,
    epilogue: o.Epilogue = "",
    threads: o.Threads = 1,
    target: o.TargetName = None,
    run_timeout: o.RunTimeout = None,
    priority: o.Priority = 0,
    remeasure: o.Remeasure = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Tune a workload and print the best kernel, as in: tunefarm tune bmm 16 384 384 64

    With no budget given, a workload that is tuned already is answered from the cache. Ctrl-C cancels the job.
    """
    from tunefarm.core.budget import Budget

    workload = o.read_workload(words, dtype, out_dtype, epilogue, threads)
    Budget(trials, seconds, seed, run_timeout, priority)  # Refuses a bad one before a farm is started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with o.open_farm(tracker, token_file) as farm:
        _follow(
            lambda show: farm.tune(
                workload,
                progress=show,
                target=target,
                trials=trials,
                seconds=seconds,
                seed=seed,
                run_timeout=run_timeout,
                priority=priority,
                remeasure=remeasure,
            ),
            as_json,
        )


def submit(
    words: o.Words,
    trials: o.Trials = None,
    seconds: o.Seconds = None,
    seed: o.Seed = None,
    dtype: o.Dtype = "float32",
    out_dtype: o.OutDtype = None,
    epilogue: o.Epilogue = "",
    threads: o.Threads = 1,
    target: o.TargetName = None,
    run_timeout: o.RunTimeout = None,
    priority: o.Priority = 0,
    remeasure: o.Remeasure = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Start a job, print its id, and leave it running."""
    workload = o.read_workload(words, dtype, out_dtype, epilogue, threads)
    with o.open_farm(tracker, token_file) as farm:
        job = farm.submit(
            workload,
            target=target,
            trials=trials,
            seconds=seconds,
            seed=seed,
            run_timeout=run_timeout,
            priority=priority,
            remeasure=remeasure,
        )
        info = job.info()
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
    job: o.JobId, tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False
) -> None:
    """Stop a job. Its finished trials are kept, and later jobs build on them."""
    with o.open_farm(tracker, token_file) as farm:
        info = farm.job(job).cancel()
    if info.state != "cancelled":
        say(f"job {info.job} had already ended as {info.state}")
    print_job(info, as_json)


def jobs(tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False) -> None:
    """List jobs, newest first."""
    with o.open_farm(tracker, token_file) as farm:
        found = farm.jobs()
    if as_json:
        print_json(found)
        return
    rows = [
        (
            info.job,
            when(info.created_unix_s),
            info.submitter or None,
            info.state,
            info.workload,
            info.target,
            tally(info.outcomes),
            duration(info.best.latency_us) if info.best else None,
            info.message,
        )
        for info in found
    ]
    headings = ("JOB", "SUBMITTED", "BY", "STATE", "WORKLOAD", "TARGET", "TRIALS", "BEST", "NOTE")
    print_table(headings, rows, "no jobs yet; try `tunefarm tune bmm 16 384 384 64`")


def trials(
    job: o.JobId, tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False
) -> None:
    """List the trials that a job added."""
    with o.open_farm(tracker, token_file) as farm:
        found = farm.job(job).trials()
    if as_json:
        print_json(found)
        return
    rows = [
        (one.outcome, duration(one.latency_us), one.origin, one.device, knobs(one.config), one.message[:200])
        for one in found
    ]
    print_table(("OUTCOME", "TIME", "ORIGIN", "DEVICE", "SCHEDULE", "MESSAGE"), rows, "this job has no finished trial")


def _follow(wait: Callable[[Callable[[JobInfo], None]], JobInfo], as_json: bool) -> None:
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
