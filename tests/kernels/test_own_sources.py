"""Users' C and C++ as people write it, built and called with no farm."""

import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tunefarm
from tests.support.kernels import default_build, loaded, made_up_target
from tests.support.own_kernels import array, built, callable_kernel, own_kernel
from tests.support.programs import need
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import Device
from tunefarm.core.trial import Outcome
from tunefarm_agent.cpu.bench import CpuBench
from tunefarm_agent.timing import Timer

X = np.arange(16, dtype=np.float32)
TWICE = "void f(float *y, const float *x) { for (int i = 0; i < 16; i++) y[i] = 2 * x[i]; }"
FLUSH_TO_ZERO = {
    "x86_64": "__builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);",
    "aarch64": '__asm__ volatile("msr fpcr, %0" : : "r"(1L << 24));',
}[platform.machine()]


@pytest.fixture(params=["gcc", "clang"])
def compiler(request, monkeypatch):
    monkeypatch.setenv("CC", need(request.param))


def has_subnormals():
    return (sys.float_info.min / 2).hex() == "0x0.8000000000000p-1022"


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-funsafe-math-optimizations"])
def test_a_fast_math_library_leaves_the_arithmetic_of_any_program_alone(compiler, flag, tmp_path):
    (tmp_path / "k.so").write_bytes(built(own_kernel(TWICE, flags=[flag])).binary.content)
    script = "import ctypes, sys; ctypes.CDLL('./k.so'); print((sys.float_info.min / 2).hex())"
    assert subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path) == b"0x0.8000000000000p-1022\n"


def test_the_parts_of_fast_math_may_be_given_by_name(monkeypatch):
    monkeypatch.setenv("CC", need("gcc"))
    parts = "no-math-errno finite-math-only no-rounding-math no-signaling-nans cx-limited-range excess-precision=fast"
    parts += " unsafe-math-optimizations no-signed-zeros no-trapping-math associative-math reciprocal-math"
    kernel = callable_kernel(own_kernel(TWICE, flags=[f"-f{part}" for part in parts.split()]))
    assert (kernel(X) == 2 * X).all() and has_subnormals()


def test_a_kernel_that_sets_the_floating_point_mode_as_it_loads_or_runs_does_not_pass_it_on():
    source = f"""__attribute__((constructor)) static void start(void) {{ {FLUSH_TO_ZERO} }}
    void f(float *y, const float *x) {{ {FLUSH_TO_ZERO} for (int i = 0; i < 16; i++) y[i] = x[i] / 4; }}"""
    kernel = callable_kernel(own_kernel(source))
    assert has_subnormals()
    assert not kernel(np.full(16, np.finfo("f").tiny)).any() and has_subnormals()


def test_two_schedules_in_one_process_share_no_static_data():
    source = """template <class T> T &scale() { static T own = way; return own; }
    void f(float *y, const float *x) { for (int i = 0; i < 16; i++) y[i] = scale<float>()++ * 0 + scale<float>(); }"""
    kernels = [callable_kernel(own_kernel(source, language="c++", parameters={"way": [way]})) for way in (0, 100)]
    assert [round(kernel(X)[15]) for kernel in kernels] == [16, 116]


@pytest.mark.parametrize("include", ["<stdlib.h>", '"stdlib.h" /* abs */'])
@pytest.mark.parametrize("language", ["c", "c++"])
def test_no_macro_of_a_job_reaches_a_system_header(include, language):
    source = f"""#include {include}
    #include <math.h>
    #include <assert.h>
    void f(float *y, const float *x) {{ assert(0); y[0] = quot + y1 + rand + __LINE__; }}"""
    names = {"parameters": {"quot": [1]}, "sizes": {"y1": 10}, "defines": {"rand": 100, "NDEBUG": 1}}
    assert callable_kernel(own_kernel(source, language=language, **names))(X)[0] == 115


def test_a_macro_that_the_source_has_redefined_keeps_its_value_past_a_header():
    source = """#ifndef quot
    #define quot 7
    #endif
    #undef way
    #define way 50
    #include <stdlib.h>
    void f(float *y, const float *x) { for (int i = 0; i < 16; i++) y[i] = quot + way; }"""
    assert callable_kernel(own_kernel(source, parameters={"quot": [1], "way": [0]}))(X)[0] == 51


def test_text_that_only_cpp_allows_is_taken_as_cpp():
    assert (callable_kernel(own_kernel(f'extern "C" {TWICE}'))(X) == 2 * X).all()
    assert own_kernel(f'#ifdef __cplusplus\nextern "C"\n#endif\n{TWICE}').spec["language"] == "c"


