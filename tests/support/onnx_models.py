"""Small ONNX models, their exports with default kernels, and sessions of ONNX Runtime."""

import functools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tunefarm
from tests.support.kernels import default_build
from tunefarm.core.reports import ScheduleInfo
from tunefarm.formats.exports.writing import ExportedKernel
from tunefarm.formats.onnx.graphs import all_graphs
from tunefarm.formats.onnx_export.writing import write_model
from tunefarm.runtime.host import cpu_target

node = helper.make_node
contrib = functools.partial(node, domain="com.microsoft")


def value(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def weight(name, *shape, dtype=np.float32, low=-0.5):
    return numpy_helper.from_array(
        np.random.default_rng(list(name.encode())).uniform(low, 0.5, shape).astype(dtype), name
    )


def constant(name, values, dtype=np.int64):
    return numpy_helper.from_array(np.array(values, dtype), name)


def saved(folder, nodes, inputs, weights=(), outputs=("y",), opset=17, noted=(), **options):
    outputs = [value(one) if isinstance(one, str) else one for one in outputs]
    graph = helper.make_graph(nodes, "main", inputs, outputs, weights, value_info=noted)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1), helper.make_opsetid("own", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path := folder / "source.onnx", **options)
    return path


def words(path, dims=None, **options):
    return sorted(map(str, tunefarm.read_onnx(path, dims, **options).workloads))


def reasons(path, dims=None):
    return {one.operator: one.reason for one in tunefarm.read_onnx(path, dims).left_out}


@functools.cache
def default_kernel(workload, target):
    build, unverified = default_build(workload, target), {"match": "predicted", "verified": False, "latency_us": None}
    schedule = ScheduleInfo(
        **unverified, origin="predicted", template="t", config={}, workload=str(workload), target=target.name
    )
    return ExportedKernel(workload, schedule, build.binary, build.source, build.compiler)


def export(path, dims=None, target=None, compare=False, kernel_of=default_kernel, folder=None, **options):
    """The folder, and what became of the model's sites."""
    network, folder = tunefarm.read_onnx(path, dims, **options), folder or path.with_name("out")
    folder.mkdir(exist_ok=True)
    kernels = {one: kernel_of(one, target or cpu_target()) for one in network.workloads}
    return folder, write_model(folder, network.source, kernels, compare)


def kinds(folder):
    """The export's operators. Ours are in lower case."""
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    nodes = (one for own in all_graphs(graph) for one in own.node)
    return sorted(one.op_type.partition("_")[0].lower() if "tunefarm" in one.domain else one.op_type for one in nodes)


def session(path, threads=1, optimised=True):
    """Of a file, or of an export's folder."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if path.is_dir():
        options.register_custom_ops_library(str(path / "libtunefarm_ops.so"))
    return onnxruntime.InferenceSession(path / "model.onnx" if path.is_dir() else path, options)


def random_feeds(running, sizes, **given):
    rng, types = np.random.default_rng(sum(sizes.values())), {"float": np.float32, "float16": np.float16}
    shapes = {one.name: [sizes.get(size, size) for size in one.shape] for one in running.get_inputs()}
    floats = {one.name: types[one.type[7:-1]] for one in running.get_inputs() if one.name not in given}
    made = {name: rng.standard_normal(shapes[name]).astype(dtype) for name, dtype in floats.items()}
    return made | {name: one(rng, *shapes[name]) if callable(one) else one for name, one in given.items()}


def assert_same_results(path, folder, sizes=({},), tolerance=1e-4, optimised=True, **given):
    theirs, ours = session(path), session(folder, optimised=optimised)
    for listing in ("get_inputs", "get_outputs"):
        assert [(one.name, one.type) for one in getattr(ours, listing)()] == [
            (one.name, one.type) for one in getattr(theirs, listing)()
        ]
    for own in sizes:
        feeds = random_feeds(theirs, own, **given)
        for found, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=str(own), strict=True)
