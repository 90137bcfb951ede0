"""Job files for tests."""

import json
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
SCALE_C = """
#include "factor.h"
void scale(float *x, int n) {
    for (int i = 0; i < n - (way == 3); i += step)
        for (int j = i; j < i + step; j++) x[j] *= FACTOR;
}
"""
SCALE_TOML = """\
kernel = "scale"
source = "scale.c"
restrictions = ["n % step == 0"]

[sizes]
n = 64

[parameters]
step = [1, 2, 3]
way = [0]

[[arguments]]
name = "x"
dtype = "float32"
shape = ["n"]
role = "inout"

[[arguments]]
name = "n"
dtype = "int32"
value = "n"
"""


def scale_job(folder, *changes):
    """Each pair of changes is some text of the job and what takes its place."""
    text = SCALE_TOML
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    (folder / "factor.h").write_text("#pragma once\n#define FACTOR 2.0f\n")
    (folder / "scale.c").write_text(SCALE_C)
    np.save(folder / "x.npy", np.arange(64.0))
    np.save(folder / "y.npy", 2 * np.arange(64.0))
    (folder / "job.toml").write_text(text)
    return folder / "job.toml"


FILTER_CU = """
#include <stdio.h>
#include <stdint.h>
#include <math.h>
#ifndef kernel_tuner
#error "Kernel Tuner defines this"
#endif
__constant__ float d_filter[33 * 33];
__global__ void filter_kernel(float *output, float *input, float *unused) {
    const int32_t y = blockIdx.y * block_size_y + threadIdx.y;
    static_assert(grid_size_x * block_size_x * tile_size_x >= 40 && block_size_z == 1, "the grid covers the image");
    for (int t = 0; t < tile_size_x; t++) {
        const int x = (blockIdx.x * tile_size_x + t) * block_size_x + threadIdx.x;
        float sum = 0.0f;
        #pragma unroll loop_unroll_factor_w
        for (int w = 0; w < filter_width; w++)
            if (x < 40 && y < 8) sum += input[y * (39 + filter_width) + x + w] * d_filter[w];
        if (x < 40 && y < 8) output[y * 40 + x] = sum;
    }
}
"""


def t1_job(folder):
    def parameter(name, values, default):
        return {"Name": name, "Type": "int", "Values": values, "Default": default}

    def vector(name, size, access, **more):
        return {
            "Name": name,
            "Type": "float",
            "MemoryType": "Vector",
            "AccessType": access,
            "FillType": "Random",
            "Size": size,
            **more,
        }

    parameters = [
        parameter("block_size_x", "[16 * i for i in range(1, 3)]", 32),
        parameter("block_size_y", "[1, 2, 4]", 2),
        parameter("tile_size_x", "list(range(1, 3))", 1),
        parameter("loop_unroll_factor_w", "[0, 3]", 0),
        parameter("filter_width", "[3]", 3),
    ]
    kernel = {
        "Language": "CUDA",
        "CompilerOptions": ["-std=c++11"],
        "KernelName": "filter_kernel",
        "KernelFile": "filter.cu",
        "GlobalSizeType": "CUDA",
        "LocalSize": {"X": "block_size_x", "Y": "block_size_y", "Z": "1"},
        "GlobalSize": {"X": "262144 // block_size_x", "Y": "1", "Z": "1"},
        "GridDivX": ["block_size_x", "tile_size_x"],
        "ProblemSize": [40, 8],
        "Stream": None,
        "Arguments": [
            vector(
                "output", "ProblemSize[0]*ProblemSize[1]", "WriteOnly", FillType="Constant", FillValue=0.0, Output=1
            ),
            vector("input", "(ProblemSize[0]+max(filter_width)-1) * ProblemSize[1]", "ReadOnly"),
            vector("d_filter", "max(filter_width)", "ReadOnly", MemType="Constant"),
        ],
    }
    conditions = [{"Expression": "block_size_x*block_size_y>=32", "Parameters": ["block_size_x", "block_size_y"]}]
    space = {"TuningParameters": parameters, "Conditions": conditions}
    (folder / "filter.cu").write_text(FILTER_CU)
    (folder / "t1.json").write_text(json.dumps({"ConfigurationSpace": space, "KernelSpecification": kernel}, indent=1))
    return folder / "t1.json"
