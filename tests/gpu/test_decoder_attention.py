"""CUDA attention as decoders use it, with both of the template's methods: in the interpreter, and by counts."""

import functools
import itertools
import math
import random
import subprocess

import numpy as np
import pytest

import tunefarm
from benchmarks.gpu_decoding_counts import KEYS, SHAPES, cache_reads, one_query
from tests.gpu.interpreted import interpret, space_on
from tests.gpu.ptx.memory import BadAccessError, RaceError
from tests.gpu.test_planted_faults import assert_caught
from tests.support.decoders import GROUPINGS, random_decoder_attention
from tests.support.programs import need
from tests.support.ranges import check_at, edges_of
from tests.support.scale import SCALE
from tests.support.transformers import assert_as_pytorch, assert_verified, extreme_cases
from tunefarm.core.dispatch import TableRow
from tunefarm.core.gpus import catalogued
from tunefarm.core.index import Variable
from tunefarm.core.ranges import corners
from tunefarm.core.sizes import BATCH
from tunefarm.gpu_check.pytorch_attention import attention_call
from tunefarm.kernels.backends import compile_for
from tunefarm.kernels.cuda.compiler import blocks_per_sm, broken_limit

METHODS = ("tiled", "decoding")
SERVING = tunefarm.attention(range(1, 65), 32, 1, 128, kv_heads=8, keys=range(1, 8193), dtype="float16")
each_gpu = pytest.mark.parametrize("target", ["v100", "t4"])
each_seed = pytest.mark.parametrize("seed", range(SCALE))
each_grouping = pytest.mark.parametrize("grouping", GROUPINGS, ids=str)


def random_config(rng, space, method):
    """Most split even a short cache."""
    if rng.random() < 0.3:
        return space.repair({**space.default(), "method": method})
    config = {knob.name: rng.choice(knob.values) for knob in space.knobs}
    return space.repair({**config, "method": method, "split_keys": rng.choice((32, 32, 64, 2048))})


def shallow_attention(rng, grouping, queries, keys):
    """The tiled kernel's deep or many heads take the interpreter long."""
    drawn = (random_decoder_attention(rng, grouping, queries, keys, threads=1) for _ in itertools.count())
    return next(one for one in drawn if one.depth <= 64 and one.batch * one.heads * one.depth <= 512)


def check_fixed(target, workload, choose):
    space, inputs = space_on(target, workload), workload.make_inputs(np.random.default_rng(1))
    config = choose(space)
    try:
        assert_verified(workload, inputs, interpret(space.render(config), workload, inputs))
    except Exception as error:
        error.add_note(f"{workload} {config}")
        raise


@each_seed
@each_grouping
@each_gpu
def test_random_decoding_schedules_agree_with_pytorch(target, grouping, seed):
    rng = random.Random(f"decoding/{target}/{grouping}/{seed}")
    queries, keys = rng.choice((1, 1, 2, 5, 7)), rng.choice((1, 3, 50, 64, 139, 200))
    workload = random_decoder_attention(rng, grouping, queries, keys, threads=1)
    check_fixed(target, workload, lambda space: random_config(rng, space, "decoding"))


@each_seed
@each_grouping
@each_gpu
def test_random_tiled_schedules_agree_with_pytorch(target, grouping, seed):
    rng = random.Random(f"tiled/{target}/{grouping}/{seed}")
    workload = shallow_attention(rng, grouping, rng.choice((1, 7, 40, 70)), rng.choice((1, 3, 50, 64, 100)))
    check_fixed(target, workload, lambda space: random_config(rng, space, "tiled"))


@each_seed
@each_grouping
@each_gpu
def test_a_range_of_both_methods_reads_a_cache_in_place(target, grouping, seed):
    rng = random.Random(f"{target}/{grouping}/{seed}")
    queries = rng.choice((1, 3, range(1, 8)))
    workload = shallow_attention(rng, grouping, queries, range(1, 101))
    if workload.batch > 1:
        workload = workload.over({BATCH: Variable(BATCH, 1, 2)})
    space, top = space_on(target, workload), corners(workload)[-1]
    configs = [random_config(rng, space, method) for method in rng.sample(METHODS, 2)]
    source = space.join(configs, [TableRow((*top[:-1], cut := rng.randint(33, 70)), 0), TableRow(top, 1)])
    for sizes in [(*top[:-1], 2), (*top[:-1], cut), top, rng.choice(edges_of(source))]:
        check_at(workload, sizes, functools.partial(interpret, source, sizes=sizes), configs)


