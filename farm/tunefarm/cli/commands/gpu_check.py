"""The command that checks a real GPU."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tunefarm.cli import options as o
from tunefarm.cli.display import say
from tunefarm.cli.workloads import read_line
from tunefarm.core.errors import InputError
from tunefarm.core.host.logs import printable

_TIME_HELP = "Time this, such as 'bmm 16 384 384 64 --dtype float16', and not the usual workloads. It may repeat."


def gpu_check(
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("gpu-check.json"),
    device: Annotated[int, Option(metavar="N", help="The GPU's number among those that are visible.")] = 0,
    seconds: Annotated[float, Option(help="The searches share what verifying leaves of this time.")] = 400,
    trials: Annotated[int, Option(help="At most this many schedules are timed for each workload.")] = 128,
    samples: Annotated[int | None, Option(help="Schedules to verify. Default: 2 for each workload and engine.")] = None,
    timed: Annotated[list[str] | None, Option("--time", metavar="WORKLOAD", help=_TIME_HELP)] = None,
    verify_only: Annotated[bool, Option("--verify-only", help="Stop once the schedules are verified.")] = False,
    no_sanitizer: Annotated[bool, Option("--no-sanitizer", help="Leave compute-sanitizer out.")] = False,
    if_busy: o.IfBusyFlag = None,
    as_json: o.Json = False,
) -> None:
    """Verify and time the kernels on this host's GPU, with no farm.

    It writes one file, which you can send on, or give to `tunefarm import`.
    """
    from tunefarm.core.workload import Computation
    from tunefarm.gpu_check.check import Options, check_gpu
    from tunefarm.gpu_check.wording import result_line, verdict
    from tunefarm_agent.gpu.monitor import IfBusy

    workloads = [one for line in timed or () if isinstance(one := read_line(line), Computation)]
    if len(workloads) < len(timed or ()):
        raise InputError("--time takes one of tunefarm's own operators; give a file or a recording to `tunefarm tune`")
    options = Options(
        device=device,
        samples=samples,
        trials=trials,
        seconds=seconds,
        timed=workloads,
        verify_only=verify_only,
        sanitizer=not no_sanitizer,
        if_busy=IfBusy.chosen(if_busy),
    )
    show = say if as_json else lambda line: print(printable(line), flush=True)
    report = check_gpu(options, output, lambda result: show(result_line(result)))
    show(f"{verdict(report)}; the report is in {output}")
    if as_json:
        print(report.to_json())
    raise typer.Exit(bool(report.faults))
