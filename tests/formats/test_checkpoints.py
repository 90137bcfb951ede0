"""Reading the layers of GPTQ and AWQ folders."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tunefarm
from tests.support.checkpoints import (
    gemm,
    gemv,
    gptq,
    gptq_v2,
    gptq_with_borrows,
    random_layer,
    weight_of,
    write_checkpoint,
)
from tunefarm.formats.checkpoints.settings import read_scheme


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def refusal(folder):
    with pytest.raises(tunefarm.InputError) as caught:
        dict(tunefarm.read_quantized(folder))
    assert "\n" not in str(caught.value) and "; " in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("pack", [gptq, gptq_with_borrows, gptq_v2])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(
    ("depth", "group", "even"), [(128, 32, 32), (96, -1, 96), (576, 128, 64), (160, 128, 32), (96, 128, 96)]
)
def test_gptq_layers_are_read_exactly(tmp_path, rng, pack, bits, act_order, depth, group, even):
    layer = random_layer(rng, depth, 40, bits, group, act_order)
    read = tunefarm.read_quantized(write_checkpoint(tmp_path, pack, {"up": layer}, desc_act=act_order))["up"]
    assert (read.weights, read.group, read.order is not None) == (f"int{bits}", even, act_order and even < depth)
    assert np.array_equal(weight_of(read), layer.weight)
    workload = tunefarm.matmul(1, 40, depth, dtype="float16", weights=read.weights, group=read.group)
    workload.quantization.join(read.q, read.scales, read.zeros)


@pytest.mark.parametrize("pack", [gemm, gemv])
@pytest.mark.parametrize(("depth", "group"), [(256, 32), (192, 64), (1152, 128), (128, -1)])
def test_awq_layers_are_read_exactly(tmp_path, rng, pack, depth, group):
    layer = random_layer(rng, depth, 24, 4, group)
    read = tunefarm.read_quantized(write_checkpoint(tmp_path, pack, {"up": layer}))["up"]
    assert np.array_equal(weight_of(read), layer.weight)


@pytest.mark.parametrize(("pack", "other"), [(gptq, "gptq_v2"), (gptq_v2, "gptq")])
def test_symmetric_zeros_show_a_wrongly_named_format(tmp_path, rng, pack, other):
    layers = {"up": random_layer(rng, symmetric=True)}
    assert (tunefarm.read_quantized(write_checkpoint(tmp_path, pack, layers, sym=True))["up"].zeros == 8).all()
    write_checkpoint(tmp_path, pack, layers, sym=True, checkpoint_format=other)
    assert refusal(tmp_path).endswith(f"set checkpoint_format to {pack.__name__}")


def test_layers_may_have_their_own_bits_and_groups(tmp_path, rng):
    layers = {"up": random_layer(rng), "down": random_layer(rng, 160, bits=8, group=64, act_order=True)}
    read = tunefarm.read_quantized(write_checkpoint(tmp_path, gptq, layers, dynamic={"down": {"bits": 8}}, shards=3))
    assert len(read) == 2 and "down" in read
    assert all(np.array_equal(weight_of(read[name]), layer.weight) for name, layer in layers.items())


@pytest.mark.parametrize(
    ("pack", "name", "settings"),
    [
        (gptq, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "model_name_or_path": None}),
        (gemm, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_folders_have_their_own_file_names(tmp_path, rng, pack, name, settings):
    write_checkpoint(tmp_path, pack, {"up": (layer := random_layer(rng))})
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text(json.dumps(settings), "utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    (tmp_path / "._gptq_model-4bit-32g.safetensors").write_text("macOS adds these to archives")
    assert np.array_equal(weight_of(tunefarm.read_quantized(tmp_path)["up"]), layer.weight)


def test_bfloat16_scales_are_read_with_no_pytorch(tmp_path, rng):
    layer = random_layer(rng)
    layer.scales = layer.scales.astype(ml_dtypes.bfloat16)
    program = (
        "import sys; from tunefarm import *; "
        "print(read_quantized(sys.argv[1])['up'].scales.dtype, {'torch', 'transformers'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, write_checkpoint(tmp_path, gemm, {"up": layer})]
    assert subprocess.check_output(command, text=True) == "bfloat16 set()\n"


@pytest.mark.parametrize(
    ("pack", "settings", "named"),
    [
        *((gptq, {"quant_method": name}, name) for name in ("exl2", "bitsandbytes", "compressed-tensors", "fp8")),
        (gptq, {"quant_method": None, "load_in_4bit": True}, "bitsandbytes"),
        (gptq, {"quant_method": ["gptq"]}, "['gptq']"),
        (gptq, {"bits": 2}, "2-bit GPTQ"),
        (gptq, {"bits": 3}, "3-bit GPTQ"),
        (gptq, {"checkpoint_format": "marlin"}, "marlin"),
        (gptq, {"is_marlin_format": True}, "marlin"),
        (gptq, {"pack_dtype": "int16"}, "int16"),
        (gptq, {"rotation": "hadamard"}, "rotation"),
        (gemm, {"bits": 8}, "8-bit AWQ"),
        (gemm, {"version": "gemv_fast"}, "gemv_fast"),
        (gemm, {"backend": "llm-awq"}, "llm-awq"),
        (gptq, {"bits": float("nan")}, "bits nan"),
        (gptq, {"bits": "four"}, "bits 'four'"),
        (gptq, {"group_size": 0}, "group_size 0"),
        (gptq, {"group_size": None}, "group_size None"),
        (gptq, {"group_size": 64}, "layer 'up': scales is [4, 32], but a qweight of [16, 32] with 4 bits"),
        (gptq, {"bits": 8}, "g_idx is [128]"),
        (gemm, {"version": "gemv"}, "scales is [4, 32]"),
        (gemm, {"quant_method": "gptq", "version": None}, "scales is [4, 32]"),
    ],
)
def test_other_schemes_and_wrong_settings_are_refused_by_name(tmp_path, rng, pack, settings, named):
    assert named in refusal(write_checkpoint(tmp_path, pack, {"up": random_layer(rng)}, **settings))


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("qzeros", None, "it has no qzeros"),
        ("qweight", None, "has no qweight"),
        ("g_idx", None, "act-order (desc_act), but no g_idx"),
        ("g_idx", np.zeros_like, "g_idx does not put 32 rows in each group"),
        ("g_idx", lambda one: one - 1, "g_idx does not put 32 rows in each group"),
        ("qweight", lambda one: one.view(np.int16), "qweight is int16 [16, 64]"),
        ("scales", np.ravel, "scales is float16 [128]"),
        ("scales", lambda one: one * np.float16("nan"), "a scale is not finite"),
        ("scales", lambda one: one.astype(ml_dtypes.float8_e4m3fn), "F8_E4M3"),
    ],
)
def test_a_damaged_layer_is_refused(tmp_path, rng, part, change, cause):
    write_checkpoint(tmp_path, gptq, {"up": random_layer(rng, act_order=True)}, desc_act=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    old = tensors.pop(f"up.{part}")
    save_file(tensors | ({f"up.{part}": change(old)} if change else {}), path)
    assert cause in refusal(tmp_path)


def test_groups_that_no_kernel_takes_are_refused(tmp_path, rng):
    assert "groups of 8 in a sum of 128" in refusal(
        write_checkpoint(tmp_path, gptq, {"up": random_layer(rng, group=8)})
    )


INDEX, SHARDS = "model.safetensors.index.json", ("model-0.safetensors", "model-1.safetensors")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({SHARDS[1]: None}, "model-1.safetensors is missing"),
        ({SHARDS[1]: "version 1\noid sha256:0\nsize 9\n"}, "model-1.safetensors is not a whole safetensors file"),
        ({INDEX: None}, "no one index"),
        ({INDEX: '{"weight_map": {"up.qweight": "../model.safetensors"}}'}, "names files in its folder"),
        ({INDEX: "[]"}, "not a JSON object"),
        ({"config.json": '{"quantization_config": '}, "not valid JSON"),
        ({"config.json": '{"quantization_config": "gptq"}'}, "its quantization_config is not a JSON object"),
        ({"config.json": "{}"}, "call tunefarm.quantize"),
        ({"config.json": '{"quantization": {"bits": 4}}'}, "MLX"),
        ({"quantize_config.json": '{"bits": 8}'}, "has bits 4, but quantize_config.json has 8"),
        (dict.fromkeys((INDEX, *SHARDS)), "has no .safetensors file"),
        (dict.fromkeys((INDEX, *SHARDS)) | {"pytorch_model.bin": "x"}, "pytorch_model.bin is pickled"),
        (dict.fromkeys((INDEX, *SHARDS, "config.json")) | {"model-Q4_K_M.gguf": "x"}, "GGUF"),
    ],
)
def test_a_damaged_or_foreign_folder_is_refused(tmp_path, rng, files, cause):
    write_checkpoint(tmp_path, gptq, {"up": random_layer(rng)}, shards=2)
    for name, text in files.items():
        (tmp_path / name).unlink(missing_ok=True)
        if text:
            (tmp_path / name).write_text(text)
    assert cause in refusal(tmp_path)


def test_a_cut_off_file_and_a_path_that_is_no_folder_are_refused(tmp_path, rng):
    path = write_checkpoint(tmp_path, gptq, {"up": random_layer(rng)}) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    assert "not a whole safetensors file" in refusal(tmp_path)
    assert "name the folder that holds it" in refusal(path)
    assert "download the model first" in refusal(tmp_path / "Qwen/Qwen2.5-0.5B-Instruct-AWQ")
    assert "GGUF" in refusal(tmp_path / "model.gguf")


def test_settings_that_were_edited_by_hand_read_the_same(tmp_path):
    text = '// Ours.\n{"quant_method": "GPTQ ", "bits": "4", "group_size": 128.0, "desc_act": "True", "sym": 1,}'
    (tmp_path / "quantize_config.json").write_bytes(text.encode("utf-16"))
    scheme = read_scheme(tmp_path)
    assert (scheme.format, scheme.bits, scheme.group, scheme.act_order, scheme.symmetric) == (
        "gptq",
        4,
        128,
        True,
        True,
    )