@each_gpu
def test_the_tiled_kernel_takes_a_diagonal_anywhere(target):
    """It lies far before the first key, on a step's edge and beside it, and several steps in."""
    options = {"keys": range(1, 201), "causal_lower_right": True, "dtype": "float16"}
    workload = tunefarm.attention(1, 1, range(1, 101), 16, **options)
    space = space_on(target, workload)
    config = space.repair({**space.default(), "method": "tiled", "block_queries": 32, "block_keys": 32})
    source = space.render(config)
    for sizes in [(100, 3), (65, 33), (64, 33), (40, 71), (40, 72), (40, 73), (33, 200)]:
        check_at(workload, sizes, functools.partial(interpret, source, sizes=sizes), config)


def test_the_tiled_kernel_skips_the_steps_that_the_lower_right_mask_hides():
    workload = tunefarm.attention(1, 1, 128, 32, keys=192, causal_lower_right=True, dtype="float16")
    space = space_on("t4", workload)
    source = space.render(space.repair({**space.default(), "block_queries": 64, "block_keys": 64}))
    assert cache_reads(workload, source).by_width.total() == (128 + 192) * 2 * 32 * 2


@pytest.mark.parametrize(
    ("depth", "dtype"),
    [(1, "float32"), (6, "float16"), (20, "bfloat16"), (131, "float16"), (254, "float32"), (255, "bfloat16")],
)
def test_decoding_takes_any_head_dimension(depth, dtype):
    workload = tunefarm.attention(1, 3, 1, depth, keys=150, kv_heads=1, dtype=dtype)
    check_fixed("v100", workload, lambda space: {**space.default(), "method": "decoding"})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_decoding_joins_masked_rows_and_large_inputs_as_pytorch_does(dtype):
    for workload, inputs in list(extreme_cases(dtype))[-2:]:
        space = space_on("t4", workload)
        source = space.render(space.adapt({"method": "decoding", "block_rows": 8, "split_blocks": 8}))
        assert len(source.entrypoint.steps) == 2
        assert_as_pytorch(workload, inputs, interpret(source, workload, inputs))


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("__syncthreads();", "", RaceError),
        ("key0 < end; key0 += stride", "key0 < end; key0 += 2 * stride", AssertionError),
        ("< end &&", "<= end &&", BadAccessError),
        ("> last ?", "> last + 1 ?", AssertionError),
        ("row_sum *= rescale", "row_sum *= 1.0f", AssertionError),
        ("split < splits;", "split < splits - 1;", AssertionError),
    ],
)
def test_a_fault_planted_in_the_decoding_kernel_is_caught(old, new, error):
    workload = tunefarm.attention(1, 2, 6, 32, keys=301, kv_heads=1, causal_lower_right=True, dtype="float16")
    assert_caught("v100", workload, {"method": "decoding", "warps": 2, "lane_keys": 2}, old, new, 0, error)


@each_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_query_fills_the_sms_in_one_wave_with_no_spill(target, shape, dtype):
    space = space_on(target, one_query(*shape, dtype))
    source = space.render(space.default())
    resources, step = compile_for(catalogued(target), source).resources, source.entrypoint.steps[0]
    resident = blocks_per_sm(space.limits, step.block[0], resources["registers"], step.shared_bytes)
    assert space.sms <= step.grid[0] <= resident * space.sms
    assert resources["spill_bytes"] == 0


@pytest.mark.parametrize(("target", "shape"), [("v100", SHAPES[1]), ("t4", (8, 1, 128))], ids=str)
def test_each_byte_of_the_cache_is_read_once_in_wide_loads(target, shape):
    space = space_on(target, workload := one_query(*shape, "float16"))
    reads = cache_reads(workload, space.render(space.default()))
    assert (reads.by_width, reads.repeats()) == ({16: 2 * workload.arguments[1].size_bytes}, 0)


def test_the_masked_end_of_a_static_cache_is_not_read():
    space = space_on("t4", workload := one_query(*SHAPES[1], "float16", mask=True))
    reads = cache_reads(workload, space.render(space.default()), np.where(np.arange(KEYS) < 256, 0, -np.inf))
    assert reads.by_width.total() == 2 * workload.arguments[1].size_bytes * 256 // KEYS


