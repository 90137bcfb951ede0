"""Models as exporters and optimisers write them. This needs neither PyTorch nor ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tunefarm
from tests.support.onnx_models import constant, contrib, node, reasons, saved, value, weight, words
from tunefarm.formats.workload_words import read_remote_line

X, W = value("x", [4, 8]), weight("w", 8, 16)
PRODUCT = "matmul 4 16 8 --constant b"


def test_nodes_may_come_in_any_order_but_not_in_a_cycle(tmp_path):
    nodes = [node("MatMul", ["h", "w"], ["y"]), node("Neg", ["x"], ["h"])]
    assert words(saved(tmp_path, nodes, [X], [W])) == [PRODUCT]
    with pytest.raises(tunefarm.InputError, match="form a cycle"):
        words(saved(tmp_path, [nodes[0], node("Neg", ["y"], ["h"])], [X], [W]))


@pytest.mark.parametrize(
    ("attributes", "c", "steps"),
    [
        ({"alpha": 0.5}, [16], " --epilogue scale=0.5,bias"),
        ({"beta": 0.0}, [1], ""),
        ({"alpha": -2.0, "beta": 3.0}, [1, 16], " --epilogue scale=-2.0,bias"),
        ({"beta": 2.0}, [4, 16], " --epilogue residual"),
        ({}, [4, 1], ""),
    ],
)
def test_gemms_alpha_and_beta_become_steps(tmp_path, attributes, c, steps):
    path = saved(tmp_path, [node("Gemm", ["x", "w", "c"], ["y"], **attributes)], [X], [W, weight("c", *c)])
    assert words(path) == [f"matmul 4 16 8{steps} --constant b"]


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("...k,kn->...n", [2, 3, 8], [8, 5]),
        ("...mk,...kn", [2, 3, 4, 8], [2, 3, 8, 5]),
        ("b...k, bk... -> b...", [2, 3, 8], [2, 8, 3]),
        ("nk,km", [4, 8], [8, 5]),
        ("Ak,k...", [4, 8], [8, 5]),
        ("...mk,...kn->...mn", [1, 4, 8], [3, 8, 5]),
    ],
)
def test_an_einsum_may_have_an_ellipsis_or_no_output(tmp_path, equation, a, b):
    path = saved(tmp_path, [node("Einsum", ["a", "b"], ["y"], equation=equation)], [value("a", a), value("b", b)])
    (workload,) = tunefarm.read_onnx(path).workloads
    inputs = workload.make_inputs(np.random.default_rng(0))
    expected = np.einsum(equation, *(np.float64(one).reshape(shape) for one, shape in zip(inputs, (a, b), strict=True)))
    np.testing.assert_allclose(workload.reference(inputs)[0].ravel(), expected.ravel())


def test_the_command_and_python_give_an_ellipsis_its_sizes():
    plain = tunefarm.einsum("abk,kn->abn", a=2, b=3, k=8, n=16)
    assert read_remote_line("einsum '...k,kn->...n' ...=2,3 k=8 n=16") == plain
    assert tunefarm.einsum("...k,kn", {"...": (2, 3)}, k=8, n=16) == plain
    assert read_remote_line("einsum '...k,kn' ...=1..64 k=8 n=16") == tunefarm.matmul(range(1, 65), 16, 8)
    assert read_remote_line("einsum '...mk,kn' m=4 k=8 n=16") == tunefarm.matmul(4, 16, 8)
    with pytest.raises(tunefarm.InputError, match=r"as \.\.\.=2,3"):
        read_remote_line("einsum '...k,kn' b=2 k=8 n=16")


@pytest.mark.parametrize(
    ("inputs", "attributes", "reason"),
    [
        (["q", "q", "q"], {"left_window_size": 2}, "the attribute left_window_size"),
        (["q", "q", "q"], {"right_window_size": 0}, "the attribute right_window_size"),
        (["q", "q", "q"], {"softcap": 30.0}, "the attribute softcap"),
        (["q", "q", "q"], {"invented": 1}, "the attribute invented"),
        (["q", "q", "q", "", "", "", "lengths"], {}, "it has the input"),
        (["q", "q", "q", "short"], {}, "its mask is shorter"),
        (["q", "q", "q", "", ""], {"left_window_size": -1, "softcap": 0.0}, None),
    ],
)
def test_attention_is_left_alone_with_what_no_kernel_takes(tmp_path, inputs, attributes, reason):
    given = [value("q", [1, 2, 4, 8]), value("lengths", [1], TensorProto.INT64), value("short", [4, 1])]
    nodes, outputs = [node("Attention", inputs, ["y"], **attributes)], [value("y", [1, 2, 4, 8])]
    path = saved(tmp_path, nodes, given, outputs=outputs, opset=25)
    assert words(path) == ([] if reason else ["attention 1 2 4 8"])
    assert reason is None or reason in reasons(path)["Attention"]


@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "Softmax", "Conv"])
def test_any_operator_with_an_unknown_attribute_is_listed(tmp_path, kind):
    shape = [1, 1, 1, 1] if kind == "Conv" else [4, 4]
    nodes = [node(kind, ["x", "x"][: 1 if kind == "Softmax" else 2], ["y"], invented=1)]
    assert "the attribute invented" in reasons(saved(tmp_path, nodes, [value("x", shape)]))[kind]


def test_an_unknown_attribute_keeps_a_node_out_of_an_epilogue(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Relu", ["h"], ["y"], invented=1)]
    assert words(saved(tmp_path, nodes, [X], [W])) == [PRODUCT]


def test_bfloat16_and_its_numbers_are_read_as_such(tmp_path):
    kind = TensorProto.BFLOAT16

    def stored(name, values):
        return helper.make_tensor(name, kind, values.shape, values.astype(ml_dtypes.bfloat16).tobytes(), raw=True)

    nodes = [node("Gemm", ["x", "w"], ["h"], alpha=2.0), node("Mul", ["h", "factor"], ["y"])]
    weights = [stored("w", np.ones((8, 16))), stored("factor", np.array(0.375))]
    path = saved(tmp_path, nodes, [value("x", [4, 8], kind)], weights, [value("y", None, kind)])
    assert words(path) == ["matmul 4 16 8 --dtype bfloat16 --epilogue scale=2.0,scale=0.375 --constant b"]


STRANGE = node("Strange", ["x"], ["odd"], domain="own")


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        ([STRANGE, node("Reshape", ["odd", "shape"], ["h"])], {}),
        ([STRANGE, node("Relu", ["odd"], ["more"]), node("Add", ["more", "x"], ["h"])], {}),
        ([STRANGE, node("Identity", ["odd"], ["h"])], {"noted": [value("odd", [4, 8])]}),
        ([STRANGE, node("Identity", ["odd"], ["h"])], {"outputs": [value("y", [4, 16])]}),
        (
            [
                node("NonZero", ["x"], ["places"]),
                node("Cast", ["places"], ["floats"], to=TensorProto.FLOAT),
                node("ReduceMax", ["floats"], ["last"]),
                node("Mul", ["x", "last"], ["h"]),
            ],
            {},
        ),
        ([contrib("QuickGelu", ["x"], ["h"])], {}),
    ],
    ids=["reshape", "skip connection", "noted", "noted later", "data-dependent", "ONNX Runtime's"],
)
def test_a_node_of_unknown_shape_does_not_hide_what_follows(tmp_path, nodes, options):
    nodes = [*nodes, node("MatMul", ["h", "w"], ["y"])]
    assert words(saved(tmp_path, nodes, [X], [W, constant("shape", [4, 8])], **options)) == [PRODUCT]


def test_a_branch_that_cannot_run_at_these_sizes_hides_nothing(tmp_path):
    def branch(name, first):
        return helper.make_graph([first, node("MatMul", ["h", "w"], ["out"])], name, [], [value("out")])

    branches = {
        "then_branch": branch("g", node("Squeeze", ["x", "axis"], ["h"])),
        "else_branch": branch("g", node("Neg", ["x"], ["h"])),
    }
    nodes = [node("If", ["flag"], ["z"], **branches), node("Softmax", ["z"], ["y"])]
    path = saved(tmp_path, nodes, [X, value("flag", [], TensorProto.BOOL)], [W, constant("axis", [0])])
    assert words(path) == [PRODUCT, "softmax 4 16"]


def test_a_cache_may_be_empty_and_a_size_may_follow_from_others(tmp_path):
    nodes = [
        node("Concat", ["old", "x"], ["all"], axis=0),
        node("Add", ["all", "more"], ["h"]),
        node("MatMul", ["h", "w"], ["y"]),
    ]
    inputs = [value("x", ["new", 8]), value("old", ["past", 8])]
    path = saved(tmp_path, nodes, [*inputs, value("more", ["past + new", 8])], [W])
    assert words(path, {"new": 4, "past": 0}) == words(path, {"new": 4, "past": 0, "past + new": 4}) == [PRODUCT]
    assert words(path, {"new": "1..4", "past": "0..60"}) == ["matmul 1..64 16 8 --constant b"]
    path = saved(tmp_path, nodes, [*inputs, value("more", ["total", 8])], [W])
    assert words(path, {"new": 1, "past": [3], "total": "past+new"}) == [PRODUCT]
    with pytest.raises(tunefarm.InputError, match="size new is 0"):
        words(path, {"new": 0, "past": 0, "total": 0})
    with pytest.raises(tunefarm.InputError, match="size total is 'pest"):
        words(path, {"new": 1, "past": 0, "total": "pest+new"})


@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        ({"auto_pad": "SAME_UPPER", "strides": [2, 2]}, " --stride 2 --padding 0,0,1,1"),
        ({"auto_pad": "SAME_LOWER", "strides": [2, 2]}, " --stride 2 --padding 1,1,0,0"),
        ({"auto_pad": "VALID", "dilations": [2, 1]}, " --dilation 2,1"),
        ({"pads": [1, 2, 1, 2]}, " --padding 1,2"),
    ],
)
def test_a_convolutions_padding_is_read_in_each_spelling(tmp_path, attributes, options):
    path = saved(
        tmp_path, [node("Conv", ["x", "w"], ["y"], **attributes)], [value("x", [1, 3, 8, 8])], [weight("w", 4, 3, 3, 3)]
    )
    assert words(path) == [f"conv2d 1 3 8 8 4 3 3{options} --constant b"]


def test_padding_that_would_be_negative_is_left_alone(tmp_path):
    nodes = [node("Conv", ["x", "w"], ["y"], auto_pad="SAME_UPPER", strides=[4])]
    assert "crop" in reasons(saved(tmp_path, nodes, [value("x", [1, 2, 8])], [weight("w", 2, 2, 1)]))["Conv"]
