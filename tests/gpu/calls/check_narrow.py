"""Integer weights on a GPU, from Python."""

import numpy as np
import pytest
import torch

import tunefarm
from tests.gpu.calls.kernels import inputs_for, kernel_for
from tests.gpu.stand_in import torch_cuda
from tests.gpu.stand_in.driver import DRIVER
from tests.support.einsums import assert_right

torch_cuda.install()
INT4 = tunefarm.matmul(range(1, 17), 40, 64, dtype="float16", weights="int4", group=32)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_values_scales_and_zeros_are_packed_once_and_each_call_is_one_launch(on_gpu):
    def given(values):
        return torch.from_numpy(np.array(values)).cuda() if on_gpu else values

    kernel, (a, b) = kernel_for(INT4), inputs_for(INT4.at([16]))
    packed = kernel.pack(*map(given, INT4.quantization.split(b)))
    for rows in (1, 7, 16):
        DRIVER.launches = []
        out = kernel(given(a[:rows]), packed)
        assert_right(INT4.at([rows]), (a[:rows], b), out.cpu().numpy() if on_gpu else out)
        assert len(DRIVER.launches) == 1
