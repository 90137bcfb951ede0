"""Which element of a matrix each lane's registers hold. Each table gives (row, column) by [lane, element].

Those of mma.sync and ldmatrix are the PTX ISA's. WMMA's are opaque, so here they are scrambled: a kernel that
assumes anything about them, or mixes up two layouts, gets wrong results.
"""

import functools

import numpy as np

_LANE = np.arange(32)[:, None]
_GROUP, _PLACE = _LANE >> 2, _LANE % 4


def mma_a(depth):
    i = np.arange(depth // 2)
    return _GROUP + 8 * (i // 2 % 2), 2 * _PLACE + i % 2 + 8 * (i // 4)


def mma_b(depth):
    i = np.arange(depth // 4)
    return 2 * _PLACE + i % 2 + 8 * (i // 2), _GROUP + 0 * i


def mma_c():
    i = np.arange(4)
    return _GROUP + 8 * (i // 2), 2 * _PLACE + i % 2


QUADPAIRS = np.array([[*range(4 * pair, 4 * pair + 4), *range(16 + 4 * pair, 20 + 4 * pair)] for pair in range(4)])
"""The lanes of each of m8n8k4's four products, which share nothing."""
_HIGH = 4 * (_LANE >= 16)


def m8n8k4_a(layout):
    i = np.arange(4)
    return np.broadcast_arrays(*((_PLACE + _HIGH, i) if layout == "row" else (i + _HIGH, _PLACE)))


def m8n8k4_b(layout):
    i = np.arange(4)
    return np.broadcast_arrays(*((_PLACE, i + _HIGH) if layout == "row" else (i, _PLACE + _HIGH)))


def m8n8k4_c():
    i = np.arange(8)
    return (_LANE & 1) + (i & 2) + _HIGH, (i & 4) + (_LANE & 2) + (i & 1)


@functools.cache
def ldmatrix(transposed):
    row, column = _GROUP + np.zeros(2, int), 2 * _PLACE + np.arange(2)
    return (column, row) if transposed else (row, column)


@functools.cache
def wmma(side, layout=""):
    """A fragment of halves has room for each element twice."""
    order = np.random.default_rng(list(f"{side}{layout}".encode())).permutation(256 if side == "c" else 512) % 256
    return np.divmod(order.reshape(32, -1), 16)


def _places(table, groups=_LANE.T):
    """[group, row, column]: which of a warp's elements lies there, counted along each lane in turn.

    Each of the `groups` of lanes holds a matrix of its own.
    """
    rows, columns = table
    found = np.zeros((len(groups), rows.max() + 1, columns.max() + 1), int)
    for matrix, lanes in zip(found, groups, strict=True):
        matrix[rows[lanes], columns[lanes]] = np.arange(rows.size).reshape(rows.shape)[lanes]
    return found


@functools.cache
def m8n8k4_places(a_layout, b_layout):
    return [_places(table, QUADPAIRS) for table in (m8n8k4_a(a_layout), m8n8k4_b(b_layout), m8n8k4_c())]


@functools.cache
def mma_places(depth):
    return [_places(table) for table in (mma_a(depth), mma_b(depth), mma_c())]


@functools.cache
def wmma_places(a_layout, b_layout):
    return [_places(table) for table in (wmma("a", a_layout), wmma("b", b_layout), wmma("c"))]


def distribute(matrix, table):
    return matrix[:, table[0], table[1]]
