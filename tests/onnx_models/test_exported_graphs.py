"""Exports of graphs of each kind give the original's results in ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.onnx_models import (
    assert_same_results,
    constant,
    contrib,
    export,
    kinds,
    node,
    saved,
    session,
    value,
    weight,
    words,
)
from tunefarm.formats.onnx_export import comparing

X, W = value("x", ["batch", "length", 16]), weight("w", 16, 16)
RANGES = {"batch": "1..3", "length": "1..9"}
SIZES = [{"batch": batch, "length": length} for batch, length in itertools.product((1, 2, 3), (1, 2, 4, 9))]


@pytest.fixture(autouse=True)
def brief_races(monkeypatch):
    monkeypatch.setattr(comparing, "_MAX_ROUNDS", 1)


def check(path, wanted, gone=(), dims=RANGES, sizes=SIZES, **options):
    """Each is raced too, for whatever reason but speed that would leave it out."""
    _, raced = export(path, dims, compare=True)
    assert {one.reason for one in raced.left_out} <= {comparing.SLOWER}
    folder, report = export(path, dims)
    assert [kind for kind in kinds(folder) if kind.islower()] == wanted, report
    assert not {"MatMul", "Gemm", "Conv", *gone} & set(kinds(folder))
    assert_same_results(path, folder, sizes, **options)
    return folder


@pytest.mark.parametrize("optimised", [True, False])
@pytest.mark.parametrize(("alpha", "beta", "c"), [(0.5, 2.0, [16]), (1.0, 0.0, [1]), (-1.0, 1.0, [1])])
def test_gemm(tmp_path, alpha, beta, c, optimised):
    nodes = [node("Gemm", ["x", "w", "c"], ["y"], alpha=alpha, beta=beta, transB=1)]
    path = saved(tmp_path, nodes, [value("x", ["batch", 8])], [weight("w", 16, 8), weight("c", *c)], opset=9)
    check(path, ["matmul"], dims={"batch": "1..3"}, optimised=optimised)


def test_a_shape_that_is_asked_of_a_tensor_inside_a_kernel(tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Shape", ["h"], ["lead"], end=2),
        node("Size", ["h"], ["count"]),
        node("Relu", ["h"], ["active"]),
        node("Concat", ["lead", "heads"], ["shape"], axis=0),
        node("Reshape", ["active", "shape"], ["y"]),
    ]
    outputs = ["y", value("count", [], TensorProto.INT64)]
    check(saved(tmp_path, nodes, [X], [W, constant("heads", [2, 8])], outputs), ["matmul"], ["Relu"])


@pytest.mark.parametrize("kind", ["Max", "Mod", "Equal"])
def test_a_factor_that_follows_from_the_length_is_no_number_and_one_from_the_width_is(tmp_path, kind):
    nodes = [node("Shape", ["x"], ["shape"]), node("MatMul", ["x", "w"], ["h"])]
    nodes += [node("Gather", ["shape", name], [f"size_{name}"]) for name in ("one", "two")]
    nodes += [node(kind, ["size_one", "two"], ["odd"]), node("Add", ["size_two", "one"], ["even"])]
    nodes += [node("Cast", [name], [name.upper()], to=TensorProto.FLOAT) for name in ("odd", "even")]
    nodes += [node("Div", ["h", "EVEN"], ["less"]), node("Mul", ["less", "ODD"], ["y"])]
    path = saved(tmp_path, nodes, [X], [W, constant("one", 1), constant("two", 2)])
    assert "Mul" in kinds(check(path, ["matmul"], ["Div"]))


@pytest.mark.parametrize(
    "first",
    [
        node("MaxPool", ["x"], ["h"], kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
        node("Resize", ["x", "", "scales"], ["h"]),
    ],
    ids=lambda one: one.op_type,
)
def test_sizes_are_rounded_as_onnx_runtime_rounds_them(tmp_path, first):
    weights = [weight("w", 2, 2, 1, 1), constant("scales", [1, 1, 0.7, 0.7], np.float32)]
    path = saved(tmp_path, [first, node("Conv", ["h", "w"], ["y"])], [value("x", [1, 2, 9, 10])], weights)
    check(path, ["conv2d"], dims={}, sizes=[{}])


@pytest.mark.quick
def test_attention_with_its_heads_side_by_side(tmp_path):
    nodes = [node("Attention", ["x", "k", "k"], ["y"], q_num_heads=2, kv_num_heads=1, is_causal=1)]
    check(saved(tmp_path, nodes, [X, value("k", ["batch", "length", 8])], opset=23), ["attention"], ["Transpose"])


def test_sizes_that_are_no_product_of_the_models(tmp_path):
    nodes = [
        node("Concat", ["old", "x"], ["all"], axis=1),
        node("Slice", ["all", "start", "end", "axis", "step"], ["half"]),
        node("MatMul", ["half", "w"], ["y"]),
    ]
    steps = [constant(name, [one]) for name, one in (("start", 0), ("end", 999), ("axis", 1), ("step", 2))]
    path = saved(tmp_path, nodes, [X, value("old", ["batch", "past", 16])], [W, *steps])
    sizes = [own | {"past": past} for own in SIZES for past in (0, 1, 6)]
    check(path, ["matmul"], dims=RANGES | {"past": "0..6"}, sizes=sizes)


def test_a_list_of_sizes_has_a_kernel_for_each(tmp_path):
    path = saved(tmp_path, [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"])], [X], [W])
    sizes = [one for one in SIZES if one["batch"] != 2]
    check(path, ["matmul", "softmax"], dims={"batch": [1, 3], "length": [1, 2, 4, 9]}, sizes=sizes)


@pytest.mark.parametrize("flag", [True, False])
def test_both_branches_of_an_if(tmp_path, flag):
    def branch(*nodes, weights=()):
        return helper.make_graph(nodes, "branch", [], [value("out")], weights)

    then = branch(node("MatMul", ["h", "w"], ["out"]))
    otherwise = branch(
        node("MatMul", ["x", "own"], ["t"]), node("Add", ["t", "h"], ["out"]), weights=[weight("own", 16, 16)]
    )
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("If", ["flag"], ["y"], then_branch=then, else_branch=otherwise)]
    path = saved(tmp_path, nodes, [X, value("flag", [], TensorProto.BOOL)], [W])
    check(path, ["matmul"] * 3, flag=np.array(flag))


def test_a_loop_with_one_tensor_that_keeps_its_shape_and_one_that_grows(tmp_path):
    go = [value(name, [], TensorProto.BOOL) for name in ("go", "on")]
    nodes = [
        node("Identity", ["go"], ["on"]),
        node("MatMul", ["state", "w"], ["next"]),
        node("Concat", ["past", "next"], ["longer"], axis=1),
        node("Softmax", ["longer"], ["all"]),
    ]
    inputs = [value("turn", [], TensorProto.INT64), go[0], value("state"), value("past")]
    body = helper.make_graph(nodes, "body", inputs, [go[1], value("next"), value("all")])
    nodes = [node("Loop", ["turns", "", "x", "x"], ["last", "z"], body=body), node("MatMul", ["last", "w"], ["y"])]
    check(saved(tmp_path, nodes, [X], [W, constant("turns", 3)], ["y", "z"]), ["matmul"] * 2)


def test_a_caller_may_still_feed_an_initializer_that_is_an_input(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Mul", ["h", "factor"], ["y"])]
    inputs = [X, value("w", [16, 16]), value("factor", [])]
    folder = check(path := saved(tmp_path, nodes, inputs, [W, constant("factor", 2, np.float32)]), ["matmul"])
    ours, x = session(folder), np.ones((1, 2, 16), np.float32)
    for fed in ({}, {"w": np.eye(16, dtype=np.float32), "factor": np.array(3, np.float32)}, {}):
        np.testing.assert_allclose(ours.run(None, {"x": x} | fed), session(path).run(None, {"x": x} | fed), atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "a", "b"),
    [
        ({"alpha": 0.5, "transB": 1}, [2, 4, 8], [2, 5, 8]),
        ({"transA": 1}, [3, 8, 4], [8, 5]),
        ({"transBatchA": 1, "transBatchB": 1, "transB": 1}, [4, 2, 3, 8], [5, 2, 3, 8]),
    ],
)
def test_fused_matmul(tmp_path, attributes, a, b):
    path = saved(tmp_path, [contrib("FusedMatMul", ["a", "b"], ["y"], **attributes)], [value("a", a), value("b", b)])
    check(path, ["einsum"], ["FusedMatMul", "Transpose"], {}, [{}])


@pytest.mark.parametrize("activation", ["BiasGelu", "FastGelu"])
@pytest.mark.parametrize("norm", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
@pytest.mark.parametrize("with_sum", [False, True])
def test_fused_activations_and_norms(tmp_path, activation, norm, with_sum):
    vectors = ["gamma", "bias"] if "Simplified" in norm else ["gamma", "beta", "bias"]
    nodes = [
        node("MatMul", ["x", "w"], ["wide"]),
        contrib(activation, ["wide", "beta"], ["active"]),
        node("MatMul", ["active", "w"], ["h"]),
        contrib(norm, ["h", "x", *vectors], ["y", "", "", "sum"] if with_sum else ["y"], epsilon=1e-3),
    ]
    weights = [W, *(weight(name, 16) for name in ("gamma", "beta", "bias"))]
    wanted = sorted(["matmul", "matmul", "rmsnorm" if "Simplified" in norm else "layernorm"])
    check(saved(tmp_path, nodes, [X], weights, ["y", "sum"][: 1 + with_sum]), wanted, [activation, norm, "Add"])


def test_a_fused_operator_that_no_kernel_takes_stays_fused(tmp_path):
    nodes = [contrib("BiasGelu", ["x", "bias"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    assert "BiasGelu" in kinds(check(saved(tmp_path, nodes, [X], [W, weight("bias", 16)]), ["matmul"]))


def _visible(rng, *shape):
    return np.int32((rng.random(shape) < 0.7) | (np.arange(shape[-1]) == 0))


@pytest.mark.parametrize("kind", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (None, {}),
        (["batch"], {"scale": 0.3}),
        (["batch", "length"], {"unidirectional": 1}),
        (["batch", "length", "length"], {}),
    ],
)
def test_fused_attention(tmp_path, kind, mask, attributes):
    inputs = ["x", "qkv", "bias"] if kind == "Attention" else ["x", "k", "v", "bias"]
    given = [X, *(value(name, ["batch", "length", 16]) for name in inputs[1:-1] if name != "qkv")]
    given += [value("mask", mask, TensorProto.INT32)] if mask else []
    nodes = [contrib(kind, [*inputs, "mask"] if mask else inputs, ["y"], num_heads=2, **attributes)]
    path = saved(tmp_path, nodes, given, [weight("qkv", 16, 48), weight("bias", 48)])
    masks = {"mask": _visible if mask[1:] else lambda _, batch: np.ones(batch, np.int32)} if mask else {}
    check(path, ["attention", *["matmul"] * 3 * (kind == "Attention")], [kind, "Softmax"], **masks)


@pytest.mark.parametrize("mask", [None, TensorProto.BOOL, TensorProto.FLOAT])
def test_onnxs_attention_with_grouped_heads_and_a_cache(tmp_path, mask):
    given = [value("q", ["batch", 4, "length", 8]), *(value(name, ["batch", 2, "keys", 8]) for name in "kv")]
    given += [value("mask", ["length", "keys"], mask)] if mask else []
    path = saved(tmp_path, [node("Attention", [one.name for one in given], ["y"])], given, opset=23)
    masks = {"mask": lambda *both: _visible(*both) > 0} if mask == TensorProto.BOOL else {}
    sizes = [own | {"keys": keys} for own in SIZES for keys in (1, 4, 20)]
    check(path, ["attention"], dims=RANGES | {"keys": "1..20"}, sizes=sizes, **masks)


@pytest.mark.parametrize("channels", [3, 16])
def test_convolutions_fold_a_batch_norm_and_pass_their_layout_on(tmp_path, channels):
    statistics = [weight("gamma", channels), weight("beta", channels), weight("mean", channels)]
    statistics.append(weight("variance", channels, low=0.1))
    nodes = [
        node("Conv", ["x", "dense", "beta"], ["a"], pads=[1, 1, 1, 1]),
        node("BatchNormalization", ["a", *(one.name for one in statistics)], ["b"], epsilon=1e-2),
        node("Relu", ["b"], ["c"]),
        contrib(
            "FusedConv", ["c", "each", "mean", "x"], ["y"], group=channels, auto_pad="SAME_UPPER", activation="Relu"
        ),
    ]
    weights = [*statistics, weight("dense", channels, channels, 3, 3), weight("each", channels, 1, 2, 3)]
    path = saved(tmp_path, nodes, [value("x", ["batch", channels, 6, 7])], weights)
    folder = check(path, ["conv2d"] * 2, ["BatchNormalization", "Relu", "FusedConv"], {"batch": "1..3"})
    assert kinds(folder).count("Transpose") == (4 if channels == 16 else 0)  # Both filters, the input and the output.


@pytest.mark.parametrize("external", [False, True])
def test_integer_weights(tmp_path, external):
    q = np.random.default_rng(0).integers(0, 256, (24, 1, 8))
    form = {"K": 16, "N": 24, "bits": 4, "block_size": 16}
    nodes = [contrib("MatMulNBits", ["x", "q", f"{name}_scales"], [name], **form) for name in "yz"]
    weights = [constant("q", q, np.uint8), weight("y_scales", 24), weight("z_scales", 24)]
    path = saved(tmp_path, nodes, [X], weights, "yz", save_as_external_data=external, size_threshold=0)
    check(path, ["matmul"] * 2, ["MatMulNBits"])


def test_onnx_runtimes_rounding_of_activations_is_no_disagreement(tmp_path):
    nodes = [contrib("MatMulNBits", ["x", "q", "scales"], ["y"], K=32, N=24, bits=4, block_size=32, accuracy_level=4)]
    weights = [constant("q", np.random.default_rng(0).integers(0, 256, (24, 1, 16)), np.uint8), weight("scales", 24)]
    check(saved(tmp_path, nodes, [value("x", [5, 32])], weights), ["matmul"], dims={}, sizes=[{}], tolerance=0.3)


@pytest.mark.parametrize("converted", [False, True])
def test_float16_in_the_file_or_asked_for(tmp_path, converted):
    kind, dtype = (TensorProto.FLOAT, np.float32) if converted else (TensorProto.FLOAT16, np.float16)
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    path = saved(
        tmp_path,
        nodes,
        [value("x", ["batch", "length", 16], kind)],
        [weight("w", 16, 16, dtype=dtype)],
        [value("y", None, kind)],
    )
    assert words(path, RANGES, dtype="float16") == ["matmul 1..27 16 16 --dtype float16 --constant b"]
    folder, _ = export(path, RANGES, dtype="float16")
    assert kinds(folder).count("Cast") == (3 if converted else 0)
    assert_same_results(path, folder, SIZES, tolerance=1e-2)
