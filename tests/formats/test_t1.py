"""T1's fills, types and references."""

import json
import math

import numpy as np
import pytest

import tunefarm
from tests.support.jobs import t1_job
from tunefarm.formats.jobs import generators

OUTPUT = {"Name": "y", "Type": "float", "MemoryType": "Vector", "Size": 4, "FillType": "Constant", "FillValue": 0}


def read(folder, references=(), kernel=None, **argument):
    given = {"Name": "x", "Type": "float", "MemoryType": "Vector", "Size": 4, **argument}
    own = {"Language": "C", "KernelName": "f", "KernelFile": "f.cpp", "Arguments": [OUTPUT, given], **(kernel or {})}
    own["ReferenceArguments"] = [{"Name": "wanted", "TargetName": "y", **one} for one in references]
    space = {"TuningParameters": [{"Name": "step", "Type": "int", "Values": "[1, 3]"}]}
    (folder / "f.cpp").write_text("void f() {}")
    (folder / "job.json").write_text(json.dumps({"ConfigurationSpace": space, "KernelSpecification": own}))
    return tunefarm.read_job(folder / "job.json")


def data_of(workload, place=1, key="data"):
    return workload.array(workload.arguments[place], getattr(workload.contents[place], key)).tolist()


def generator(text):
    return {"FillType": "Generator", "DataSource": text}


def test_a_generator_fills_inputs_and_references(tmp_path):
    given = generator("i + ProblemSize[0] * max(step)")
    workload = read(tmp_path, [generator("i / 2")], {"ProblemSize": [10]}, Type="int32", **given)
    assert (data_of(workload), data_of(workload, 0, "expected")) == ([30, 31, 32, 33], [0, 0.5, 1, 1.5])


COMMON = [
    "7",
    "(i - 50) // 7 + (i - 50) % -3",
    "(i * 1103515245 + 12345) % 2**31 / 2**31",
    "1 / i if i else -1",
    "i % 3 and 10 // (i % 3) or 0.5",
    "(i > 3) + (2 < i <= 9) - (not i) + (i in (1, 5)) + (i not in [2])",
    "~i ^ (i << 3) | (i >> 1) & 5",
    "(-1) ** i * 2 ** -i + i ** 0.5",
    "[1.5, 2, 4][i % 3] + [7, 8][-(i % 2)]",
    "math.sin(i * math.pi / 8) + sqrt(i) + min(i, 5) + abs(3 - i) + int(i / 3) % 2",
]


@pytest.mark.parametrize("text", [*COMMON, "i * 6364136223846793005 % 2**64 % 97", "3**i % 11", "(1 << i) % 13"])
def test_a_generator_gives_what_python_would(text, monkeypatch):
    monkeypatch.setattr(generators, "_CHUNK", 32)
    if text in COMMON:  # These must not be evaluated an element at a time, which is slow for a large array.
        monkeypatch.delattr(generators, "_one_by_one")
    wanted = [float(eval(text, {"i": i, "math": math, "sqrt": math.sqrt})) for i in range(100)]
    assert generators.generate(text, 100, "float64", {}).tolist() == wanted


@pytest.mark.parametrize(
    ("given", "dtype", "count"),
    [
        ({"Type": "float4"}, "float32", 16),
        ({"Type": "Double2", "TypeSize": 16}, "float64", 8),
        ({"Type": "half"}, "float16", 4),
        ({"Type": "float16", "TypeSize": 64}, "float32", 64),
        ({"Type": "custom", "TypeSize": 12, "FillValue": 0}, "uint8", 48),
        ({"Type": "bool"}, "uint8", 4),
        ({"Size": "4.0"}, "float32", 4),
    ],
)
def test_a_type_has_its_size(tmp_path, given, dtype, count):
    argument = read(tmp_path, **given).arguments[1]
    assert (argument.dtype, argument.shape) == (dtype, (count,))


def test_raw_data_has_the_arguments_type_and_may_give_its_size(tmp_path):
    np.arange(6, dtype=np.int32).tofile(tmp_path / "x.bin")
    assert data_of(read(tmp_path, Type="int", Size=None, FillType="BinaryRaw", DataSource="X.bin")) == [*range(6)]


def test_random_values_lie_below_the_fill_value_except_for_kernel_tuner(tmp_path):
    given = {"FillType": "Random", "FillValue": 5, "Size": 200}
    assert set(data_of(read(tmp_path, Type="uint8", **given))) == {0, 1, 2, 3, 4}
    assert set(data_of(read(tmp_path, Type="bool", **given))) == {0, 1}
    first, again, other = (data_of(read(tmp_path, RandomSeed=seed, **given)) for seed in (1, 1, 2))
    assert first == again != other and 0 <= min(first) < 1 and 4 < max(first) <= 5
    assert not read(tmp_path, kernel={"ProblemSize": [4]}, **given).contents[1].data


