"""The commands that use the cache."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

from tunefarm.cli import options as o
from tunefarm.cli.display import duration, print_json, print_schedule, print_table, say
from tunefarm.core.errors import CacheMissError

cache_app = Typer()


def query(
    words: o.Words,
    exact: Annotated[bool, Option("--exact", help="Exit with 3 unless this very workload is tuned.")] = False,
    dtype: o.Dtype = "float32",
    out_dtype: o.OutDtype = None,
    epilogue: o.Epilogue = "",
    threads: o.Threads = 1,
    target: o.TargetName = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Print the best known schedule: a tuned one, a tuned neighbour's, or a prediction."""
    workload = o.read_workload(words, dtype, out_dtype, epilogue, threads)
    with o.open_farm(tracker, token_file) as farm:
        schedule = farm.query(workload, target=target, exact=exact)
    if as_json:
        print_json(schedule)
    else:
        print_schedule(schedule)


def export(
    words: o.Words,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="An earlier export there is added to.")],
    allow_unverified: Annotated[
        bool, Option("--allow-unverified", help="Accept a nearest or predicted schedule.")
    ] = False,
    dtype: o.Dtype = "float32",
    out_dtype: o.OutDtype = None,
    epilogue: o.Epilogue = "",
    threads: o.Threads = 1,
    target: Annotated[list[str] | None, Option(help="A target's name or a family. It may repeat.")] = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Write a kernel's source, binary, header, example and manifest, which work without tunefarm."""
    workload = o.read_workload(words, dtype, out_dtype, epilogue, threads)
    with o.open_farm(tracker, token_file) as farm:
        try:
            schedules = farm.export(workload, output, target=target, allow_unverified=allow_unverified)
        except CacheMissError as error:
            raise CacheMissError(f"{error}{'' if allow_unverified else ', or pass --allow-unverified'}") from None
    for schedule in schedules:
        if not schedule.verified:
            say(f"warning: the kernel for {schedule.target} is {schedule.match}: neither measured nor verified")
    if as_json:
        print_json(schedules)
    else:
        print(f"exported {workload} for {', '.join(schedule.target for schedule in schedules)} to {output}")


@cache_app.callback(invoke_without_command=True)
def cache(
    context: Context, tracker: o.TrackerAddress = None, token_file: o.TokenFile = None, as_json: o.Json = False
) -> None:
    """List the tuned workloads, or remove one."""
    if o.defers_to_subcommand(context):
        return
    with o.open_farm(tracker, token_file) as farm:
        found = farm.cache()
    if as_json:
        print_json(found)
        return
    rows = [
        (one.workload, one.target, duration(one.latency_us), one.gflops and f"{one.gflops:.4g}", one.origin)
        for one in found
    ]
    empty = "the cache is empty; try `tunefarm tune bmm 16 384 384 64`"
    print_table(("WORKLOAD", "TARGET", "TIME", "GFLOP/S", "ORIGIN"), rows, empty)


@cache_app.command(context_settings=o.TAKES_WORKLOAD)
def remove(
    words: o.Words,
    dtype: o.Dtype = "float32",
    out_dtype: o.OutDtype = None,
    epilogue: o.Epilogue = "",
    threads: o.Threads = 1,
    target: o.TargetName = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Take a workload's entry out of the cache. Its trials stay, and the next `tune` times their best again."""
    workload = o.read_workload(words, dtype, out_dtype, epilogue, threads)
    with o.open_admin(tracker, token_file) as admin:
        schedule = admin.remove_entry(workload, target)
    if as_json:
        print_json(schedule)
    else:
        print(f"removed {schedule.workload} for {schedule.target} from the cache")
