"""Reading ONNX, which must give the workloads that PyTorch's graph gives."""

import onnx
import pytest
import torch
from onnx import TensorProto, helper
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tunefarm
from tests.support.models import hits, small, to_onnx, traced

AXES = {0: "batch", 1: "sequence"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return to_onnx(*small("bert"), tmp_path_factory.mktemp("onnx") / "bert.onnx", axes=AXES, opset_version=17)


def test_equal_workloads_are_merged_and_counted_and_the_rest_is_listed(bert):
    network = tunefarm.read_onnx(bert, {"batch": 1, "sequence": [16, 32]}, dtype="float16")
    half = "--dtype float16"
    assert {
        str(one): count
        for one, count in network.workloads.items()
        if one.arguments[0].shape[:2] in ((16, 64), (16, 96), (1, 16))
    } == {
        f"matmul 16 64 64 {half} --epilogue bias --constant b": 8,
        f"matmul 16 96 64 {half} --epilogue bias,gelu --constant b": 2,
        f"matmul 16 64 96 {half} --epilogue bias --constant b": 2,
        f"attention 1 2 16 32 --mask --layout bshd {half}": 2,
        f"layernorm 16 64 --eps 1e-12 --residual {half}": 5,
    }
    assert len(network.workloads) == 10
    assert ("Gather", "there is no kernel for it") in {(one.operator, one.reason) for one in network.left_out}


@pytest.mark.parametrize(
    ("kind", "attention", "batch", "options"),
    [
        ("bert", "sdpa", 2, {"dynamo": True}),
        ("bert", "sdpa", 1, {"dynamo": True, "opset_version": 23}),
        ("bert", "eager", 1, {"opset_version": 14}),
        ("gpt2", "sdpa", 2, {"dynamo": True}),
        ("gpt2", "eager", 1, {"dynamo": True}),
        ("vit", "sdpa", 1, {"opset_version": 17}),
    ],
)
def test_both_routes_give_the_same_workloads(one_thread, tmp_path, kind, attention, batch, options):
    model, inputs = small(kind, attention, batch)
    path = to_onnx(model, inputs, tmp_path / "model.onnx", **options)
    if kind == "bert":
        (tmp_path / "model.onnx.data").unlink(missing_ok=True)
    assert tunefarm.read_onnx(path).workloads == traced(model, inputs).workloads


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_file_gives_what_a_converted_model_gives(one_thread, tmp_path, dtype):
    model, inputs = small("bert")
    path = to_onnx(model.to(getattr(torch, dtype)), inputs, tmp_path / "narrow.onnx", dynamo=True)
    assert (workloads := tunefarm.read_onnx(path).workloads) == traced(model, inputs).workloads
    assert [one.dtype for one in workloads] == [dtype] * 6


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({}, "--dim batch=1 --dim sequence=128"),
        ({"batch": 1, "sequnce": 8}, "did you mean sequence"),
        ({"batch": 1, "sequence": 0}, "size sequence is 0"),
        ({"batch": 1, "sequence": 600}, "cannot run at batch=1, sequence=600"),
    ],
)
def test_symbolic_sizes_are_asked_for_by_name(bert, dims, message):
    with pytest.raises(tunefarm.InputError, match=message):
        tunefarm.read_onnx(bert, dims)


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_cut_off_file_is_refused(bert, tmp_path, share):
    content = bert.read_bytes()
    (tmp_path / "cut.onnx").write_bytes(content[: int(share * len(content))])
    with pytest.raises(tunefarm.InputError, match="not a whole ONNX model"):
        tunefarm.read_onnx(tmp_path / "cut.onnx")


def test_what_follows_an_unknown_operator_is_listed_with_the_cause(tmp_path):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in (("x", [4, 4]), ("y", None))
    )
    nodes = [helper.make_node("Strange", ["x"], ["h"], domain="own"), helper.make_node("MatMul", ["h", "x"], ["y"])]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y])), tmp_path / "m.onnx")
    assert [one.operator for one in tunefarm.read_onnx(tmp_path / "m.onnx").left_out] == ["MatMul", "Strange"]


def test_a_constants_layout_is_not_in_its_key():
    plain, turned = (tunefarm.einsum(f"mk,{b}->mn", m=4, n=5, k=6, constant="b") for b in ("kn", "nk"))
    assert plain.digest == turned.digest != tunefarm.matmul(4, 5, 6).digest
    assert turned.arguments[1].shape == torch.nn.Linear(6, 5).weight.shape


def read_nodes(tmp_path, nodes, opset=24):
    """The workloads of a graph from `x`, a matrix, and `w`, a vector, to `y`."""
    x, w, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", [4, 4]), ("w", [4]), ("y", None))
    )
    graph = helper.make_graph(nodes, "g", [x, w], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), tmp_path / "m.onnx")
    return list(map(str, tunefarm.read_onnx(tmp_path / "m.onnx").workloads))


