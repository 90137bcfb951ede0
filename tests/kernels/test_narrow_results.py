"""CPU products whose weights stay narrow, on each instruction set, with fences behind every buffer."""

import functools
import random

import numpy as np
import pytest

import tunefarm
from tests.kernels.machines import Machine
from tests.kernels.test_contraction_results import ISAS
from tests.support.decoders import GROUPS, WEIGHTS, random_narrow_product
from tests.support.einsums import assert_right
from tests.support.kernels import made_up_target
from tests.support.programs import need
from tests.support.ranges import check_at, edges_of, random_kernel
from tests.support.scale import SCALE
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.runtime.host import cpu_target


def space_on(isa, workload):
    return space_for(Problem(workload, made_up_target(isa)))


def both_ways(space, rng):
    return [space.adapt({**space.sample(rng), "pack_right": way}) for way in ("none", "ahead")]


def check_fixed(machine, rng, workload):
    space, inputs = space_on(machine.isa.name, workload), workload.make_inputs(np.random.default_rng(0))
    expected, slack = workload.reference(inputs)
    for config in both_ways(space, rng):
        assert_right(workload, inputs, out := machine.run(space.render(config), workload, inputs), config)
        low, high = (np.asarray(expected + side * slack, out.dtype) for side in (-1, 1))
        assert ((low <= out) & (out <= high)).all(), f"the verifier would refuse {workload} {config}"


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("isa", ISAS)
def test_each_weight_type_and_group_size_is_right(isa, weights, seed, tmp_path):
    machine, rng = Machine(isa, tmp_path), random.Random(f"{isa}/{weights}/{seed}")
    for group in (*GROUPS, 320) if weights.startswith("int") else (64, None, None):
        check_fixed(machine, rng, random_narrow_product(rng, weights, group, rng.choice((1, 1, 2, 5, 16, 37))))


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("isa", ISAS)
def test_a_ranges_variants_are_right_on_one_packed_copy(isa, weights, seed, tmp_path):
    machine, rng = Machine(isa, tmp_path), random.Random(f"range/{isa}/{weights}/{seed}")
    workload = random_narrow_product(rng, weights, rng.choice(GROUPS), range(1, rng.choice((9, 17, 70))))
    source, configs = random_kernel(rng, space_on(isa, workload))
    for sizes in edges_of(source):
        check_at(workload, sizes, functools.partial(machine.run, source, sizes=sizes), configs)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_clang_builds_them_too(weights, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need("clang"))
    workload = tunefarm.matmul(3, 52, 96, weights=weights, group=32 if weights.startswith("int") else None)
    check_fixed(Machine(cpu_target().properties["isa"], tmp_path), random.Random(weights), workload)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("options", "most_bits"),
    [
        ({"dtype": "bfloat16", "constant": "b"}, 16.1),
        ({"weights": "float16"}, 16.1),
        ({"weights": "int8"}, 8.4),
        ({"weights": "int4", "dtype": "float16"}, 4.25),
    ],
)
def test_weights_stay_narrow_when_packed(isa, options, most_bits):
    for rows in (1, 512, range(1, 513)):
        space = space_on(isa, tunefarm.matmul(rows, 1024, 4096, **options))
        assert 8 * space.render(space.default()).entrypoint.packing.packed_bytes <= most_bits * 1024 * 4096


@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_default_decodes_in_registers_for_one_row_and_by_blocks_for_many(weights):
    spaces = (space_on("avx2", tunefarm.matmul(rows, 4096, 4096, weights=weights)) for rows in (1, 512))
    assert [space.default()["pack_right"] for space in spaces] == ["none", "ahead"]


@pytest.mark.parametrize("group", [32, 4096])
def test_activations_of_one_sign_cost_int4_few_digits(group, tmp_path):
    """The zero is taken off a run's sum, which is large beside the result unless the activations cancel."""
    workload, isa = tunefarm.matmul(1, 64, 4096, weights="int4", group=group), cpu_target().properties["isa"]
    a, b = workload.make_inputs(np.random.default_rng(0))
    space, inputs = space_on(isa, workload), [np.abs(a), b]
    out, (expected, _) = (
        Machine(isa, tmp_path).run(space.render(space.default()), workload, inputs),
        workload.reference(inputs),
    )
    assert np.abs(out - expected).max() < 1e-5 * np.abs(expected).max()
