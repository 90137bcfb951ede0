"""CPU attention as decoders have it, on each instruction set, against PyTorch, with fences behind every buffer."""

import functools
import random

import numpy as np
import pytest

import tunefarm
from tests.kernels.machines import Machine
from tests.kernels.test_contraction_results import ISAS
from tests.kernels.test_narrow_results import space_on
from tests.support.decoders import GROUPINGS, random_decoder_attention
from tests.support.programs import need
from tests.support.ranges import check_at, edges_of, random_kernel
from tests.support.scale import SCALE
from tests.support.transformers import assert_as_pytorch, assert_verified, extreme_cases
from tunefarm.core.dtypes import STORAGE
from tunefarm.runtime.host import cpu_target


def check_both_ways(machine, rng, workload, inputs, check=assert_verified):
    space = space_on(machine.isa.name, workload)
    for axis in ("depth", "queries"):
        config = space.adapt({**space.sample(rng), "vectorise": axis})
        try:
            check(workload, inputs, machine.run(space.render(config), workload, inputs))
        except Exception as error:
            error.add_note(f"{workload}: {config}")
            raise


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("isa", ISAS)
def test_each_head_grouping_is_right(isa, seed, tmp_path):
    machine, rng = Machine(isa, tmp_path), random.Random(f"{isa}/{seed}")
    for grouping in GROUPINGS:
        workload = random_decoder_attention(rng, grouping, rng.choice((1, 1, 3, 7)), rng.choice((2, 33, 64, 150, 600)))
        check_both_ways(machine, rng, workload, workload.make_inputs(np.random.default_rng(0)))


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("queries", [1, range(1, 5), 37], ids=str)
@pytest.mark.parametrize("isa", ISAS)
def test_a_cache_is_read_at_any_length(isa, queries, seed, tmp_path):
    machine, rng = Machine(isa, tmp_path), random.Random(f"range/{isa}/{queries}/{seed}")
    workload = random_decoder_attention(rng, rng.choice(GROUPINGS[2:6]), queries, range(1, 140))
    source, configs = random_kernel(rng, space_on(isa, workload))
    edges = edges_of(source)
    for sizes in rng.sample(edges, min(len(edges), 25)):
        check_at(workload, sizes, functools.partial(machine.run, source, sizes=sizes), configs)


@pytest.mark.parametrize("dtype", STORAGE)
def test_hidden_rows_and_large_scores_are_as_pytorchs(dtype, tmp_path):
    machine, rng = Machine(cpu_target().properties["isa"], tmp_path), random.Random(dtype)
    for whole, (q, k, v, mask) in (case for case in extreme_cases(dtype) if len(case[1]) == 4):
        options = {"mask": True, "mask_dtype": whole.mask_dtype, "scale": whole.scale, "dtype": dtype, "threads": 2}
        workload = tunefarm.attention(1, 2, 8, 16, keys=40, kv_heads=1, **options)
        inputs = [np.ascontiguousarray(one) for one in (q[:, :, :8], k[:, :1], v[:, :1], mask[:, :, :8])]
        check_both_ways(machine, rng, workload, inputs, assert_as_pytorch)


def test_the_unused_end_of_a_static_cache_is_not_read(tmp_path):
    isa, workload = cpu_target().properties["isa"], tunefarm.attention(1, 4, 1, 32, keys=300, kv_heads=2, mask=True)
    q, k, v, mask = workload.make_inputs(np.random.default_rng(0))
    mask[..., 70:] = -np.inf
    poisoned = [np.where(np.arange(300)[:, None] < 70, one, np.float32("nan")) for one in (k, v)]
    space = space_on(isa, workload)
    out = Machine(isa, tmp_path).run(space.render(space.default()), workload, [q, *poisoned, mask])
    assert_verified(workload, [q, k, v, mask], out)


def test_clang_builds_it_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need("clang"))
    workload = tunefarm.attention(1, 6, 2, 40, keys=50, kv_heads=2, mask_per_head=True, threads=2, dtype="bfloat16")
    machine = Machine(cpu_target().properties["isa"], tmp_path)
    check_both_ways(machine, random.Random(0), workload, workload.make_inputs(np.random.default_rng(0)))


@pytest.mark.parametrize("isa", ISAS)
def test_the_default_for_one_query_shares_loads_and_splits_keys_among_idle_threads(isa):
    config = space_on(isa, tunefarm.attention(1, 32, 1, 128, keys=4096, kv_heads=8)).default()
    assert (config["vectorise"], config["tile_heads"]) == ("depth", 4)
    assert space_on(isa, tunefarm.attention(1, 4, 1, 128, keys=4096, kv_heads=1, threads=8)).default()["split_keys"] > 1