@pytest.mark.parametrize("value", [-math.inf, "-inf", "-Infinity"])
def test_a_fill_value_need_not_be_finite(tmp_path, value):
    workload = read(tmp_path, [{"FillType": "Constant", "FillValue": value}], MemoryType="Scalar", FillValue=value)
    assert (workload.arguments[1].value, data_of(workload, 0, "expected")) == (-math.inf, [-math.inf] * 4)
    assert read(tmp_path, FillValue=value).contents[1].fill == -math.inf


@pytest.mark.parametrize(
    ("method", "tolerances"),
    [(None, (None, 0.25)), ("SideBySideComparison", (0, 0.25)), ("SideBySideRelativeComparison", (0.25, 1e-4))],
)
def test_a_threshold_means_what_its_method_says(tmp_path, method, tolerances):
    spec = read(tmp_path, [{**generator("i"), "ValidationMethod": method, "ValidationThreshold": 0.25}]).spec
    assert (spec.get("rtol"), spec["atol"]) == tolerances


def test_a_comparison_that_differs_here_is_named(tmp_path):
    reference = {**generator("i"), "ValidationMethod": "AbsoluteDifference", "ValidationThreshold": 0.25}
    with pytest.warns(UserWarning, match="AbsoluteDifference bounds the sum"):
        read(tmp_path, [reference])
    two = [{**generator("i"), "TargetName": name, "ValidationThreshold": end} for name, end in (("x", 1), ("y", 2))]
    with pytest.warns(UserWarning, match="the smallest ValidationThreshold holds"):
        assert read(tmp_path, two).spec["atol"] == 1


def test_type_names_are_the_kernels_template_arguments(tmp_path):
    assert read(tmp_path, kernel={"KernelTypeNames": ["float", "int"]}).spec["kernel"] == "f<float, int>"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"FillType": "Script", "DataSource": "fill.py"}, r"Arguments\[2\].FillType: a Script is not run"),
        ({"FillType": "BinaryHDF", "DataSource": "x.h5"}, "BinaryHDF is not read"),
        ({"references": [{"FillType": "Script"}]}, r"ReferenceArguments\[1\].FillType: a Script"),
        ({"references": [{"FillType": "Random"}]}, "Random values cannot be made again"),
        ({"references": [generator("i"), generator("i")]}, "y has a reference already"),
        ({"references": [{**generator("i"), "ValidationMethod": "Exact"}]}, "ValidationMethod: it is 'Exact'"),
        (generator("random.random()"), "DataSource: .* only these can be called"),
        (generator("j + 1"), "unknown name j"),
        (generator("1 / (i - 2)"), r"at i = 2 \(division by zero\)"),
        (generator("'a'"), "at i = 0 it is 'a'"),
        ({"Type": "uint8", **generator("i * 100")}, "at i = 3 it is 300, which does not fit uint8"),
        ({"Type": "int32", **generator("i / 2")}, "at i = 1 it is 0.5"),
        ({"Type": "half", **generator("i * 1e5")}, "does not fit float16"),
        ({"Size": 2**40, **generator("i")}, "1 GiB of data"),
        ({"Type": "float2", **generator("i")}, "no float2"),
        ({"Type": "float16"}, "in T1, float16 is 16 floats"),
        ({"Type": "custom"}, "give a TypeSize"),
        ({"TypeSize": 8}, "a float has 4 bytes"),
        ({"MemoryType": "Local"}, "Local is for OpenCL"),
        ({"MemType": "Texture"}, "MemType: it is 'Texture'"),
        ({"MemoryType": "Scalar", "FillValue": 1, **generator("i")}, "a Scalar has no Generator"),
        ({"DataSource": "i"}, "it needs a FillType"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, given, message):
    with pytest.raises(tunefarm.InputError, match=message):
        read(tmp_path, **given)


def test_a_file_that_was_edited_by_hand_is_the_same_job(tmp_path):
    clean = tunefarm.read_job(path := t1_job(tmp_path))
    text = path.read_text().replace("40,", '"40",').replace("8\n", "8.0, // rows\n").replace(": 32", ': "32"')
    path.write_text(f"/* A filter. */\n{text}".replace('"filter.cu"', r'".\\Filter.cu"'))
    assert tunefarm.read_job(path) == clean
