"""The commands that use the cache."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option, Typer

from tunefarm.cli import options as o
from tunefarm.cli.display import (
    print_export,
    print_json,
    print_left_out,
    print_model_export,
    print_schedule,
    print_table,
    warn_of_unverified,
)
from tunefarm.cli.workloads import TAKES_WORKLOAD, ListFile, single, takes_workload, takes_workloads
from tunefarm.core.errors import CacheMissError
from tunefarm.core.wording import timed

if TYPE_CHECKING:
    from tunefarm.core.network import Network
    from tunefarm.core.workload import Workload

cache_app = Typer()


@takes_workloads
def query(
    workload: "Workload | Network | ListFile",
    exact: Annotated[bool, Option("--exact", help="Exit with 3 unless this very workload is tuned.")] = False,
    target: o.TargetName = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Print the best known schedule.

    It is a tuned one, a tuned range's, a tuned neighbour's, or a prediction.
    """
    from tunefarm.core.network import Network

    if isinstance(workload, ListFile):
        from tunefarm.cli.list_reading import read_list
        from tunefarm.cli.lists import query_list

        lines = read_list(workload, target=target)
        with o.open_farm(tracker, token_file) as farm:
            raise Exit(query_list(farm, lines, exact, as_json))
    counts = workload.workloads if isinstance(workload, Network) else {workload: 1}
    with o.open_farm(tracker, token_file) as farm:
        found = [farm.query(one, target=target, exact=exact) for one in counts]
    if as_json:
        print_json(found if isinstance(workload, Network) else found[0])
    elif isinstance(workload, Network):
        rows = [
            (one.workload, count, one.match, timed(one.latency_us, one.timing))
            for one, count in zip(found, counts.values(), strict=True)
        ]
        print_table(("WORKLOAD", "COUNT", "MATCH", "TIME"), rows, "")
        print_left_out(workload.left_out)
    else:
        print_schedule(found[0])


@takes_workloads
def export(
    workload: "Workload | Network | ListFile",
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="An earlier export there is added to.")],
    allow_unverified: Annotated[
        bool, Option("--allow-unverified", help="Accept a nearest or predicted schedule.")
    ] = False,
    target: Annotated[list[str] | None, Option(help="A target's name or a device class. It may repeat.")] = None,
    no_compare: Annotated[
        bool, Option("--no-compare", help="In an ONNX model, use every kernel, and not only those that are faster.")
    ] = False,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Write a kernel's files, which work without tunefarm.

    They are its source, binary, header, example and manifest. An ONNX model also gives one that ONNX Runtime runs.
    """
    from tunefarm.core.network import Network

    if isinstance(workload, ListFile):
        from tunefarm.cli.list_reading import read_list
        from tunefarm.cli.lists import export_list

        lines = read_list(workload)
        with o.open_farm(tracker, token_file) as farm:
            raise Exit(export_list(farm, lines, output, target or (), allow_unverified, as_json))
    with o.open_farm(tracker, token_file) as farm:
        try:
            schedules, model = farm._export(workload, output, target, allow_unverified, not no_compare)
        except CacheMissError as error:
            raise CacheMissError(f"{error}{'' if allow_unverified else ', or pass --allow-unverified'}") from None
    warn_of_unverified(schedules)
    if as_json:
        print_json(schedules, **({"model": model} if isinstance(workload, Network) else {}))
    else:
        print_export(schedules, output)
        if model:
            print_model_export(model, output)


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
        (one.workload, one.target, timed(one.latency_us, one.timing), one.gflops and f"{one.gflops:.4g}", one.origin)
        for one in found
    ]
    empty = "the cache is empty; try `tunefarm tune bmm 16 384 384 64`"
    print_table(("WORKLOAD", "TARGET", "TIME", "GFLOP/S", "ORIGIN"), rows, empty)


@cache_app.command(context_settings=TAKES_WORKLOAD)
@takes_workload
def remove(
    workload: "Workload | Network",
    target: o.TargetName = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Take a workload's entry out of the cache. Its trials stay, and the next `tune` times their best again."""
    with o.open_admin(tracker, token_file) as admin:
        schedule = admin.remove_entry(single(workload, "cache remove"), target)
    if as_json:
        print_json(schedule)
    else:
        print(f"removed {schedule.workload} for {schedule.target} from the cache")
