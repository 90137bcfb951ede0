"""Whole models through the PyTorch backend, in turns with eager PyTorch, Inductor and ONNX Runtime.

python -m benchmarks.models [--threads 2] [--state FOLDER] [--only bert-128]
"""

import argparse
import os
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModel, AutoModelForCausalLM

import tunefarm
from benchmarks.racing import steady_times_us
from benchmarks.waiting import await_exit
from tunefarm_agent.timing import Timer, await_quiet, on_host

BERT = "google-bert/bert-base-uncased"
CASES = {
    "bert-128": (AutoModel, BERT, 128),
    "bert-384": (AutoModel, BERT, 384),
    "distilgpt2-128": (AutoModelForCausalLM, "distilbert/distilgpt2", 128),
    "vit-base": (AutoModel, "google/vit-base-patch16-224", 0),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def load(kind, name, tokens):
    torch.manual_seed(0)
    inputs = (
        {"input_ids": torch.randint(1000, 20000, (1, tokens))}
        if tokens
        else {"pixel_values": torch.rand(1, 3, 224, 224)}
    )
    inputs |= {"attention_mask": torch.ones(1, tokens, dtype=torch.long)} if name == BERT else {}
    model = kind.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    return FirstOutput(model, list(inputs)).eval(), tuple(inputs.values())


def onnx_sessions(model, inputs, folder, axes=None):
    """Its plain graph, and the one that its transformer optimiser makes. The faster counts."""
    from onnxruntime.transformers.optimizer import optimize_model

    plain, fused, config = folder / "plain.onnx", folder / "fused.onnx", model.model.config
    exported = {"input_names": model.names, "dynamic_axes": axes and dict.fromkeys(model.names, axes)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, plain, dynamo=False, opset_version=17, **exported)
    optimized = optimize_model(str(plain), "bert", config.num_attention_heads, config.hidden_size, opt_level=0)
    optimized.save_model_to_file(str(fused))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    return [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in (plain, fused)]


def onnx_runtime(model, inputs, folder):
    feeds = {name: tensor.numpy() for name, tensor in zip(model.names, inputs, strict=True)}
    sessions = onnx_sessions(model, inputs, folder)
    return [("ONNX Runtime", lambda one=one: torch.from_numpy(one.run(None, feeds)[0])) for one in sessions]


def race(calls, seconds):
    """Microseconds by name. Each pool of threads is left to fall asleep before another's turn."""
    settle = await_quiet if torch.get_num_threads() > 1 else None
    results, times_us = Timer().race([on_host(call) for _, call in calls], seconds, settle), {}
    for (name, _), latency_us in zip(calls, steady_times_us([one.samples_us for one in results]), strict=True):
        times_us[name] = min(times_us.get(name, np.inf), latency_us)
    return times_us


def first_call_s(model, inputs, trials):
    torch.compiler.reset()
    tunefarm.refresh()
    started, fast = time.monotonic(), torch.compile(model, backend="tunefarm", options={"trials": trials})
    fast(*inputs)
    return fast, time.monotonic() - started


def compare(case, options, state, scratch):
    model, inputs = load(*CASES[case])
    tuning_s = first_call_s(model, inputs, options.trials)[1]
    with tunefarm.connect() as farm:
        jobs = len(farm.jobs())
    await_exit(state)
    fast, again_s = first_call_s(model, inputs, options.trials)
    with tunefarm.connect() as farm:
        assert len(farm.jobs()) == jobs, "a full cache still made a job"
    await_exit(state)
    calls, expected = [("tunefarm", lambda: fast(*inputs)), ("eager", lambda: model(*inputs))], model(*inputs)
    if case.startswith("bert"):
        inductor = torch.compile(model, dynamic=False, options={"max_autotune": True, "freezing": True})
        calls += [("Inductor", lambda: inductor(*inputs)), *onnx_runtime(model, inputs, scratch)]
    errors = {name: ((call() - expected).norm() / expected.norm()).item() for name, call in calls}
    assert max(errors.values()) < 1e-4, errors
    times = race(calls, options.seconds)
    cells = [
        f"{times[name] / 1e3:.0f}" if name in times else "-"
        for name in ("eager", "Inductor", "ONNX Runtime", "tunefarm")
    ]
    best = min(latency for name, latency in times.items() if name != "tunefarm")
    cells += [f"{best / times['tunefarm']:.2f}×", f"{errors['tunefarm']:.0e}", f"{tuning_s:.0f} s", f"{again_s:.0f} s"]
    print(f"| {case} | {torch.get_num_threads()} | {' | '.join(cells)} |", flush=True)


def operators(options, state):
    workloads = tunefarm.attention(1, 16, 384, 64, threads=options.threads), tunefarm.matmul(4, 4, 4)
    with tunefarm.connect() as farm:
        for workload in workloads:
            if farm.query(workload).match != "exact":
                farm.tune(workload, trials=options.trials if workload is workloads[0] else 1)
        attend, tiny = map(farm.load, workloads)
    await_exit(state)
    q, k, v = torch.randn(3, 1, 16, 384, 64)
    torch.testing.assert_close(attend(q, k, v), scaled_dot_product_attention(q, k, v))
    times = race([("ours", lambda: attend(q, k, v)), ("theirs", lambda: scaled_dot_product_attention(q, k, v))], 5)
    print(f"\n{workloads[0]}: {times['ours']:.0f} µs, scaled_dot_product_attention {times['theirs']:.0f} µs")
    for name, ones in (("numpy", np.ones((4, 4), np.float32)), ("PyTorch", torch.ones(4, 4))):
        seconds = np.median(timeit.repeat(lambda ones=ones: tiny(ones, ones), number=2000, repeat=25))
        print(f"a whole call of {workloads[1]} on {name}'s tensors, with a new output: {seconds / 2000 * 1e6:.1f} µs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, default=64, help="for each workload")
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each model")
    parser.add_argument("--state", type=Path, help="a state folder to keep, so that a second run tunes nothing")
    parser.add_argument("--only", choices=[*CASES, "operators"], action="append")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        state = (options.state or Path(scratch, "state")).absolute()
        os.environ.update(TUNEFARM_HOME=str(state), CUDA_VISIBLE_DEVICES="")
        print("| Model | Threads | Eager | Inductor | ONNX Runtime | tunefarm | Lead | Error | Empty | Full |")
        print("|---" + "|--:" * 9 + "|")
        for case in options.only or [*CASES, "operators"]:
            print(case, file=sys.stderr)
            operators(options, state) if case == "operators" else compare(case, options, state, Path(scratch))


if __name__ == "__main__":
    main()
