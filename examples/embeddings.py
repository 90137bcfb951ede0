"""Serves sentence embeddings at any batch size and length, from one tuning.

It needs `pip install '.[torch]' transformers`, and downloads the model once. The first run tunes for a few minutes, and
later runs find the kernels in the cache.
"""

import argparse
import random
import time

import torch
from transformers import AutoModel, AutoTokenizer

import tunefarm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--trials", type=int, default=64, help="for each workload")
parser.add_argument("--requests", type=int, default=100)
options = parser.parse_args()

model, tokenizer = AutoModel.from_pretrained(options.model).eval(), AutoTokenizer.from_pretrained(options.model)
fast = torch.compile(model, backend="tunefarm", dynamic=True, options={"trials": options.trials})


@torch.no_grad()
def embed(encoder, texts):
    """The texts of one request are made as long as its longest, and no longer."""
    inputs = tokenizer(texts, padding="longest", truncation=True, return_tensors="pt")
    weights = inputs["attention_mask"].unsqueeze(-1)
    return (encoder(**inputs).last_hidden_state * weights).sum(1) / weights.sum(1)


for count in (2, 1):  # The first call tunes. PyTorch traces a batch of one apart, and that graph shares the kernels.
    embed(fast, ["Tuned kernels make models faster."] * count)
for use in tunefarm.backend_reports()[-1].kernels:
    print(f"{use.status:7}{use.count:3} × {use.workload}")

rng, words = random.Random(0), __doc__.split()
seconds, worst = {fast: 0.0, model: 0.0}, 0.0
for _ in range(options.requests):
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 30))) for _ in range(rng.choice((1, 1, 1, 2, 4, 8)))]
    results = []
    for encoder in seconds:
        started = time.perf_counter()
        results.append(embed(encoder, texts))
        seconds[encoder] += time.perf_counter() - started
    worst = max(worst, ((results[0] - results[1]).norm() / results[1].norm()).item())
print(f"largest relative error {worst:.1e}")
print(f"{options.requests} requests: tunefarm {seconds[fast]:.2f} s, eager PyTorch {seconds[model]:.2f} s")
