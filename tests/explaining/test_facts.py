import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import placed, run_on
from tests.support.kernels import made_up_target
from tests.support.recordings import made_up
from tunefarm.cli.display import print_schedule
from tunefarm.core.explanation import Explanation
from tunefarm.core.gpus import catalogued
from tunefarm.core.schedule import Launch
from tunefarm.core.target import Problem
from tunefarm.core.trial import Observation
from tunefarm.explaining.advice import advice_for
from tunefarm.explaining.features import meaning_of
from tunefarm.explaining.limits import occupancy_of, roofline_of
from tunefarm.explaining.trials import grouped_failures, measured_effects
from tunefarm.kernels.backends import TEMPLATES, memory_probe, space_for

GUESS = tunefarm.ScheduleInfo(
    match="predicted",
    verified=False,
    latency_us=None,
    origin="predicted",
    template="t",
    config={},
    workload="",
    target="",
)


def test_the_knobs_that_matter_are_found_though_the_search_changed_them_together():
    rng, trials = random.Random(0), []
    for _ in range(200):
        tile, way = rng.choice([1, 2, 4]), rng.choice(["rows", "columns"])
        idle = tile if rng.random() < 0.6 else rng.choice([1, 2, 4])
        latency_us = 100 / tile * (1.5 if way == "rows" else 1) * rng.uniform(0.99, 1.01)
        trials.append(Observation({"tile": tile, "way": way, "idle": idle}, latency_us))
    tile, way, *others = measured_effects(trials, "measured")
    assert (tile.knob, tile.best, tile.worst, tile.slowdown) == ("tile", "4", "1", pytest.approx(4, rel=0.1))
    assert (way.knob, way.worst, way.slowdown) == ("way", "rows", pytest.approx(1.5, rel=0.1))
    assert all(one.slowdown < 1.1 for one in others)


def test_a_knob_is_compared_with_the_winners_value_and_never_blames_it():
    times_us = {1: 300, 2: 100, 4: 120}
    trials = [
        Observation({"tile": tile, "way": way}, times_us[tile] * (1.5 if way == "rows" else 1))
        for tile, way in list(itertools.product(times_us, ("rows", "columns"))) * 20
    ]
    (tile,) = measured_effects(trials, "measured", [{"tile": 4, "way": "rows"}])
    assert (tile.knob, tile.best, tile.worst, tile.slowdown) == ("tile", "4", "1", pytest.approx(2.5, rel=0.05))
    (tile,) = measured_effects(trials, "measured", [{"tile": 1, "way": "rows"}, {"tile": 2, "way": "columns"}])
    assert (tile.best, tile.worst) == ("2", "4")
    assert measured_effects(trials, "measured", [{"tile": 8, "way": "rows"}]) == []


@pytest.mark.parametrize(
    ("latency_us", "memory_us", "beaten", "share"),
    [(19.8, 5, (), 1), (13, 5, ("arithmetic",), None), (40, 60, ("memory",), None)],
)
def test_a_floor_that_the_kernel_runs_below_is_flagged_and_not_lent(latency_us, memory_us, beaten, share, capsys):
    problem = Problem(workload := tunefarm.matmul(100, 100, 100), made_up_target())
    figures = {"latency_us": latency_us, "gflops": 2000 / latency_us, "peak_gflops": 100, "memory_floor_us": memory_us}
    timed = replace(GUESS, match="exact", **figures)
    own = roofline_of(problem, timed, ())
    assert (own.beaten, own.share, own.bound is None) == (beaten, share, bool(beaten))
    lent = roofline_of(problem, GUESS, [(workload, timed)])
    assert (lent.arithmetic_floor_us, lent.memory_floor_us) == pytest.approx(
        [min(20, latency_us), min(memory_us, latency_us)]
    )
    rest = {"words": (), "occupancy": None, "trials": 99, "knobs": (), "failures": (), "advice": (), "source": None}
    advice = advice_for(problem, Explanation(schedule=timed, roofline=own, **rest), 1)
    assert ("--remeasure" in str(advice), "near this" in str(advice)) == (bool(beaten), not beaten)
    print_schedule(timed)
    assert ("beat its probe" in capsys.readouterr().out) == ("arithmetic" in beaten)


