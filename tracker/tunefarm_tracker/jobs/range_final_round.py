"""Ends a range's job in two rounds.

The first times the finalists in turns at each size, and so decides the variants and their table. The second verifies
the kernel that joins them, over the whole range, and times it beside the default and the cached incumbent.
"""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from tunefarm.core.dispatch import TableRow, look_up
from tunefarm.core.errors import TunefarmError
from tunefarm.core.ranges import Sizes, corners, load_of
from tunefarm.core.reports import RangeInfo, SizeTiming
from tunefarm.core.schedule import Build, Config
from tunefarm.core.speedups import Speedup
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.core.wording import summary
from tunefarm.kernels.range_space import RangeSpace
from tunefarm.search.finals import choose_winner
from tunefarm.search.variants import regrets_of
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.jobs.final_round import Ending, finish, require_sound, store_winner
from tunefarm_tracker.jobs.rounds import Round
from tunefarm_tracker.store.tables import entries
from tunefarm_tracker.workers import tasks

_CONTENDERS = 9
_MAX_LOAD_AT_THE_TOP = 8
"""The range's upper end is timed too, unless it is so many times the work that finalists are timed at."""
_ATTEMPTS = 2
_JOINED, _INCUMBENT, _DEFAULT = range(3)


async def run_range_final_round(context: TrackerContext, ending: Ending) -> None:
    """Puts the winner in the cache and marks the job done, in one transaction."""
    spec, problem, promising, notes = ending.spec, ending.problem, ending.promising, ending.notes
    space, entry = tasks.space_of(problem), await context.database.read(entries.find, problem)
    assert isinstance(space, RangeSpace)
    kept = await context.cache.build_of(entry, notes) if entry else None
    earlier = entry.describe().range if entry and kept else None
    old_variants = earlier.variants if entry and earlier and space.owns(entry.schedule) else ()
    leading = promising if spec.verifies else promising[: len(space.bands)]
    listed = map(space.schedule, [space.default(), *leading, *old_variants, *promising])
    configs = [one.config for one in dict.fromkeys(listed)][:_CONTENDERS]
    builds = await asyncio.gather(*(ending.build(context, space.schedule(one)) for one in configs))
    alone = {number: one.binary for number, one in enumerate(builds) if isinstance(one, Build)}
    tried = ending.trials_of(dict(enumerate(configs)))
    finished = await ending.rounds.run(alone, tried, timed=space.timed, without_library=True)
    first = {number: one for number, one in finished.report.results.items() if number in alone}
    if spec.verifies:
        own = [first.get(number, one) for number, one in enumerate(builds) if configs[number] in promising]
        await require_sound(context, spec, finished.device, [one for one in own if isinstance(one, Measurement)])
    failures = [f"{one.outcome}: {summary(one.message)}" for one in first.values() if one.outcome is not Outcome.OK]
    if not (samples_us := _by_size(first, space.timed)):
        raise TunefarmError(f"no finalist passed the final round ({failures[0] if failures else 'none compiled'})")
    notes += [f"a finalist failed its full verification ({one})" for one in failures[:1]]
    guidance = await context.learner.guidance(problem, notes)
    top = corners(space.workload)[-1]
    affordable = load_of(space.workload, top, problem.target.kind.accelerator) <= _MAX_LOAD_AT_THE_TOP
    has_default = 0 in first and bool(first[0].samples_us)
    for attempts_left in reversed(range(_ATTEMPTS)):
        variants, table, joined = await context.workers.run(
            tasks.join_variants, problem, guidance, configs, regrets_of(samples_us)
        )
        only_default = has_default and variants == configs[:1]
        contenders = {_JOINED: joined.binary}
        contenders |= {_INCUMBENT: kept.binary} if kept and kept.binary.identity != joined.binary.identity else {}
        contenders |= {_DEFAULT: alone[0]} if has_default and not only_default else {}
        tried = ending.trials_of({_JOINED if only_default else _DEFAULT: configs[0]})
        finished = await ending.rounds.run(contenders, tried, timed=[*space.timed, *([top] if affordable else [])])
        results = finished.report.results
        if attempts_left and not spec.verifies and _default_is_faster(_by_size(results, space.timed)):
            samples_us = _by_size({0: first[0]}, space.timed)
            continue
        # Only the sizes past the timed ones are new to a variant, so a failure is blamed on the one that serves those.
        others = {number: one for number, one in first.items() if configs[number] != variants[table[-1].variant]}
        if results[_JOINED].samples_us or not attempts_left or not (samples_us := _by_size(others, space.timed)):
            break
        notes.append(f"a variant was dropped ({results[_JOINED].outcome}: {summary(results[_JOINED].message)})")
    if entry and _INCUMBENT in contenders and results[_INCUMBENT].outcome is Outcome.RUN_TIMEOUT:
        notes.append("the cached kernel passed its time limit, so it could not be compared, and stays")
        await context.database.write(finish, spec, entry, finished.device, "; ".join(notes))
        return
    passed = {
        one: results[one].samples_us for one in (_JOINED, _INCUMBENT) if one in contenders and results[one].samples_us
    }
    if _JOINED not in passed or len(passed) < len(contenders.keys() - {_DEFAULT}):
        failed = results[_INCUMBENT if _JOINED in passed else _JOINED]
        notes.append(
            f"the {'cached' if _JOINED in passed else 'new'} kernel fails ({failed.outcome}: {summary(failed.message)})"
        )
    if not passed:
        raise TunefarmError(notes[-1])
    winner, build = choose_winner(passed, None if spec.budget.remeasure else _INCUMBENT), joined
    schedule = space.schedule(variants[table[-1].variant])
    if entry and kept and earlier and (winner == _INCUMBENT or _INCUMBENT not in contenders):
        notes.append("no new schedule beat the cached one by more than the noise")
        schedule, build, variants, table = entry.schedule, kept, list(earlier.variants), list(earlier.table)
    figures = _figures(
        space, variants, table, results[winner], results.get(_JOINED if only_default else _DEFAULT), finished
    )
    figures |= ending.conditions(finished, results[winner])
    figures |= await ending.rounds.limits(finished.report, build.binary, results[winner])
    await context.database.write(
        store_winner, spec, problem, schedule, build, finished.device, figures, "; ".join(notes)
    )


