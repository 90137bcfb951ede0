"""A GPU's pages, after jobs through the agent's real driver code on a stand-in V100. Times are made up."""

import json
import os
import zipfile

import tunefarm
from tests.gpu.conftest import stand_in, stand_in_libraries  # noqa: F401
from tests.support.commands import running
from tests.support.farms import TOKEN
from tests.web.browsing import check_narrow, figure, rows, sign_in, text_at
from tunefarm.core.gpus import catalogued


def test_a_gpus_entry_shows_its_weights_timing_occupancy_and_roof(stand_in, rig, page):  # noqa: F811
    workload, target = tunefarm.matmul(1, 32, 64, dtype="float16", weights="int4", group=32), catalogued("v100").name
    environment = {**os.environ, "TUNEFARM_TOKEN": TOKEN, "CUDA_STAND_IN_GPUS": "v100"}
    with running("agent", "--tracker", rig.address, env=environment):
        job = rig.farm.submit(workload, target="v100", trials=1, run_timeout=60).wait().job
        sign_in(page, rig)
        assert target in rows(page)[0] and "idle" in rows(page)[0]
    text_at(page, rig, f"/jobs/{job}")
    assert (
        "final round, L2 flushed" in (best := figure(page, "Best time")) and page.locator("circle.final").count() == 1
    )
    text_at(page, rig, "/cache?q=v100+int4")
    text = text_at(page, rig, page.get_attribute("tbody th a", "href"))
    assert figure(page, "Best time") == best and "registers per thread" in text and "occupancy" in text
    assert "int4 weights, packed once, with a scale and a zero for each 32 steps" in text
    assert f"{workload.arguments[1].size_bytes / (32 * 64 * 2):.0%} of their size in float16" in text
    assert page.locator("circle.kernel").count() == 1 and "__global__" in page.text_content("pre.source")
    check_narrow(page)
    with page.expect_download() as download:
        page.click("text=Download source")
    assert download.value.suggested_filename == f"matmul-1-32-64-dtype-float16-weights-int4-group-32-{target}.zip"
    archive = zipfile.ZipFile(download.value.path())
    assert any(name.endswith(".cubin") for name in archive.namelist())
    assert target in json.dumps(json.loads(archive.read("manifest.json")))
    assert "float16 arithmetic, L2 flushed" in text_at(page, rig, "/roofline") and len(rows(page)) == 1
