"""Choosing a range's variants and their table, on made-up times."""

import math

import pytest

import tunefarm
from tests.gpu.interpreted import space_on
from tests.support.kernels import made_up_target
from tunefarm.core.dispatch import TableRow, look_up
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.search.variants import MAX_VARIANTS, TableBuilder, choose_variants, regrets_of

ROWS = [(2**power,) for power in range(11)]


def space_of(workload):
    return space_for(Problem(workload, made_up_target()))


def table_of(space, regrets, speed=lambda sizes, config: 1.0):
    configs = {number: {**space.default(), "name": number} for own in regrets.values() for number in own}
    variants, table = TableBuilder(space, configs, regrets, speed).build()
    return [TableRow(row.up_to, variants[row.variant]["name"]) for row in table]


def test_what_slows_a_whole_round_favours_no_contender():
    slowing = [1, 1, 3, 3, 3]
    regrets = regrets_of({(8,): {0: [10 * one for one in slowing], 1: [11 * one for one in slowing]}})
    assert regrets == {(8,): {0: 0, 1: pytest.approx(math.log(1.1))}}


def test_a_variant_is_added_only_while_it_pays():
    close = {sizes: {0: 0.004 * (place % 2), 1: 0.004 * (1 - place % 2)} for place, sizes in enumerate(ROWS)}
    apart = {sizes: {0: 0.2 * (place > 4), 1: 0.2 * (place <= 4), 2: 0.05} for place, sizes in enumerate(ROWS)}
    each = {sizes: {one: 0.3 * (one != place) for one in range(11)} for place, sizes in enumerate(ROWS)}
    assert len(choose_variants(close, [0, 1])) == 1
    assert choose_variants(apart, [0, 1, 2]) == (0, 1)
    assert len(choose_variants(each, range(11))) == MAX_VARIANTS
    assert 2 in choose_variants(apart, [2])


def test_a_boundary_lies_where_the_predicted_times_cross():
    space = space_of(tunefarm.matmul(range(1, 4097), 64, 64))
    regrets = {(16,): {0: 0, 1: 0.2}, (256,): {0: 0.2, 1: 0}}
    for crossing, end in ((17, 16), (64, 64), (128, 128)):

        def speed(sizes, config, crossing=crossing):
            return math.exp(0.2 * config["name"] * (1 if sizes[0] > crossing else -1))

        assert table_of(space, regrets, speed) == [TableRow((end,), 0), TableRow((4096,), 1)]


def test_a_large_batch_that_was_not_timed_follows_a_small_one_of_its_length():
    space = space_of(tunefarm.attention(range(1, 65), 2, range(1, 513), 8))
    short, long = {0: 0, 1: 0.3}, {0: 0.3, 1: 0}
    table = table_of(space, {(1, 4): short, (64, 4): short, (64, 16): short, (1, 16): short, (1, 512): long})
    assert [look_up(table, sizes) for sizes in ((1, 1), (64, 16), (64, 512))] == [0, 0, 1]
    assert len(table) == 2


def test_split_k_serves_no_size_at_which_its_workspace_would_be_too_large():
    space = space_on("v100", tunefarm.matmul(range(1, 65537), 4096, 4096, dtype="float16"))
    configs = {0: space.default(), 1: space.repair({**space.default(), "split_depth": 8})}
    regrets = {(rows,): {0: 0.3, 1: 0} for rows in (16, 256)}
    variants, table = TableBuilder(space, configs, regrets, lambda *_: 1.0).build()
    assert [variants[look_up(table, [rows])]["split_depth"] for rows in (16, 65536)] == [8, 1]