PACK = "typedef float pack __attribute__((vector_size(16)));"
TAKEN_AS = {
    "vectors": f"{PACK} void f(pack *y, const pack *x) {{ for (int i = 0; i < 4; i++) y[i] = x[i] * 2; }}",
    "structs": """typedef struct { float a[16]; } all;
        void f(all *y, const float *x) { for (int i = 0; i < 16; i++) y->a[i] = 2 * x[i]; }""",
    "rows": """void f(float y[4][4], const float x[][4]) {
        for (int i = 0; i < 16; i++) y[i / 4][i % 4] = 2 * x[i / 4][i % 4]; }""",
    "bytes": "void f(void *y, const char *x) { for (int i = 0; i < 16; i++) ((float *)y)[i] = 2 * ((float *)x)[i]; }",
}
ONLY_CPP = {
    "references": """struct all { float a[16]; };
        void f(float (&y)[16], const all &x) { for (int i = 0; i < 16; i++) y[i] = 2 * x.a[i]; }""",
    "deduced": "template <class T> void f(T *y, const T *x) { for (int i = 0; i < 16; i++) y[i] = 2 * x[i]; }",
    "overloaded": f"{PACK} void f(pack *, pack *) {{}} void f(double *, double *) {{}} {TWICE}",
}


@pytest.mark.parametrize(
    ("language", "kind"), [*(("c", kind) for kind in TAKEN_AS), *(("c++", kind) for kind in TAKEN_AS | ONLY_CPP)]
)
def test_floats_reach_a_function_that_takes_them_in_another_shape(compiler, language, kind):
    assert (callable_kernel(own_kernel((TAKEN_AS | ONLY_CPP)[kind], language=language))(X) == 2 * X).all()


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize("second", ["const real *x", "unsigned *x", "double x[][4]", "float **x", "float x"])
def test_floats_are_not_taken_as_another_kind_of_number(compiler, language, second):
    source = f"typedef double real; {PACK} void f(pack *y, {second}) {{}}"
    assert default_build(own_kernel(source, language=language)).outcome is Outcome.COMPILE_ERROR


@pytest.mark.parametrize("standard", ["c++98", "c++11", "c++20"])
def test_cpp_builds_under_each_standard_and_for_arm(standard):
    need("aarch64-linux-gnu-gcc" if platform.machine() == "x86_64" else "gcc")
    assert (callable_kernel(own_kernel(TWICE, language="c++", flags=[f"-std={standard}"]))(X) == 2 * X).all()
    assert built(own_kernel(TWICE), made_up_target("neon")).binary.content.startswith(b"\x7fELF")


ADDRESSES = "void f(float *y, const float *x) { for (int i = 0; i < 16; i++) y[i] = x[i] + ((long)x | (long)y) % 128; }"


def test_a_call_gives_a_kernel_the_alignment_that_its_job_asks_for():
    torch = pytest.importorskip("torch")
    kernel, room = callable_kernel(own_kernel(ADDRESSES, alignment=128)), np.zeros(64, np.float32)
    start = -room.ctypes.data % 128 // 4 + 4
    (odd := room[start : start + 16])[:] = X
    assert (kernel(odd) == X).all() and (kernel(torch.from_numpy(odd)).numpy() == X).all()
    with pytest.raises(tunefarm.InputError, match="y is not aligned to 128 bytes"):
        kernel(X, out=odd)


@pytest.mark.parametrize(("alignment", "outcome"), [(128, Outcome.OK), (64, Outcome.WRONG_RESULT)])
def test_a_trial_gives_a_kernel_that_alignment_and_no_more(alignment, outcome):
    arguments = [array("y", "out", expected=X), array("x", data=X)]
    workload = own_kernel(ADDRESSES, arguments=arguments, alignment=alignment)
    assert CpuBench(workload, Timer()).measure(built(workload).binary).outcome is outcome


@pytest.mark.parametrize(("dtype", "kind"), [("float32", "float"), ("float64", "double"), ("int32", "int")])
@pytest.mark.parametrize(
    "statement", ["y[i] = 2 * x[i] + 1", "y[i] = x[i]", "y[i] *= 3", "y[i] = z[i]", "y[i - 1] = -x[i - 1]"]
)
def test_a_loop_that_overruns_is_caught_whatever_it_reads_there(dtype, kind, statement):
    source = f"void f({kind} *y, {kind} *z, {kind} *x) {{ for (int i = 0; i < 17; i++) {statement}; }}"
    arguments = [array(name, role, dtype=dtype) for name, role in (("y", "inout"), ("z", "inout"), ("x", "in"))]
    workload = own_kernel(source, arguments=arguments)
    assert CpuBench(workload, Timer()).measure(binary := built(workload).binary, binary).message == "it wrote outside y"


def test_a_define_that_overrides_the_job_earns_a_warning():
    source = f"#ifndef a\n#define a 1\n#endif\n// #define b 1\n#undef c\n#define c 1\n#define n 64\n{TWICE}"
    with pytest.warns(UserWarning) as caught:
        own_kernel(source, parameters=dict.fromkeys("abc", (2,)), sizes={"n": 32})
    assert [str(one.message).partition(" overrides")[0] for one in caught] == ["the source's own #define n"]


