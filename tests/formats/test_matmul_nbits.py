"""ONNX Runtime's MatMulNBits, as its own quantizer writes it and its own kernel computes it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import tunefarm
from tests.support.checkpoints import weight_of

HIDDEN, COLUMNS = 64, 24


def quantized(depth=128, dtype=np.float32, bits=4, block_size=32, **options):
    """Two products, with a relu between them. No shape inside it is noted, so all must be worked out."""
    rng, kind = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    shapes = {"up": (depth, HIDDEN), "down": (HIDDEN, COLUMNS)}
    nodes = [
        helper.make_node("MatMul", ["x", "up"], ["wide"], "first"),
        helper.make_node("Relu", ["wide"], ["active"]),
        helper.make_node("MatMul", ["active", "down"], ["y"], "second"),
    ]
    weights = [numpy_helper.from_array(rng.normal(0, 0.1, one).astype(dtype), name) for name, one in shapes.items()]
    x, y = helper.make_tensor_value_info("x", kind, [1, "rows", depth]), helper.make_tensor_value_info("y", kind, None)
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    quantizer = MatMulNBitsQuantizer(model, bits=bits, block_size=block_size, **options)
    quantizer.process()
    return quantizer.model.model


def give(model, place, values):
    """Sets an input of the first product."""
    inputs = model.graph.node[0].input
    inputs.extend([""] * (place + 1 - len(inputs)))
    inputs[place] = f"input{place}"
    model.graph.initializer.append(numpy_helper.from_array(values, inputs[place]))
    return model


def saved(model, folder, **options):
    onnx.save(model, path := folder / "model.onnx", **options)
    return path


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize(
    ("depth", "block_size", "group", "dtype"),
    [(128, 32, 32, np.float32), (96, 32, 32, np.float16), (160, 64, 32, np.float32), (50, 64, 50, np.float32)],
)
def test_the_weights_give_onnx_runtimes_result(tmp_path, bits, is_symmetric, depth, block_size, group, dtype):
    model = quantized(depth, dtype, bits, block_size, is_symmetric=is_symmetric)
    path = saved(model, tmp_path, save_as_external_data=is_symmetric, size_threshold=0)
    x = np.random.default_rng(1).normal(size=(1, 3, depth)).astype(dtype)
    (theirs,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    up, down = tunefarm.read_quantized(path).values()
    ours = np.maximum(x @ weight_of(up), 0) @ weight_of(down)
    np.testing.assert_allclose(ours, theirs, atol=1e-5 if dtype is np.float32 else 4e-3)
    options = {"weights": f"int{bits}", "dtype": dtype}
    first = tunefarm.matmul(3, HIDDEN, depth, group=group, epilogue="relu", **options)
    second = tunefarm.matmul(3, COLUMNS, HIDDEN, group=block_size, **options)
    network = tunefarm.read_onnx(path, {"rows": 3})
    assert (network.workloads, list(network.left_out)) == ({first: 1, second: 1}, [])
    first.quantization.join(up.q, up.scales, up.zeros)


def test_a_bias_input_is_an_epilogue_and_rows_may_have_a_range(tmp_path):
    path = saved(give(quantized(is_symmetric=True), 5, np.ones(HIDDEN, np.float32)), tmp_path)
    network = tunefarm.read_onnx(path, {"rows": "1..16"}, dtype="float16")
    assert list(map(str, network.workloads)) == [
        "matmul 1..16 64 128 --dtype float16 --epilogue bias,relu --weights int4 --group 32",
        "matmul 1..16 24 64 --dtype float16 --weights int4 --group 32",
    ]


def test_flat_scales_and_zero_points_are_read_alike(tmp_path):
    model = quantized(96)
    expected = weight_of(tunefarm.read_quantized(saved(model, tmp_path))["up_Q4"])
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2:
            tensor.dims[:] = [tensor.dims[0] * tensor.dims[1]]
    assert np.array_equal(weight_of(tunefarm.read_quantized(saved(model, tmp_path))["up_Q4"]), expected)


def prepacked():
    model = quantized()
    model.graph.node[0].attribute.append(helper.make_attribute("weight_prepacked", 1))
    return model


def with_scales_as_input():
    model = quantized()
    model.graph.node[0].input[2] = "given"
    model.graph.input.append(helper.make_tensor_value_info("given", TensorProto.FLOAT, [HIDDEN, 4]))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: quantized(bits=2, nodes_to_exclude=["second"]), "it has 2-bit weights"),
        (lambda: give(quantized(), 4, np.arange(128, dtype=np.int32) % 4), "it has act-order (g_idx)"),
        (lambda: give(quantized(), 3, np.ones((HIDDEN, 4), np.float32)), "its input zero_points is float32"),
        (lambda: give(quantized(), 2, np.ones((HIDDEN, 3), np.float32)), "its input scales is [64, 3], not [64, 4]"),
        (lambda: quantized(100), "groups of 32 in a sum of 100 steps do not split into equal multiples of 16"),
        (prepacked, "its weights are prepacked for one GPU"),
        (with_scales_as_input, "its input scales is not stored in the model"),
    ],
)
def test_other_forms_are_left_out_by_name_and_shapes_flow_through_them(tmp_path, make, reason):
    network = tunefarm.read_onnx(path := saved(make(), tmp_path), {"rows": 3})
    assert ("MatMulNBits", reason) in {(one.operator, one.reason) for one in network.left_out}
    assert [str(one).split(" --")[0] for one in network.workloads] == ["matmul 3 24 64"]
    with pytest.raises(tunefarm.InputError) as caught:
        dict(tunefarm.read_quantized(path))
    assert reason in str(caught.value)


def test_workloads_need_no_data_file_but_weights_do(tmp_path):
    path = saved(quantized(), tmp_path, save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "data").unlink()
    assert len(tunefarm.read_onnx(path, {"rows": 1}).workloads) == 2
    with pytest.raises(tunefarm.InputError, match="'up_Q4': its values cannot be read"):
        tunefarm.read_quantized(path)["up_Q4"]


def test_a_model_with_no_quantized_weights_says_so(tmp_path):
    with pytest.raises(tunefarm.InputError, match="has no MatMulNBits node"):
        tunefarm.read_quantized(saved(quantized(nodes_to_exclude=["first", "second"]), tmp_path))
