"""A report's results in words."""

from tunefarm.core.wording import duration, knobs, timed
from tunefarm.formats.gpu_report import Finding, Report, Timing


def weight_gb_per_s(timing: Timing) -> float | None:
    """The constant's bytes as they are given, with any scales and zeros, over the best time."""
    place = timing.workload.constant_place
    return None if place is None else timing.workload.arguments[place].size_bytes / timing.latency_us / 1e3


def result_line(result: Finding | Timing) -> str:
    if isinstance(result, Finding):
        schedule = f" ({knobs(result.config)})" if result.config else ""
        return f"{result.status:8} {result.name}: {result.detail}{schedule}"
    best = f"{timed(result.latency_us, result.timing)}, best of {len(result.trials)}"
    parts = [best, f"default {duration(result.default_latency_us)}"]
    if speed := weight_gb_per_s(result):
        parts.append(f"{speed:.0f} GB/s of weights")
    if result.library_latency_us:
        speed = result.library_latency_us / result.latency_us
        parts.append(f"{speed:.2f}× the speed of {result.library} ({duration(result.library_latency_us)})")
    if result.conditions:
        parts.append(result.conditions)
    return f"{'timed':8} {result.workload}: {'; '.join(parts)}"


def verdict(report: Report) -> str:
    faults = f"{report.faults or 'no'} fault{'' if report.faults == 1 else 's'}"
    return f"{faults} on {report.target.properties['name']}"
