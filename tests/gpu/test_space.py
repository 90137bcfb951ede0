import random

import pytest

import tunefarm
from tests.gpu.interpreted import space_on
from tests.support.einsums import random_gpu_contraction
from tests.support.site import shortcuts
from tunefarm.core.gpus import catalogued, gpu_target, limits_of
from tunefarm.core.schedule import Build, Launch
from tunefarm.core.target import DEVICE_CLASSES, Problem
from tunefarm.kernels.backends import compile_for, peak_probe
from tunefarm.kernels.cuda import nvrtc
from tunefarm.kernels.cuda.compiler import blocks_per_sm, broken_limit

BERT = tunefarm.bmm(16, 384, 384, 64, dtype="float16", out_dtype="float32")


@pytest.mark.parametrize("seed", range(30))
def test_sampled_mutated_and_adapted_schedules_are_settled_and_within_limits(seed):
    rng = random.Random(seed)
    target = rng.choice(DEVICE_CLASSES[1:])
    space = space_on(
        target, random_gpu_contraction(rng) if seed % 2 else tunefarm.matmul(4096, 999, 5000, dtype="float16")
    )
    for _ in range(20):
        other = space_on("sm_90", BERT).sample(rng)
        for config in (space.sample(rng), space.mutate(space.default(), rng), space.adapt(other)):
            assert all(config[knob.name] in knob.values for knob in space.knobs)
            assert space.repair(config) == config
            assert not any(broken_limit(step, catalogued(target)) for step in space.render(config).entrypoint.steps)


def test_equal_schedules_give_equal_cubins(monkeypatch):
    monkeypatch.delenv(shortcuts.COMPILES)
    space = space_on("v100", tunefarm.matmul(16, 16, 16, dtype="float16"))
    first, again = (compile_for(catalogued("v100"), space.render(space.default())).binary for _ in range(2))
    assert first.content == again.content


def test_a_schedule_over_turings_shared_memory_is_invalid_with_the_limit_named():
    space = space_on("v100", tunefarm.matmul(1024, 1024, 1024, dtype="float16"))
    tiling = {"block_rows": 128, "block_columns": 256, "block_depth": 64, "warp_rows": 64, "warp_columns": 64}
    config = space.adapt({**space.default(), **tiling, "buffers": 2})
    source = space.render(config)
    assert isinstance(compile_for(catalogued("v100"), source), Build)
    refused = compile_for(catalogued("t4"), source)
    assert refused.outcome == "invalid"
    assert "98,304 bytes of shared memory" in refused.message
    assert "allows 65,536" in refused.message


@pytest.mark.parametrize(("threads", "registers", "fits"), [(288, 200, False), (288, 168, True), (256, 255, True)])
def test_a_blocks_registers_are_counted_for_a_multiple_of_four_warps(threads, registers, fits):
    target = catalogued("v100")
    assert (broken_limit(Launch("f", (1, 1, 1), (threads, 1, 1), 0), target, registers) is None) == fits
    assert blocks_per_sm(limits_of(target), threads, registers, 0) == fits


@pytest.mark.parametrize("target", ["v100", "t4", "sm_86"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16"])
def test_attentions_schedules_are_settled_and_within_limits_at_every_head_dimension(target, dtype):
    rng = random.Random(f"{target}/{dtype}")
    for depth in (1, 32, 80, 127, 128, 200, 255, 256):
        space = space_on(target, tunefarm.attention(1, 8, 1000, depth, mask=rng.random() < 0.5, dtype=dtype))
        for config in (space.default(), *(space.sample(rng) for _ in range(5))):
            assert all(config[knob.name] in knob.values for knob in space.knobs)
            assert space.repair(config) == config
            assert broken_limit(space.render(config).entrypoint.steps[0], catalogued(target)) is None


def test_what_ptxas_reports_reaches_the_features():
    space = space_on("t4", BERT)
    build = compile_for(catalogued("t4"), space.render(space.default()))
    features = space.features(space.default(), build.resources)
    assert 32 < features["registers"] == build.resources["registers"] <= 255
    assert 0 < features["occupancy"] <= 1
    worse = space.features(space.default(), {"registers": 255, "spill_bytes": 400})
    assert worse["spill_bytes"] == 400
    assert worse["estimate"] < features["estimate"]


@pytest.mark.parametrize("target", DEVICE_CLASSES[4:])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_peak_probe_compiles(target, dtype):
    source, _ = peak_probe(Problem(tunefarm.matmul(8, 8, 8, dtype=dtype), catalogued(target)))
    assert isinstance(compile_for(catalogued(target), source), Build)


def test_volta_with_only_nvrtc_13_says_what_to_install(only_nvrtc):
    only_nvrtc(13)
    assert nvrtc.find_nvrtc(75).version[0] == 13
    with pytest.raises(tunefarm.InputError, match=r"Volta needs CUDA 12; .*nvidia-cuda-nvrtc-cu12"):
        nvrtc.find_nvrtc(70)
    only_nvrtc()
    with pytest.raises(tunefarm.InputError, match="needs NVRTC"):
        nvrtc.find_nvrtc(75)


@pytest.mark.parametrize(
    ("name", "sm", "device_class"),
    [
        ("Tesla V100S-PCIE-32GB", 70, "v100"),
        ("Tesla T4", 75, "t4"),
        ("NVIDIA T400", 75, "sm_75"),
        ("NVIDIA TITAN V", 70, "sm_70"),
    ],
)
def test_a_gpu_answers_to_its_device_class_and_its_sm(name, sm, device_class):
    target = gpu_target(name, sm, 40)
    assert target.device_class == device_class
    assert all(map(target.answers_to, (device_class.upper(), f"SM_{sm}", target.name)))
    assert not target.answers_to("cpu")


def test_gpu_keys_never_change():
    assert Problem(BERT, catalogued("v100")).key == "a08a68a39998f971931f906a76ff28be84d3776ce999bf0d1ec6f43d614315f1"
