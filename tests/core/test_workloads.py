import random
import shlex

import numpy as np
import pytest

import tunefarm
from tests.support.einsums import by_numpy, random_contraction
from tests.support.kernels import made_up_target
from tunefarm.core.operators.reading import workload_from_spec, workload_from_words
from tunefarm.core.schedule import Schedule
from tunefarm.core.target import Problem

TARGET = made_up_target()


def key(workload, target=TARGET, **more):
    return Problem(workload, target, **more).key


def test_keys_never_change():
    """Stored databases are looked up by these."""
    fused = tunefarm.matmul(7, 5, 3, dtype="float16", out_dtype="float32", epilogue="bias,gelu,scale=0.1", threads=2)
    assert key(tunefarm.bmm(16, 384, 384, 64)) == "bea38b19f65f8fa4173b22ea900a2e60a7e6d026bf8a158baad195b37b0a175b"
    assert key(fused) == "0c60e565b10748ecca840db01ac5829a6b315906f925b2125bfe29fae730a759"
    assert fused.variant == "c02cfa73c476bfdf40c602ae399a7f7498a2f95c8b6326300c66e9d885c341e8"
    assert TARGET.name == "test-1-1-avx2-217008"
    assert (
        Schedule("t", 1, {"a": 1, "b": True, "c": "x"}).digest
        == "67b5180467524c0868389fd2d157abf5993530f0a60ac6ea0229370f06fe735a"
    )


def test_whatever_changes_the_answer_changes_the_key():
    plain = tunefarm.matmul(8, 8, 8)
    options = [{"dtype": "float16"}, {"out_dtype": "float16"}, {"threads": 2}]
    options += [{"epilogue": steps} for steps in ("bias,relu", "relu,bias", "scale=2", "scale=3")]
    keys = [key(plain), key(plain, made_up_target("neon")), key(plain, made_up_target(model="2"))]
    keys += [key(plain, timing="flushed"), key(tunefarm.matmul(8, 8, 9))]
    keys += [key(tunefarm.matmul(8, 8, 8, **option)) for option in options]
    keys += [key(tunefarm.einsum(layout, m=8, n=8, k=8)) for layout in ("km,kn->mn", "mk,nk->mn", "mk,kn->nm")]
    assert len(set(keys)) == len(keys)


def test_spellings_of_one_computation_share_a_key():
    spellings = [
        tunefarm.matmul(6, 5, 4),
        tunefarm.matmul(6, 5, 4, dtype=np.float32, out_dtype="float32", epilogue=[], threads=1),
        tunefarm.bmm(1, 6, 5, 4),
        tunefarm.einsum("xy, yz", x=6, y=4, z=5),
        tunefarm.einsum("abk,kn->abn", a=2, b=3, n=5, k=4),
    ]
    assert len(set(map(key, spellings))) == 1


@pytest.mark.parametrize("seed", range(60))
def test_the_reference_the_spec_and_the_words_all_mean_the_workload(seed):
    workload = random_contraction(random.Random(seed))
    inputs = workload.make_inputs(np.random.default_rng(seed))
    expected = by_numpy(workload, inputs)
    np.testing.assert_allclose(workload.reference(inputs)[0], expected, rtol=1e-9, atol=1e-9)
    out = np.empty(expected.shape, workload.out_dtype)
    workload.numpy_call(inputs, out)()
    np.testing.assert_allclose(np.float64(out), expected, rtol=max(2e-3, workload.out_dtype.epsilon / 2), atol=1e-2)
    assert workload_from_spec(workload.to_spec()) == workload
    text, *flags = str(workload).split(" --")
    options = {name.replace("-", "_"): value for name, value in map(str.split, flags)}
    assert workload_from_words(shlex.split(text), **options | {"threads": int(options.get("threads", 1))}) == workload


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bmm 16 0 384 64", "size M is 0; give a whole number"),
        ("matmul 1 2 -3", "size K is -3"),
        ("matmul 1.5 2 3", "size M is '1.5'"),
        ("matmul 1 2", "takes 3 sizes, not 2"),
        ("conv 1 2 3", "unknown workload 'conv'"),
        ("einsum mk->m m=1 k=2", "two operands"),
        ("einsum mk,kn->mx m=1 k=2 n=3", "x is in neither operand"),
        ("einsum mk,kn->mm m=1 k=2 n=3", "m appears twice"),
        ("einsum mk,kn->mn m=1 k=2", "no size for n"),
        ("einsum mk,kn->mn m=1 k=2 n=3 z=4", "'z' is not an index"),
        ("einsum mk,kn->mn m=1 m=2", "given twice"),
        ("matmul 99999999999 99999999999 99999999999", "larger than any device"),
    ],
)
def test_bad_words_are_refused_with_the_cause(words, message):
    with pytest.raises(tunefarm.InputError, match=message):
        workload_from_words(words.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "use float32, float16, bfloat16"),
        ({"threads": 0}, "threads is 0"),
        ({"epilogue": "tanh"}, "unknown epilogue step"),
        ({"epilogue": "scale=nan"}, "non-zero number"),
        ({"epilogue": "scale=1);exit(0"}, "non-zero number"),
        ({"epilogue": "bias,bias"}, "twice"),
        ({"dtpye": "float16"}, "unknown option"),
    ],
)
def test_bad_options_are_refused_with_the_fix(options, message):
    with pytest.raises(tunefarm.InputError, match=message):
        tunefarm.matmul(2, 2, 2, **options)
