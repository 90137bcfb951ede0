"""Generates text from a GPTQ or AWQ checkpoint, or from a float model that it can quantize first.

    python examples/generate.py path/to/Qwen2.5-0.5B-Instruct-GPTQ-Int4
    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4

It needs `pip install '.[checkpoints]'`. The first run tunes for some minutes (over ten on two slow cores), and later
runs find the kernels in the cache.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tunefarm

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a GPTQ or AWQ checkpoint's folder, or a float model's name")
parser.add_argument("--quantize", choices=("int4", "int8", "no"), help="with this, a folder holds a float model too")
parser.add_argument("--prompt", default="What is a matrix product?")
parser.add_argument("--tokens", type=int, default=64)
parser.add_argument("--trials", type=int, default=32, help="for each workload")
parser.add_argument("--device", default="cpu")
parser.add_argument("--dtype", help="of the activations; by default the checkpoint's")
options = parser.parse_args()

if Path(options.model).exists() and not options.quantize:
    model = tunefarm.load_quantized(options.model, dtype=options.dtype, device=options.device)
else:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype or "auto")
    if options.quantize in ("int4", "int8"):
        tunefarm.quantize(model, options.quantize)
    model.to(options.device)
model.forward = torch.compile(model.forward, backend="tunefarm", dynamic=True, options={"trials": options.trials})

tokenizer = AutoTokenizer.from_pretrained(options.model)
if tokenizer.chat_template:
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
else:
    inputs = tokenizer(options.prompt, return_tensors="pt")
inputs = inputs.to(options.device)
model.generate(**inputs, min_new_tokens=2, max_new_tokens=2)  # Traces and tunes, before any text is shown.
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=options.tokens, streamer=streamer)
