"""Workloads whose sizes have ranges: how they are read, what they hold, and where they are timed and verified."""

import itertools
import random

import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tunefarm.cli.workloads import read_line
from tunefarm.core.dispatch import TableRow
from tunefarm.core.index import Variable, ceil_div, evaluator, minimum, parse_index, substitute
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.ranges import edge_sizes, sizes_within, timed_sizes
from tunefarm.core.target import Device, Problem
from tunefarm.kernels.backends import space_for
from tunefarm.runtime.host import cpu_target
from tunefarm_tracker.learning.policy import Guidance
from tunefarm_tracker.workers import tasks

LINEAR = "matmul 1..4096 768 768 --epilogue bias --constant b"


@pytest.mark.parametrize(
    "words",
    [
        LINEAR,
        "bmm 1..8 4..99 64 32",
        "einsum 'bsk,kn->bsn' b=1..8 s=1..512 k=8 n=16",
        "attention 1..8 12 1..512 64 --mask",
        "attention 2 12 1..512 64 --keys 1..512",
        "attention 2 12 1..512 64 --keys 512",
        "attention 1 4 1 64 --keys 1..2048",
        "softmax 1..9 7",
        "layernorm 2..9 7 --residual",
        "rmsnorm 1..9 7",
    ],
)
def test_words_and_specs_give_the_same_workload_back(words):
    workload = read_line(words)
    assert workload.ranges and str(workload) == words
    assert workload_from_spec(workload.to_spec()) == workload


def test_python_ranges_leave_out_their_end_and_one_size_is_that_size():
    assert tunefarm.matmul(range(1, 4097), 768, 768, epilogue="bias", constant="b") == read_line(LINEAR)
    assert read_line("matmul 5..5 8 8") == tunefarm.matmul(range(5, 6), 8, 8) == tunefarm.matmul(5, 8, 8)


def test_a_range_has_a_key_of_its_own_that_never_changes():
    words = (LINEAR, LINEAR.replace("1..", "2.."), LINEAR.replace("1..", ""))
    assert len({read_line(one).digest for one in words}) == 3
    assert read_line(LINEAR).digest[:16] == "8ff5a326c4883fbb"
    assert (
        read_line("einsum 'bsk,nk->bsn' b=1..8 s=1..512 k=768 n=768 --epilogue bias --constant b").digest[:16]
        == "8ff5a326c4883fbb"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("matmul 9..3 8 8", "smaller end first"),
        ("matmul 0..8 8 8", "starts below 1"),
        ("matmul -2..8 8 8", "starts below 1"),
        ("matmul 1.. 8 8", "both ends"),
        ("matmul 1...8 8 8", "LO..HI"),
        ("matmul 1-8 8 8", "two dots"),
        ("matmul 1..9999999999 8 8", "at most"),
        ("matmul 8 1..8 8", "size N cannot have a range: only M can"),
        ("bmm 2 8 8 1..8", "size K cannot have a range: only B and M can"),
        ("matmul 1..8 8 8 --constant a", "since the constant a has it"),
        ("bmm 1..8 8 8 8 --constant b", "since the constant b has it"),
        ("einsum 'bsk,kn->sbn' b=1..4 s=1..4 k=2 n=2", "side by side"),
        ("softmax 8 1..8", "size COLS cannot"),
        ("attention 1 1..8 8 8", "size H cannot"),
        ("attention 1 1 8 8 --keys 9..3", "size keys"),
    ],
)
def test_a_bad_range_gets_one_line_with_the_cause(words, cause):
    with pytest.raises(tunefarm.InputError, match=cause) as raised:
        read_line(words)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("size", "cause"), [(range(1, 9, 2), "no step"), (range(8), "below 1"), (range(9, 3), "no size")]
)
def test_so_does_a_bad_python_range(size, cause):
    with pytest.raises(tunefarm.InputError, match=cause):
        tunefarm.softmax(size, 8)


def test_a_device_refuses_a_range_that_is_too_large_or_that_its_agent_does_not_know():
    device = Device("one", "host", made_up_target(), 1, 1 << 30, takes_ranges=True)
    assert device.refusal(read_line(LINEAR)) is None
    assert "use a narrower range" in device.refusal(tunefarm.matmul(range(1, 10**6), 768, 768))
    assert "upgrade tunefarm" in Device("old", "host", made_up_target(), 1, 1 << 30).refusal(read_line(LINEAR))


