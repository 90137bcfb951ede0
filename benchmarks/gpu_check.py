"""Runs `tunefarm gpu-check` from a checkout with nothing installed, and writes a table and CSVs beside its file."""

import argparse
import csv
import re
import sys
from pathlib import Path

from tunefarm.core.errors import TunefarmError
from tunefarm.gpu_check.cases import timed_products
from tunefarm.gpu_check.check import Options, check_gpu
from tunefarm.gpu_check.wording import result_line, verdict, weight_gb_per_s
from tunefarm_agent.gpu.monitor import IfBusy

HEADINGS = ("Workload", "L2", "Trials", "Default µs", "Tuned µs", "Library", "Its µs", "Speed over it", "Share of peak")
HEADINGS += ("GB/s of weights",)


def table_cells(timing):
    best_us, library_us = timing.latency_us, timing.library_latency_us
    return [
        f"`{timing.workload}`",
        timing.timing,
        str(len(timing.trials)),
        f"{timing.default_latency_us:.1f}",
        f"{best_us:.1f}",
        *([timing.library, f"{library_us:.1f}", f"{library_us / best_us:.2f}×"] if library_us else ["-"] * 3),
        f"{timing.workload.flops / best_us / 1e3 / timing.peak_gflops:.0%}",
        f"{speed:.0f}" if (speed := weight_gb_per_s(timing)) else "-",
    ]


def write_table(path, report):
    rows = [HEADINGS, ["---"] * len(HEADINGS), *map(table_cells, report.timings)]
    findings = [f"- {' '.join(result_line(one).split())}" for one in report.findings]
    caveats = [f"- `{one.workload}` was {one.conditions}" for one in report.timings if one.conditions]
    table = [f"| {' | '.join(row)} |" for row in rows]
    path.write_text("\n".join([f"# {verdict(report)}", "", *findings, *caveats, "", *table, ""]))


def write_recording(folder, report, timing):
    """A recording has a column for each knob, then status and time_ms."""
    kernel, device = (
        re.sub(r"\W+", "_", str(one)).strip("_") for one in (timing.workload, report.target.properties["name"])
    )
    (folder / kernel).mkdir(exist_ok=True)
    with (folder / kernel / f"{device}.csv").open("w", newline="") as file:
        rows, knobs = csv.writer(file), list(timing.config)
        rows.writerow([*knobs, "status", "time_ms"])
        for one in timing.trials:
            rows.writerow([*map(one.config.get, knobs), one.outcome, one.latency_us and one.latency_us / 1e3])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check"), help="a folder")
    parser.add_argument("--device", type=int, default=Options.device)
    parser.add_argument("--samples", type=int, help="schedules to verify")
    parser.add_argument("--trials", type=int, default=Options.trials, help="at most, for each workload")
    parser.add_argument("--seconds", type=float, default=Options.seconds, help="for the whole check")
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("B", "M", "N", "K"))
    parser.add_argument("--verify-only", action="store_true")
    parser.add_argument("--no-sanitizer", dest="sanitizer", action="store_false")
    parser.add_argument("--no-guard-bands", dest="guard_bands", action="store_false", help="for your own sanitizer")
    parser.add_argument("--if-busy", choices=list(IfBusy))
    flags = vars(parser.parse_args())
    folder, shapes, if_busy = (flags.pop(name) for name in ("output", "shape", "if_busy"))
    try:
        options = Options(**flags, timed=timed_products(shapes or []), if_busy=IfBusy.chosen(if_busy))
        report = check_gpu(options, folder / "gpu-check.json", lambda result: print(result_line(result), flush=True))
    except TunefarmError as error:
        sys.exit(f"error: {error}")
    write_table(folder / "table.md", report)
    for timing in report.timings:
        write_recording(folder, report, timing)
    print(f"{verdict(report)}; the report is in {folder / 'gpu-check.json'}")
    sys.exit(bool(report.faults))


if __name__ == "__main__":
    main()
