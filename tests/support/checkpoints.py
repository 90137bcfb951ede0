"""Writes tiny GPTQ and AWQ checkpoints as their makers describe them, with none of the readers' code."""

import json
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)
"""The column that each field of a word holds, from the lowest bits up."""


@dataclass
class Layer:
    bits: int
    group: int
    q: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    g_idx: np.ndarray

    @property
    def weight(self):
        """[K, N], exact in float32."""
        return (self.q.astype(np.float32) - self.zeros[self.g_idx]) * self.scales[self.g_idx].astype(np.float32)


def random_layer(rng, depth=128, columns=32, bits=4, group=32, act_order=False, symmetric=False):
    g_idx = np.arange(depth) // (depth if group == -1 else group)
    each = g_idx[-1] + 1, columns
    zeros = np.full(each, 1 << bits - 1) if symmetric else rng.integers(0, 1 << bits, each)
    if not symmetric:
        zeros[0, :4] = 0, 1, 0, (1 << bits) - 1
    scales = (rng.uniform(0.1, 0.3, each) / (1 << bits)).astype(np.float16)
    q = rng.integers(0, 1 << bits, (depth, columns))
    return Layer(bits, group, q, scales, zeros.astype(np.float32), rng.permutation(g_idx) if act_order else g_idx)


def words(rows, bits, fields=None):
    """Packs along the last axis."""
    count = 32 // bits
    rows = np.pad(rows.astype(np.int64), [(0, 0), (0, -rows.shape[1] % count)])
    total = sum(rows[:, column::count] << bits * field for field, column in enumerate(fields or range(count)))
    return np.ascontiguousarray(total.astype(np.uint32)).view(np.int32)


def gptq_v2(layer):
    qweight = np.ascontiguousarray(words(layer.q.T, layer.bits).T)
    parts = {"qweight": qweight, "qzeros": words(layer.zeros, layer.bits), "scales": layer.scales}
    return parts | {"g_idx": layer.g_idx.astype(np.int32)}


def gptq(layer):
    return gptq_v2(layer) | {"qzeros": words((layer.zeros - 1) % (1 << layer.bits), layer.bits)}


def gptq_with_borrows(layer):
    parts = gptq_v2(layer)
    return parts | {"qzeros": parts["qzeros"] - words(np.ones((1, 32 // layer.bits)), layer.bits)}


def gemm(layer):
    qweight, qzeros = (words(one, 4, AWQ_COLUMNS) for one in (layer.q, layer.zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": layer.scales}


def gemv(layer):
    padding = [(0, 0), (0, -len(layer.scales) % {32: 32, 64: 16}.get(layer.group, 8))]
    scales, zeros = (np.ascontiguousarray(np.pad(one.T, padding)) for one in (layer.scales, layer.zeros))
    return {"qweight": words(layer.q.T, 4), "qzeros": words(zeros, 4), "scales": scales}


SETTINGS = {
    gptq: {"quant_method": "gptq"},
    gptq_with_borrows: {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}},
    gptq_v2: {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    gemm: {"quant_method": "awq", "version": "GEMM", "zero_point": True},
    gemv: {"quant_method": "awq", "version": "gemv", "zero_point": True},
}


def write_checkpoint(folder, pack, layers, floats=None, config=None, shards=1, **settings):
    first = next(iter(layers.values()))
    settings = SETTINGS[pack] | {"bits": first.bits, "group_size": first.group} | settings
    (folder / "config.json").write_text(json.dumps((config or {}) | {"quantization_config": settings}))
    tensors = {f"{name}.{part}": one for name, layer in layers.items() for part, one in pack(layer).items()}
    tensors |= floats or {}
    files = [f"model-{place}.safetensors" for place in range(shards)] if shards > 1 else ["model.safetensors"]
    places = {name: files[place % shards] for place, name in enumerate(tensors)}
    for file in files:
        save_file({name: one for name, one in tensors.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def weight_of(read):
    """The matrix [K, N] that a `QuantizedWeight` stands for."""
    scales, zeros = (one.astype(np.float32).repeat(read.group, axis=0) for one in (read.scales, read.zeros))
    rows = (read.q - zeros) * scales
    return rows if read.order is None else rows[np.argsort(read.order)]