def test_an_alignment_that_every_array_has_changes_no_key_and_an_odd_one_is_refused():
    assert own_kernel(TWICE, alignment=8).digest == own_kernel(TWICE).digest != own_kernel(TWICE, alignment=32).digest
    with pytest.raises(tunefarm.InputError, match="alignment: give a power of two"):
        own_kernel(TWICE, alignment=48)


@pytest.mark.parametrize("value", [-np.inf, "-inf", "+Infinity", np.nan, 3.4028235e38])
def test_a_scalar_and_a_fill_may_be_any_float(value):
    source = "void f(float *y, float low) { for (int i = 0; i < 8; i++) y[i] = low; }"
    expected = np.full(16, float(value), np.float32)
    arguments = [
        array("y", "inout", fill=value, expected=expected),
        {"name": "low", "dtype": "float32", "value": value},
    ]
    workload = own_kernel(source, arguments=arguments)
    assert workload_from_spec(workload.to_spec()).digest == workload.digest
    binary = built(workload).binary
    assert CpuBench(workload, Timer()).measure(binary).outcome is Outcome.OK
    np.testing.assert_array_equal(loaded(workload, binary)(X.copy())[:8], expected[:8])


@pytest.mark.parametrize(("dtype", "value"), [("int32", "inf"), ("int32", np.nan), ("float32", 1e39), ("float16", 7e4)])
def test_a_scalar_that_does_not_fit_is_refused(dtype, value):
    with pytest.raises(tunefarm.InputError, match=f"does not fit {dtype}"):
        own_kernel(TWICE, arguments=[array("y", "out"), {"name": "x", "dtype": dtype, "value": value}])


@pytest.mark.parametrize(("dtype", "kind"), [("float32", "float"), ("int32", "int")])
def test_partial_sums_are_judged_by_their_total(dtype, kind):
    source = f"void f({kind} *y, const {kind} *x) {{ for (int i = way == 3; i < 16; i++) y[i % way] += x[i]; }}"

    def job(way, **more):
        arguments = [array("y", "out", dtype=dtype, fill=0, **more), array("x", dtype=dtype)]
        return own_kernel(source, arguments=arguments, parameters={"way": [way]})

    default, right, wrong = (built(job(way)).binary for way in (1, 4, 3))
    summed, each = (CpuBench(job(1, **more), Timer()) for more in ({"compare": "sum"}, {}))
    assert summed.measure(right, default).outcome is Outcome.OK
    assert "the sum of y is" in summed.measure(wrong, default).message
    assert each.measure(right, default).outcome is Outcome.WRONG_RESULT


@pytest.mark.parametrize(
    ("restrictions", "named"),
    [
        (["a < 50", "n % b == 0", "a * b > 2"], "meets 'n % b == 0', where n is 101;"),
        (["a > 60", "b > 3", "a + b != 9", "a < 40", "c > 1"], "meets 'a > 60' and 'a < 40' at once;"),
        (["a < b", "c > 0", "b < c", "c < a"], "meets 'a < b' and 'b < c' and 'c < a' at once;"),
        ([*(f"a != {value}" for value in range(2, 65))], "and the restrictions before them at once;"),
        (["a > 3", "n > 200"], "meets 'n > 200', where n is 101;"),
    ],
)
def test_a_space_with_no_legal_point_names_the_restrictions_at_fault(restrictions, named):
    parameters = dict.fromkeys("abcdefgh", range(2, 65))
    with pytest.raises(tunefarm.InputError, match=named.replace("*", r"\*")):
        own_kernel(TWICE, parameters=parameters, sizes={"n": 101}, restrictions=restrictions)


def test_an_older_agent_gets_no_workload_that_it_cannot_read():
    older = Device("one", "host", made_up_target(), 1, 1 << 30, takes_custom=True)
    known = [
        tunefarm.matmul(8, 8, 8, dtype="float16", out_dtype="float32", epilogue="scale=2,bias,gelu", constant="b"),
        tunefarm.attention(1, 2, 8, 16, keys=4, mask=True),
        tunefarm.layernorm(4, 8, eps=1e-3, residual=True),
        own_kernel(TWICE),
    ]
    newer = [
        tunefarm.matmul(8, 8, 8, dtype="bfloat16"),
        tunefarm.matmul(8, 8, 8, epilogue="silu"),
        tunefarm.matmul(8, 8, 128, weights="int8"),
        tunefarm.attention(1, 2, 8, 16, kv_heads=1),
        tunefarm.rmsnorm(4, 8),
        own_kernel(TWICE, alignment=64),
        own_kernel(TWICE, arguments=[array("y", "out", compare="sum"), array("x")]),
        own_kernel(TWICE, arguments=[array("y", "out"), array("x", fill=-np.inf)]),
    ]
    assert not any(map(older.refusal, known))
    assert all("upgrade tunefarm on its host" in older.refusal(one) for one in newer)
    assert not any(map(replace(older, takes_ranges=True).refusal, newer))
