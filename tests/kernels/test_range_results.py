"""CPU kernels that take their sizes at run time, against numpy and PyTorch, with fences behind every buffer."""

import functools
import random

import pytest

import tunefarm
from tests.kernels.machines import Machine
from tests.kernels.test_contraction_results import ISAS
from tests.support.kernels import made_up_target
from tests.support.programs import need
from tests.support.ranges import RANDOM_RANGES, check_at, edges_of, every_size, random_kernel
from tests.support.scale import SCALE
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.runtime.host import cpu_target


def check(machine, rng, workload, sizes_of):
    source, configs = random_kernel(rng, space_for(Problem(workload, made_up_target(machine.isa.name))))
    for sizes in sizes_of(source):
        check_at(workload, sizes, functools.partial(machine.run, source, sizes=sizes), configs)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize(("kind", "cases"), [("product", 6), ("attention", 2), ("rows", 2)])
@pytest.mark.parametrize("isa", ISAS)
def test_small_ranges_are_right_at_every_size(isa, kind, cases, seed, tmp_path):
    machine, rng = Machine(isa, tmp_path), random.Random(f"small/{isa}/{kind}/{seed}")
    for _ in range(cases):
        workload = RANDOM_RANGES[kind](rng, 20)
        check(machine, rng, workload, lambda _, workload=workload: every_size(workload))


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize(("kind", "most"), [("product", 2500), ("attention", 200), ("rows", 2500)])
@pytest.mark.parametrize("isa", ISAS)
def test_large_ranges_are_right_at_their_edges_and_remainders(isa, kind, most, seed, tmp_path):
    rng = random.Random(f"large/{isa}/{kind}/{seed}")
    check(Machine(isa, tmp_path), rng, RANDOM_RANGES[kind](rng, most), edges_of)


@pytest.mark.parametrize("kind", RANDOM_RANGES)
def test_clang_builds_them_too(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need("clang"))
    workload = RANDOM_RANGES[kind](rng := random.Random(kind), 12)
    check(Machine(cpu_target().properties["isa"], tmp_path), rng, workload, edges_of)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("columns", [2, 100, 768])
def test_every_variant_packs_a_constant_in_the_same_way(isa, columns):
    workload = tunefarm.matmul(range(1, 4097), columns, 200, constant="b", threads=2)
    space, rng = space_for(Problem(workload, made_up_target(isa))), random.Random(0)
    sources = [space.render(space.sample(rng)) for _ in range(20)]
    assert len({source.entrypoint.packing for source in sources}) == 1
    assert (
        len(
            {
                source.text.partition("static void pack_right_packing")[2].partition("/* Arguments: a")[0]
                for source in sources
            }
        )
        == 1
    )
