"""A loaded range's kernel reads its sizes from the tensors."""

import numpy as np
import pytest
import torch

import tunefarm
from tests.support.einsums import assert_right
from tests.support.kernels import default_build, loaded

LINEAR = tunefarm.matmul(range(2, 41), 24, 16, constant="b", epilogue="bias")


@pytest.fixture(scope="module")
def binary():
    return default_build(LINEAR).binary


def inputs_at(rows):
    return LINEAR.at([rows]).make_inputs(np.random.default_rng(0))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_one_packed_copy_serves_every_size(binary, kind):
    kernel, (a, b, bias) = loaded(LINEAR, binary), inputs_at(40)
    packed = kernel.pack(b)
    for rows in range(2, 41):
        out = kernel(kind(a[:rows]), packed, kind(bias))
        assert_right(LINEAR.at([rows]), [a[:rows], b, bias], np.asarray(out))


def test_the_same_binary_serves_one_size_and_another_spelling(binary):
    a, b, bias = inputs_at(12)
    expected = loaded(LINEAR, binary)(a, b, bias)
    fixed = loaded(LINEAR.at([12]), binary)
    assert np.array_equal(fixed(a, b, bias), expected)
    with pytest.raises(tunefarm.InputError, match=r"takes float32 \[12, 16\]"):
        fixed(a[:5], b, bias)
    batched = tunefarm.einsum("bsk,nk->bsn", b=range(1, 5), s=range(2, 11), k=16, n=24, constant="b", epilogue="bias")
    assert np.array_equal(loaded(batched, binary)(a.reshape(3, 4, 16), b.T, bias), expected.reshape(3, 4, 24))
    with pytest.raises(tunefarm.InputError, match="does not hold"):
        loaded(LINEAR.at([41]), binary)


@pytest.mark.parametrize(
    ("a", "out", "cause"),
    [
        ((41, 16), None, r"41 is outside the range 2\.\.40"),
        ((1, 16), None, r"1 is outside the range 2\.\.40"),
        ((0, 16), None, "which is empty"),
        ((5, 17), None, r"takes \[2\.\.40, 16\]"),
        ((2, 5, 16), None, r"takes \[2\.\.40, 16\]"),
        ((), None, r"takes \[2\.\.40, 16\]"),
        ((5, 16), (6, 24), "disagree on a size: 5 and 6"),
    ],
)
def test_tensors_that_the_range_does_not_hold_are_refused(binary, a, out, cause):
    _, b, bias = inputs_at(5)
    with pytest.raises(tunefarm.InputError, match=cause):
        loaded(LINEAR, binary)(np.ones(a, np.float32), b, bias, out=out and np.ones(out, np.float32))


def test_so_are_other_types_and_what_is_no_tensor(binary):
    kernel, (a, b, bias) = loaded(LINEAR, binary), inputs_at(5)
    for given, cause in (
        ((a.astype(float), b, bias), "float64"),
        ((a.tolist(), b, bias), "list"),
        ((a, b, bias[1:]), "bias"),
    ):
        with pytest.raises(tunefarm.InputError, match=cause):
            kernel(*given)


def test_overlap_is_judged_at_the_calls_own_sizes(binary):
    kernel, (a, b, bias), room = loaded(LINEAR, binary), inputs_at(5), np.zeros(5 * 40, np.float32)
    given, out = room[:80].reshape(5, 16), room[80:].reshape(5, 24)
    given[:] = a
    assert_right(LINEAR.at([5]), [a, b, bias], kernel(given, b, bias, out=out))
    with pytest.raises(tunefarm.InputError, match="out overlaps a"):
        kernel(given, b, bias, out=room[79:199].reshape(5, 24))


def test_attention_names_the_tensors_that_disagree():
    workload = tunefarm.attention(range(1, 4), 2, range(1, 20), 8, mask=True)
    kernel = loaded(workload, default_build(workload).binary)
    q, k, v, mask = workload.at([2, 7]).make_inputs(np.random.default_rng(0))
    assert kernel(q, k, v, mask).shape == q.shape
    with pytest.raises(tunefarm.InputError, match=r"q is \[2, 2, 7, 8\] and v is \[2, 2, 6, 8\], which disagree"):
        kernel(q, k, v[:, :, :6], mask)
    with pytest.raises(tunefarm.InputError, match=r"mask is \[1, 1, 7, 7\], which disagree"):
        kernel(q, k, v, mask[:1])
