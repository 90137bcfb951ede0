import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tunefarm
from tests.support.einsums import assert_right
from tests.support.kernels import default_build, loaded, planted
from tunefarm.runtime.cores import quiet_cores, spare_core
from tunefarm.runtime.host import siblings
from tunefarm.runtime.library import Library

WORKLOAD = tunefarm.einsum("mk,nk->mn", m=70, n=70, k=70, epilogue="bias")


@pytest.fixture(scope="module")
def kernel():
    return loaded(WORKLOAD, default_build(WORKLOAD).binary)


def inputs(seed=0):
    return WORKLOAD.make_inputs(np.random.default_rng(seed))


class Foreign:
    """A tensor that offers only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_it_takes_strided_arrays_and_dlpack_tensors_and_fills_out(kernel):
    a, b, bias = inputs()
    assert_right(WORKLOAD, [a.T, b, bias], kernel(a.T, Foreign(b), bias))
    out = np.empty((70, 70), np.float32)
    assert kernel(a, b, bias, out=out) is out
    assert_right(WORKLOAD, [a, b, bias], out)


def test_wrong_arguments_are_refused_before_the_call(kernel):
    a, b, bias = inputs()
    for arguments, out, message in [
        ((a, b), None, "takes a, b, bias"),
        ((a[:9], b, bias), None, r"a is float32 \[9, 70\]"),
        ((a, np.float64(b), bias), None, "b is float64"),
        ((a, b.astype(">f4"), bias), None, "b is >f4"),
        ((a, b, list(bias)), None, "bias must be a numpy array"),
        ((a, b, bias), a, "overlaps"),
        ((a, b, bias), np.empty_like(a).T, "contiguous"),
    ]:
        with pytest.raises(tunefarm.InputError, match=message):
            kernel(*arguments, out=out)


def test_threads_can_share_a_kernel(kernel):
    cases = [inputs(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda case: [kernel(*case) for _ in range(300)], cases))
    for case, outs in zip(cases, results, strict=True):
        assert_right(WORKLOAD, case, outs[0])
        assert all(np.array_equal(out, outs[0]) for out in outs)


def test_thousands_of_loads_each_get_their_own_code_and_leave_nothing_mapped():
    def held():
        return Path("/proc/self/maps").read_text().count("tunefarm-kernel")

    binaries, before, scratch = [planted("return 1"), planted("return 2")], held(), np.empty(64)
    for number in range(2000):
        library = Library(binaries[number % 2])
        assert library.bind([], scratch.ctypes.data)() == 1 + number % 2
    del library
    assert held() <= before


def test_work_stays_off_a_core_that_is_timing():
    def work():
        with spare_core():
            return os.sched_getaffinity(0)

    cores = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as thread:
        with quiet_cores(cores):
            waiting = thread.submit(work)
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
        assert len(waiting.result(60)) == 1
        if set(cores) - set(siblings(cores[0])):
            with quiet_cores(cores[:1]):
                assert cores[0] not in thread.submit(work).result(60)


def test_a_kernel_with_threads_still_works_after_a_fork():
    script = """
import os, signal, numpy as np, tunefarm
from tests.support.kernels import default_build, loaded
workload, ones = tunefarm.matmul(256, 256, 256, threads=2), np.ones((256, 256), "f")
kernel = loaded(workload, default_build(workload).binary)
kernel(ones, ones)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((kernel(ones, ones) != 256).any()))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
