"""Seeded random modules do just what they do in eager PyTorch, over several calls with changes between.

`TUNEFARM_TEST_SEEDS=2000` hunts for longer.
"""

import functools
import os

import pytest
import torch

import tunefarm
from tests.support.random_modules import differences, random_case

GROUPS, SEEDS = 4, int(os.environ.get("TUNEFARM_TEST_SEEDS", "80"))
NARROW_TYPES = (torch.float16, torch.bfloat16)


@pytest.mark.parametrize(("group", "dynamic"), [*((group, None) for group in range(GROUPS)), (0, True)])
def test_random_modules_agree_with_eager(compiled, group, dynamic):
    on_kernels, seeds, compiled = 0, range(group, SEEDS, GROUPS), functools.partial(compiled, dynamic=dynamic)
    for seed in seeds:
        torch.compiler.reset()
        tunefarm.refresh()
        case = random_case(seed, NARROW_TYPES)
        assert not differences(case, compiled), f"seed {seed}\n{case.source}\n{case}"
        on_kernels += any(report.kernel_flops for report in tunefarm.backend_reports())
    assert on_kernels >= len(seeds) / 2
