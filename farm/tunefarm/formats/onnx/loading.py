"""Loads a model's file into the form that the rest relies on. Weights that lie in other files are not read."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.inliner import inline_local_functions

from tunefarm.core.errors import InputError
from tunefarm.formats.onnx.graphs import all_graphs, defined_in, in_order, rename, set_nodes


def load_model(path: Path) -> onnx.ModelProto:
    """Its functions are inlined, its nodes are in order, and no two of its tensors or its graphs share a name."""
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
        if not (model.graph.node and model.opset_import):
            raise DecodeError
        model = inline_local_functions(model) if model.functions else model
        _normalise(model.graph)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None
    except (DecodeError, RuntimeError, TypeError, onnx.checker.ValidationError):
        raise InputError(f"{path} is not a whole ONNX model; copy or export it again") from None
    except ValueError as error:
        raise InputError(f"{path} is not a valid ONNX model ({error}); export it again") from None
    return model


def _normalise(main: onnx.GraphProto) -> None:
    tensors, graphs = set[str](), set[str]()
    for number, graph in enumerate(all_graphs(main)):
        if (ordered := in_order(graph.node)) != list(graph.node):
            set_nodes(graph, ordered)
        if shared := tensors.intersection(defined_in(graph)):
            rename(graph, {name: f"{name}/tunefarm_graph_{number}" for name in shared})
        if graph.name in graphs:
            graph.name = f"{graph.name}/tunefarm_{number}"
        tensors.update(defined_in(graph))
        graphs.add(graph.name)
