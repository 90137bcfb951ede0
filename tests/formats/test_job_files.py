import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tunefarm
from tests.support.damage import damaged
from tests.support.jobs import scale_job, t1_job


def digest(folder, *changes, **options):
    return tunefarm.read_job(scale_job(folder, *changes), **options).digest


def test_the_key_has_all_but_the_lists_of_values(tmp_path):
    plain = digest(tmp_path)
    assert plain == digest(tmp_path, "[1, 2, 3]", "[4, 8]", "n % step == 0", "step > 0")
    others = [
        digest(tmp_path, sizes={"n": 128}),
        digest(tmp_path, threads=2),
        digest(tmp_path, "kernel =", "rtol = 0.1\nkernel ="),
        digest(tmp_path, "kernel =", 'flags = ["-O1"]\nkernel ='),
        digest(tmp_path, "[sizes]", "[defines]\nX = 1\n[sizes]"),
        digest(tmp_path, '"inout"', '"inout"\ndata = "x.npy"'),
        digest(tmp_path, '"inout"', '"inout"\ndata = "y.npy"'),
        digest(tmp_path, '"inout"', '"inout"\nexpected = "y.npy"'),
    ]
    path = scale_job(tmp_path)
    (tmp_path / "factor.h").write_text("#define FACTOR 3.0f")
    assert len({plain, *others, tunefarm.read_job(path).digest}) == len(others) + 2


@pytest.mark.parametrize("make", [scale_job, t1_job])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_saved_on_windows_is_the_same_job(tmp_path, make, encoding):
    clean = tunefarm.read_job(path := make(tmp_path))
    for file in [one for one in tmp_path.iterdir() if one.suffix != ".npy"]:
        text = file.read_text().replace("\n", "\r\n").replace("[sizes]", "[Sizes]").replace("float32", "Float32")
        file.write_bytes(text.replace("KernelName", "kernelname").replace('"scale.c"', '"Scale.C"').encode(encoding))
    assert tunefarm.read_job(path) == clean


@pytest.mark.parametrize(
    "changes",
    [
        ("n = 64", 'n = "64"'),
        ("n = 64", "n = 64.0", '["n"]', "[64.0]"),
        ("kernel = ", "kernel\u00a0=\u00a0"),
        ('"inout"', "\u201cInOut.\u201d"),
        ("kernel =", "```toml\nkernel =", 'value = "n"\n', 'value = "n"\n```\n'),
        ('"scale.c"', "'.\\SCALE.c'"),
    ],
)
def test_a_job_that_was_retyped_is_the_same_job(tmp_path, changes):
    assert digest(tmp_path, *changes) == digest(tmp_path)


@pytest.mark.parametrize("word", ["-inf", "inf", "nan"])
def test_a_scalar_or_a_fill_need_not_be_finite(tmp_path, word):
    changes = '"inout"', f'"inout"\nfill = {word}', '"int32"\nvalue = "n"', f'"float32"\nvalue = {word}'
    number = np.float32(word)
    arguments = [{"name": "x", "dtype": "float32", "shape": [1], "role": "inout", "fill": number}]
    arguments.append({"name": "n", "value": number})
    for workload in (
        tunefarm.read_job(scale_job(tmp_path, *changes)),
        tunefarm.custom_kernel("f", "void f() {}", parameters={"a": [1]}, arguments=arguments),
    ):
        for value in (workload.contents[0].fill, workload.arguments[1].value):
            assert type(value) is float and not math.isfinite(value) and str(value) == word


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("restrictions", "restriction", r"job.toml, line 3: restriction: unknown key; did you mean restrictions"),
        ("role", "rol", r"line 16: arguments\[1\].rol: unknown key; did you mean role"),
        ("n % step", "n % stp", "line 3: restrictions: .* column 5: unknown name stp; did you mean step"),
        ("n % step == 0", "step > n", "no schedule .*meets"),
        ('"int32"', '"int33"', "did you mean int32"),
        ('value = "n"', "value = 3e9", "does not fit int32"),
        ("[0]", '[0, "a"]', "all numbers, all words"),
        ("[0]", '["a\\nb"]', "one short line"),
        ("kernel =", 'flags = ["-fplugin=x.so"]\nkernel =', "not on the safe list"),
        ('"scale.c"', '"gone.c"', "cannot read .*gone.c"),
        ('"inout"', '"in"', "none is written"),
        ('"inout"', '"inout"\ndata = "scale.c"', "not a whole .npy file"),
        ('["n"]', '["n + 1"]\ndata = "x.npy"', r"shape \[64\], and x \[65\]"),
        ("n = 64", "n = ", "not valid TOML.*line 6"),
        ("n = 64", "n = " + "[" * 5000, "too deeply nested"),
        ("n = 64", "a." * 100_000 + "n = 1", "too deeply nested"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(tunefarm.InputError, match=message):
        tunefarm.read_job(scale_job(tmp_path, old, new))


def test_t1_is_read_as_kernel_tuner_reads_it(tmp_path):
    workload = tunefarm.read_job(t1_job(tmp_path), {"problem_size_y": 16})
    assert (workload.default["block_size_x"], workload.default["block_size_y"]) == (32, 2)
    assert [one.shape for one in workload.arguments] == [(640,), (42 * 16,), (3,)]
    assert [
        workload.expression(one)({**workload.constants, **workload.default}) for one in workload.spec["launch"]["grid"]
    ] == [2, 8, 1]


@pytest.mark.parametrize("make", [scale_job, t1_job])
@settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_damaged_job_is_read_or_refused_in_one_line(tmp_path, make, data):
    path = make(tmp_path)
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    try:
        workload = tunefarm.read_job(path)
    except tunefarm.InputError as error:
        assert path.name in str(error) and "\n" not in str(error)
    else:
        assert workload.allows(workload.default)


def test_a_size_is_named_in_any_letter_case(tmp_path):
    assert digest(tmp_path, sizes={"N": 128}) == digest(tmp_path, sizes={"n": 128}) != digest(tmp_path)
