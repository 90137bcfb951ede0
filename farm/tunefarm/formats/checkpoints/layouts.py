"""Unpacks a layer of a GPTQ or AWQ checkpoint. With F fields in each int32 word, and G groups, its tensors are:

| Format | qweight | qzeros | scales |
|---|---|---|---|
| gptq, gptq_v2 | [K / F, N] | [G, N / F] | [G, N] |
| gemm | [K, N / 8] | [G, N / 8] | [G, N] |
| gemv | [N, K / 8] | [N, G / 8], padded | [N, G], padded |
"""

from collections.abc import Mapping

import numpy as np

from tunefarm.core.dtypes import STORAGE
from tunefarm.core.errors import InputError
from tunefarm.core.workload import Array
from tunefarm.formats.checkpoints.settings import Scheme
from tunefarm.formats.integer_weights import QuantizedWeight, evenly_grouped, unpacked

PARTS = ("qweight", "qzeros", "scales", "g_idx")
Parts = Mapping[str, Array]
_WORD_BITS = 32
_GEMM_FIELDS = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
"""The field of each of a word's columns: AWQ puts the even columns first."""
_MISMATCH = "check that the settings and the weights are of one checkpoint"


def unpack_layer(scheme: Scheme, parts: Parts) -> QuantizedWeight:
    for name, types in (("qweight", ("int32",)), ("qzeros", ("int32",)), ("scales", tuple(STORAGE))):
        if name not in parts:
            raise InputError(f"it has no {name}; copy the whole checkpoint again")
        if str((one := parts[name]).dtype) not in types or one.ndim != 2 or not one.size:
            raise InputError(f"{name} is {one.dtype} {list(one.shape)}, not a matrix of {'/'.join(types)}; {_MISMATCH}")
    return {"gemm": _gemm, "gemv": _gemv}.get(scheme.format, _gptq)(scheme, parts)


def _gptq(scheme: Scheme, parts: Parts) -> QuantizedWeight:
    words, columns = parts["qweight"].shape
    bits = _WORD_BITS * parts["qzeros"].shape[1] // columns if scheme.mixed else scheme.bits
    if bits not in (4, 8):
        raise InputError(f"it has {bits}-bit weights, which tunefarm does not read; use a checkpoint of 4 or 8 bits")
    depth = words * _WORD_BITS // bits
    _check_shapes(parts, bits, scheme.group, g_idx=(depth,))
    group = _group(scheme, parts, depth)
    groups = -(-depth // group)
    _check_shapes(parts, bits, group, scales=(groups, columns), qzeros=(groups, -(-columns * bits // _WORD_BITS)))
    q, order = unpacked(parts["qweight"].T, bits).T, _act_order(scheme, parts.get("g_idx"), depth, group)
    zeros = _gptq_zeros(scheme, parts["qzeros"], bits, columns)
    return evenly_grouped(bits, group, q if order is None else q[order], parts["scales"], zeros, order)


def _gptq_zeros(scheme: Scheme, words: Array, bits: int, columns: int) -> Array:
    """The first format stores each zero minus one, so a zero of 0 has wrapped around."""
    if scheme.format == "gptq_v2":
        zeros = unpacked(words, bits)
    elif scheme.borrows:
        zeros = unpacked(words + np.int32(0x11111111 if bits == 4 else 0x01010101), bits)
    else:
        zeros = (unpacked(words, bits) + np.uint8(1)) & np.uint8((1 << bits) - 1)
    zeros, middle = zeros[:, :columns], 1 << bits - 1
    other, misread = ("gptq", middle - 1) if scheme.format == "gptq_v2" else ("gptq_v2", middle + 1)
    if scheme.symmetric and (zeros == misread).all():
        raise InputError(
            f"it is symmetric, but as {scheme.format} its zeros are all {misread}; set checkpoint_format to {other}"
        )
    return zeros


def _act_order(scheme: Scheme, g_idx: Array | None, depth: int, group: int) -> Array | None:
    """The rows, sorted by their group. None if they already are."""
    if g_idx is None:
        if scheme.act_order and group < depth:
            raise InputError(f"it has act-order (desc_act), but no g_idx; {_MISMATCH}")
        return None
    order, steps = np.argsort(g_idx, kind="stable"), np.arange(depth)
    if not np.array_equal(g_idx[order], steps // group):
        raise InputError(f"g_idx does not put {group} rows in each group; {_MISMATCH}")
    return None if np.array_equal(order, steps) else order


def _gemm(scheme: Scheme, parts: Parts) -> QuantizedWeight:
    depth, words = parts["qweight"].shape
    group = _group(scheme, parts, depth)
    groups = -(-depth // group)
    _check_shapes(parts, 4, group, scales=(groups, 8 * words), qzeros=(groups, words))
    q, zeros = (
        unpacked(one, 4).reshape(-1, 8).take(_GEMM_FIELDS, axis=1).reshape(len(one), -1)
        for one in (parts["qweight"], parts["qzeros"])
    )
    return evenly_grouped(4, group, q, parts["scales"], zeros)


def _gemv(scheme: Scheme, parts: Parts) -> QuantizedWeight:
    if scheme.mixed:
        raise InputError("its padded scales do not show its own group size; use a checkpoint in the gemm format")
    columns, depth = len(parts["qweight"]), 8 * parts["qweight"].shape[1]
    group = scheme.group or depth
    multiple = {64: 2, 32: 4}.get(group, 1)  # AutoAWQ pads a row of zeros to so many words.
    words = -(-depth // (8 * group * multiple)) * multiple
    _check_shapes(parts, 4, group, scales=(columns, 8 * words), qzeros=(columns, words))
    return evenly_grouped(4, group, unpacked(parts["qweight"], 4).T, parts["scales"].T, unpacked(parts["qzeros"], 4).T)


def _group(scheme: Scheme, parts: Parts, depth: int) -> int:
    if not scheme.mixed:
        return scheme.group or depth
    if "g_idx" in parts:
        return max(1, int(np.count_nonzero(parts["g_idx"] == 0)))
    return -(-depth // len(parts["scales"]))


def _check_shapes(parts: Parts, bits: int, group: int | None, **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        if name in parts and parts[name].shape != shape:
            raise InputError(
                f"{name} is {list(parts[name].shape)}, but a qweight of {list(parts['qweight'].shape)} with "
                f"{bits} bits and a group_size of {group or -1} needs {list(shape)}; {_MISMATCH}"
            )
