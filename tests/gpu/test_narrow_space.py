"""The schedules for narrow weights, and what can be counted of their defaults."""

import random

import pytest

import tunefarm
from benchmarks.weight_counts import count_weight_reads
from tests.gpu.interpreted import space_on
from tests.support.decoders import GROUPS, WEIGHTS, random_narrow_product
from tunefarm.core.gpus import catalogued
from tunefarm.core.target import DEVICE_CLASSES, Problem
from tunefarm.kernels.backends import compile_for, peak_probe
from tunefarm.kernels.cuda.compiler import blocks_per_sm, broken_limit

KINDS = [("float16", "int4"), ("float16", "int8"), ("bfloat16", "int4"), ("bfloat16",) * 2, ("float16",) * 2]
INT4 = {"dtype": "float16", "weights": "int4", "group": 128}


@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize(("dtype", "weights"), KINDS)
@pytest.mark.parametrize("rows", [1, 16], ids=str)
def test_few_rows_take_one_launch_with_no_spill_and_enough_bytes_in_flight(target, dtype, weights, rows):
    space = space_on(target, workload := tunefarm.matmul(rows, 4096, 4096, dtype=dtype, weights=weights))
    plan, source = space.plan(space.default()), space.render(space.default())
    resources = compile_for(catalogued(target), source).resources
    assert (len(source.entrypoint.steps), resources["spill_bytes"]) == (1, 0)
    resident = space.sms * blocks_per_sm(space.limits, plan.threads, resources["registers"], plan.shared_bytes)
    in_flight_bytes = workload.arguments[1].size_bytes / plan.steps * min(1, resident / plan.blocks)
    assert in_flight_bytes >= {"v100": 900, "t4": 320}[target] * 600, "GB/s times a latency in ns"
    assert plan.blocks >= space.sms or weights == "float16"


@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize(("dtype", "weights"), KINDS)
def test_the_default_for_decoding_reads_each_weight_once_in_wide_loads(target, dtype, weights):
    decoding = space_on(target, tunefarm.matmul(range(1, 17), 4096, 4096, dtype=dtype, weights=weights))
    space = space_on(target, workload := tunefarm.matmul(16, 128, 1024, dtype=dtype, weights=weights))
    profile = count_weight_reads(workload, source := space.render(space.adapt(decoding.default())))
    value_bytes = 128 * 1024 * {"int4": 4, "int8": 8}.get(weights, 16) // 8
    assert (profile.weight_widths, profile.bank_conflicts) == ({16}, 0)
    assert [profile.reads[at] for at in range(0, value_bytes, 16)] == [1] * (value_bytes // 16)
    assert source.entrypoint.packing.packed_bytes <= 1.02 * workload.arguments[1].size_bytes
    assert 16 * profile.reads.total() <= 1.08 * workload.arguments[1].size_bytes


@pytest.mark.parametrize("target", ["v100", "t4"])
@pytest.mark.parametrize(("dtype", "weights"), KINDS[:-1])
def test_prefill_decodes_tiles_with_wide_loads_and_no_bank_conflict(target, dtype, weights):
    config = space_on(target, tunefarm.matmul(2048, 4096, 4096, dtype=dtype, weights=weights)).default()
    group = 64 if "int" in weights else None
    space = space_on(target, workload := tunefarm.matmul(128, 256, 64, dtype=dtype, weights=weights, group=group))
    profile = count_weight_reads(workload, source := space.render(space.adapt(config)), lambda blocks: blocks[:1])
    assert (config["method"], profile.bank_conflicts, max(profile.weight_widths)) == ("tiles", 0, 16)
    assert ("mma.sync" in source.text) == (dtype == "float16")


def test_a_long_range_proposes_streaming_for_its_smallest_sizes_and_tiles_for_its_largest():
    space = space_on("v100", tunefarm.matmul(range(1, 16385), 4096, 4096, **INT4))
    assert [space.at(sizes).default()["method"] for sizes in space.middles[::2]] == ["streaming", "tiles"]


@pytest.mark.parametrize("seed", range(12))
def test_schedules_are_settled_within_limits_and_have_the_same_features(seed):
    rng, usual = random.Random(seed), space_on("t4", tunefarm.matmul(1, 4096, 4096, **INT4))
    target, weights = rng.choice(DEVICE_CLASSES[1:]), WEIGHTS[seed % 4]
    dtype = rng.choice(["bfloat16", "float32", *(["float16"] * 2 if weights != "float16" else [])])
    small = random_narrow_product(rng, weights, rng.choice(GROUPS), rng.choice((1, 9, 300)), dtype=dtype, threads=1)
    space = space_on(target, small if seed < 8 else tunefarm.matmul(40, 11008, 4096, dtype=dtype, weights=weights))
    assert space.feature_names() == usual.feature_names()
    for _ in range(8):
        for config in (space.sample(rng), space.mutate(space.default(), rng), space.adapt(usual.sample(rng))):
            assert all(config[knob.name] in knob.values for knob in space.knobs)
            assert space.repair(config) == config
            assert set(space.features(config)) <= set(space.feature_names())
            assert not any(broken_limit(step, catalogued(target)) for step in space.render(config).entrypoint.steps)


def test_the_description_says_how_the_weights_are_read():
    few, many = (space_on("v100", tunefarm.matmul(rows, 4096, 4096, **INT4)) for rows in (1, 2048))
    assert "stay int4 in memory, and stream through registers" in few.describe(few.default())[0]
    assert "decodes each tile once" in many.describe(many.default())[0]


@pytest.mark.parametrize(("weights", "tensor_cores"), [("int4", True), ("bfloat16", False)])
def test_the_peak_probe_uses_the_units_that_the_kernel_does(weights, tensor_cores):
    source, _ = peak_probe(Problem(tunefarm.matmul(1, 64, 128, dtype="float16", weights=weights), catalogued("t4")))
    assert ("mma.sync" in source.text) == tensor_cores
