"""What the benchmarks of whole models share: their options, ONNX Runtime as a peer, and timing in turns."""

import argparse
import contextlib
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.racing import steady_times_us
from tunefarm_agent.timing import Timer, await_quiet, on_host


def argument_parser(description, parts):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--state", type=Path, help="a state folder to keep, so that a second run tunes nothing")
    parser.add_argument("--only", choices=parts, action="append")
    return parser


@contextlib.contextmanager
def cpu_inference(options):
    """Sets the threads, hides any GPU and turns gradients off. Gives the state folder, and one for scratch files."""
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        state = (options.state or Path(scratch, "state")).absolute()
        os.environ.update(TUNEFARM_HOME=str(state), CUDA_VISIBLE_DEVICES="")
        yield state, Path(scratch)


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def race(calls, seconds):
    """Microseconds by name. Each pool of threads is left to fall asleep before another's turn."""
    settle = await_quiet if torch.get_num_threads() > 1 else None
    results, times_us = Timer().race([on_host(call) for _, call in calls], seconds, settle), {}
    for (name, _), latency_us in zip(calls, steady_times_us([one.samples_us for one in results]), strict=True):
        times_us[name] = min(times_us.get(name, np.inf), latency_us)
    return times_us


def to_onnx(model, inputs, path, axes=None):
    with warnings.catch_warnings(action="ignore"):
        named = {"input_names": model.names, "dynamic_axes": axes and dict.fromkeys(model.names, axes)}
        torch.onnx.export(model, inputs, path, dynamo=False, opset_version=17, **named)
    return path


def onnx_session(model, library=None):
    """Opens a model's file or its bytes, with as many threads as PyTorch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def transformer_session(path, heads, width, scratch):
    """Opens what ONNX Runtime's transformer optimiser makes of the model."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(path), "bert", heads, width, opt_level=0).save_model_to_file(str(scratch / "fused.onnx"))
    return onnx_session(scratch / "fused.onnx")
