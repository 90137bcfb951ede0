"""A tensor core's sums, as Fasi, Higham, Mikaitis and Pranesh measured them (PeerJ Computer Science 7:e330, 2021).

Products are exact. Several of them and the accumulator are aligned to the largest, losing the bits that fall off, and
their sum is truncated to float32. That Turing and Ampere take eight at once is from Microsoft's MMA-Sim.

This is not exact to the bit. In MMA-Sim a product's exponent is the sum of its factors', and here it is normalised. So
this may lose one bit more, and loses fewer if the largest product has a subnormal factor.
"""

from typing import NamedTuple

import numpy as np

_FLOAT32_BITS = 24


class Adder(NamedTuple):
    products_at_once: int
    aligned_bits: int


VOLTA = Adder(products_at_once=4, aligned_bits=_FLOAT32_BITS)
TURING = Adder(products_at_once=8, aligned_bits=_FLOAT32_BITS + 1)
"""Ampere's is the same."""


def _last_place(magnitudes, bits):
    return np.ldexp(1.0, np.frexp(magnitudes)[1] - bits)


def multiply_add(a, b, c, adder):
    """a @ b + c, for stacks of matrices."""
    total, at_once = np.asarray(c, "f8"), adder.products_at_once
    a = np.ascontiguousarray(a.transpose(-1, *range(a.ndim - 1)), "f8")[..., None]
    b = np.ascontiguousarray(b.transpose(-2, *range(b.ndim - 2), -1), "f8")[..., None, :]
    terms = np.empty((1 + at_once, *total.shape))
    for first in range(0, len(a), at_once):
        terms[0] = total
        np.multiply(a[first : first + at_once], b[first : first + at_once], out=terms[1:])
        unit = _last_place(np.abs(terms).max(axis=0), adder.aligned_bits)
        total = np.trunc(np.divide(terms, unit, out=terms), out=terms).sum(axis=0) * unit
        unit = _last_place(total, _FLOAT32_BITS)
        total = np.trunc(total / unit) * unit
    return total.astype("f4")