def test_every_feature_of_every_template_has_a_meaning(tmp_path):
    half = {"dtype": "float16"}
    workloads = [
        *(
            tunefarm.matmul(64, 64, 64, constant="b", **options)
            for options in ({}, half, {"weights": "int4", "group": 32})
        ),
        *(tunefarm.attention(1, 2, queries, 64, keys=64) for queries in (1, 64)),
        *(tunefarm.conv2d(1, 8, 16, 16, 8, 3, 3, **options) for options in ({}, half, {"groups": 8})),
        tunefarm.softmax(64, 64),
        tunefarm.rotary(8, 2, 64),
    ]
    spaces = [space_for(Problem(one, target)) for one in workloads for target in (made_up_target(), catalogued("v100"))]
    assert {space.template for space in spaces} == set(TEMPLATES)
    spaces.append(space_for(made_up(tmp_path).problem))
    assert {name for space in spaces for name in space.feature_names() if not meaning_of(name)} == set()
    assert meaning_of("from_another_tool") == ""


def test_failures_that_differ_only_in_numbers_are_one_group_and_none_goes_uncounted():
    wrong = [("wrong_result", f"out[{at}] is {at / 7}, not nan") for at in range(5)]
    errors = [
        ("compile_error", f"note\nk.c:1: error: no {one}{other}") for one, other in itertools.product("abcd", "wxyz")
    ]
    groups = grouped_failures([*errors, *wrong, ("crashed", "")])
    assert (groups[0].count, groups[0].message) == (5, wrong[0][1])
    assert sum(one.count for one in groups) == 22 and len(groups) == 9 and groups[-1].outcome == "crashed"


def test_a_roofline_says_where_its_floors_come_from():
    workload, target = tunefarm.matmul(100, 100, 100), made_up_target()
    timed = replace(GUESS, latency_us=40.0, peak_gflops=100.0, memory_floor_us=5.0)
    own = roofline_of(Problem(workload, target), timed, ())
    assert (own.origin, own.bound, own.share, own.moved_bytes) == ("measured", "arithmetic", 0.5, 120_000)
    thin = Problem(tunefarm.matmul(1, 200, 200), target)
    borrowed = roofline_of(thin, GUESS, [(workload, timed)])
    assert (borrowed.origin, borrowed.bound, borrowed.share) == ("borrowed", "memory", None)
    assert roofline_of(thin, GUESS, ()).origin == "unknown"
    published = roofline_of(Problem(workload, catalogued("v100")), GUESS, ())
    assert (published.origin, published.memory_floor_us) == ("published", pytest.approx(120_000 / 900e3))


@pytest.mark.parametrize(("registers", "shared_bytes", "resident"), [(32, 0, 8), (128, 0, 2), (32, 32 << 10, 3)])
def test_occupancy_is_set_by_the_scarcest_resource(registers, shared_bytes, resident):
    launch = Launch("k", (10, 2, 1), (256, 1, 1), shared_bytes)
    found = occupancy_of(catalogued("v100"), launch, {"registers": registers, "spill_bytes": 0})
    assert (found.blocks, found.resident_blocks, found.share) == (20, resident, resident / 8)


def test_a_gpus_memory_probe_reads_the_inputs_and_writes_all_of_the_output():
    source = memory_probe(Problem(tunefarm.matmul(32, 32, 32), catalogued("v100")))
    a, b, out = (placed(np.full((32, 32), bits, np.int32), 16) for bits in (1, 4, 0))
    run_on(source, [a, b, out])
    assert (out == 5).all() and (a == 1).all()