@pytest.mark.parametrize(
    ("activation", "ending"),
    [
        ([helper.make_node("Swish", ["h"], ["y"])], " --epilogue silu"),
        ([helper.make_node("Sigmoid", ["h"], ["s"]), helper.make_node("Mul", ["h", "s"], ["y"])], " --epilogue silu"),
        ([helper.make_node("Swish", ["h"], ["y"], alpha=2.0)], ""),
    ],
)
def test_silu_is_folded_into_a_product(tmp_path, activation, ending):
    assert read_nodes(tmp_path, [helper.make_node("MatMul", ["x", "x"], ["h"]), *activation]) == [
        f"matmul 4 4 4{ending}"
    ]


@pytest.mark.parametrize("kind", ["RMSNormalization", "SimplifiedLayerNormalization"])
def test_an_rms_norm_takes_the_residual_before_it(tmp_path, kind):
    nodes = [helper.make_node("Add", ["x", "x"], ["h"]), helper.make_node(kind, ["h", "w"], ["y"], epsilon=1e-6)]
    assert read_nodes(tmp_path, nodes) == ["rmsnorm 4 4 --eps 1e-06 --residual"]


@pytest.mark.parametrize(("dtype", "dynamo"), [(torch.float32, False), (torch.bfloat16, True), (torch.float32, True)])
def test_both_routes_give_the_same_rms_norms(one_thread, tmp_path, dtype, dynamo):
    model = torch.nn.Sequential(LlamaRMSNorm(16), torch.nn.Linear(16, 24), torch.nn.SiLU())
    model.extend([torch.nn.RMSNorm(24, eps=1e-3)] if dynamo and dtype == torch.float32 else [])
    for parameter in model.parameters():  # An exporter drops a factor that is all ones.
        parameter.data.normal_()
    inputs = (torch.randn(2, 4, 16, dtype=dtype),)
    path = to_onnx(model.to(dtype).eval(), inputs, tmp_path / "m.onnx", dynamo=dynamo)
    assert (workloads := tunefarm.read_onnx(path).workloads) == traced(model, inputs).workloads
    assert len(workloads) == len(model) - 1


@pytest.mark.parametrize(("attention", "options"), [("sdpa", {"opset_version": 17}), ("eager", {"opset_version": 14})])
def test_ranges_give_the_workloads_that_the_backend_has_for_the_same_bounds(compiled, tmp_path, attention, options):
    model, inputs = small("bert", attention)
    path = to_onnx(model, inputs, tmp_path / "bert.onnx", axes=AXES, **options)
    network = tunefarm.read_onnx(path, {"batch": range(1, 9), "sequence": "1..128"})
    for one in inputs:
        torch._dynamo.mark_dynamic(one, 0, min=2, max=8)
        torch._dynamo.mark_dynamic(one, 1, min=2, max=128)
    compiled(model)(*inputs)
    found = {str(one): count for one, count in network.workloads.items()}
    assert found["attention 1..8 2 1..128 32 --mask --layout bshd"] == 2
    assert found["matmul 1..1024 64 64 --epilogue bias --constant b"] == 8
    assert hits() == found


def test_a_list_and_a_range_combine_and_what_cannot_vary_is_left_out(bert, tmp_path):
    network = tunefarm.read_onnx(bert, {"batch": range(1, 4, 2), "sequence": range(4, 33)})
    assert {str(one).split(" --")[0] for one in network.workloads if "attention" in str(one)} == {
        f"attention {batch} 2 4..32 32" for batch in (1, 3)
    }

    class Similarity(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x) @ x.transpose(1, 2)).softmax(-1)

    path = to_onnx(Similarity(8, 8), (torch.ones(2, 5, 8),), tmp_path / "m.onnx", axes=AXES)
    network = tunefarm.read_onnx(path, {"batch": 2, "sequence": range(1, 9)})
    assert list(map(str, network.workloads)) == ["matmul 2..16 8 8 --epilogue bias --constant b"]
    assert {one.operator for one in network.left_out if "cannot have a range" in one.reason} == {"MatMul", "Softmax"}
    with pytest.raises(tunefarm.InputError, match="smaller end first"):
        tunefarm.read_onnx(bert, {"batch": 1, "sequence": "9..3"})


@pytest.mark.parametrize("with_mask", [False, True])
def test_a_causal_range_has_the_backends_workload_however_the_model_spelt_it(compiled, tmp_path, with_mask):
    class Causal(torch.nn.Module):
        def forward(self, x):
            q, at = x.unflatten(2, (2, 8)).transpose(1, 2), torch.arange(x.shape[1])
            how = {"attn_mask": at[:, None] >= at} if with_mask else {"is_causal": True}
            return torch.nn.functional.scaled_dot_product_attention(q, q.sin(), q + 1, **how).transpose(1, 2).flatten(2)

    path = to_onnx(Causal(), (x := torch.randn(3, 5, 16),), tmp_path / "m.onnx", axes=AXES)
    network = tunefarm.read_onnx(path, {"batch": "1..8", "sequence": "1..128"})
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=128)
    compiled(Causal())(x)
    (name,) = hits()
    assert name in map(str, network.workloads) and ("--mask" if with_mask else "--causal") in name
