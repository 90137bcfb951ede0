"""What to try next."""

import math
from collections.abc import Iterator

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.dtypes import FLOAT16, FLOAT32
from tunefarm.core.explanation import Explanation, beats_peak
from tunefarm.core.index import round_up
from tunefarm.core.operators.attention.workload import Attention
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.target import Problem
from tunefarm.core.trial import Outcome
from tunefarm.core.workload import Workload

_AT_THE_LIMIT = 0.85
_FEW_TRIALS = 48
_LAUNCH_US = 5
_TUNED = ("exact", "range")
_FAILURE_ADVICE = {
    Outcome.RUN_TIMEOUT: "Some trials ran out of time. If they are only slow, --run-timeout lets them be tried again.",
    Outcome.INVALID: "Some schedules pass the device's limits. A restriction would keep them from using up trials.",
    Outcome.COMPILE_ERROR: "Some schedules do not compile. Mend the source, or rule them out with a restriction.",
    Outcome.WRONG_RESULT: "Some schedules give other results. If that is only rounding, raise rtol or atol.",
    Outcome.CRASHED: "Some schedules crash. Look for a tile that does not divide the size, or an aligned load.",
}


def advice_for(problem: Problem, facts: Explanation, cores: int) -> list[str]:
    """`cores` are those of the target's largest device."""
    found = list(_on_tuning(problem, facts, cores))
    if not (problem.workload.recorded or problem.workload.ranges):
        found += problem.target.kind.part("advice")(problem, facts, cores)
    for outcome in dict.fromkeys(group.outcome for group in facts.failures):
        if outcome == Outcome.COMPILE_ERROR and _all_failed(facts):
            continue
        if outcome in _FAILURE_ADVICE and (problem.workload.custom or outcome == Outcome.RUN_TIMEOUT):
            found.append(_FAILURE_ADVICE[Outcome(outcome)])
    if facts.schedule.reference == "default":
        found.append("Give expected data, or a mistake that every schedule shares will go unseen.")
    if problem.workload.custom and not problem.workload.flops:
        found.append("Give flops in the job, to place the kernel on the roofline.")
    return found


def _all_failed(facts: Explanation) -> bool:
    return facts.schedule.match not in _TUNED and 0 < sum(group.count for group in facts.failures) == facts.trials


def _on_tuning(problem: Problem, facts: Explanation, cores: int) -> Iterator[str]:
    schedule, share, command = (
        facts.schedule,
        facts.roofline and facts.roofline.share,
        f"tunefarm tune {problem.workload}",
    )
    if problem.target.kind.accelerator:
        command += f" --target {problem.target.device_class}"
    library_is_faster = (schedule.library_latency_us or math.inf) < 0.95 * (schedule.latency_us or 0)
    if beats_peak(schedule) or (facts.roofline and facts.roofline.beaten):
        counts = "Check the job's flops and the sizes of its arguments. " if problem.workload.custom else ""
        yield f"{counts}To measure the device's limits again, run `{command} --remeasure` while it is quiet."
    if _all_failed(facts):
        also = "" if problem.workload.custom else ", and with `tunefarm doctor`"
        yield f"Every trial has failed. Start with the first message{also}."
    elif 0 < cores < problem.workload.threads:
        yield f"No device of this target has more than {cores} cores to run it on: try --threads {cores}."
    elif schedule.match not in _TUNED:
        yield f"This schedule is a guess. Measure it, and look for better: `{command}`."
    elif share and share > _AT_THE_LIMIT and not library_is_faster:
        yield "It is near this device's limit, so more trials will gain little."
    elif facts.trials < _FEW_TRIALS and not _is_small(problem.workload):
        yield f"Only {facts.trials} schedules have been tried. Try more: `{command} --trials 128`."
    if library_is_faster:
        yield f"{schedule.library} is faster here. Use it for this shape, unless an epilogue saves you another pass."


def _is_small(workload: Workload) -> bool:
    """Whether a job may well have tried all of it."""
    return isinstance(workload, CustomKernel) and workload.points.count < _FEW_TRIALS


def on_a_gpu(problem: Problem, facts: Explanation, _: int) -> Iterator[str]:
    workload, occupancy = problem.workload, facts.occupancy
    bound, sms = facts.roofline and facts.roofline.bound, problem.target.properties["sms"]
    if isinstance(workload, Contraction) and workload.dtype.tensor_cores and not workload.tensor_cores:
        yield f"{workload.weights} weights rule out tensor cores. If they fit float16, pass --weights float16."
    if isinstance(workload, Contraction | Attention) and not workload.dtype.tensor_cores:
        yield (
            "float16 would use this GPU's tensor cores, and sums stay float32. "
            f"If no value is above {FLOAT16.largest:,.0f}, pass --dtype float16."
        )
    if isinstance(workload, Contraction):
        if bound == "memory" and workload.out_dtype.bits > workload.dtype.bits:
            yield f"Memory bounds it, so a {workload.dtype} output would help: leave out --out-dtype."
        if ragged := [size for size in workload.extents[2:] if size % 8 and size > 8]:
            padded = round_up(ragged[0], 8)
            yield f"{ragged[0]} is no multiple of 8, which may rule out the widest loads. Pad it to {padded}."
    if occupancy and occupancy.blocks < sms:
        yield f"Its {occupancy.blocks} blocks leave some of the {sms} SMs idle. A larger batch would cost little more."
    if occupancy and occupancy.spill_bytes:
        yield f"Each thread keeps {occupancy.spill_bytes} bytes on its stack. A smaller tile may fit the registers."
    if (facts.schedule.latency_us or _LAUNCH_US) < _LAUNCH_US:
        yield "A launch takes as long as this kernel. Capture its calls in a CUDA graph, or fuse it with the next."


def on_a_cpu(problem: Problem, facts: Explanation, cores: int) -> Iterator[str]:
    workload, bound = problem.workload, facts.roofline and facts.roofline.bound
    if workload.custom:
        return
    if isinstance(workload, Contraction) and not workload.constant and workload.extents[0] == 1:
        yield "If b is a weight, --constant b packs it once and not on every call."
    if bound == "memory" and workload.arguments[0].dtype is FLOAT32 and workload.constant_place is None:
        yield "Memory bounds it. --dtype float16 halves the bytes, and sums stay float32."
    if cores > workload.threads and (facts.schedule.latency_us or 0) > 20:
        yield f"It runs on {workload.threads} of the device's {cores} cores: try --threads {cores}."
