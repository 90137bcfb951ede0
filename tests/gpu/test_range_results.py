"""CUDA kernels that take their sizes at run time, in the interpreter, against numpy and PyTorch."""

import functools
import random

import pytest

import tunefarm
from tests.gpu.interpreted import interpret, space_on
from tests.gpu.test_contraction_results import ENGINES
from tests.support.ranges import RANDOM_RANGES, check_at, edges_of, every_size, random_kernel
from tests.support.scale import SCALE
from tunefarm.core.dispatch import TableRow
from tunefarm.kernels.cuda.nvrtc import find_nvrtc


def check(workload, source, sizes, note):
    for one in sizes:
        check_at(workload, one, functools.partial(interpret, source, sizes=one), note)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize(("kind", "cases"), [("product", 3), ("attention", 1), ("rows", 1)])
@pytest.mark.parametrize(("target", "dtype"), ENGINES)
def test_small_ranges_are_right_at_every_size(target, dtype, kind, cases, seed):
    rng = random.Random(f"small/{target}/{dtype}/{kind}/{seed}")
    for _ in range(cases):
        workload = RANDOM_RANGES[kind](rng, 18, dtype=dtype, threads=1)
        source, configs = random_kernel(rng, space_on(target, workload))
        check(workload, source, every_size(workload), configs)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize(("kind", "most"), [("product", 300), ("attention", 140), ("rows", 300)])
@pytest.mark.parametrize("target", ["v100", "t4"])
def test_large_ranges_are_right_at_their_edges_and_remainders(target, kind, most, seed):
    """The interpreter is slow, so of the many remainders of a wide tile it takes a sample."""
    rng = random.Random(f"large/{target}/{kind}/{seed}")
    workload = RANDOM_RANGES[kind](rng, most, dtype="float16", threads=1)
    source, configs = random_kernel(rng, space_on(target, workload))
    dispatch, edges = source.entrypoint.dispatch, edges_of(source)
    ends = [sizes for row in dispatch.table for sizes in (dispatch.lower_ends(row), row.up_to)]
    check(workload, source, [*ends, *edges[-3:], *rng.sample(edges, min(len(edges), 12))], configs)


@pytest.mark.parametrize("target", ["v100", "t4"])
def test_split_k_and_a_short_last_group_of_tiles_follow_the_rows(target):
    workload = tunefarm.matmul(range(1, 200), 64, 128, dtype="float16", epilogue="bias", constant="b").simplified()
    space = space_on(target, workload)
    asked = {"block_rows": 16, "block_columns": 32, "block_depth": 32, "split_depth": 2, "group_rows": 4}
    config = space.repair({**space.default(), **asked})
    assert config.items() >= asked.items()
    entrypoint = (source := space.render(config)).entrypoint
    assert [entrypoint.workspace_at([rows]) for rows in (1, 199)] == [4 * 2 * 64 * rows for rows in (1, 199)]
    assert [entrypoint.steps_at([rows])[0].grid[0] for rows in (1, 16, 17)] == [4, 4, 8]
    check(workload, source, [(1,), (17,), (64,), (65,), (97,)], config)


def test_a_variant_whose_workspace_would_be_huge_serves_only_small_sizes():
    space = space_on("v100", tunefarm.matmul(range(1, 65537), 4096, 4096, dtype="float16"))
    config = space.repair({**space.default(), "split_depth": 8})
    assert config["split_depth"] == 8
    assert space.render(config).entrypoint.dispatch.table == (TableRow((512,), 0),)
    assert space.render(space.default()).entrypoint.dispatch.table == (TableRow((65536,), 0),)


@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize(
    "workload",
    [
        tunefarm.matmul(range(1, 4097), 768, 768, dtype="float16", constant="b", epilogue="bias"),
        tunefarm.attention(range(1, 9), 12, range(1, 513), 64, dtype="float16", mask=True, layout="bshd"),
    ],
    ids=str,
)
def test_ragged_sizes_keep_tensor_cores_and_wide_accesses(target, workload):
    space = space_on(target, workload)
    source = space.render(space.default())
    ptx = find_nvrtc(source.entrypoint.sm).compile(source.text, source.entrypoint.sm).ptx
    assert "mma.sync" in ptx
    assert "st.global.v4" in ptx
    assert source.entrypoint.alignments[0] == source.entrypoint.alignments[1] == source.entrypoint.alignments[-1] == 16
