"""Compiles CUDA source with the real NVRTC, and runs what it emits in the interpreter."""

import functools
from dataclasses import replace

import numpy as np

from tests.gpu.ptx.machine import launch
from tests.gpu.ptx.parser import parse
from tests.support.decoders import in_a_cache
from tunefarm.core.gpus import catalogued
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.kernels.cuda.nvrtc import find_nvrtc


def space_on(target, workload):
    return space_for(Problem(workload, catalogued(target)))


@functools.lru_cache(maxsize=2)
def entries_of(text, sm, nvrtc=None):
    compiled = (nvrtc or find_nvrtc(sm)).compile(text, sm)
    assert compiled.cubin, compiled.log
    return parse(compiled.ptx)


def placed(values, alignment):
    """A copy that is aligned as asked and no better, so that a kernel which needs more than it says is caught."""
    room = np.empty(values.nbytes + 512, np.uint8)
    start = -room.ctypes.data % 256 + alignment
    copy = room[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def run_on(source, arrays, nvrtc=None, sizes=(), **options):
    entrypoint = source.entrypoint
    entries = entries_of(source.text, entrypoint.sm, nvrtc)
    arrays = [*arrays, placed(np.full(entrypoint.workspace_at(sizes) // 4, np.nan, np.float32), 64)]
    addresses = [*(array.ctypes.data for array in arrays[:-1]), *sizes, arrays[-1].ctypes.data]
    for step in entrypoint.steps_at(sizes):
        launch(entries[step.symbol], step.grid, step.block, step.shared_bytes, addresses, arrays, **options)


def interpret(source, workload, inputs, sizes=(), **options):
    inputs, sizes = in_a_cache(source, workload, inputs, sizes)
    out = np.full(workload.arguments[-1].shape, np.nan, workload.arguments[-1].dtype)
    arrays = list(map(placed, (*inputs, out), source.entrypoint.alignments))
    if (place := workload.constant_place) is not None:
        given = inputs[place].transpose(workload.arguments[place].pack_order)
        packing = replace(source.entrypoint, steps=(source.entrypoint.packing.launch,), dispatch=None)
        packing = replace(packing, workspace_bytes=0)
        room = np.full(source.entrypoint.packing.packed_bytes, 0xFF, np.uint8)
        arrays[place] = placed(room, source.entrypoint.alignments[place])
        run_on(replace(source, entrypoint=packing), [placed(given, given.itemsize), arrays[place]])
    run_on(source, arrays, sizes=sizes, **options)
    return arrays[-1]