@each_gpu
def test_the_splits_follow_a_calls_sizes(target):
    space = space_on(target, SERVING)
    entrypoint, sms = space.render(space.default()).entrypoint, catalogued(target).properties["sms"]

    def grids(*sizes):
        return [step.grid[0] for step in entrypoint.steps_at(sizes)]

    assert (grids(1, 100), entrypoint.workspace_at((1, 100)), grids(64, 8192)) == ([8], 0, [512])
    assert all(sms <= grids(batch, 4096)[0] <= 4 * sms for batch in (1, 2, 3, 7))
    for sizes in ((batch, keys) for batch in range(1, 65) for keys in (1, 129, 1000, 8192)):
        assert entrypoint.workspace_at(sizes) <= entrypoint.workspace_bytes
        assert all(own <= step.grid[0] for own, step in zip(grids(*sizes), entrypoint.steps, strict=False))


@each_gpu
def test_the_default_decodes_few_queries_and_tiles_many(target):
    options = {"keys": range(1, 4097), "kv_heads": 8, "causal_lower_right": True, "dtype": "float16"}
    space = space_on(target, tunefarm.attention(1, 32, range(1, 513), 128, **options))
    methods = [space.at((queries, 4096)).default()["method"] for queries in (1, 2, 64, 512)]
    assert methods == ["decoding", "decoding", "tiled", "tiled"]
    assert space.default()["method"] == "tiled"
    assert space.render(space.at((1, 4096)).default()).entrypoint.dispatch.table == (TableRow((32, 4096), 0),)


@pytest.mark.parametrize("target", ["v100", "t4", "sm_86"])
def test_schedules_are_settled_within_limits_and_described(target):
    rng, methods = random.Random(target), set()
    for grouping in GROUPINGS:
        space = space_on(target, random_decoder_attention(rng, grouping, 2, rng.choice((5, 5000)), threads=1))
        for config in (space.default(), *(space.mutate(space.sample(rng), rng) for _ in range(6))):
            methods.add(config["method"])
            assert space.adapt(config) == config
            assert not any(broken_limit(step, catalogued(target)) for step in space.render(config).entrypoint.steps)
            assert set(features := space.features(config)) <= set(space.feature_names())
            assert all(map(math.isfinite, features.values())) and features["estimate"] > 0
            assert ("split among" in " ".join(space.describe(config))) == (config["method"] == "decoding")
    assert methods == set(METHODS)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_newer_gpus_decode_too(target):
    workload = tunefarm.attention(1, 8, 2, 128, keys=300, kv_heads=2, mask_per_head=True, dtype="bfloat16")
    check_fixed(target, workload, lambda space: {**space.default(), "method": "decoding"})


def test_nvcc_builds_an_export_that_takes_a_capacity(rig, tmp_path):
    rig.farm.export(SERVING, tmp_path / "out", target="t4", allow_unverified=True)
    example = (tmp_path / "out/example.cu").read_text()
    _, *words = example.splitlines()[2].strip(" *").partition(" &&")[0].split()
    subprocess.run([need("nvcc"), *words, "-Werror", "all-warnings"], cwd=tmp_path / "out", check=True)
    assert any("_join" in path.read_text() and "kv_capacity" in path.read_text() for path in tmp_path.glob("out/*.cu"))


@pytest.mark.parametrize("mask", [{}, {"mask_per_head": True}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (5, 9), (9, 9), (9, 5), (3, 1)])
def test_the_pytorch_baseline_is_given_the_same_attention(queries, keys, mask):
    workload = tunefarm.attention(2, 6, queries, 16, keys=keys, kv_heads=2, causal_lower_right=True, **mask)
    expected, _ = workload.reference(workload.make_inputs(np.random.default_rng(0)))
    np.testing.assert_allclose(attention_call(workload, "cpu")(), expected, atol=1e-4)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_the_tiled_kernels_shifted_loads_keep_out_what_lies_past_the_keys(layout):
    options = {"keys": range(1, 40), "kv_heads": 2, "layout": layout, "dtype": "float16"}
    space = space_on("t4", workload := tunefarm.attention(1, 4, 3, 19, **options))
    source = space.render(config := {**space.default(), "method": "tiled"})
    assert "shifted<" in source.text
    for sizes in [(1,), (17,), (39,)]:
        check_at(workload, sizes, functools.partial(interpret, source, sizes=sizes), config)
