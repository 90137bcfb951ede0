import random

import pytest

import tunefarm
from tests.support.einsums import random_contraction
from tests.support.kernels import default_build, made_up_target
from tests.support.programs import need
from tunefarm.core.schedule import Entrypoint
from tunefarm.core.target import Problem
from tunefarm.core.trial import Outcome
from tunefarm.kernels.backends import check_toolchain, compile_for, space_for
from tunefarm.kernels.cpu.compiler import compile_source
from tunefarm.kernels.cpu.isa import isa_of
from tunefarm.kernels.space import Source
from tunefarm.runtime.host import cpu_target


@pytest.mark.parametrize("seed", range(30))
def test_sampled_mutated_and_adapted_schedules_are_legal_and_settled(seed):
    rng = random.Random(seed)
    target = made_up_target(rng.choice(("avx512", "avx2", "neon")))
    space, other = (space_for(Problem(random_contraction(rng), target)) for _ in range(2))
    for _ in range(10):
        for config in (space.sample(rng), space.mutate(space.default(), rng), space.adapt(other.sample(rng))):
            assert all(config[knob.name] in knob.values for knob in space.knobs)
            assert space.repair(config) == config
            assert config["tile_rows"] * config["tile_vectors"] < space.isa.registers
            assert space.features(config)["estimate"] == pytest.approx(space.estimate(config))
            assert space.estimate(config) > 0


@pytest.mark.parametrize(("isa", "vector_bytes"), [("avx512", 64), ("avx2", 32), ("neon", 16)])
def test_the_source_follows_the_target_and_includes_no_header(isa, vector_bytes):
    space = space_for(Problem(tunefarm.bmm(4, 96, 128, 64), made_up_target(isa)))
    text = space.render(space.default()).text
    assert f"vector_size({vector_bytes})" in text
    assert f"vector_size({2 * vector_bytes})" not in text
    assert "#include" not in text


def test_equal_schedules_give_equal_binaries_and_only_threads_link_openmp():
    single, again = (default_build(tunefarm.matmul(256, 256, 256)).binary for _ in range(2))
    assert single.digest == again.digest
    assert b"omp.so" not in single.content
    assert b"omp.so" in default_build(tunefarm.matmul(256, 256, 256, threads=2)).binary.content


def test_a_compile_error_is_an_outcome_with_the_compilers_words():
    result = compile_for(cpu_target(), Source("int f(void) { return nonsense; }", Entrypoint("f", 0, ())))
    assert result.outcome is Outcome.COMPILE_ERROR
    assert "nonsense" in result.message


def test_a_compiler_that_hangs_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "cc").write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo slow 1 || {need("sleep")} 600\n')
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    result = compile_source(Source("", Entrypoint("f", 0, ())), isa_of(cpu_target()), limit_s=0.2)
    assert result.outcome is Outcome.COMPILE_TIMEOUT


def test_a_missing_compiler_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(tunefarm.InputError, match="install gcc or clang"):
        check_toolchain(cpu_target())


@pytest.mark.parametrize("prefetches", [False, True])
def test_the_compiler_unrolls_as_the_schedule_says(prefetches):
    space = space_for(Problem(tunefarm.matmul(96, 96, 256), cpu_target()))
    plain = {"tile_rows": 4, "block_depth": 256, "pack_left": False, "pack_right": "ahead", "prefetch_block": False}
    config = {**space.default(), **plain, "vectorise": "columns", "prefetch_left": prefetches, "prefetch_out": "none"}
    sources = (space.render(space.repair({**config, "unroll": count})) for count in (1, 2, 4))
    assert len({compile_for(cpu_target(), source).binary.content for source in sources}) == 3
