"""Makes BERT faster with one line. It needs `pip install '.[torch]' transformers`, and downloads the model once.

The first run tunes for a few minutes. Later runs find the kernels in the cache.
"""

import argparse
import time

import torch
from transformers import AutoModel, AutoTokenizer

import tunefarm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--trials", type=int, default=64, help="for each workload")
options = parser.parse_args()

bert = AutoModel.from_pretrained(options.model).eval()
tokenizer = AutoTokenizer.from_pretrained(options.model)
# A kernel is for one shape, so texts of any length are padded to a tuned one.
inputs = tokenizer(
    "Tuned kernels make models faster.", padding="max_length", max_length=options.tokens, return_tensors="pt"
)

fast = torch.compile(bert, backend="tunefarm", options={"trials": options.trials})

with torch.no_grad():
    ours, theirs = fast(**inputs).last_hidden_state, bert(**inputs).last_hidden_state
    times = {fast: [], bert: []}
    for model in [fast, bert] * 20:
        started = time.perf_counter()
        model(**inputs)
        times[model].append(1000 * (time.perf_counter() - started))

for use in tunefarm.backend_reports()[-1].kernels:
    print(f"{use.status:7}{use.count:3} × {use.workload}")
print(f"relative error {(ours - theirs).norm() / theirs.norm():.1e}")
print(f"tunefarm {min(times[fast]):.1f} ms, eager PyTorch {min(times[bert]):.1f} ms")
