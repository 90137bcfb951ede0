"""The commands that take recordings: files of trials that were measured elsewhere."""

import gc
import json
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tunefarm.cli import options as o
from tunefarm.cli.display import print_table, say
from tunefarm.core.errors import InputError
from tunefarm.core.host.logs import printable
from tunefarm.core.wording import duration

if TYPE_CHECKING:
    from tunefarm.core.custom.workload import CustomKernel
    from tunefarm.core.recording import Recording, Row

_MARKS = (1, 4, 8, 16, 25, 50, 100, 200, 500, 1000)
_FILE_HELP = "A Kernel Tuner cache, T4 results, or a CSV kept as KERNEL/DEVICE.csv. Any may be gzipped."
_IMPORT_HELP = f"{_FILE_HELP} Or the file that gpu-check wrote."
JobFile = Annotated[Path | None, Option("--job", metavar="FILE", help="The job file of the kernel that was measured.")]
Sizes = Annotated[list[str] | None, Option("--size", metavar="NAME=VALUE", help="Replaces a size in that file.")]
Measured = Annotated[
    str | None, Option("--target", help="With --job, the target or device class that it was measured on.")
]


def import_(
    files: Annotated[list[Path], Argument(metavar="FILE", help=_IMPORT_HELP, show_default=False)],
    job: JobFile = None,
    sizes: Sizes = None,
    target: Measured = None,
    tracker: o.TrackerAddress = None,
    token_file: o.TokenFile = None,
    as_json: o.Json = False,
) -> None:
    """Add recordings to the pool, all or none. Their rows guide the search, and are never exact hits."""
    from tunefarm.core.recording import Recording, TemplateRecording
    from tunefarm.formats.recordings.reading import read_importable

    gc.disable()  # Millions of rows would be searched again and again for cycles, and have none.
    if bool(job) != bool(target):
        raise InputError("rows are tied to a job by its file and a target; give both --job and --target")
    workload = _read_job(job, sizes)
    found = [(file, one) for file in files for one in read_importable(file)]
    recordings = [_tied(workload, file, one) for file, one in found if isinstance(one, Recording)]
    of_templates = [one for _, one in found if isinstance(one, TemplateRecording)]
    del found
    if workload and of_templates:
        raise InputError("a report of gpu-check names its own workloads and GPU; leave --job and --target out")
    if workload and len({(one.workload.shape, one.device) for one in recordings if one.workload.shape}) > 1:
        raise InputError("these rows are of several sizes or devices; import each with its own --size and --target")
    with o.open_models(tracker, token_file) as models:
        added, targets = models.import_trials(recordings, workload, target, of_templates)
    sent: list[Recording | TemplateRecording] = [*recordings, *of_templates]
    taken = [(one, name) for one, name in zip(sent, targets, strict=True) if name]
    if left_out := len(sent) - len(taken):
        say(
            f"warning: left out {left_out} of {len(sent)} workloads, whose templates the tracker has in another version"
        )
    items = [
        {
            "workload": str(workload or one.workload),
            "target": name,
            "outcomes": dict(Counter(row.result.outcome for row in one.rows)),
        }
        for one, name in taken
    ]
    if as_json:
        print(json.dumps({"added": added, "items": items}, indent=2))
        return
    rows = [
        (item["workload"], item["target"], len(one.rows), duration(_best_us(one.rows)))
        for item, (one, _) in zip(items, taken, strict=True)
    ]
    print_table(("WORKLOAD", "TARGET", "SCHEDULES", "FASTEST"), rows, "run gpu-check with the tracker's release")
    known = sum(len(one.rows) for one, _ in taken) - added
    print(f"imported {added:,} trials" + (f"; {known:,} were in the pool already" if known else ""))


def replay(
    file: Annotated[Path, Argument(metavar="FILE", help=_FILE_HELP, show_default=False)],
    pool: Annotated[
        list[Path] | None, Option(metavar="OTHER", help="A recording to learn from. It may repeat.")
    ] = None,
    trials: Annotated[int | None, Option(help="Trials for each seed. Default: until the best time plateaus.")] = None,
    seeds: Annotated[int, Option(help="How many times to search.")] = 1,
    job: JobFile = None,
    sizes: Sizes = None,
    target: Measured = None,
    as_json: o.Json = False,
) -> None:
    """Run the farm's search against a recording. It needs no tracker, and prints how near the best it came."""
    from tunefarm.core.budget import Budget
    from tunefarm.core.sizes import positive_int
    from tunefarm.formats.recordings.reading import read_recording, read_recordings

    Budget(trials), positive_int("--seeds", seeds)
    workload = _read_job(job, sizes)
    recording, others = _tied(workload, file, read_recording(file)), []
    if workload:
        allowed = tuple(row for row in recording.rows if workload.allows(row.config))
        if not allowed:
            raise InputError(f"no row of {file} is within the job's lists and restrictions; name another")
        recording = replace(recording, rows=allowed)
    recording = replace(recording, device=target or recording.device)
    for path in pool or ():
        found = [_tied(workload, path, one) for one in read_recordings(path)]
        if (kernel := found[0].workload.kernel) != recording.workload.kernel:
            say(f"warning: {path} is left out: its kernel is {kernel}, not {recording.workload.kernel}")
        else:
            if any(one.problem == recording.problem for one in found):
                say(f"warning: {path} is the recording that is being searched, so the pool holds the answer")
            others += found
    from tunefarm.search.replay import Replay

    search = Replay(recording, others)
    runs = [search.run(trials, seed) for seed in range(seeds)]
    if as_json:
        print(json.dumps({"runs": [[row.number for row in run] for run in runs]}))
    else:
        _print_runs(recording, runs, len(others))


def _read_job(file: Path | None, sizes: list[str] | None) -> "CustomKernel | None":
    from tunefarm.core.sizes import named_sizes
    from tunefarm.formats.jobs.files import read_job

    if sizes and not file:
        raise InputError("--size is for --job; give both, or neither")
    return read_job(file, named_sizes(sizes or [])) if file else None


def _tied(workload: "CustomKernel | None", file: Path, recording: "Recording") -> "Recording":
    from tunefarm.core.recording import Recorded, tied_to

    if workload is None:
        return recording
    if workload.sizes and set(recording.workload.extents) - {1, *workload.extents}:
        say(
            f"warning: {file} has the size {recording.workload.shape}, and is taken for {workload}; --size changes that"
        )
    try:
        return replace(tied_to(workload, recording), workload=Recorded(workload.kernel, recording.workload.shape))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _best_us(rows: Sequence["Row"]) -> float | None:
    return min(filter(None, (row.result.latency_us for row in rows)), default=None)


def _print_runs(recording: "Recording", runs: Sequence[Sequence["Row"]], pooled: int) -> None:
    best_us, longest = _best_us(recording.rows), max(map(len, runs))
    if best_us is None:
        raise InputError("no row of this recording has the status ok, so it has no best to come near; name another")
    what = f"{recording.workload.kernel} on {recording.device}: {len(recording.rows):,} schedules"
    print(printable(f"{what}, the fastest recorded at {duration(best_us)}; {pooled} recordings in the pool"))
    print(f"The best possible time over the best found, with {len(runs)} seed{'s' if len(runs) > 1 else ''}:")
    rows = []
    for trials in [*(mark for mark in _MARKS if mark < longest), longest]:
        scores = [best_us / (_best_us(run[:trials]) or float("inf")) for run in runs]
        rows.append((trials, *(f"{summary(scores):.3f}" for summary in (statistics.mean, min, max))))
    print_table(("TRIALS", "MEAN", "WORST", "BEST"), rows, "")
