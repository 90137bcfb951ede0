"""Random convolutions and schedules on each instruction set, and on Volta and Turing in the interpreter."""

import random

import numpy as np
import pytest

import tunefarm
from tests.gpu.interpreted import interpret
from tests.kernels.machines import Machine
from tests.kernels.test_contraction_results import ISAS
from tests.support.convolutions import assert_convolved, by_pytorch, random_convolution
from tests.support.kernels import made_up_target
from tests.support.programs import need
from tests.support.ranges import every_size, random_kernel
from tests.support.scale import SCALE
from tunefarm.core.gpus import catalogued
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import Problem
from tunefarm.formats.workload_words import read_remote_line
from tunefarm.kernels.backends import space_for
from tunefarm.runtime.host import cpu_target

GPUS = ("sm_70", "sm_75")


class Runner:
    def __init__(self, name, folder):
        self.target = catalogued(name) or made_up_target(name)
        self.run = interpret if name in GPUS else Machine(name, folder).run
        self.options = {"threads": 1} if name in GPUS else {}

    def space(self, workload):
        return space_for(Problem(workload, self.target))

    def check(self, workload, source, note, sizes=()):
        inputs = workload.make_inputs(np.random.default_rng(1))
        try:
            assert_convolved(workload, inputs, self.run(source, workload, inputs, sizes))
        except Exception as error:
            error.add_note(f"{workload} {note}")
            raise

    def check_random(self, rng, cases):
        for _ in range(cases):
            space = self.space(workload := random_convolution(rng, **self.options))
            config = space.default() if rng.random() < 0.3 else space.sample(rng)
            self.check(workload, space.render(config), config)


@pytest.mark.parametrize("seed", range(2 * SCALE))
@pytest.mark.parametrize("name", [*ISAS, *GPUS])
def test_random_convolutions_and_schedules_agree_with_float64(name, seed, tmp_path):
    Runner(name, tmp_path).check_random(random.Random(f"{name}/{seed}"), 8 if name in GPUS else 12)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("name", [*ISAS, *GPUS])
def test_a_ranged_batch_is_right_at_every_size(name, seed, tmp_path):
    runner, rng = Runner(name, tmp_path), random.Random(f"range/{name}/{seed}")
    for _ in range(4):
        workload = random_convolution(rng, range(1, 4), **runner.options)
        source, configs = random_kernel(rng, runner.space(workload))
        for sizes in every_size(workload):
            runner.check(workload.at(sizes), source, configs, sizes)


def test_clang_builds_them_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", need("clang"))
    Runner(cpu_target().properties["isa"], tmp_path).check_random(random.Random("clang"), 12)


def test_the_reference_that_agents_verify_with_agrees_with_pytorch_and_the_words_name_the_workload():
    rng = random.Random(0)
    for workload in (random_convolution(rng) for _ in range(100)):
        inputs = workload.make_inputs(np.random.default_rng(0))
        np.testing.assert_allclose(workload.reference(inputs)[0], by_pytorch(workload, inputs), rtol=1e-9, atol=1e-9)
        assert read_remote_line(str(workload)) == workload_from_spec(workload.to_spec()) == workload


@pytest.mark.parametrize(("name", "instruction"), [("sm_70", "mma.sync.aligned.m8n8k4"), ("sm_75", "m16n8k8")])
def test_float16_runs_on_tensor_cores_with_wide_loads_and_no_im2col_buffer(name, instruction, tmp_path):
    runner = Runner(name, tmp_path)
    workload = tunefarm.conv2d(2, 16, 9, 9, 32, 3, 3, padding=1, layout="nhwc", dtype="float16", epilogue="bias,relu")
    config = (space := runner.space(workload)).adapt({**space.default(), "split_depth": 1})
    source = space.render(config)
    assert instruction in source.text and space.plan(config).left.width == 8
    assert source.entrypoint.workspace_bytes == 0
    runner.check(workload, source, config)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("conv2d 1 8 4 4 8 5 5", "the filter spans 5 positions, and the padded input only 4"),
        ("conv2d 1 8 9 9 6 3 3 --groups 4", "4 groups do not divide"),
        ("conv2d 1 8 9 9 8 3 3 --stride 0", "the stride is '0'"),
        ("conv2d 1 8 9 9 8 3 3 --padding 1,2,3", "the padding has 3 numbers; give 1 or 2 or 4"),
        ("conv1d 1 8 9 8 3 --dilation 1,2", "the dilation has 2 numbers; give 1"),
        ("conv2d 1 8 9..12 9 8 3 3", "size H cannot have a range: only N can"),
        ("conv2d 1 8 9 9 8 3 3 --layout bshd", "use nchw or nhwc"),
        ("conv2d 1 8 9 9 8 3 3 --constant a", "only the filters"),
        ("matmul 8 8 8 --stride 2", "matmul takes no --stride"),
    ],
)
def test_a_bad_convolution_is_refused_with_its_cause(words, message):
    with pytest.raises(tunefarm.InputError, match=message):
        read_remote_line(words)
