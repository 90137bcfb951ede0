"""Exports in ONNX Runtime, in turns with ONNX Runtime alone; and convolutional models through the PyTorch backend too.

python -m benchmarks.onnx_exports [--threads 2] [--state FOLDER] [--only minilm]
"""

import random

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, WhisperModel

import tunefarm
from benchmarks.lengths import NAMES, load, request, traffic
from benchmarks.model_runs import (
    FirstOutput,
    argument_parser,
    cpu_inference,
    onnx_session,
    race,
    to_onnx,
    transformer_session,
)
from benchmarks.waiting import await_exit


def sessions(path, dims, heads_and_width, state, scratch):
    """Ours, ONNX Runtime's of the same file, and its own of what its transformer optimiser makes of that."""
    network = tunefarm.read_onnx(path, dims, threads=torch.get_num_threads())
    with tunefarm.connect() as farm:
        farm.tune_network(network)
        farm.export(network, out := scratch / "out")
    await_exit(state)
    found = {"export": onnx_session(out / "model.onnx", out / "libtunefarm_ops.so"), "plain": onnx_session(path)}
    if heads_and_width:
        found["fused"] = transformer_session(path, *heads_and_width, scratch)
    return found


def report(label, calls, seconds, share=""):
    """The errors are from the plain graph's output: relative to its norm, and then the largest difference."""
    flat = {name: np.concatenate([one.ravel() for one in call()]) for name, call in calls.items()}
    differences = [flat[name] - flat["plain"] for name in ("export", "backend") if name in flat]
    relative = max(map(np.linalg.norm, differences)) / np.linalg.norm(flat["plain"])
    assert relative < 1e-4
    times = race(list(calls.items()), seconds)
    columns = ("eager", "backend", "plain", "fused", "export")
    cells = [
        label,
        str(torch.get_num_threads()),
        *(f"{times[one] / 1e3:.1f}" if one in times else "" for one in columns),
    ]
    cells += [f"{times['plain'] / times['export']:.2f}×", f"{relative:.0e}", f"{np.abs(differences).max():.0e}", share]
    print(f"| {' | '.join(cells)} |", flush=True)


def on_text(label, path, dims, heads_and_width, options, state, scratch):
    runners = sessions(path, dict(zip(dims, ("1..8", "1..512"), strict=True)), heads_and_width, state, scratch)
    names = [one.name for one in runners["plain"].get_inputs()]
    for own, requests in (
        ("30 requests of", traffic(random.Random(), 30)),
        ("one request of", [request(1, 8)]),
        ("one request of", [request(1, 512)]),
    ):
        feeds = [dict(zip(names, (ids.numpy(), mask.numpy(), 0 * ids.numpy()), strict=False)) for ids, mask in requests]
        calls = {
            name: lambda one=one, feeds=feeds: [one.run(None, own)[0] for own in feeds] for name, one in runners.items()
        }
        report(
            f"{label}, {own} {sum(ids.numel() for ids, _ in requests)} tokens",
            calls,
            options.seconds / (1 if requests[1:] else 4),
        )


def on_signal(label, model, x, heads_and_width, options, state, scratch):
    runners = sessions(to_onnx(model, (x,), scratch / "model.onnx"), {}, heads_and_width, state, scratch)
    torch.compiler.reset()
    tunefarm.refresh()
    fast = torch.compile(model, backend="tunefarm", options={"trials": 64})
    fast(x)
    await_exit(state)
    graph = max(tunefarm.backend_reports(), key=lambda one: one.flops)
    calls = {name: lambda one=one: one.run(None, {model.names[0]: x.numpy()})[:1] for name, one in runners.items()}
    calls |= {"eager": lambda: [model(x).numpy()], "backend": lambda: [fast(x).numpy()]}
    report(label, calls, options.seconds, f"{graph.kernel_flops / graph.flops:.1%}")


def minilm(*common):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    on_text("MiniLM", path, ("batch_size", "sequence_length"), (12, 384), *common)


def distilbert(options, state, scratch):
    model = load("distilbert/distilbert-base-uncased")
    ids, mask = request(2, 24)
    mask[-1, 12:] = 0
    path = to_onnx(
        FirstOutput(model.model, NAMES).eval(), (ids, mask), scratch / "model.onnx", {0: "batch", 1: "sequence"}
    )
    on_text("DistilBERT", path, ("batch", "sequence"), (12, 768), options, state, scratch)


def resnet(*common):
    model = FirstOutput(AutoModel.from_pretrained("microsoft/resnet-50"), ["pixel_values"]).eval()
    on_signal("ResNet-50", model, torch.rand(1, 3, 224, 224), None, *common)


def whisper(*common):
    model = FirstOutput(WhisperModel.from_pretrained("openai/whisper-tiny").encoder, ["input_features"]).eval()
    on_signal("Whisper-tiny's encoder", model, torch.rand(1, 80, 3000), (6, 384), *common)


def main():
    cases = {one.__name__: one for one in (minilm, distilbert, resnet, whisper)}
    parser = argument_parser(__doc__, cases)
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each model")
    options = parser.parse_args()
    torch.manual_seed(0)
    with cpu_inference(options) as (state, scratch):
        print("| Model | Threads | Eager | Backend | ONNX Runtime | Optimised | Export | Lead | Error | Most | Taken |")
        print("|---" + "|--:" * 10 + "|")
        for name in options.only or cases:
            (own := scratch / name).mkdir()
            cases[name](options, state, own)


if __name__ == "__main__":
    main()
