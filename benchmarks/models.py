"""Whole models through the PyTorch backend, in turns with eager PyTorch, Inductor and ONNX Runtime.

python -m benchmarks.models [--threads 2] [--state FOLDER] [--only bert-128]
"""

import sys
import time
import timeit

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModel, AutoModelForCausalLM

import tunefarm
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

BERT = "google-bert/bert-base-uncased"
CASES = {
    "bert-128": (AutoModel, BERT, 128),
    "bert-384": (AutoModel, BERT, 384),
    "distilgpt2-128": (AutoModelForCausalLM, "distilbert/distilgpt2", 128),
    "vit-base": (AutoModel, "google/vit-base-patch16-224", 0),
}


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
    plain, config = to_onnx(model, inputs, folder / "plain.onnx", axes), model.model.config
    return [onnx_session(plain), transformer_session(plain, config.num_attention_heads, config.hidden_size, folder)]


def onnx_runtime(model, inputs, folder):
    feeds = {name: tensor.numpy() for name, tensor in zip(model.names, inputs, strict=True)}
    sessions = onnx_sessions(model, inputs, folder)
    return [("ONNX Runtime", lambda one=one: torch.from_numpy(one.run(None, feeds)[0])) for one in sessions]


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
    parser = argument_parser(__doc__, [*CASES, "operators"])
    parser.add_argument("--trials", type=int, default=64, help="for each workload")
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each model")
    options = parser.parse_args()
    with cpu_inference(options) as (state, scratch):
        print("| Model | Threads | Eager | Inductor | ONNX Runtime | tunefarm | Lead | Error | Empty | Full |")
        print("|---" + "|--:" * 9 + "|")
        for case in options.only or [*CASES, "operators"]:
            print(case, file=sys.stderr)
            operators(options, state) if case == "operators" else compare(case, options, state, scratch)


if __name__ == "__main__":
    main()
