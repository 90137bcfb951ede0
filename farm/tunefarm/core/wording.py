"""Figures in words, as the commands and the web pages both show them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tunefarm.core.dispatch import lower_ends
from tunefarm.core.reports import MIN_HELD_OUT, DeviceInfo, JobInfo, ModelInfo, RangeInfo

if TYPE_CHECKING:
    from tunefarm.core.explanation import KnobEffect, Occupancy, Roofline

_UNITS = ((1e6, "s"), (1e3, "ms"), (1, "µs"))


def duration(latency_us: float | None) -> str | None:
    if latency_us is None:
        return None
    value, unit = next((latency_us / scale, unit) for scale, unit in _UNITS if latency_us >= scale or scale == 1)
    if 0 < value < 0.001:
        return "under 1 ns"
    return f"{value:.{3 if value < 10 else 2 if value < 100 else 1}f} {unit}"


def timed(latency_us: float | None, timing: str | None) -> str | None:
    """Returns a duration with its timing method, if it has one."""
    text = duration(latency_us)
    return f"{text} (L2 {timing})" if text and timing else text


def spelt(value: object) -> str:
    """Writes a knob's value as a job file does."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def knobs(config: Mapping[str, object]) -> str:
    return " ".join(f"{name}={spelt(value)}" for name, value in config.items())


def tally(outcomes: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "none"


def job_state(info: JobInfo) -> str:
    """Returns a job's state, or `waiting` or `paused` if its note says that it makes no progress."""
    held = (word for word in ("waiting", "paused") if info.message.startswith(word))
    return next(held, info.state) if info.state in ("queued", "running") else info.state


def device_states(info: DeviceInfo) -> list[str]:
    return ["offline", info.state] if info.offline and info.state not in ("offline", "removed") else [info.state]


def scaled(count: int, unit: str) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.3g} {('', 'k', 'M', 'G', 'T')[power]}{unit}"


def roofline_words(roofline: "Roofline") -> list[str]:
    moved = scaled(roofline.moved_bytes, "B")
    intensity = roofline.flops / roofline.moved_bytes
    work = f"arithmetic intensity {intensity:.3g} FLOP/byte ({scaled(roofline.flops, 'FLOP')}, {moved} moved)"
    lines = [work if roofline.flops else f"it moves {moved}"]
    floors = {"arithmetic": roofline.arithmetic_floor_us, "memory": roofline.memory_floor_us}
    origins = {
        "measured": "measured beside it",
        "borrowed": "scaled from those of another tuned workload",
        "published": "from the data sheet",
    }
    if known := [f"{name} {duration(floor)}" for name, floor in floors.items() if floor]:
        lines.append(f"lower bounds on time, {origins.get(roofline.origin, roofline.origin)}: {', '.join(known)}")
    else:
        lines.append("the device's limits are not known until something is tuned on it")
    if roofline.beaten:
        which = "both bounds are" if roofline.beaten[1:] else f"the {roofline.beaten[0]} bound is"
        return [*lines, f"{which} wrong, since the kernel is faster; how near it is to the device's limit is not known"]
    verdict = [f"bound by {roofline.bound}"] if roofline.bound else []
    if roofline.share:
        verdict.append(f"it runs at {roofline.share:.0%} of {'that' if roofline.bound else 'the known'} limit")
    return [*lines, "; ".join(verdict)] if verdict else lines


def occupancy_words(own: "Occupancy") -> list[str]:
    return [
        f"{own.registers} registers per thread, {own.spill_bytes} bytes spilled, "
        f"{own.shared_bytes / 1024:.3g} KB shared memory",
        f"{own.resident_blocks} blocks of {own.threads} threads fit an SM: {own.share:.0%} occupancy",
    ]


def effect_words(effect: "KnobEffect") -> str:
    cost = f"{effect.worst} takes {effect.slowdown:.2f}× as long as {effect.best}"
    return f"{effect.knob}: {cost}{'' if effect.origin == 'predicted' else ', on average'} ({effect.origin})"


def model_verdict(info: ModelInfo) -> str:
    """Says how a model ranks beside the analytic policy, and whether enough trials were held out to tell."""
    ours, lead = info.report.held_out, info.report.lead
    if ours is None:
        return "too few trials have been held out to judge it on"
    evidence = f"only {ours.trials} held-out trials, which is too few to trust"
    evidence = evidence if ours.trials < MIN_HELD_OUT else f"{ours.trials:,} held-out trials"
    if lead is None:
        return f"it was judged on {evidence}"
    how = "no better than" if lead == 0 else "better than" if lead > 0 else "worse than"
    return f"it ranks {how} no model, judged on {evidence}"


def summary(message: str) -> str:
    """Returns the most informative line of a compiler's or a device's message."""
    lines = message.strip().splitlines() or [""]
    return next((line for line in lines if "error" in line.lower()), lines[0]).strip()[:300]


def table_words(whole: RangeInfo) -> list[str]:
    """Says where a range's variants change."""
    lines = []
    for row in whole.table:
        ends = zip(whole.sizes, lower_ends(whole.table, row, whole.lows), row.up_to, strict=True)
        spans = (f"{name} {low}..{high}" if low < high else f"{name} {low}" for name, low, high in ends)
        lines.append(f"{', '.join(spans)}: variant {row.variant}")
    return lines
