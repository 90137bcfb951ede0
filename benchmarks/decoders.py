"""Decoding on a CPU: a whole model through `generate()`, an int4 product and attention, in turns with their peers.

python -m benchmarks.decoders [--threads 2] [--state FOLDER] [--only model] [--gguf FILE]
"""

import copy
import functools
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunefarm
from benchmarks.model_runs import argument_parser, cpu_inference, onnx_session, race
from benchmarks.ranges import COLD_BYTES, tuned
from benchmarks.waiting import await_exit
from tunefarm_agent.timing import await_quiet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 128, 64
_SIZE, _GROUP = 4096, 128


def cold(make, size_bytes):
    """A call that goes round enough copies of its data for each to come from memory."""
    calls = itertools.cycle([make() for _ in range(max(2, COLD_BYTES // size_bytes))])
    return lambda: next(calls)()


def report(label, times_us):
    ours = times_us.pop("tunefarm")
    peers = "; ".join(f"{name} {time_us / 1e3:.2f} ms, {time_us / ours:.2f}×" for name, time_us in times_us.items())
    print(f"| {label} | {torch.get_num_threads()} | {ours / 1e3:.2f} ms | {peers} |", flush=True)


def matmul_nbits(q, scales, zeros, accuracy_level, copies):
    """One session, whose nodes each have weights of their own. Level 4 quantizes the activations to int8."""
    parts = [(one.T[:, ::2] | one.T[:, 1::2] << 4) for one in (q, zeros)]
    given = {"b": parts[0].reshape(_SIZE, -1, _GROUP // 2), "s": scales.T.ravel(), "z": parts[1].ravel()}
    sizes = {"K": _SIZE, "N": _SIZE, "bits": 4, "block_size": _GROUP, "accuracy_level": accuracy_level}
    nodes, weights = [], []
    for copy_ in range(copies):
        names = [f"{name}{copy_}" for name in given]
        weights += [
            numpy_helper.from_array(np.roll(one, copy_, 0), name)
            for name, one in zip(names, given.values(), strict=True)
        ]
        nodes.append(helper.make_node("MatMulNBits", ["a", *names], [f"out{copy_}"], domain="com.microsoft", **sizes))
    a, *outs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, _SIZE])
        for name in ("a", *(one.output[0] for one in nodes))
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "int4", [a], outs, weights), opset_imports=opsets, ir_version=8)
    return onnx_session(model.SerializeToString())


def int4_product(options, state):
    workload = tunefarm.matmul(1, _SIZE, _SIZE, weights="int4", group=_GROUP, threads=options.threads)
    (kernel,) = tuned([workload], options.trials, state)
    a, joined = workload.make_inputs(np.random.default_rng(0))
    parts, copies = workload.quantization.split(joined), COLD_BYTES // joined.nbytes
    packed, exact = [kernel.pack(*parts) for _ in range(copies)], workload.reference([a, joined])[0]
    calls = {"tunefarm": lambda: [kernel(a, one) for one in packed]}
    for name, level in (("ONNX Runtime, int8 activations", 4), ("ONNX Runtime, float", 1)):
        calls[name] = functools.partial(matmul_nbits(*parts, level, copies).run, None, {"a": a})
    errors = (f"{name} {np.linalg.norm(call()[0] - exact) / np.linalg.norm(exact):.1e}" for name, call in calls.items())
    print(f"  relative errors: {'; '.join(errors)}")
    times_us = race(list(calls.items()), options.seconds / 4)
    report("int4, 1 × 4096 × 4096", {name: time_us / copies for name, time_us in times_us.items()})


def one_query(options, state):
    for dtype in (torch.float32, torch.bfloat16):
        workload = tunefarm.attention(1, 32, 1, 128, keys=_SIZE, kv_heads=8, dtype=dtype, threads=options.threads)
        (kernel,) = tuned([workload], options.trials, state)
        q, k, v = (torch.randn(one.shape).to(dtype) for one in workload.arguments[:3])
        grouped = functools.partial(scaled_dot_product_attention, enable_gqa=True)
        torch.testing.assert_close(kernel(q, k, v), grouped(q, k, v), atol=2e-3, rtol=2e-2)
        calls = [
            (
                name,
                cold(lambda call=call, q=q, k=k, v=v: functools.partial(call, q, k.clone(), v.clone()), 2 * k.nbytes),
            )
            for name, call in (("tunefarm", kernel), ("scaled_dot_product_attention", grouped))
        ]
        report(f"One query on 4,096 keys, {workload.dtype}", race(calls, options.seconds / 4))


class Clock:
    """A streamer that notes when the prompt and each token come."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def generating(model, ids, tokens=NEW_TOKENS, **options):
    clock, counts = Clock(), {"max_new_tokens": tokens, "min_new_tokens": tokens}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **counts, **options)
    return clock.times


def llama_cpp(path, ids):
    """Its own loop, with greedy sampling and no transformers around it."""
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    model = Llama(str(path), n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False)

    def run():
        model.reset()
        times, tokens = [time.perf_counter()], model.generate(ids[0].tolist(), temp=0)
        return times + [time.perf_counter() for _ in itertools.islice(tokens, NEW_TOKENS)]

    return run


def distances(models, exact, ids):
    """Of the logits from float32's: after prompts of several lengths, and at steps that all get the same tokens."""

    def logits(model, length):
        forced = {"prefix_allowed_tokens_fn": lambda _, so_far: [ids[0, len(so_far)].item()], "max_new_tokens": 8}
        out = model.generate(
            ids[:, :length], do_sample=False, output_logits=True, return_dict_in_generate=True, **forced
        )
        return torch.cat(out.logits)

    lengths = range(8, PROMPT_TOKENS - 8, 7)
    expected = torch.stack([logits(exact, length) for length in lengths])
    for name, model in models.items():
        error = torch.stack([logits(model, length) for length in lengths]) - expected
        prefill, decoding = (one.square().mean().sqrt() for one in error.split([1, 7], 1))
        print(f"  {name}: root mean square error of logits {prefill:.3f} in prefill, {decoding:.3f} in decoding")


def whole_model(options, state):
    eager = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split())[:2000], return_tensors="pt").input_ids[
        :, :PROMPT_TOKENS
    ]
    fast, started = copy.deepcopy(eager), time.monotonic()
    fast = tunefarm.quantize(fast, group=64) if options.int4 else fast
    fast.forward = torch.compile(fast.forward, backend="tunefarm", dynamic=True, options={"trials": options.trials})
    generating(fast, ids, 3, cache_implementation=options.cache)
    slower = {use.workload for one in tunefarm.backend_reports() for use in one.kernels if use.status != "hit"}
    print(f"  first call: {time.monotonic() - started:.0f} s; left to PyTorch: {slower or 'no workload'}", flush=True)
    await_exit(state)
    models = {"tunefarm": fast, "eager": eager}
    runs = {
        name: functools.partial(generating, one, ids, cache_implementation=options.cache)
        for name, one in models.items()
    }
    runs |= {f"llama.cpp, {path.stem}": llama_cpp(path, ids) for path in options.gguf}
    rounds, end = {name: [] for name in runs}, time.monotonic() + 3 * options.seconds
    while len(rounds["eager"]) < 3 or time.monotonic() < end:
        for name, run in runs.items():
            await_quiet()
            rounds[name].append(run())
    for name, own in rounds.items():
        prefill = statistics.median(PROMPT_TOKENS / (times[1] - times[0]) for times in own)
        decoding = statistics.median((len(times) - 2) / (times[-1] - times[1]) for times in own)
        print(
            f"| {name} | {options.threads} | {prefill:.1f} tokens/s in prefill | {decoding:.1f} in decoding |",
            flush=True,
        )
    if options.logits:
        distances(models, copy.deepcopy(eager).float(), ids)


PARTS = {"int4": int4_product, "attention": one_query, "model": whole_model}


def main():
    parser = argument_parser(__doc__, PARTS)
    parser.add_argument("--trials", type=int, default=32, help="for each workload")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--cache", choices=("dynamic", "static"), default="dynamic")
    parser.add_argument("--int4", action="store_true", help="quantize our copy of the model, in groups of 64")
    parser.add_argument("--logits", action="store_true", help="also compare the logits with float32's")
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="the model, for llama-cpp-python")
    options = parser.parse_args()
    with cpu_inference(options) as (state, _):
        for part in options.only or PARTS:
            PARTS[part](options, state)


if __name__ == "__main__":
    main()
