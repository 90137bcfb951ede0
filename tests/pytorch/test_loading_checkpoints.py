"""`tunefarm.load_quantized`, against a float model that holds the same weights."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import tunefarm
from tests.support.checkpoints import gemm, gptq, gptq_v2, random_layer, write_checkpoint
from tunefarm.pytorch.quantized.linear import QuantizedLinear

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 56}
DECODER = SIZES | {"intermediate_size": 96, "num_key_value_heads": 1}
IDS = torch.arange(3, 40)[None]


def checkpoint(folder, kind, settings, pack=gptq, floats=("lm_head", "embed_out"), rename=str, extra=None, **options):
    """Returns the float model. Its tensors are stored under the names that `save_pretrained` gives them."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **settings)
    model, rng, layers = transformers.AutoModelForCausalLM.from_config(config).eval(), np.random.default_rng(0), {}
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.copy_((weight + 0.05 * torch.randn_like(weight)).half())
        owner = model.get_submodule(place := name.rpartition(".")[0])
        if isinstance(owner, nn.Linear | Conv1D) and weight.dim() == 2 and not place.endswith(floats):
            matrix = weight if isinstance(owner, Conv1D) else weight.T
            layers[place] = random_layer(rng, *matrix.shape, **{"group": 32} | options)
            matrix.copy_(torch.from_numpy(layers[place].weight))
    model.save_pretrained(folder)
    kept = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    kept = {name: one.astype(np.float16) for name, one in kept.items() if name.removesuffix(".weight") not in layers}
    layers, kept = ({rename(name): one for name, one in own.items()} for own in (layers, kept))
    config = json.loads((folder / "config.json").read_text())
    write_checkpoint(folder, pack, layers, kept | (extra or {}), config, shards=1 + (kind == "llama"))
    return model


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", DECODER | {"tie_word_embeddings": True}, {"act_order": True, "group": 64}),
        ("llama", DECODER, {"pack": gptq_v2, "bits": 8, "floats": ()}),
        ("qwen2", DECODER, {"pack": gemm, "floats": ("lm_head", "down_proj")}),
        ("gemma2", DECODER | {"head_dim": 32}, {"group": -1}),
        ("gpt_neox", SIZES | {"intermediate_size": 96}, {}),
        ("gpt2", SIZES, {"rename": lambda name: name.removeprefix("transformer.")}),
    ],
)
def test_a_checkpoint_gives_the_float_models_logits_and_text(tmp_path, caplog, kind, settings, options):
    expected = checkpoint(tmp_path, kind, settings, **options)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 3, "pad_token_id": 0}')
    model = tunefarm.load_quantized(tmp_path, dtype="float32")
    assert sum(isinstance(one, QuantizedLinear) for one in model.modules()) == len(tunefarm.read_quantized(tmp_path))
    assert_close(model(IDS).logits, expected(IDS).logits, atol=2e-5, rtol=0)
    assert torch.equal(model.generate(IDS), expected.generate(IDS, max_new_tokens=3, pad_token_id=0))
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tied == expected.config.tie_word_embeddings
    assert not any(one.training for one in model.modules()) and "does not use" not in caplog.text


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.float16), (torch.bfloat16, torch.bfloat16)])
def test_the_type_is_the_scales_unless_given_and_rotary_frequencies_stay_exact(tmp_path, dtype, expected):
    original = checkpoint(tmp_path, "llama", DECODER)
    with torch.inference_mode():
        model = tunefarm.load_quantized(tmp_path, dtype=dtype)
    assert_close(model(IDS).logits, original(IDS).logits.to(expected), atol=0.06, rtol=0)
    assert torch.equal(model.model.rotary_emb.inv_freq, original.model.rotary_emb.inv_freq)
    assert not any(one.is_inference() for one in model.parameters())


def test_a_quantized_output_layer_is_not_tied_to_the_embeddings(tmp_path):
    expected = checkpoint(tmp_path, "llama", DECODER, floats=())
    change_config(tmp_path, tie_word_embeddings=True)
    assert_close(tunefarm.load_quantized(tmp_path, dtype="float32")(IDS).logits, expected(IDS).logits)


