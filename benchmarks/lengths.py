"""Models on unpadded traffic, through ranged kernels, in turns with eager PyTorch, ONNX Runtime and OpenVINO.

python -m benchmarks.lengths [--threads 2] [--state FOLDER] [--only traffic]
"""

import gc
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModel

import tunefarm
from benchmarks.model_runs import FirstOutput, argument_parser, cpu_inference, race
from benchmarks.models import BERT, onnx_sessions
from benchmarks.waiting import await_exit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NAMES = ["input_ids", "attention_mask"]


def load(name):
    return FirstOutput(AutoModel.from_pretrained(name, dtype=torch.float32), NAMES).eval()


def request(batch, length):
    return torch.randint(1000, 20000, (batch, length)), torch.ones(batch, length, dtype=torch.long)


def traffic(rng, count):
    """Lengths from 4 to 256, log-normal around 20. Half the batches are of 1, and the others of 2 to 8."""
    lengths = [min(256, max(4, round(rng.lognormvariate(3.0, 0.8)))) for _ in range(count)]
    return [request(rng.choice((1, 1, 1, 1, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8)), length) for length in lengths]


def compiled(model, options, state, dynamic=True, warm=((2, 24), (1, 24))):
    """The model, and the seconds that its first calls took."""
    torch.compiler.reset()
    tunefarm.refresh()
    started = time.monotonic()
    fast = torch.compile(model, backend="tunefarm", dynamic=dynamic, options={"trials": options.trials})
    for shape in warm:
        fast(*request(*shape))
    spent_s = time.monotonic() - started
    await_exit(state)
    return fast, spent_s


def peers(model, folder):
    """All work in float32. Left to itself, OpenVINO would take bfloat16 on a processor that has it."""
    sys.modules["openvino.tools.ovc"] = None  # Its converter, which is not needed, would send telemetry on import.
    import openvino

    sessions = onnx_sessions(model, request(2, 24), folder, axes={0: "batch", 1: "sequence"})
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    vino = openvino.Core().compile_model(
        folder / "plain.onnx", "CPU", settings | {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    )

    def feeds(inputs):
        return {name: tensor.numpy() for name, tensor in zip(NAMES, inputs, strict=True)}

    return [
        *(
            ("ONNX Runtime", lambda *given, one=one: torch.from_numpy(one.run(None, feeds(given))[0]))
            for one in sessions
        ),
        ("OpenVINO", lambda *given: torch.from_numpy(vino(feeds(given), share_outputs=True)[0])),
    ]


def compare(label, runners, requests, seconds):
    expected = dict(runners)["eager"](*requests[0])
    errors = {name: ((run(*requests[0]) - expected).norm() / expected.norm()).item() for name, run in runners}
    assert max(errors.values()) < 1e-4, errors
    times = race([(name, lambda run=run: [run(*one) for one in requests]) for name, run in runners], seconds)
    cells = [f"{times[name] / 1e3:.1f}" for name in ("eager", "ONNX Runtime", "OpenVINO", "tunefarm")]
    leads = [f"{times[name] / times['tunefarm']:.2f}×" for name in ("ONNX Runtime", "OpenVINO")]
    print(f"| {label} | {torch.get_num_threads()} | {' | '.join(cells + leads)} |", flush=True)


def on_traffic(options, state, scratch):
    fast, _ = compiled(model := load(MINILM), options, state)
    runners, rng = [("tunefarm", fast), ("eager", model), *peers(model, scratch)], random.Random()
    requests = traffic(rng, 60)
    compare(
        f"MiniLM, 60 requests of {sum(one[0].numel() for one in requests)} tokens in all",
        runners,
        requests,
        options.seconds,
    )
    compare("MiniLM, 1 × 8", runners, [request(1, 8)], options.seconds / 4)


def on_bert(options, state, scratch):
    fast, _ = compiled(model := load(BERT), options, state)
    runners = [("tunefarm", fast), ("eager", model), *peers(model, scratch)]
    for length in (16, 23, 47, 100, 197, 333, 512):
        compare(f"BERT-base, 1 × {length}", runners, [request(1, length)], options.seconds / 4)


def tuning_time(options, state, _):
    """The range is left in the state folder, which must be empty. The fixed shape gets an empty one of its own."""
    with tempfile.TemporaryDirectory() as other:
        os.environ["TUNEFARM_HOME"] = other
        fixed_s = compiled(load(MINILM), options, Path(other), dynamic=False, warm=[(1, 128)])[1]
    os.environ["TUNEFARM_HOME"] = str(state)
    ranged_s = compiled(load(MINILM), options, state)[1]
    print(
        f"tuning MiniLM: {fixed_s:.0f} s for 1 × 128, {ranged_s:.0f} s for every size, {ranged_s / fixed_s:.2f}×",
        flush=True,
    )


def new_shapes(options, state, _):
    fast, _ = compiled(load(MINILM), options, state)
    rng, ratios, resident = random.Random(), [], {}
    shapes = rng.sample([(batch, length) for batch in range(1, 9) for length in range(4, 257) if length != 24], 200)
    for count, shape in enumerate(shapes, 1):
        inputs, times = request(*shape), []
        for _ in range(2):
            started = time.perf_counter()
            fast(*inputs)
            times.append(time.perf_counter() - started)
        ratios.append(times[0] / times[1])
        if count in (10, 200):
            gc.collect()
            resident[count] = psutil.Process().memory_info().rss / 2**20
    print(f"the first call at a new shape over the second: {statistics.median(ratios):.3f}× (median of 200)")
    print(f"resident memory: {resident[10]:.0f} MiB after 10 shapes, {resident[200]:.0f} MiB after 200", flush=True)


PARTS = {"tuning": tuning_time, "traffic": on_traffic, "shapes": new_shapes, "bert": on_bert}


def main():
    parser = argument_parser(__doc__, PARTS)
    parser.add_argument("--trials", type=int, default=64, help="for each workload")
    parser.add_argument("--seconds", type=float, default=40, help="of timing for the traffic")
    options = parser.parse_args()
    with cpu_inference(options) as (state, scratch):
        print("| Milliseconds | Threads | Eager | ONNX Runtime | OpenVINO | tunefarm | Lead on each | |")
        print("|---" + "|--:" * 7 + "|")
        for part in options.only or PARTS:
            PARTS[part](options, state, scratch)


if __name__ == "__main__":
    main()
