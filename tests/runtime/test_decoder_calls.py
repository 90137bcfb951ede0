"""Integer weights and KV caches as users pass them, and what they are told when something does not fit."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import tunefarm
from tests.support.kernels import default_build, loaded
from tunefarm.cli.workloads import read_line
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import Problem
from tunefarm.core.trial import Outcome
from tunefarm.kernels.backends import build_source, space_for
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.bench import Setup
from tunefarm_agent.cpu.bench import bench_on
from tunefarm_agent.timing import Timer


def kernel_for(workload):
    return loaded(workload, default_build(workload).binary)


def integers(depth=64, columns=24, group=32, most=15):
    rng = np.random.default_rng(0)
    q, zeros = (rng.integers(0, most + 1, (rows, columns), np.uint8) for rows in (depth, depth // group))
    return q, rng.standard_normal(zeros.shape, np.float32), zeros


@pytest.fixture(scope="module")
def int4():
    return kernel_for(tunefarm.matmul(range(1, 9), 24, 64, weights="int4", group=32))


@pytest.mark.parametrize(("weights", "most"), [("int4", 15), ("int8", 255)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weight_is_q_less_its_zero_times_its_scale(weights, most, dtype):
    kernel = kernel_for(tunefarm.matmul(3, 24, 64, weights=weights, group=32, dtype=dtype, out_dtype="float32"))
    q, scales, zeros = map(torch.from_numpy, integers(most=most))
    a, scales = torch.randn(3, 64).to(dtype), scales.to(dtype)
    weight = (q.double() - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    for given in (q, q.t().contiguous().t()):
        out = kernel(a, kernel.pack(given, scales, zeros))
        torch.testing.assert_close(out.double(), a.double() @ weight, atol=2e-5 * most, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, s, z: (q + 1, s, z), "q holds 16, but int4 ends at 15"),
        (lambda q, s, z: (q, s, z | 16), "zeros holds 31, but int4 ends at 15"),
        (lambda q, s, z: (q, s.T, z), r"scales is float32 \[24, 2\], but the kernel takes float32 \[2, 24\]"),
        (lambda q, s, z: (q, s.astype("f2"), z), "scales is float16"),
        (lambda q, s, z: (q.astype("i1"), s, z), r"q is int8 \[64, 24\], but the kernel takes uint8"),
        (lambda q, s, z: (q, s), "need both scales and zeros"),
        (lambda q, s, z: (q, s, 8), r"each \[2, 24\]; for symmetric ones, fill the zeros with 8"),
        (lambda q, s, z: (q,), r"kernel.pack\(q, scales, zeros\)"),
    ],
)
def test_integers_that_do_not_fit_are_refused_with_the_cause(int4, change, message):
    with pytest.raises(tunefarm.InputError, match=message):
        int4.pack(*change(*integers()))


def test_unpacked_integers_and_scales_for_floats_are_refused(int4):
    with pytest.raises(tunefarm.InputError, match=r"kernel.pack\(q, scales, zeros\)"):
        int4(np.ones((2, 64), np.float32), integers()[0])
    with pytest.raises(tunefarm.InputError, match="has no scales or zeros"):
        kernel_for(tunefarm.matmul(1, 24, 64, weights="float16")).pack(*integers())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul 1 64 576 --weights int4", "a group of 128 does not fit a sum of 576 steps; .* such as 64"),
        ("matmul 1 64 48 --weights int4 --group 24", "a multiple of 16"),
        ("matmul 1 64 64 --weights int8 --group 0", "the group is 0"),
        ("matmul 1 64 64 --group 32", "only integer weights have groups"),
        ("matmul 1 64 64 --weights nf4", "weights cannot be 'nf4'"),
        ("matmul 1 64 64 --weights float16 --constant a", "the constant is a"),
        ("bmm 2 1 64 128 --weights int4", r"one matrix \[K, N\]"),
        ("attention 1 9 1 64 --kv-heads 2", "2 KV heads do not divide 9 query heads"),
        ("attention 1 4 1 64 --causal --causal-lower-right", "not both"),
        ("rotary 1 4 15", "give an even number"),
        ("rmsnorm 1 4 --weights int4", "takes no --weights"),
    ],
)
def test_words_that_do_not_fit_are_refused_with_the_cause(line, message):
    with pytest.raises(tunefarm.InputError, match=message):
        read_line(line)


def test_each_option_is_in_the_key_and_survives_its_words_and_its_spec():
    options = ["--constant b", "--weights float16", "--weights bfloat16", "--weights int8 --group 128"]
    lines = [
        f"matmul 1..16 64 256 {one}" for one in (*options, "--weights int4 --group 128", "--weights int4 --group 64")
    ]
    options = ["", " --kv-heads 2", " --mask", " --mask --mask-per-head", " --causal", " --causal-lower-right"]
    lines += [*(f"attention 1 4 2 64 --keys 1..9{one}" for one in options), "rotary 1..9 4 64"]
    workloads = list(map(read_line, lines))
    assert list(map(str, workloads)) == lines
    assert [workload_from_spec(one.to_spec()) for one in workloads] == workloads
    assert read_line("matmul 1 8 100 --weights int8 --group -1").group == 100
    assert len({one.digest for one in workloads}) == len(lines)
    assert read_line("matmul 1 8 8 --dtype float16 --weights float16") == read_line(
        "matmul 1 8 8 --dtype float16 --constant b"
    )


@pytest.mark.parametrize("framework", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_part_of_a_cache_is_read_in_place(layout, framework):
    kernel = kernel_for(tunefarm.attention(range(1, 4), 4, 1, 64, keys=range(1, 2049), kv_heads=2, layout=layout))
    rng, axis = np.random.default_rng(0), layout.index("s")
    q, k, v = (
        rng.standard_normal([{"b": 3, "d": 64, **own}[one] for one in layout], np.float32)
        for own in ({"h": 4, "s": 1}, *[{"h": 2, "s": 3000}] * 2)
    )
    for batch, first, end in ((3, 0, 2000), (2, 500, 2500), (1, 0, 1), (3, 7, 9)):
        where = (slice(batch), *[slice(None)] * (axis - 1), slice(first, end))
        parts = [q[:batch], k[where], v[where]]
        expected = kernel(*map(np.ascontiguousarray, parts))
        tracemalloc.start()
        out = kernel(*map(framework, parts))
        allocated_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_array_equal(out, expected)
        assert allocated_bytes < 100_000


def test_a_cache_that_means_more_than_its_bytes_is_read_rightly_or_refused():
    kernel = kernel_for(tunefarm.attention(1, 2, 1, 8, keys=range(1, 65)))
    q, part = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 40, 8)._neg_view()[:, :, :9]
    assert torch.equal(kernel(q, part, part), kernel(q, part.clone(), part.clone()))
    with pytest.raises(tunefarm.InputError, match="k is float64, but the kernel takes float32"):
        kernel(q, *[torch.randn(1, 2, 40, 8).double()[:, :, :9]] * 2)


def test_keys_that_lie_in_any_other_way_are_copied():
    kernel = kernel_for(tunefarm.attention(2, 2, 1, 8, keys=range(1, 65)))
    rng = np.random.default_rng(0)
    q, cache = rng.standard_normal((2, 2, 1, 8), np.float32), rng.standard_normal((2, 4, 40, 16), np.float32)
    narrow, short = np.ascontiguousarray(cache[..., :8]), np.ascontiguousarray(cache[:, :2, :20, :8])
    ways = [narrow[:, :2, :9], narrow[:, ::2, :9], narrow[:, :2, :18:2], cache[:, :2, :9, :8], short[:, :, :9]]
    ways += [short[::-1, :, :9], short[:, :, :9].copy(), np.broadcast_to(short[:1, :1, :9], (2, 2, 9, 8))]
    for k in ways:
        for v in ways:
            np.testing.assert_array_equal(kernel(q, k, v), kernel(q, k.copy(), v.copy()))


@pytest.mark.parametrize(
    ("line", "right", "wrong"),
    [
        ("attention 1..2 4 1 16 --keys 1..40 --kv-heads 2", "kv_capacity = sizes[2]", "kv_capacity = sizes[1]"),
        ("matmul 1..2 32 4096 --weights int4", "done < depth;", "done < depth - 128;"),
        ("matmul 1..2 32 64 --weights int8 --group 32 --dtype float16", " - zero0 * run_sums[0]", ""),
    ],
)
def test_the_agent_passes_a_right_kernel_and_catches_a_planted_fault(line, right, wrong):
    space = space_for(Problem(workload := read_line(line), cpu_target()))
    source, bench = space.render(space.default()), bench_on(workload, Timer(), Setup())
    assert right in source.text
    good, bad = (
        build_source(cpu_target(), one).binary
        for one in (source, replace(source, text=source.text.replace(right, wrong)))
    )
    assert bench.failure(good) is None
    assert bench.failure(bad).outcome is Outcome.WRONG_RESULT
