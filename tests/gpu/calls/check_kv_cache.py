"""A decoding kernel whose keys and values are the first positions of a larger cache."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

import tunefarm
from tests.gpu.interpreted import space_on
from tests.gpu.stand_in import torch_cuda
from tests.gpu.stand_in.driver import DRIVER
from tests.gpu.stand_in.tensors import CupyArray, install_cupy
from tests.support.kernels import loaded
from tests.support.transformers import assert_verified
from tunefarm.core.gpus import catalogued
from tunefarm.kernels.backends import build_source
from tunefarm.runtime.cuda.call import GpuCall
from tunefarm_agent.bench import Setup
from tunefarm_agent.gpu.bench import bench_on
from tunefarm_agent.timing import Timer

torch_cuda.install()
install_cupy()
CAPACITY = 90


def decoder(layout="bhsd"):
    return tunefarm.attention(range(1, 3), 4, 1, 64, kv_heads=2, keys=range(1, 41), layout=layout, dtype="float16")


@functools.cache
def binary_of(workload, old="", new=""):
    """Over 32 keys are split."""
    space = space_on("v100", workload)
    knobs = {"method": "decoding", "warps": 2, "lane_keys": 1, "split_keys": 32}
    source = space.render(space.repair({**space.default(), **knobs}))
    assert old in source.text
    return build_source(catalogued("v100"), dataclasses.replace(source, text=source.text.replace(old, new))).binary


def cached(workload, keys, convert):
    """The plain inputs, and the same as a user holds them."""
    q, k, v = inputs = workload.at([2, keys]).make_inputs(np.random.default_rng(keys))
    padding = [(0, CAPACITY - keys if letter == "s" else 0) for letter in workload.layout]
    caches = (convert(np.pad(one, padding, constant_values=np.nan)) for one in (k, v))
    return inputs, [convert(q), *(cache[tuple(map(slice, k.shape))] for cache in caches)]


def on_gpu(array):
    return torch.from_numpy(array).cuda()


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_pytorchs_slices_are_read_in_place_and_later_calls_take_the_fast_path(layout, monkeypatch):
    kernel = loaded(workload := decoder(layout), binary_of(workload))
    for keys, launches in ((40, 2), (32, 1), (33, 2)):
        (inputs, tensors), DRIVER.launches = cached(workload, keys, on_gpu), []
        assert_verified(workload.at([2, keys]), inputs, kernel(*tensors).cpu().numpy())
        assert len(DRIVER.launches) == launches
        assert DRIVER.launches[0].addresses[:3] == [one.data_ptr() for one in tensors]
        assert DRIVER.launches[0].addresses[4:7] == [2, keys, CAPACITY]
        monkeypatch.setattr(GpuCall, "call", None)


def test_cupys_slices_are_read_in_place():
    inputs, arrays = cached(workload := decoder(), 35, CupyArray)
    assert_verified(workload.at([2, 35]), inputs, loaded(workload, binary_of(workload))(*arrays).array)
    assert DRIVER.launches[-1].addresses[1] == arrays[1].array.ctypes.data


def test_slices_on_the_host_are_copied_without_the_rest_of_their_cache():
    inputs, arrays = cached(workload := decoder(), 35, np.asarray)
    assert_verified(workload.at([2, 35]), inputs, loaded(workload, binary_of(workload))(*arrays))
    assert DRIVER.launches[-1].addresses[4:7] == [2, 35, 35]


def test_what_cannot_be_read_in_place_is_refused_and_queues_nothing():
    kernel, (_, (q, k, v)) = loaded(decoder(), binary_of(decoder())), cached(decoder(), 20, on_gpu)
    kernel(q, k, v)
    DRIVER.launches = []
    with pytest.raises(tunefarm.InputError, match="k is not contiguous"):
        kernel(q, k, v.clone())
    with pytest.raises(tunefarm.InputError, match="k is not contiguous"):
        kernel(q, k[:, :, ::2], v[:, :, ::2])
    with pytest.raises(tunefarm.InputError, match="disagree on a size"):
        kernel(q, k, v[:, :, :19])
    with pytest.raises(tunefarm.InputError, match="out overlaps v"):
        kernel(q, k, v, out=v[1, 1, :8].view(q.shape))
    assert DRIVER.launches == []


def test_an_agent_passes_the_kernel_and_fails_one_that_ignores_the_capacity():
    bench = bench_on(workload := decoder(), Timer(), Setup())
    assert bench.failure(binary_of(workload)) is None
    assert bench.failure(binary_of(workload, "* kv_capacity", "* num_keys")).outcome == "wrong_result"
