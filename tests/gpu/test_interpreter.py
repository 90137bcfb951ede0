"""The interpreter's control flow, its profile, and the faults that it refuses to let pass."""

import numpy as np
import pytest

from tests.gpu.interpreted import entries_of, placed
from tests.gpu.ptx.machine import launch
from tests.gpu.ptx.memory import BadAccessError, KernelError, RaceError
from tests.gpu.ptx.parser import UnsupportedError
from tests.gpu.ptx.profile import Profile


def run(body, values=None, threads=64, blocks=1, shared_bytes=8192, profile=None, sm=75):
    head = 'extern "C" __global__ void k(int *x) { extern __shared__ __align__(128) int s[]; int t = threadIdx.x;'
    x = placed(np.zeros(4096, "i4") if values is None else values, 256)
    entry = entries_of(f"{head} {body} }}", sm)["k"]
    launch(entry, (blocks, 1, 1), (threads, 1, 1), shared_bytes, [x.ctypes.data], [x], profile=profile)
    return x


def test_threads_that_branch_apart_compute_as_c_does_and_meet_again():
    start = np.arange(-32, 32, dtype="i4") * 1_000_003
    body = """
        int v = x[t];
        #pragma unroll 1
        for (int i = 0; i < t % 5; i++) v = v / 7 - (v >> 3) + v % 11;
        s[t] = v; __syncthreads(); x[t] = s[63 - t];"""
    expected = []
    for thread, value in enumerate(map(int, start)):
        for _ in range(thread % 5):
            value = int(value / 7) - (value >> 3) + value - 11 * int(value / 11)
        expected.append(value)
    assert list(run(body, start)) == expected[::-1]


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("s[t] = t; x[t] = s[63 - t];", RaceError, "read what another wrote"),
        ("s[t] = t; __syncwarp(); x[t] = s[63 - t];", RaceError, "read what another wrote"),
        ("s[t] = t; __syncthreads(); x[t] = s[63 - t]; s[t] = 1;", RaceError, "overwrote what another read"),
        ("s[t / 2] = t;", RaceError, "at once"),
        ("x[t / 2] = t;", RaceError, "global"),
        ("x[t] = s[t];", BadAccessError, "nothing has written"),
        ("s[t + 2000] = t;", BadAccessError, "outside the block's"),
        ("x[t + 4033] = t;", BadAccessError, "outside every buffer"),
        ("((int4 *)(x + 1))[t] = {t, t, t, t};", BadAccessError, "misaligned"),
        ("if (t < 16) { s[t] = t; __syncwarp(); }", KernelError, "part of a warp"),
        ("atomicExch(x, t);", UnsupportedError, "atom"),
        ('asm("add.sat.s32 %0, %1, 1;" : "=r"(x[t]) : "r"(t));', UnsupportedError, "add.sat.s32"),
        ("x[t] = clock();", UnsupportedError, "%clock"),
    ],
)
def test_faults_and_unknown_instructions_are_refused(body, error, words):
    with pytest.raises(error, match=words):
        run(body)


@pytest.mark.parametrize(
    ("table", "function"),
    [
        (0x80, lambda a, b, c: a & b & c),
        (0xFE, lambda a, b, c: a | b | c),
        (0x40, lambda a, b, c: a & b & ~c),
        (0x1A, lambda a, b, c: (a & b | c) ^ a),
    ],
)
def test_lop3_agrees_with_the_examples_of_the_isa(table, function):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 64), "i4")
    body = f'asm("lop3.b32 %0, %1, %2, %3, {table};" : "=r"(x[t]) : "r"(x[t]), "r"(x[64 + t]), "r"(x[128 + t]));'
    np.testing.assert_array_equal(run(body, values)[0], function(*values))


@pytest.mark.parametrize(
    ("instruction", "x", "y", "z", "expected"),
    [
        ("sub.rn.f16x2 %0, %1, %2", (2050, 2**-14), (-1, 2**-24), (0, 0), (2052, 2**-14 - 2**-24)),
        ("mul.rn.f16x2 %0, %1, %2", (3, 256), (683, 256), (0, 0), (2048, np.inf)),
        ("fma.rn.f16x2 %0, %1, %2, %3", (3, 256), (683, 256), (-2048, -64), (1, 65472)),
    ],
)
def test_float16_pairs_round_once_to_the_nearest_even_and_keep_subnormals(instruction, x, y, z, expected):
    body = f'if (!t) asm("{instruction};" : "=r"(x[0]) : "r"(x[0]), "r"(x[1]), "r"(x[2]));'
    assert tuple(run(body, np.array([x, y, z], "f2"))[0]) == expected


def test_bytes_load_from_any_address_up_to_an_odd_buffers_end():
    body = "if (t < 2) x[t] = ((const unsigned char *)x)[{} + t];"
    values = np.array([0] * 9 + [200, 7], "u1")
    assert list(run(body.format(9), values)[:8].view("i4")) == [200, 7]
    with pytest.raises(BadAccessError, match="outside every buffer"):
        run(body.format(10), values)


def test_a_warp_barrier_orders_its_own_lanes():
    assert list(run("s[t] = t; __syncwarp(); x[t] = s[t ^ 1];")[:4]) == [1, 0, 3, 2]


@pytest.mark.parametrize(("pointer", "stride"), [("s + 4", 16), ("s", 18)])
def test_wmma_refuses_an_illegal_pointer_or_stride(pointer, stride):
    store = "wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%0], {%1, %1, %1, %1, %1, %1, %1, %1}"
    with pytest.raises(BadAccessError, match="WMMA needs"):
        run(
            f'asm volatile("{store}, {stride};" :: "r"((int)__cvta_generic_to_shared({pointer})), "f"(1.0f));',
            threads=32,
        )


@pytest.mark.parametrize(
    ("body", "conflicts", "sector_use"),
    [
        ("s[t] = x[t];", 0, 1),
        ("s[2 * t] = x[2 * t];", 1, 0.5),
        ("s[32 * t] = x[t + 1];", 31, 0.8),
        ("((int4 *)s)[t] = ((int4 *)x)[t];", 0, 1),
        ("((int4 *)s)[2 * t] = ((int4 *)x)[0];", 4, 0.5),
    ],
)
def test_the_profile_counts_bank_conflicts_and_sectors(body, conflicts, sector_use):
    run(body, threads=32, profile=(profile := Profile()))
    assert (profile.bank_conflicts, profile.sector_use("load")) == (conflicts, sector_use)