def _default_is_faster(samples_us: Mapping[Sizes, Mapping[int, Sequence[float]]]) -> bool:
    """Compares size by size, since only the joined kernel is timed at the range's upper end."""
    both = [own for own in samples_us.values() if {_DEFAULT, _JOINED} <= own.keys()]
    return sum(Speedup.of(own[_DEFAULT], own[_JOINED]).log for own in both) > 0


def _by_size(results: Mapping[int, Measurement], timed: Sequence[Sizes]) -> dict[Sizes, dict[int, Sequence[float]]]:
    samples_us: defaultdict[Sizes, dict[int, Sequence[float]]] = defaultdict(dict)
    for number, result in results.items():
        for one in result.by_size:
            if one.sizes in timed:
                samples_us[one.sizes][number] = one.samples_us
    return dict(samples_us)


def _figures(
    space: RangeSpace,
    variants: Sequence[Config],
    table: Sequence[TableRow],
    result: Measurement,
    default: Measurement | None,
    finished: Round,
) -> dict[str, object]:
    """The whole range's figures are geometric means over the sizes that finalists are timed at."""
    workload = space.workload
    defaults, libraries = (
        {one.sizes: one.latency_us for one in (other.by_size if other else ())}
        for other in (default, finished.report.library)
    )
    timings = [
        SizeTiming(
            sizes=one.sizes,
            variant=look_up(table, one.sizes) or 0,
            latency_us=one.latency_us,
            gflops=workload.at(one.sizes).flops / one.latency_us / 1e3,
            default_latency_us=defaults.get(one.sizes),
            library_latency_us=libraries.get(one.sizes),
        )
        for one in sorted(result.by_size, key=lambda one: one.sizes)
        if one.sizes in (*space.timed, corners(workload)[-1])
    ]
    if not (usual := [one for one in timings if one.sizes in space.timed]):
        raise TunefarmError("the device reported no time at any size; upgrade tunefarm on its host")
    whole = RangeInfo(
        workload=str(workload),
        sizes=tuple(map(str, workload.ranges)),
        lows=corners(workload)[0],
        variants=tuple(variants),
        table=tuple(table),
        timings=tuple(timings),
    )
    figures: dict[str, object] = {"range": asdict(whole), "library": finished.report.library_name[:80] or None}
    for name in ("latency_us", "gflops", "default_latency_us", "library_latency_us"):
        values = [getattr(one, name) for one in usual]
        figures[name] = statistics.geometric_mean(values) if all(values) else None
    return figures
