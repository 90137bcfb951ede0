"""Generated kernels against numpy."""

import itertools
import random

import numpy as np
import pytest

import tunefarm
from tests.kernels.machines import Machine
from tests.support.einsums import assert_right, random_contraction
from tests.support.kernels import made_up_target
from tests.support.programs import need
from tests.support.scale import SCALE
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.runtime.host import cpu_target

ISAS = ("avx512", "avx2", "neon")


def check(machine, workload, choose):
    space = space_for(Problem(workload, made_up_target(machine.isa.name)))
    config, inputs = choose(space), workload.make_inputs(np.random.default_rng(1))
    try:
        assert_right(workload, inputs, machine.run(space.render(config), workload, inputs))
    except Exception as error:
        error.add_note(f"{workload} {config}")
        raise


def check_random(machine, seed, cases=12):
    rng = random.Random(f"{machine.isa.name}/{seed}")
    choices = (lambda space: space.default(), lambda space: space.mutate(space.default(), rng))
    for _ in range(cases):
        check(machine, random_contraction(rng), rng.choice([*choices, *[lambda space: space.sample(rng)] * 4]))


@pytest.mark.parametrize("seed", range(3 * SCALE))
@pytest.mark.parametrize("isa", ISAS)
def test_random_einsums_and_schedules_agree_with_numpy(isa, seed, tmp_path):
    check_random(Machine(isa, tmp_path), seed)


@pytest.mark.parametrize("seed", range(SCALE))
def test_clang_builds_them_too(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need("clang"))
    check_random(Machine(cpu_target().properties["isa"], tmp_path), f"clang{seed}", cases=16)


def test_avx512_code_is_right_when_lowered_for_a_host_without_it(tmp_path):
    check_random(Machine("avx512", tmp_path, lowered=True), "lowered", cases=6)


@pytest.mark.quick
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("sizes", [(1, 1000, 512), (17, 33, 65), (30, 16, 16)])
def test_awkward_shapes_in_all_four_transpositions(isa, sizes, tmp_path):
    machine = Machine(isa, tmp_path)
    for a, b in itertools.product(("mk", "km"), ("kn", "nk")):
        workload = tunefarm.einsum(f"{a},{b}->mn", dict(zip("mnk", sizes, strict=True)))
        check(machine, workload, lambda space: space.default())


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_tiles_whose_last_vector_is_narrower(isa, tmp_path):
    machine, wide = Machine(isa, tmp_path), {"vectorise": "columns", "tile_rows": 2, "tile_vectors": 5}
    for columns in (12, 19, 23, 36):
        check(machine, tunefarm.matmul(7, columns, 33), lambda space: space.adapt({**space.default(), **wide}))


@pytest.mark.parametrize("step", ["gelu", "gelu_tanh", "silu", "relu"])
def test_activations_hold_from_tiny_to_huge_sums(step, tmp_path):
    values = np.float32([0, *(sign * 1.3**power for sign in (1, -1) for power in range(-60, 90))])
    workload = tunefarm.matmul(1, len(values), 1, epilogue=step)
    space, inputs = space_for(Problem(workload, cpu_target())), [np.ones((1, 1), np.float32), values[None]]
    out = Machine(space.isa.name, tmp_path).run(space.render(space.default()), workload, inputs)
    assert_right(workload, inputs, out)
