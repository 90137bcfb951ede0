"""Random ranges, random kernels for them, and the check of such a kernel at one size."""

import itertools
import math

import numpy as np

import tunefarm
from tests.support.einsums import assert_right, random_contraction
from tests.support.transformers import assert_verified
from tunefarm.core.dispatch import TableRow
from tunefarm.core.ranges import corners, edge_sizes

_DTYPES = ("float32", "float32", "float16", "bfloat16")


def _range(rng, most):
    low = rng.choice((1, 1, 1, 2, rng.randint(1, most - 1)))
    return range(low, rng.randint(max(low + 1, most // 2), max(low + 1, most)) + 1)


def random_ranged_product(rng, rows, **options):
    """Half are the plain layers of models. The others have any layout."""
    if rng.random() < 0.5:
        n, k = rng.choice((1, 2, 17, 48, 64, 100, 136)), rng.choice((3, 16, 40, 67, 128, 200))
        own = {"epilogue": rng.choice(((), "bias", "bias,gelu", "residual")), "dtype": rng.choice(_DTYPES)}
        own |= {"threads": rng.choice((1, 1, 2, 3))} | options
        if rng.random() < 0.3:
            return tunefarm.bmm(rng.choice((3, range(1, 4))), _range(rng, rows), n, k, **own)
        return tunefarm.matmul(_range(rng, rows), n, k, constant=rng.choice((None, "b", "b")), **own)
    while True:
        fixed = random_contraction(rng)
        indices, spec = fixed.indices, {**fixed.to_spec(), **options}
        sizes, equation = spec.pop("sizes"), spec.pop("equation")
        for letters, most in ((indices.batch, 3), (indices.rows, rows)):
            if letters and rng.random() < 0.8:
                sizes |= dict.fromkeys(letters, rng.choice((1, 2, 3))) | {rng.choice(letters): _range(rng, most)}
        try:
            workload = tunefarm.einsum(
                equation, sizes, **{name: one for name, one in spec.items() if name != "operator"}
            )
        except tunefarm.InputError:
            continue
        simple = workload.simplified()
        if workload.ranges and simple.extents[0] <= 6 and math.prod(map(_count, simple.ranges)) <= 4 * rows:
            return simple


def random_ranged_attention(rng, queries, **options):
    own = {"mask": rng.random() < 0.5, "causal": rng.random() < 0.4, "layout": rng.choice(("bhsd", "bshd"))}
    own |= {"dtype": rng.choice(_DTYPES), "threads": rng.choice((1, 1, 2))} | options
    length, keys = rng.choice(
        [(_range(rng, queries), None)] * 3
        + [(_range(rng, queries), 19), (rng.choice((1, 5)), _range(rng, queries)), (range(1, 4), _range(rng, queries))]
    )
    batch, heads, depth = rng.choice((1, 2, range(1, 3))), rng.choice((1, 2, 3)), rng.choice((8, 20, 32, 64))
    return tunefarm.attention(batch, heads, length, depth, keys=keys, **own).simplified()


def random_ranged_rows(rng, rows, **options):
    operator = rng.choice((tunefarm.softmax, tunefarm.layernorm, tunefarm.rmsnorm))
    own = {"dtype": rng.choice(_DTYPES), "threads": rng.choice((1, 2, 3))} | options
    own |= {} if operator is tunefarm.softmax else {"residual": rng.random() < 0.5}
    return operator(_range(rng, rows), rng.choice((3, 33, 64, 200)), **own)


RANDOM_RANGES = {"product": random_ranged_product, "attention": random_ranged_attention, "rows": random_ranged_rows}


def _count(size):
    return size.high - size.low + 1


def random_kernel(rng, space):
    """Two variants, with the table cut at a random value of the last size."""
    lows, *_, highs = corners(space.workload)
    table = [TableRow((*highs[:-1], rng.randint(lows[-1], highs[-1] - 1)), 0), TableRow(highs, 1)]
    configs = [space.sample(rng), rng.choice((space.default(), space.sample(rng)))]
    rng.shuffle(configs)
    return space.join(configs, table), configs


def every_size(workload):
    return list(itertools.product(*(range(size.low, size.high + 1) for size in workload.ranges)))


def edges_of(source):
    return edge_sizes(source.entrypoint.dispatch)


def check_at(workload, sizes, run, note):
    """`run` takes the workload at these sizes, and its inputs."""
    fixed = workload.at(sizes)
    inputs = fixed.make_inputs(np.random.default_rng(sum(sizes)))
    try:
        (assert_right if hasattr(fixed, "indices") else assert_verified)(fixed, inputs, run(fixed, inputs))
    except Exception as error:
        error.add_note(f"{workload} at {sizes}: {note}")
        raise
