import csv
import subprocess
import sys

import pytest

import tunefarm
from benchmarks.gpu_counts import count_accesses
from tests.gpu.interpreted import space_on

WITHOUT_THE_FARM = """
import runpy, sys
sys.modules.update(dict.fromkeys(("ray", "xgboost", "grpc", "sqlalchemy", "google.protobuf", "typer")))
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def test_gpu_check_needs_only_numpy_and_writes_its_table_and_recordings(stand_in):
    options = ["--device", "1", "--shape", "2", "32", "64", "32", "--samples", "4", "--trials", "3", "--no-sanitizer"]
    subprocess.run([sys.executable, "-c", WITHOUT_THE_FARM, *options, "-o", stand_in / "out"], check=True, timeout=600)
    assert (stand_in / "out/table.md").read_text().count("| 2 32 64 32 |") == 3
    recordings = sorted((stand_in / "out").glob("*/Tesla_T4.csv"))
    assert len(recordings) == 3
    for recording in recordings:
        assert [row["status"] for row in csv.DictReader(recording.read_text().splitlines())] == ["ok"] * 3


@pytest.mark.parametrize("target", ["sm_70", "sm_75"])
@pytest.mark.parametrize("out_dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["bmk,bkn->bmn", "bkm,bnk->bmn"])
def test_the_default_for_bert_moves_memory_without_waste(target, out_dtype, layout):
    workload = tunefarm.einsum(layout, b=16, m=384, n=384, k=64, dtype="float16", out_dtype=out_dtype)
    space = space_on(target, workload)
    profile = count_accesses(workload, space.render(space.default()))
    assert set(profile.widths["load"]) == set(profile.widths["store"]) == {16}
    assert (profile.sector_use("load"), profile.sector_use("store"), profile.bank_conflicts) == (1, 1, 0)
