"""Runs every command and program of the manual, as it is written. Small models stand in for published ones."""

import functools
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tunefarm
from tests.docs.pages import PAGES, ROOT, Page, blocks
from tests.docs.stand_ins import save_checkpoint, save_onnx, save_tokenizer
from tests.gpu.conftest import stand_in, stand_in_libraries  # noqa: F401
from tests.pytorch.conftest import compiled, default_kernels  # noqa: F401
from tests.support.checkpoints import weight_of
from tests.support.commands import free_port
from tests.support.farms import TOKEN
from tests.support.jobs import t1_job
from tests.support.models import one_thread, small, small_decoder  # noqa: F401
from tests.support.onnx_models import assert_same_results
from tests.support.programs import need
from tunefarm_agent.devices import find_cpu

FOLLOWED = set()
GPU_AGENT = "tunefarm agent --device cuda:0 --allow-custom-kernels"


def follows(*names):
    """The test fails if it ends with a block of its page left out. One that skips, for want of a program, does not."""
    FOLLOWED.update(names)

    def decorate(test):
        @functools.wraps(test)
        def whole(page, **fixtures):
            test(page, **fixtures)
            assert not page.left, "these blocks were not run"

        return pytest.mark.parametrize("page", names, indirect=True)(whole)

    return decorate


@pytest.fixture
def page(request, tmp_path, monkeypatch):
    """The test runs in a folder that has the examples, as a clone does."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    return Page(request.param)


@pytest.fixture
def tracker(rig, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TRACKER", rig.address)
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    return rig


@pytest.fixture
def farm(tracker):
    tracker.add_agent(device=find_cpu().taking_custom()).joined.wait(60)
    return tracker.farm


def statuses():
    return {use.status for report in tunefarm.backend_reports() for use in report.kernels}


@follows("README.md")
def test_the_readme_needs_no_farm_but_the_embedded_one(page):
    assert "bmm 16 384 384 64" in page.run_shell()
    page.run_python()


@follows("tuning.md")
def test_tuning_and_its_list_of_workloads(page, farm):
    Path("list.txt").write_text(*page.take("text"))
    save_onnx("models/bert.onnx")
    page.run_shell(after="tunefarm query --from list.txt --json > answers.json")
    assert [one["match"] for one in json.loads(Path("answers.json").read_text())["items"]][:2] == ["exact", "predicted"]


@follows("ranges.md")
def test_a_range_serves_each_of_its_sizes(page, farm):
    page.replace({"1..4096": "1..180", "4097": "181", "177, 4096": "177, 180", "768": "48"})
    assert "range" in page.run_shell()
    assert (page.run_python()["c"] == 49).all()


@follows("sharing.md")
def test_schedules_are_exported_and_imported(page, farm):
    farm.tune(tunefarm.matmul(8, 8, 8), trials=1)
    assert "verified" in page.run_shell()


@follows("fleet.md")
def test_a_fleet_starts_with_tls_takes_an_agent_and_a_user_and_is_backed_up(page):
    page.replace(
        {
            "0.0.0.0:7470": f"127.0.0.1:{free_port()}",
            "4f1c...": "$(join_word 1)",
            "tls://tracker-host:7470/sha256:9b0e...": "$(join_word 5)",
            "export TUNEFARM_TOKEN=... TUNEFARM_TRACKER=tls://...": (
                "export TUNEFARM_TOKEN=$(printed) TUNEFARM_TRACKER=$(join_word 5)"
            ),
            "bmm 16 384 384 64": "bmm 2 32 32 32 --trials 2",
            "tunefarm restore": "TUNEFARM_HOME=empty tunefarm restore",
        }
    )
    assert page.run_shell().count("1 jobs, 2 trials and 1 cache entries") == 2


@follows("standby.md")
def test_a_second_tracker_stands_by(page, postgres, monkeypatch):
    url, first, second = postgres.new_database(), f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    start = "tunefarm tracker --standby --listen {} --tls"
    client = "TUNEFARM_HOME=client TUNEFARM_DB="
    addresses = ",".join(f"tls://{one}/$(join_word 5 | cut -d / -f 4)" for one in (first, second))
    page.replace(
        {
            "postgresql://farm@db-host/farm": url,
            start.format("0.0.0.0:7470"): f"{start.format(first)}; {start.format(second)}",
            "tls://host-a:7470/sha256:9b0e...,tls://host-b:7470/sha256:41d7...": addresses,
            "tunefarm doctor": f'TUNEFARM_TOKEN=$(cat "$TUNEFARM_HOME/token") {client} tunefarm doctor',
            "postgresql://farm@db-a:5432,db-b:5432/farm": url.replace("@", f"@127.0.0.1:{free_port()},"),
        }
    )
    printed = page.run_shell(after="tunefarm backup farm.db")
    assert re.search("stands by|standing by", printed) and "0 jobs" in printed


@follows("http.md")
def test_curl_queries_tunes_and_exports(page):
    need("curl"), need("jq")
    http, listen = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    page.replace(
        {
            "tracker --http 127.0.0.1:7471": f"tracker --http {http} --listen {listen}; tunefarm agent",
            "127.0.0.1:7471": http,
            "TOKEN=...": "TOKEN=$(printed)",
        }
    )
    page.run_shell()
    assert "manifest.json" in zipfile.ZipFile("kernel.zip").namelist()
    assert len(Path("schedules.jsonl").read_text().splitlines()) == 1


@follows("monitoring.md")
def test_the_dashboard_gives_a_link_and_grpcurl_lists_the_devices(page):
    need("grpcurl")
    page.replace({"tracker-host:7470": (listen := f"127.0.0.1:{free_port()}")})
    before = f"""
        tunefarm tracker --tls --listen {listen} --http 127.0.0.1:{free_port()}
        tunefarm agent --name first-host
        cd "$TUNEFARM_HOME"
        TUNEFARM_TOKEN=$(cat token)"""
    assert "first-host" in page.run_shell(before)


@follows("onnx.md")
def test_a_tuned_model_runs_in_onnx_runtime(page, farm):
    threads = min(2, len(find_cpu().cores))
    page.replace({"1..512 --threads 2": f"1..6 --threads {threads}", "threads = 2": f"threads = {threads}"})
    page.replace({"tune bert.onnx": "tune bert.onnx --trials 2", "-o out": "-o out --no-compare"})
    model = save_onnx("bert.onnx")
    page.run_shell()
    assert page.run_python()["session"].run(None, {"x": np.ones((3, 5, 64), np.float32)})[0].shape == (3, 5, 64)
    assert_same_results(model, Path("out"), [{"batch_size": 3, "sequence_length": 5}])


CAPTURING = """
import sys, torch
from tests.gpu.calls.check_backend import KernelProvider, compiled, kernel_for, new_layer

