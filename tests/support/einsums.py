"""Random contractions, and their results by a route that shares nothing with the product's reference."""

import math
from dataclasses import replace

import numpy as np

import tunefarm
from tunefarm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32

_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 32, 33, 48, 64, 67, 97, 130, 200)
_ROUND_SIZES = (2, 4, 8, 8, 16, 24, 32, 40, 64, 72, 128, 136, 264)
_STEPS = ("bias", "relu", "gelu", "gelu_tanh", "silu", "residual", "scale=0.125", "scale=-3")


def random_contraction(rng, choices=_SIZES):
    letters = iter("abcdefghijklmnop")
    batch, rows, columns, summed = ([next(letters) for _ in range(rng.choice((0, 1, 1, 1, 1, 2)))] for _ in range(4))
    a, b, out = batch + rows + summed, batch + summed + columns, batch + rows + columns
    if rng.random() < 0.1:  # An index that one operand sums by itself, or a diagonal.
        rng.choice((a, b)).append(rng.choice(a + b + [next(letters)]))
    for term in (a, b, out):
        if rng.random() < 0.5:
            rng.shuffle(term)
    sizes = {letter: rng.choice(choices) for letter in a + b}
    while max(math.prod(sizes.values()) / 15, *(math.prod(map(sizes.get, term)) for term in (a, b, out))) > 1e5:
        letter = rng.choice(list(sizes))
        sizes[letter] = -(-sizes[letter] // 2)
    return tunefarm.einsum(
        f"{''.join(a)},{''.join(b)}->{''.join(out)}",
        sizes,
        dtype=rng.choice(("float32", "float32", "float16", "bfloat16")),
        out_dtype=rng.choice((None, None, None, "float32", "float16", "bfloat16")),
        epilogue=rng.sample(_STEPS, rng.choice((0, 0, 1, 2, 3))),
        threads=rng.choice((1, 1, 1, 2, 3, 4)),
        constant=rng.choice(
            [None, None, *(name for name, term in (("a", a), ("b", b)) if len(set(term)) == len(term))]
        ),
    )


def by_numpy(workload, inputs):
    given = {
        argument.name: values.astype(np.float64) for argument, values in zip(workload.arguments, inputs, strict=False)
    }
    if workload.group:
        q, scales, zeros = (one.astype(np.float64) for one in workload.quantization.split(inputs[1]))
        weights = (q - zeros.repeat(workload.group, 0)) * scales.repeat(workload.group, 0)
        given["b"] = weights.reshape(workload.indices.shape(workload.indices.b))
    return finished(workload, np.einsum(workload.indices.equation, given["a"], given["b"]), given)


def finished(workload, x, given):
    for step in workload.epilogue:
        x = {
            "bias": lambda x: x + given["bias"],
            "residual": lambda x: x + given["residual"],
            "gate": lambda x: x * given["gate"],
            "relu": lambda x: np.maximum(x, 0),
            "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
            "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
            "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
            "scale": lambda x, factor=step.factor: x * factor,
        }[step.name](x)
    return x


def tolerances(workload):
    rtol = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3}[workload.out_dtype]
    return {"rtol": rtol, "atol": 1e-6 * (workload.depth + 32)}


def assert_right(workload, inputs, out, note=""):
    expected = by_numpy(workload, inputs)
    np.testing.assert_allclose(out.astype(np.float64), expected, **tolerances(workload), err_msg=f"{workload} {note}")


def random_gpu_contraction(rng):
    """Half have sizes that allow wide accesses. None has so many matrices that the interpreter would crawl."""
    while True:
        workload = random_contraction(rng, rng.choice((_SIZES, _ROUND_SIZES)))
        if workload.extents[0] <= 12:
            return replace(workload, threads=1, dtype=rng.choice((FLOAT16, FLOAT16, FLOAT32, BFLOAT16)))
