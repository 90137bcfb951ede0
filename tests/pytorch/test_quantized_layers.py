"""`tunefarm.quantize`, and the layers that it makes."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import tunefarm
from tests.support.checkpoints import gptq, random_layer, write_checkpoint
from tests.support.models import one_thread, traced  # noqa: F401
from tunefarm.pytorch.quantized.linear import QuantizedLinear
from tunefarm.pytorch.quantized.product import quantized_matmul

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def mlp(*sizes):
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))


def quantized_names(model):
    return [name for name, one in model.named_modules(remove_duplicate=False) if isinstance(one, QuantizedLinear)]


def llama(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **{"num_hidden_layers": 1} | options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize(("depth", "group", "columns"), [(96, 32, 7), (33, -1, 5), (4096, 128, 1100)])
def test_weights_move_by_half_a_step_and_the_layer_computes_what_a_kernel_must(dtype, weights, depth, group, columns):
    model = mlp(depth, columns).to(dtype).requires_grad_(False)
    original = model[0].weight
    original[0], original[1], original[2] = 0, original[1].abs() + 1, original[2] / 100
    layer, x = tunefarm.quantize(model, weights, group)[0], torch.randn(2, 3, depth, dtype=dtype)
    layout = tunefarm.matmul(6, columns, depth, dtype=dtype, weights=weights, group=layer.group).quantization
    exact = torch.from_numpy(layout.dequantized(layer.qweight.numpy(), np.float64))
    groups = original.T.double().unflatten(0, (-1, layer.group))
    steps = (groups.amax(1, True).clamp(min=0) - groups.amin(1, True).clamp(max=0)) / layout.largest
    assert ((exact.view_as(groups) - groups).abs() <= 0.505 * steps + 2**-25).all()
    expected = x.double() @ exact + layer.bias
    assert_close(layer(x).double(), expected, atol=max(2e-4, 2 * layout.dtype.epsilon), rtol=2 * layout.dtype.epsilon)
    assert layer(x[:0]).shape == (0, 3, columns)


def test_act_order_permutes_the_input_and_gradients_reach_it(tmp_path):
    made = random_layer(np.random.default_rng(0), act_order=True)
    read = tunefarm.read_quantized(write_checkpoint(tmp_path, gptq, {"up": made}))["up"]
    layer, weight = QuantizedLinear(read, None, torch.float32), torch.from_numpy(made.weight)
    x = torch.randn(3, 128, requires_grad=True)
    assert_close(layer(x), x @ weight)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (layer(x), x @ weight)))
    assert torch.equal(layer.weight, weight.T)


def test_the_operator_keeps_pytorchs_rules_and_checks_its_buffer():
    weight, x = tunefarm.quantize(mlp(64, 8), group=32)[0].qweight, torch.randn(64, 3).T.requires_grad_()
    torch.library.opcheck(quantized_matmul, (x, weight, 8, 4, 32), test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(tunefarm.InputError, match=r"uint8 \[336\], but this product takes uint8 \[304\]"):
        quantized_matmul(x.half(), weight, 8, 4, 32)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_converting_a_copy_converts_its_scales(dtype):
    model, x = tunefarm.quantize(mlp(64, 8).bfloat16(), group=32), torch.randn(3, 64).bfloat16()
    expected, converted = model(x), copy.deepcopy(model).to(dtype)
    assert converted(x.to(dtype)).dtype == dtype
    assert_close(converted(x.to(dtype)).bfloat16(), expected, atol=0.01, rtol=0.01)
    assert torch.equal(converted.bfloat16()(x), expected) and torch.equal(model(x), expected)
    assert model.to("meta", dtype)(x.to("meta", dtype)).shape == (3, 8)


def test_wrong_inputs_and_conversions_are_refused():
    model = tunefarm.quantize(mlp(64, 8).half(), group=32)
    with pytest.raises(tunefarm.InputError, match=r"bfloat16 \[64\], but the layer takes float16 \[..., 64\]"):
        model(torch.ones(64, dtype=torch.bfloat16))
    with pytest.raises(tunefarm.InputError, match="integers into floats"):
        model.type(torch.float32)
    with pytest.raises(tunefarm.InputError, match="cannot compute in float8"):
        model.to(torch.float8_e5m2)
    assert model(torch.ones(64, dtype=torch.float16)).shape == (8,)


def test_autocast_gives_its_own_type():
    model, x = tunefarm.quantize(mlp(64, 32, 8), group=32), torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        result = model(x)
    assert_close(result, model(x).bfloat16(), atol=0.01, rtol=0.01)


def test_a_state_dict_loads_only_into_the_same_layout():
    saved, x = tunefarm.quantize(mlp(64, 8).half(), group=32), torch.randn(3, 64).half()
    other = tunefarm.quantize(nn.Sequential(nn.Linear(64, 8)).bfloat16(), group=32)
    with pytest.raises(RuntimeError, match="another dtype than int4, 32 and bfloat16"):
        other.load_state_dict(saved.state_dict())
    other.half().load_state_dict(saved.state_dict())
    assert torch.equal(other(x), saved(x))


def test_groups_shrink_to_fit_and_that_is_said_once(caplog):
    with torch.inference_mode():
        model = tunefarm.quantize(mlp(576, 576, 256, 40, 200, 8))
    assert [getattr(one, "group", None) for one in model] == [96, 96, 128, 40, None]
    assert not model[0].qweight.is_inference()
    (record,) = caplog.records
    assert "2 with 576 inputs got groups of 96" in record.message and "4 stayed as floats" in record.message


def test_the_output_layer_is_left_unless_asked_for():
    model = tunefarm.quantize(llama(tie_word_embeddings=True), group=16)
    assert len(quantized_names(model)) == 7 and model.lm_head.weight is model.model.embed_tokens.weight
    tunefarm.quantize(model, "int8", 32, output_layer=True)
    assert_close(model.lm_head.weight, model.model.embed_tokens.weight, atol=1e-3, rtol=0)
    assert quantized_names(model)[-1] == "lm_head"


def test_layers_are_skipped_by_whole_parts_of_their_names():
    model = tunefarm.quantize(llama(num_hidden_layers=11), group=16, skip=["layers.1", "self_attn", "mlp.[gu]*"])
    assert quantized_names(model) == [f"model.layers.{place}.mlp.down_proj" for place in range(11) if place != 1]


def test_layers_that_are_more_than_their_weight_are_left_and_a_shared_one_stays_shared(caplog):
    model = mlp(*[32] * 5)
    model[1].weight = model[0].weight
    model[2].register_forward_hook(lambda *_: None)
    model.extend([model[3], nn.MultiheadAttention(32, 2)])
    assert quantized_names(tunefarm.quantize(model, group=32)) == ["3", "4"] and model[3] is model[4]
    assert all(reason in caplog.text for reason in ("0 and 1 more", "tied", "hooks", "5.out_proj"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.GPT2Model(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)),
        lambda: transformers.T5EncoderModel(transformers.T5Config(vocab_size=50, d_model=32, d_ff=48, num_layers=1)),
    ],
    ids=["Conv1D", "reads its weights"],
)
def test_other_models_keep_their_results(make):
    torch.manual_seed(0)
    model, ids = make().eval(), torch.arange(9)[None]
    expected = model(ids).last_hidden_state
    assert len(quantized_names(tunefarm.quantize(model, "int8", 16))) >= 4
    assert_close(model(ids).last_hidden_state, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("options", "spoil", "cause"),
    [
        ({"weights": "int3"}, None, "weights cannot be 'int3'"),
        ({"group": 24}, None, "give a multiple of 16"),
        ({"group": 0}, None, "the group is 0"),
        ({"skip": "lm_head"}, None, "'lm_head', which names no linear layer"),
        ({"skip": "*"}, None, "nothing in the model can be quantized"),
        ({}, lambda layer: layer.weight.data[0].fill_(torch.nan), "1 has a weight that is not finite"),
        ({}, lambda layer: layer.double(), "1 is float64"),
        ({}, lambda layer: layer.to("meta"), "1 is on the meta device"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, spoil, cause):
    model = mlp(128, 128, 8)
    if spoil:
        spoil(model[1])
    with pytest.raises(tunefarm.InputError, match=cause):
        tunefarm.quantize(model, **options)
    assert not quantized_names(model)


def test_the_backend_finds_the_product_with_its_epilogue(one_thread):  # noqa: F811
    model = tunefarm.quantize(mlp(64, 48).append(nn.SiLU()), group=32)
    expected = tunefarm.matmul(6, 48, 64, weights="int4", group=32, epilogue="bias,silu")
    assert traced(model, [torch.randn(2, 3, 64)]).workloads == {expected: 1}


def test_its_sizes_are_constants_in_a_dynamic_graph(one_thread):  # noqa: F811
    graphs, model = [], tunefarm.quantize(mlp(64, 48), group=32)
    fast = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True)
    for rows in (3, 5):
        assert torch.equal(fast(x := torch.randn(rows, 64)), model(x))
    (graph,) = graphs
    assert [one.args[2:] for one in graph.graph.nodes if "quantized_matmul" in str(one.target)] == [(48, 4, 32)]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and PyTorch with CUDA")
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gpu_gives_the_cpus_result(dtype):
    x = torch.randn(3, 64, dtype=dtype)
    expected = tunefarm.quantize(model := mlp(64, 8).to(dtype), group=32)(x)
    for on_gpu in (model.cuda(), tunefarm.quantize(mlp(64, 8).to("cuda", dtype), group=32)):
        assert_close(on_gpu(x.cuda()).cpu(), expected, atol=0.03, rtol=0.01)
