"""Results as text or as JSON, on standard output."""

import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunefarm.core.explanation import beats_peak
from tunefarm.core.host.logs import printable
from tunefarm.core.wording import duration, job_state, knobs, table_words, tally, timed
from tunefarm.formats.onnx_export import LIBRARY, MODEL

if TYPE_CHECKING:
    from tunefarm.core.network import LeftOut, ModelExport, NetworkInfo
    from tunefarm.core.reports import JobInfo, RangeInfo, ScheduleInfo

_BAR = 24


def say(message: str) -> None:
    """Progress and messages go to standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def print_json(value: Any, **more: Any) -> None:
    data = {"items": list(map(asdict, value))} if isinstance(value, list) else asdict(value)
    print(json.dumps(data | {name: one and asdict(one) for name, one in more.items()}, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str) -> None:
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    if not cells:
        say(if_empty)
        return
    print(*_aligned(headings, cells), sep="\n")


def _aligned(headings: Sequence[str], cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (headings, *cells)]


def when(unix_s: float | None) -> str | None:
    return None if unix_s is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_s))


def print_schedule(schedule: "ScheduleInfo", **more: str | Sequence[str]) -> None:
    kinds = {
        "exact": "exact: measured and verified on this target"
        if schedule.verified
        else f"exact: {schedule.origin}, not measured here",
        "range": f"range: verified on this target, as part of {schedule.range.workload if schedule.range else ''}",
        "nearest": f"nearest: adapted from {schedule.neighbour}; neither measured nor verified",
        "predicted": "predicted: neither measured nor verified",
    }
    lines = {"workload": schedule.workload, "target": schedule.target}
    lines["match"] = kinds.get(schedule.match, schedule.match)
    whole = schedule.range if schedule.match == "exact" else None
    if schedule.latency_us:
        lines["time"] = f"{timed(schedule.latency_us, schedule.timing)}"
        lines["time"] += "; this and the next lines are geometric means over the sizes" if whole else ""
    if schedule.conditions:
        lines["caveat"] = schedule.conditions
    if schedule.latency_us and schedule.gflops:
        lines["speed"] = f"{schedule.gflops:.4g} GFLOP/s"
        if beats_peak(schedule):
            lines["speed"] += (
                f"; the peak is not known, since the kernel beat its probe ({schedule.peak_gflops:.4g} GFLOP/s)"
            )
        elif schedule.peak_gflops:
            share = min(1, schedule.gflops / schedule.peak_gflops)
            lines["speed"] += f", {share:.0%} of this device's measured peak ({schedule.peak_gflops:.4g} GFLOP/s)"
        if other_us := schedule.library_latency_us:
            lines["library"] = (
                f"{other_us / schedule.latency_us:.2f}× the speed of {schedule.library}"
                f" ({duration(other_us)} on the same device and threads)"
            )
    if schedule.latency_us and (other_us := schedule.default_latency_us):
        lines["default"] = f"{other_us / schedule.latency_us:.2f}× the speed of the default ({duration(other_us)})"
    if schedule.reference == "default":
        lines["checked"] = "against the default schedule's output, since the job has no expected data"
    how: dict[str, str | Sequence[str]] = {"schedule": f"{schedule.template}: {knobs(schedule.config)}"}
    if whole:
        variants = [f"variant {number}: {knobs(config)}" for number, config in enumerate(whole.variants)]
        how = {"sizes": timing_lines(whole), "table": table_words(whole), "schedule": [schedule.template, *variants]}
    print_fields({**lines, **how, **more})


def timing_lines(whole: "RangeInfo") -> list[str]:
    """A range's speed against its sizes."""
    fastest = max(one.gflops for one in whole.timings)
    rows = [
        [
            *map(str, (*one.sizes, one.variant, duration(one.latency_us), f"{one.gflops:.4g}")),
            *(f"{us / one.latency_us:.2f}×" if us else "-" for us in (one.default_latency_us, one.library_latency_us)),
            "#" * round(_BAR * one.gflops / fastest),
        ]
        for one in whole.timings
    ]
    return _aligned([*map(str.upper, whole.sizes), "VARIANT", "TIME", "GFLOP/S", "DEFAULT", "LIBRARY", ""], rows)


def print_job(info: "JobInfo", as_json: bool) -> None:
    if as_json:
        print_json(info)
    elif info.state == "done" and info.best:
        more = {"job": f"{info.job}: {tally(info.outcomes)} in {info.spent_s:.1f} s"} if info.job else {}
        print_schedule(info.best, **more, **({"note": info.message} if info.message else {}))
    elif info.state != "failed":
        best = {"fastest": f"{timed(info.best.latency_us, info.best.timing)}"} if info.best else {}
        print_fields({"job": f"{info.job}", "state": job_state(info), "trials": tally(info.outcomes), **best})


def print_network(info: "NetworkInfo", as_json: bool) -> None:
    if as_json:
        print(json.dumps({"job": None, "best": None, **asdict(info)}, indent=2))
        return
    rows = [
        (
            one.workload,
            one.count,
            duration(one.before_us),
            timed(one.after_us, one.best.timing if one.best else None),
            one.share and f"{one.share:.1%}",
            one.message,
        )
        for one in info.workloads
    ]
    total = ("all calls", sum(one.count for one in info.workloads), duration(info.before_us), duration(info.after_us))
    print_table(
        ("WORKLOAD", "COUNT", "BEFORE", "AFTER", "SHARE", "NOTE"),
        [*rows, (*total, "", f"trials: {tally(info.outcomes)}")],
        "",
    )
    print_left_out(info.left_out)


def warn_of_unverified(schedules: Iterable["ScheduleInfo"]) -> None:
    for one in schedules:
        if not one.verified:
            say(f"warning: {one.workload} for {one.target} is {one.match}: neither measured nor verified")


def print_export(schedules: Sequence["ScheduleInfo"], folder: object) -> None:
    workloads, targets = ({getattr(one, name): None for one in schedules} for name in ("workload", "target"))
    what = f"{len(workloads)} workloads" if len(workloads) > 1 else schedules[0].workload
    print(printable(f"exported {what} for {', '.join(targets)} to {folder}"))


def print_model_export(model: "ModelExport", folder: Path) -> None:
    from tunefarm.runtime.host import usable_cores

    uses = f"runs {model.operators} of its nodes on kernels for {model.target}"
    advice = f"register {folder / LIBRARY} with ONNX Runtime to load it" if model.operators else "it is as the original"
    print(printable(f"{folder / MODEL} {uses}; {advice}"))
    print_left_out(model.left_out)
    if model.threads and model.threads < (cores := usable_cores()):
        print(
            f"its kernels use {model.threads} of this host's {cores} cores, and ONNX Runtime by default uses all: "
            f"set intra_op_num_threads = {model.threads}, or tune and export with --threads {cores}"
        )


def print_left_out(left_out: Sequence["LeftOut"]) -> None:
    for reason in dict.fromkeys(one.reason for one in left_out):
        operators = ", ".join(f"{one.operator} ({one.count})" for one in left_out if one.reason == reason)
        print(printable(f"not taken, since {reason}: {operators}"))


def print_fields(lines: Mapping[str, str | Sequence[str]]) -> None:
    for name, texts in lines.items():
        for number, text in enumerate([texts] if isinstance(texts, str) else texts):
            print(f"{'' if number else name:<10}{printable(text)}")