KernelProvider.kernels = lambda _, wanted, device: {one: kernel_for(one) for one in wanted}
model, x, checkpoint = new_layer(), torch.randn(32, 64).half(), new_layer().state_dict()
fast = compiled(model)
exec(sys.argv[1])
torch.testing.assert_close(y, model(x), atol=0.01, rtol=0.01)
"""


@follows("models.md")
def test_an_encoder_is_compiled_and_a_layer_captured_in_a_cuda_graph(page, compiled, request):  # noqa: F811
    small("bert")[0].model.save_pretrained(folder := "sentence-transformers/all-MiniLM-L6-v2")
    save_tokenizer(folder)
    ran = page.run_python(1)
    torch.testing.assert_close(ran["states"], ran["model"](**ran["inputs"]).last_hidden_state, atol=1e-4, rtol=1e-4)
    assert statuses() and "miss" not in statuses()
    request.getfixturevalue("stand_in")
    subprocess.run([sys.executable, "-c", CAPTURING, *page.take("python")], check=True, timeout=400)


@follows("decoders.md")
def test_a_decoder_generates_and_its_kernels_are_tuned_alone(page, compiled, tracker, request):  # noqa: F811
    small_decoder(layers=1).save_pretrained(folder := "HuggingFaceTB/SmolLM2-135M-Instruct")
    save_tokenizer(folder)
    page.replace({"max_new_tokens=20": "max_new_tokens=3", "32, 1, 128": "16, 1, 16", "4097": "9"})
    page.replace({"1..16 4096 4096": "1..2 32 128"})
    assert page.run_python(1)["tokens"].shape == (1, 9)
    assert statuses() and "miss" not in statuses()
    tracker.add_agent().joined.wait(60)
    q, cache = np.ones((1, 16, 1, 16), np.float32), np.full((1, 8, 8, 16), 3, np.float32)
    ran = page.run_python(q=q, k_cache=cache, v_cache=cache, length=5)
    np.testing.assert_allclose(ran["out"], 3, rtol=1e-6)
    request.getfixturevalue("stand_in")
    page.replace({"--target v100": "--target v100 --trials 1"})
    assert "--weights int4" in page.run_shell(GPU_AGENT)


@follows("quantization.md")
def test_a_checkpoint_generates_and_one_of_its_layers_is_tuned_alone(page, compiled, farm):  # noqa: F811
    save_checkpoint(Path("Qwen2.5-0.5B-Instruct-GPTQ-Int4"))
    page.replace({"max_new_tokens=20": "max_new_tokens=1"})
    ran = page.run_python()
    assert ran["tokens"].shape == (1, 7) and statuses() and "miss" not in statuses()
    np.testing.assert_allclose(ran["y"][0], weight_of(ran["layer"]).sum(0), atol=0.01)


@follows("gpus.md")
def test_an_agent_registers_its_gpus_and_one_is_tuned_on(page, tracker, stand_in):  # noqa: F811
    page.replace({"HOST:PORT": tracker.address, "bmm 16 384 384 64": "bmm 2 32 32 32 --trials 1"})
    page.run_shell()
    assert [(one.verified, "v100" in one.target) for one in tracker.farm.cache()] == [(True, True)]


@follows("gpu-hosts.md")
def test_a_gpu_is_checked_and_its_report_imported(page, tracker, stand_in):  # noqa: F811
    page.replace({"tunefarm gpu-check": "tunefarm gpu-check --samples 1 --trials 1 --time 'matmul 16 16 16'"})
    page.run_shell()
    assert json.loads(Path("gpu-check.json").read_text())["faults"] == 0


@follows("kernel-tuner.md")
def test_a_t1_file_is_tuned_on_a_gpu(page, tracker, stand_in):  # noqa: F811
    t1_job(Path.cwd()).rename("convolution.json")
    page.run_shell(GPU_AGENT)
    assert [one.verified for one in tracker.farm.cache()] == [True]


@follows("architecture.md")
def test_the_excerpts_are_in_the_source(page):
    source = "".join(path.read_text() for path in ROOT.glob("farm/**/*.py"))
    for line in "".join(page.take("python")).splitlines():
        assert line.strip().removesuffix(")") in source


@follows(*(name for name in PAGES if name not in FOLLOWED and blocks(name)))
def test_any_other_page_needs_only_a_farm(page, farm):
    page.run_shell()
    page.run_python()
