"""The libraries' ways to compute a float32 contraction into a preallocated output. A library may have several."""

import onnxruntime
import torch
from onnx import TensorProto, helper
from threadpoolctl import threadpool_limits

LIBRARIES = ("numpy", "ONNX Runtime", "PyTorch")


def set_threads(threads):
    threadpool_limits(threads)
    torch.set_num_threads(threads)


def library_calls(workload, a, b, out):
    """Returns (library, call) pairs, for operands [..., m, k] and [..., k, n] and an output in any order."""
    indices = workload.indices
    natural = indices.batch + indices.rows + indices.columns
    order = [natural.index(letter) for letter in indices.out]
    product = out.transpose([indices.out.index(letter) for letter in natural])
    return [
        ("numpy", workload.numpy_call([a, b], out)),
        ("ONNX Runtime", _onnx_runtime(a, b, out, order, workload.threads)),
        *(("PyTorch", call) for call in _pytorch(*map(torch.from_numpy, (a, b, product)))),
    ]


def _pytorch(a, b, product):
    a, b, product = (tensor.squeeze(0) for tensor in (a, b, product))  # A batch of 1 is faster without its index.
    multiply = {2: torch.mm, 3: torch.bmm}[a.dim()]
    yield lambda: multiply(a, b, out=product)
    if not product.is_contiguous():
        scratch = torch.empty(product.shape)
        yield lambda: product.copy_(multiply(a, b, out=scratch))


def _onnx_runtime(a, b, out, order, threads):
    nodes = [helper.make_node("MatMul", ["a", "b"], ["out"])]
    if order != sorted(order):
        nodes = [
            helper.make_node("MatMul", ["a", "b"], ["c"]),
            helper.make_node("Transpose", ["c"], ["out"], perm=order),
        ]
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in (("a", a), ("b", b), ("out", out))
    )
    graph = helper.make_graph(nodes, "contraction", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("a", a)
    binding.bind_cpu_input("b", b)
    binding.bind_output("out", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return lambda: session.run_with_iobinding(binding)
