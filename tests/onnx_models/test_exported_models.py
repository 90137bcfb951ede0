"""Whole models, from both of PyTorch's exporters and from ONNX Runtime's optimisers, run as they did."""

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

from tests.support.models import small, small_resnet, to_onnx
from tests.support.onnx_models import assert_same_results, export, kinds

AXES, RANGES = {0: "batch", 1: "sequence"}, {"batch": "1..4", "sequence": "1..40"}
SIZES = [{"batch": batch, "sequence": length} for batch, length in ((1, 1), (1, 23), (2, 2), (3, 1), (4, 40))]


def ids(rng, *shape):
    return rng.integers(0, 100, shape)


def padded(rng, batch, length):
    return np.int64(np.arange(length) < rng.integers(1, length + 1, (batch, 1)))


def assert_all_taken(path, dims, sizes, folder=None, **given):
    folder, report = export(path, dims, folder=folder)
    heavy = {"MatMul", "Gemm", "FusedMatMul", "Softmax", "Attention", "Conv", "SkipLayerNormalization"}
    assert not report.left_out and not heavy & set(kinds(folder))
    assert_same_results(path, folder, sizes, **given)


@pytest.mark.parametrize(
    ("kind", "attention", "options"),
    [
        ("bert", "sdpa", {"opset_version": 17}),
        ("bert", "eager", {"opset_version": 14}),
        ("bert", "sdpa", {"dynamo": True}),
        ("bert", "sdpa", {"dynamo": True, "opset_version": 23}),
        ("gpt2", "sdpa", {"dynamo": True}),
        ("llama", "sdpa", {"dynamo": True}),
    ],
)
def test_both_of_pytorchs_exporters(tmp_path, kind, attention, options):
    model, inputs = small(kind, attention)
    if options.get("dynamo"):
        options = options | {"dynamic_shapes": ((AXES,) * len(inputs),)}
    path = to_onnx(model, inputs, tmp_path / "m.onnx", axes=None if options.get("dynamo") else AXES, **options)
    assert_all_taken(path, RANGES, SIZES, **dict(zip(("input0", "input1")[: len(inputs)], (ids, padded), strict=False)))


@pytest.mark.parametrize("optimiser", [None, "transformers", "session"])
def test_minilm_as_published_and_as_onnx_runtime_fuses_it(tmp_path, optimiser):
    published, path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "m.onnx"
    if optimiser == "transformers":
        optimize_model(published, "bert", 12, 384, opt_level=0).save_model_to_file(str(path))
    elif optimiser == "session":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(published, options)
    else:
        path.symlink_to(published)
    names = "batch_size", "sequence_length"
    sizes = [dict(zip(names, one.values(), strict=True)) for one in SIZES]
    given = {"input_ids": ids, "attention_mask": padded, "token_type_ids": padded}
    assert_all_taken(path, dict(zip(names, RANGES.values(), strict=True)), sizes, **given)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_resnet_with_a_ranged_batch(tmp_path, dynamo):
    options = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"axes": {0: "batch"}}
    path = to_onnx(small_resnet(), (torch.randn(2, 3, 32, 32),), tmp_path / "m.onnx", dynamo, **options)
    assert_all_taken(path, {"batch": "1..4"}, SIZES)