def test_no_float_weight_is_allocated(tmp_path, monkeypatch):
    checkpoint(tmp_path, "llama", DECODER | {"intermediate_size": 1024})
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.untyped_storage().nbytes())
            return result

    with Watch():
        tunefarm.load_quantized(tmp_path, dtype="float32")
    assert max(sizes) == 56 * 64 * 4


def test_what_older_quantizers_added_is_dropped_and_other_tensors_are_named(tmp_path, caplog):
    extra = {
        "model.layers.0.mlp.up_proj.bias": np.zeros(96, np.float16),
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32),
        "value_head.weight": np.ones(4, np.float16),
    }
    checkpoint(tmp_path, "llama", DECODER, extra=extra)
    assert tunefarm.load_quantized(tmp_path).model.layers[0].mlp.up_proj.bias is None
    assert "has 1 tensors that the model does not use, such as 'value_head.weight'" in caplog.text


def test_awqs_scaled_activations_are_kept(tmp_path):
    scales = np.linspace(0.5, 2, 96).astype(np.float16)
    extra = {"gpt_neox.layers.1.mlp.act.scales": scales}
    expected = checkpoint(tmp_path, "gpt_neox", SIZES | {"intermediate_size": 96}, gemm, extra=extra)
    expected.gpt_neox.layers[1].mlp.dense_4h_to_h.weight /= torch.from_numpy(scales)
    assert_close(tunefarm.load_quantized(tmp_path, dtype="float32")(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 of the model's tensors, such as 'model.layers.2."),
        ({"num_hidden_layers": 1}, "'model.layers.1.mlp.down_proj', for which the model has no place"),
        ({"intermediate_size": 128}, "as [64, 96], but the model takes [64, 128]"),
        ({"attention_bias": True}, "such as 'model.layers.0.self_attn.k_proj.bias'"),
        ({"hidden_size": "wide"}, "transformers cannot load"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "the model_type 'own'"),
        ({"model_type": "vit"}, "no causal language model"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(tmp_path, changes, cause):
    checkpoint(tmp_path, "llama", DECODER)
    change_config(tmp_path, **changes)
    with pytest.raises(tunefarm.InputError, match=re.escape(cause)) as caught:
        tunefarm.load_quantized(tmp_path)
    assert "\n" not in str(caught.value)


def test_quantized_experts_and_wrong_options_are_refused(tmp_path):
    checkpoint(tmp_path, "qwen2", DECODER)
    for options, cause in (({"dtype": "int8"}, "unknown dtype 'int8'"), ({"device": "gpu"}, "the device 'gpu'")):
        with pytest.raises(tunefarm.InputError, match=cause):
            tunefarm.load_quantized(tmp_path, **options)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name.replace(".mlp.", ".mlp.experts.0."): one for name, one in tensors.items()}, path)
    with pytest.raises(tunefarm.InputError, match="mixture of experts"):
        tunefarm.load_quantized(tmp_path)


def test_the_example_generates_the_float_models_text_on_kernels(compiled, tmp_path, monkeypatch, capsys):
    expected = checkpoint(tmp_path, "llama", DECODER | {"num_hidden_layers": 1}, act_order=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{place}": place for place in range(56)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (tokenizer := transformers.PreTrainedTokenizerFast(tokenizer_object=words)).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--prompt", "w3 w4 w5", "--tokens", "4", "--dtype", "float32"])
    real_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **given: real_compile(f, **given | {"options": {"compare": False}}))
    runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py"))
    assert capsys.readouterr().out.strip() == tokenizer.decode(expected.generate(IDS[:, :3], max_new_tokens=4)[0, 3:])
    uses = [use for report in tunefarm.backend_reports() for use in report.kernels]
    assert {use.status for use in uses if "--weights int4" in use.workload} == {"hit"}


def test_an_older_transformers_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "4.46.3")
    with pytest.raises(tunefarm.InputError, match=r"needs transformers 5, and this is 4\.46"):
        tunefarm.load_quantized(tmp_path)
