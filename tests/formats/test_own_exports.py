"""Exports of users' kernels in other people's programs."""

import json
import subprocess

import numpy as np
import pytest

import tunefarm
from tests.support.own_kernels import array, exported, own_kernel
from tests.support.programs import need
from tunefarm.core.gpus import catalogued

FILL = "for (int i = 0; i < n; i++) y[i] = {};"
SOURCES = {
    "a template": ("c++", "f<float>", f"template <class T> void f(T *y) {{ {FILL.format('n')} }}"),
    "a function of libm's": (
        "c++",
        "f",
        f"""extern "C" double erf(double);
        extern "C" void f(float *y);
        void f(float *y) {{ {FILL.format("n * erf(9.0 + i)")} }}""",
    ),
    "a class and the standard library": (
        "c++",
        "own::f",
        f"""#define _USE_MATH_DEFINES
        #ifdef __cplusplus
        extern "C" {{
        #include <math.h>
        }}
        #endif
        struct table {{ int values[n]; int size() const {{ return n; }} }};
        #if n > 0 /* Always. */
        #include <vector>
        #endif
        inline int count() {{ static std::vector<table> all(1); return all[0].size() * sqrt(all.size()); }}
        namespace own {{ extern "C" void f(float *y) {{ {FILL.format("::count()")} }} }}""",
    ),
    "functions and data in C": (
        "c",
        "f",
        f"""#ifndef GUARD_H
        #define GUARD_H
        #include <stdlib.h>
        int count = n, unset;
        #define GETTER(name) int get_##name(void) {{ return abs(name); }}
        GETTER(count)
        #endif
        void f(float *y) {{ {FILL.format("get_count() + unset")} }}""",
    ),
}
TWO_SIZES = """#include <stdio.h>
#include "one/tunefarm_kernels.h"
#include "two/tunefarm_kernels.h"
#include "one/tunefarm_kernels.h"
int main(void) {{
    static float y[8], z[8];
    if ({}_call(y, 0) || {}_call(z, 0)) return 1;
    printf("%g %g %g %g", y[3], y[4], z[3], z[7]);
}}"""


def run(folder, command):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def at_two_sizes(folder, language, kernel, source, target=None, **more):
    def sized(size):
        arguments = [array("y", "out", ["n"])]
        return own_kernel(source, kernel, arguments, language=language, sizes={"n": size}, **more)

    return [exported(folder / name, sized(size), target) for name, size in (("one", 4), ("two", 8))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SOURCES)
def test_one_source_at_two_sizes_links_into_one_program(tmp_path, kind):
    (tmp_path / "main.c").write_text(TWO_SIZES.format(*at_two_sizes(tmp_path, *SOURCES[kind])))
    for files in ("./*/tunefarm_*.c*", "./*/*.so"):
        assert run(tmp_path, f"{need('gcc')} main.c {files} -lstdc++ -lm -o main && ./main") == "4 0 8 8"


@pytest.mark.parametrize(
    ("opening", "value"),
    [
        ("#include <stdlib.h>\ninline float labs(float x) { return x / 2; }", "labs(-1L * n)"),
        ("#ifndef M_PI\n#define M_PI 3.14\n#endif\n#include <math.h>", "n + (float)M_PI - 3.14159265f"),
        ('extern "C" { double erf(double); }', "n * erf(9.0 + i)"),
    ],
)
def test_a_source_that_a_namespace_would_change_refuses_to_link_twice(tmp_path, opening, value):
    source = f"{opening}\ntemplate <class T> void f(T *y) {{ {FILL.format(value)} }}"
    with pytest.warns(UserWarning, match="keeps its global names"):
        (tmp_path / "main.c").write_text(TWO_SIZES.format(*at_two_sizes(tmp_path, "c++", "f", source)))
    assert "tunefarm_link_only_one_source_of_f" in run(tmp_path, "! gcc main.c ./*/*.cpp -lm -o main 2>&1")
    assert run(tmp_path, "gcc main.c ./*/*.so -o main && ./main") == "4 0 8 8"


@pytest.mark.filterwarnings("error")
def test_cuda_at_two_sizes_links_into_one_program_with_a_kernel_for_each(tmp_path):
    source = """#include <cuda_fp16.h>
    __constant__ float by[2];
    inline __device__ float2 fmaxf(float2 a, float b) { return make_float2(fmaxf(a.x, b), fmaxf(a.y, b)); }
    extern "C" __global__ void other(float *y) { y[0] = n; }
    template <class T> __global__ void f(T *y) { y[threadIdx.x] = fmaxf(make_float2(by[0], 0), n).x; }"""
    at_two_sizes(tmp_path, "cuda", "f<float>", source, catalogued("t4"), launch={"grid": [1], "block": ["n"]})
    run(tmp_path, f"{need('nvcc')} -arch=sm_75 -shared -Xcompiler -fPIC ./*/tunefarm_*.cu -o both.so")
    assert run(tmp_path, "nm -C both.so | grep -c '_own::f<float>(float.)$'") == "2\n"


def test_headers_of_two_exports_ask_for_the_larger_workspace(tmp_path):
    symbol = exported(tmp_path, tunefarm.softmax(4, 8)).upper()
    header = (tmp_path / "tunefarm_kernels.h").read_text()
    size = json.loads((tmp_path / "manifest.json").read_text())["kernels"][0]["workspace_bytes"]
    (tmp_path / "larger.h").write_text(
        header.replace(f"BYTES {size}\n", "BYTES 9999\n").replace(f"< {size}\n", "< 9999\n")
    )
    for order in (("larger.h", "tunefarm_kernels.h"), ("tunefarm_kernels.h", "larger.h")):
        lines = [*(f'#include "{name}"' for name in order), f'_Static_assert({symbol}_WORKSPACE_BYTES == 9999, "");']
        (tmp_path / "main.c").write_text("\n".join(lines))
        run(tmp_path, "gcc -Werror -fsyntax-only main.c")


def test_any_names_and_scalars_give_a_header_and_an_example_that_work(tmp_path):
    names = ["new", "class", "linux", "EOF", "status", "i", "free", "workspace", "int32_t"]
    scalars = {
        "low": np.float32("-inf"),
        "none": np.float64("nan"),
        "top": np.uint64(2**64 - 1),
        "least": np.int64(-(2**63)),
    }
    source = f"""void f(float *y, {", ".join(f"float *x{place}" for place in range(len(names) - 1))},
                       float a, double b, unsigned long c, long d) {{
        y[0] = (a < -1e38) + (b != b) + (c + 1 == 0) + (d < 0 && d + 1 == -0x7fffffffffffffff) + (long)x7 % 256;
    }}"""
    arguments = [array(name, "in" if place else "out") for place, name in enumerate(names)]
    workload = own_kernel(
        source, "f", [*arguments, *({"name": n, "value": v} for n, v in scalars.items())], alignment=256
    )
    exported(tmp_path, workload)
    for compiler in ("gcc", f"{need('clang')}", "g++ -x c++ -fpermissive -w"):
        command = f"{compiler} -Wall -Werror example.c -x none ./*.so -o example && ./example"
        assert run(tmp_path, command) == "new[0] = 4\n"
    assert json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert tunefarm.load(tmp_path)[workload](*[np.ones(16, "f")] * 8)[0] == 4