@pytest.mark.parametrize(
    ("tuned", "asked", "sizes"),
    [
        (LINEAR, "matmul 177 768 768 --epilogue bias --constant b", (177,)),
        (LINEAR, "matmul 1 768 768 --epilogue bias --constant b", (1,)),
        (LINEAR, "einsum 'bsk,nk->bsn' b=3 s=5 k=768 n=768 --epilogue bias --constant b", (15,)),
        (LINEAR, "matmul 4097 768 768 --epilogue bias --constant b", None),
        (LINEAR, "matmul 177 768 768 --constant b", None),
        (LINEAR, "matmul 177 768 768 --epilogue bias --constant b --threads 2", None),
        (LINEAR, "einsum 'km,kn->mn' m=177 k=768 n=768 --epilogue bias --constant b", None),
        (LINEAR, "matmul 2..4097 768 768 --epilogue bias --constant b", None),
        ("bmm 1..8 4..99 6 5", "matmul 9 6 5", (1, 9)),
        ("bmm 1..8 4..99 6 5", "bmm 2 3 6 5", None),
        ("attention 1..8 2 1..64 8 --layout bshd", "attention 3 2 1 8", (3, 1)),
        ("attention 1..8 2 1..64 8 --layout bshd", "attention 3 2 2 8", None),
        ("attention 1..8 2 1..64 8", "attention 3 2 9 8 --keys 10", None),
        ("attention 1..8 2 1..64 8", "attention 3 2 1..9 8 --keys 1..9", None),
        ("attention 1 2 1..64 8 --keys 1..64", "attention 1 2 9 8", (9, 9)),
    ],
)
def test_a_range_holds_just_the_workloads_that_move_the_same_bytes(tuned, asked, sizes):
    assert sizes_within(read_line(tuned).simplified(), read_line(asked)) == sizes


def test_trials_are_timed_at_sizes_spread_over_the_range_and_some_are_ragged():
    values = [rows for (rows,) in timed_sizes(read_line(LINEAR).simplified(), accelerator=True)]
    assert (values[0], values[-1]) == (1, 4096) and all(
        one < other <= 3 * one for one, other in itertools.pairwise(values)
    )
    assert any(one % 2 for one in values[-4:]) and any(one % 16 == 0 for one in values[:-1])
    assert timed_sizes(tunefarm.matmul(range(10**6, 10**7), 768, 768).simplified(), accelerator=False) == [(10**6,)]


def test_a_product_that_is_timed_at_few_rows_leaves_the_larger_sizes_to_their_own_default():
    problem = Problem(tunefarm.matmul(range(1, 4097), 32000, 4096, constant="b"), cpu_target())
    space = space_for(problem)
    narrow = space.at(space.timed[-1]).default()
    regrets = {sizes: {0: 0.2, 1: 0.0} for sizes in space.timed}
    variants, table, _ = tasks.join_variants(problem, Guidance(None, [], False), [space.default(), narrow], regrets)
    assert variants == [narrow, space.at((4096,)).default()] and narrow["block_rows"] < variants[1]["block_rows"]
    assert [row.up_to for row in table] == [(2 * space.timed[-1][0],), (4096,)]


def test_a_ranges_constant_is_charged_at_least_what_one_size_is():
    ranged, fixed = (tunefarm.matmul(rows, 8192, 4096, dtype="float16", constant="b") for rows in (range(1, 9), 8))
    assert ranged.check_bytes > fixed.check_bytes + 8 * 8192 * 4096 * 2


def test_each_variant_is_verified_at_every_remainder_and_at_both_ends_of_its_sizes():
    space = space_for(Problem(read_line(LINEAR), made_up_target("avx512")))
    configs = [space.repair({**space.default(), "tile_rows": rows, "tile_vectors": 2}) for rows in (6, 14)]
    dispatch = space.join(configs, [TableRow((700,), 0), TableRow((4096,), 1)]).entrypoint.dispatch
    rows = {one for (one,) in edge_sizes(dispatch)}
    assert {1, 700, 701, 4096} <= rows and len(rows) < 70
    assert {one % 6 for one in rows if one <= 700} == set(range(6))
    assert {one % 14 for one in rows if one > 700} == set(range(14))


def test_a_formula_survives_as_text_and_other_text_is_refused():
    rng, sizes = random.Random(0), (Variable("batch_size", 1, 9), Variable("num_rows", 1, 500))
    batch, rows = sizes
    for formula in (batch * ceil_div(rows, 128) * 6, (rows + 5) * 320 + 64, minimum(rows, 7) + (rows - 1) % 3, 0):
        read = evaluator(parse_index(str(formula), sizes), sizes)
        for values in ([rng.randint(one.low, one.high) for one in sizes] for _ in range(20)):
            assert read(values) == substitute(formula, dict(zip(map(str, sizes), values, strict=True)))
    for text in ("", "num_keys", "num_rows ** 9", "print(1)", "1.5", "num_rows / 0", "(" * 999):
        with pytest.raises(ValueError, match="no formula"):
            parse_index(text, sizes)
