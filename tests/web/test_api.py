"""JSON over HTTP. `call` also checks every answer against the OpenAPI file."""

import contextlib
import dataclasses
import io
import json
import os
import re
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import tunefarm
from tests.support.api import SPEC, call, connect, resolved, send
from tests.support.commands import run
from tests.support.entries import store_entries
from tests.support.farms import TOKEN, Rig
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tunefarm.cli.workloads import read_line
from tunefarm.client.sharing import Sharing
from tunefarm.core import dispatch, reports
from tunefarm.formats.workload_words import read_remote_line
from tunefarm.wire.channel import StoreDownError
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.store.tables import imported_schedules, jobs
from tunefarm_tracker.web import inputs
from tunefarm_tracker.web.api import PREFIX, Api

ROOT = Path(__file__).parents[2]
WORDS = "matmul 48 80 40"
JOB = {"workload": WORDS, "target": "cpu", "trials": 1}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """One tracker for the tests that must leave it with no job."""
    folder = tmp_path_factory.mktemp("idle")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEFARM_HOME", str(folder / "home"))
        with contextlib.closing(Rig(folder / "farm.db", Listeners(http="127.0.0.1:0"))) as rig:
            yield rig


def command(rig, *words):
    return run(*words, "--tracker", rig.address, env=os.environ | {"TUNEFARM_TOKEN": TOKEN}).stdout


def everything(rig, path, size):
    pages = [call(rig, "GET", path, page_size=size).json]
    while token := pages[-1]["next_page_token"]:
        pages.append(call(rig, "GET", path, page_size=size, page_token=token).json)
    assert all(len(page["items"]) <= size for page in pages)
    return [one for page in pages for one in page["items"]]


def as_json(found):
    return json.loads(json.dumps(list(map(dataclasses.asdict, found))))


def unzipped(answer):
    archive = zipfile.ZipFile(io.BytesIO(answer.body))
    return {name: archive.read(name) for name in archive.namelist()}


def test_every_route_and_parameter_is_described_and_the_description_is_served(idle):
    assert call(idle, "GET", "/openapi.json").json == SPEC
    described = {}
    for path, methods in SPEC["paths"].items():
        for method, operation in methods.items():
            parameters = list(map(resolved, operation.get("parameters", [])))
            assert [one["name"] for one in parameters if one["in"] == "path"] == re.findall("{(.*?)}", path)
            fields = {one["name"]: one["schema"] for one in parameters if one["in"] == "query"}
            if body := operation.get("requestBody"):
                fields |= resolved(body["content"]["application/json"]["schema"])["properties"]
            kinds = {
                name: one["type"][0] if isinstance(one["type"], list) else one["type"] for name, one in fields.items()
            }
            described[method.upper(), path] = kinds, bool(body)
    assert described == {
        (method, path): ({name: TYPES[kind] for name, kind in one.fields.items()}, one.in_body)
        for path, methods in Api(None).operations.items()
        for method, one in methods.items()
    }
    for reference in re.findall(r'"\$ref": "(.*?)"', json.dumps(SPEC)):
        assert resolved({"$ref": reference})


def test_every_field_of_an_answer_is_described():
    schemas = SPEC["components"]["schemas"]
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
    kinds = reports.ScheduleInfo, reports.RangeInfo, reports.SizeTiming, reports.JobInfo, reports.DeviceInfo
    for kind in (*kinds, dispatch.TableRow):
        schema = schemas[kind.__name__.removesuffix("Info")]
        assert list(schema["properties"]) == schema["required"] == [one.name for one in dataclasses.fields(kind)]


@pytest.mark.parametrize(
    "words",
    [
        "MatMul 1..64 32 32 --constant b --epilogue bias,gelu --threads=2",
        "--dtype float16 bmm 2 8 8 8 --out-dtype float32\r\n",
        "matmul 1 8 100 --weights int8 --group -1",
        "einsum 'mk,kn->mn' m=8 n=8 k=8",
        "attention 1 4 8 16 --keys 8..32 --kv-heads 2 --mask --causal-lower-right --scale 0.5",
        "rmsnorm 4 8 --eps 1e-6 --residual",
        "recording gemm '4096 x 4096'",
    ],
)
def test_words_mean_what_they_do_on_the_command_line(words):
    assert read_remote_line(words).to_spec() == read_line(words).to_spec()


def test_words_never_make_the_tracker_open_a_file(idle, tmp_path):
    real = next(ROOT.glob("examples/**/*.toml"))
    names = [tmp_path / f"private{suffix}" for suffix in (".toml", ".json", ".ONNX", ".csv", ".csv.gz", ".txt", "")]
    for name in names:
        name.write_text("{}")
    watched, opened = {str(one) for one in (real, *names)}, []
    sys.addaudithook(
        lambda event, given: event == "open" and watched and str(given[0]) in watched and opened.append(given)
    )
    try:
        for words in (*map(str, watched), f"--from {names[-2]}", f"{WORDS} --token-file {names[-1]}", f"@{real}"):
            call(idle, "GET", "/query", 400, workload=words)
            call(idle, "GET", "/export", 400, workload=words)
            call(idle, "POST", "/jobs", 400, body={"workload": words})
        assert "only the command reads" in call(idle, "GET", "/query", 400, workload=real).json["error"]
        assert opened == []
        read_line(str(real))
        assert opened
    finally:
        watched.clear()


def test_a_job_is_followed_and_its_kernel_queried_and_exported_as_the_command_does(rig, tmp_path):
    assert "has ever joined" in call(rig, "GET", "/query", 404, workload=WORDS).json["error"]
    made = call(rig, "POST", "/jobs", 201, body=JOB | {"seed": 3, "priority": 5, "run_timeout": 90, "seconds": None})
    path = made.headers["Location"].removeprefix(PREFIX)
    waiting = call(rig, "GET", path, wait=0.01).json
    assert (waiting["state"], waiting["trials"], waiting["priority"]) == ("queued", 1, 5)
    budget = rig.tracker.jobs.running[waiting["job"]].spec.budget
    assert (budget.seed, budget.run_timeout_s) == (3, 90)
    rig.add_agent()
    done = until(lambda: (job := call(rig, "GET", path, wait=30).json)["state"] == "done" and job)
    assert [done] == as_json(rig.farm.jobs())
    hit = call(rig, "POST", "/jobs", 200, body={"workload": WORDS}).json
    assert (hit["job"], hit["best"]) == (None, done["best"])

    assert call(rig, "GET", "/query", workload=WORDS).body.decode() == command(rig, "query", *WORDS.split(), "--json")
    assert call(rig, "GET", "/query", workload="matmul 50 80 40").json["match"] == "nearest"
    assert "not tuned" in call(rig, "GET", "/query", 404, workload="matmul 50 80 40", exact="True").json["error"]
    (predicted,) = as_json([rig.farm.query(tunefarm.matmul(128, 768, 768), target="v100")])
    assert call(rig, "GET", "/query?workload=matmul+128+768+768&target=v100").json == predicted

    rig.farm.export(tunefarm.matmul(48, 80, 40), tmp_path / "own")
    files = unzipped(call(rig, "GET", "/export", workload=WORDS))
    assert files == {one.name: one.read_bytes() for one in (tmp_path / "own").iterdir()}
    assert all(call(rig, "GET", f"/export/{name}", workload=WORDS).body == data for name, data in files.items())
    assert "manifest.json" in call(rig, "GET", "/export/..", 404, workload=WORDS).json["error"]
    assert "allow_unverified" in call(rig, "GET", "/export", 404, workload="matmul 50 80 40").json["error"]
    guess = call(rig, "GET", "/export", workload="matmul 50 80 40", allow_unverified=1)
    assert "neither measured nor verified" in json.loads(guess.headers["Tunefarm-Warning"])


def test_a_size_in_a_tuned_range_matches_it_and_exports_all_of_it(rig, tmp_path):
    rig.add_agent().joined.wait(60)
    rig.farm.tune(tunefarm.softmax(range(1, 9), 16), trials=1)
    assert call(rig, "GET", "/query", workload="softmax 3 16").json["match"] == "range"
    call(rig, "GET", "/query", 404, workload="softmax 3 16", exact="")
    rig.farm.export(tunefarm.softmax(3, 16), tmp_path / "own")
    files = unzipped(answer := call(rig, "GET", "/export", workload="softmax 3 16"))
    assert files == {one.name: one.read_bytes() for one in (tmp_path / "own").iterdir()}
    zipfile.ZipFile(io.BytesIO(answer.body)).extractall(tmp_path / "out")
    assert np.allclose(tunefarm.load(tmp_path / "out")[tunefarm.softmax(7, 16)](np.ones((7, 16), "f")), 1 / 16)


def test_a_repeated_request_gives_its_job_and_never_that_of_another_submitter_or_workload(rig):
    ada, bo, body = rig.token("submitter", "ada"), rig.token("submitter", "bo"), JOB | {"request_id": "build-42 é"}

    def submit(token, **changes):
        return call(rig, "POST", "/jobs", 201, token, body | changes).json["job"]

    with ThreadPoolExecutor(4) as threads:
        (first,) = set(threads.map(submit, [ada] * 4))
    rig.restart()
    assert submit(ada, workload=f" {WORDS.upper()}") == first
    others = [submit(bo), submit(ada, workload="softmax 4 4"), submit(ada, trials=2), submit(ada, request_id="\ud800")]
    others += [submit(ada, request_id=None), submit(ada, request_id=None)]
    assert [job.job for job in rig.farm.jobs()] == [*reversed(others), first]


def test_a_job_is_cancelled_only_by_its_submitter_and_a_full_queue_is_a_conflict(rig, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_UNFINISHED", 1)
    ada = rig.token("submitter", "ada")
    path = f"/jobs/{call(rig, 'POST', '/jobs', 201, ada, JOB).json['job']}"
    assert "unfinished jobs" in call(rig, "POST", "/jobs", 409, ada, JOB).json["error"]
    assert "submitted by ada" in call(rig, "POST", f"{path}/cancel", 403, rig.token("submitter", "bo")).json["error"]
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(call, rig, "GET", path, wait=60)
        assert [call(rig, "POST", f"{path}/cancel", 200, ada).json["state"] for _ in range(2)] == ["cancelled"] * 2
        assert waiting.result().json["state"] == "cancelled"
    for job in ("none", "%00", "%ff", "x" * 5000):
        call(rig, "GET", f"/jobs/{job}", 404)
        call(rig, "POST", f"/jobs/{job}/cancel", 404)


def test_a_browsers_cookie_opens_no_route_of_the_api(rig):
    job = rig.farm.submit(tunefarm.matmul(8, 8, 8), target="cpu")
    signed_in = send(rig, "POST", "/login", None, f"token={TOKEN}")
    cookie = {"Cookie": signed_in.headers["Set-Cookie"].partition(";")[0]}
    assert send(rig, "GET", "/jobs", None, headers=cookie).status == 200
    for path, methods in SPEC["paths"].items():
        for method in map(str.upper, methods):
            body = JOB if (method, path) == ("POST", "/jobs") else None
            refused = call(rig, method, path.format(job=job.id, file="x"), 401, None, body, cookie)
            assert refused.headers["WWW-Authenticate"] == "Bearer"
    assert [one.state for one in rig.farm.jobs()] == ["queued"]
    asked = send(rig, "OPTIONS", f"{PREFIX}/jobs", None, headers={"Origin": "http://127.0.0.1:1"})
    assert "Access-Control-Allow-Origin" not in asked.headers


def test_lists_come_in_pages_and_the_caches_export_is_the_commands_file(rig, monkeypatch):
    assert call(rig, "GET", "/cache/export").body == b""
    assert call(rig, "GET", "/jobs").json == {"items": [], "next_page_token": None}
    for number in range(4):
        rig.add_puppet(f"gerät & {number}")
        rig.farm.submit(tunefarm.matmul(8, 8, 8 + number), target="v100")
    rig.write(store_entries, [tunefarm.matmul(rows, 8, 8) for rows in range(2, 232)], made_up_target())
    assert everything(rig, "/devices", 3) == as_json(rig.farm.devices())
    assert [one["job"] for one in everything(rig, "/jobs", 2)] == [one.job for one in rig.farm.jobs()]
    assert sorted(everything(rig, "/cache", 100), key=lambda one: one["workload"]) == as_json(rig.farm.cache())
    assert len(call(rig, "GET", "/cache", page_size=10**12).json["items"]) == 200

    def fail(*_):
        raise StoreDownError(f"{StoreDownError.PREFIX}is away")

    with monkeypatch.context() as patch:
        patch.setattr(imported_schedules, "export", fail)
        assert call(rig, "GET", "/cache/export", 503).headers["Retry-After"]
    with contextlib.closing(connect(rig)) as impatient:
        impatient.request("GET", f"{PREFIX}/cache/export", headers={"Authorization": f"Bearer {TOKEN}"})
    with Sharing(rig.address, TOKEN) as sharing:
        lines = sharing.export_lines()
    assert len(lines) == 230
    assert call(rig, "GET", "/cache/export").body.decode() == "".join(f"{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("path", "parameters", "advice"),
    [
        ("/query", {}, "no workload given"),
        ("/query", {"workload": "matmull 8 8 8"}, "did you mean matmul"),
        ("/query", {"workload": "matmul -1 8 8"}, "1 or more"),
        ("/query", {"workload": f"{WORDS} --dtpye float16"}, "did you mean --dtype"),
        ("/query", {"workload": f"{WORDS} --help"}, "no such option"),
        ("/query", {"workload": f"{WORDS} --threads"}, "requires an argument"),
        ("/query", {"workload": f"{WORDS} --threads many"}, "--threads"),
        ("/query", {"workload": f"{WORDS} --threads 0"}, "1 or more"),
        ("/query", {"workload": f"{WORDS} --dim batch=1"}, "takes no --dim"),
        ("/query", {"workload": "einsum 'mk,kn"}, "quote it"),
        ("/query", {"workload": "x" * 5000}, "1,024 characters"),
        ("/query", {"workload": [WORDS, WORDS]}, "given twice"),
        ("/query", {"workload": WORDS, "taget": "cpu"}, "did you mean target"),
        ("/query", {"workload": WORDS, "target": "\0"}, "plain text"),
        ("/query", {"workload": WORDS, "target": "abacus"}, "unknown target"),
        ("/query", {"workload": WORDS, "exact": "perhaps"}, "true or false"),
        ("/jobs", {"page_size": -1}, "give 1 to 200"),
        ("/jobs", {"page_size": 1.5}, "whole number"),
        ("/jobs", {"page_size": 10**25}, "18 digits"),
        ("/jobs", {"page_token": "x"}, "page token"),
        ("/jobs/none", {"wait": "nan"}, "a number"),
        ("/jobs/none", {"wait": 61}, "0 to 60"),
        ("/cache/export", {"page_size": 1}, "takes none"),
    ],
)
def test_a_bad_parameter_is_named_with_the_next_step(idle, path, parameters, advice):
    assert advice in call(idle, "GET", path, 400, **parameters).json["error"]


def test_a_bad_body_makes_no_job(idle):
    for body in (b"", b"workload=matmul", b"[]", b"\xff\xfe\xfd", b"[" * 60_000, b'{"seed": %s}' % (b"9" * 5000)):
        assert "not a JSON object" in call(idle, "POST", "/jobs", 400, body=body).json["error"]
    assert "did you mean trials" in call(idle, "POST", "/jobs", 400, body=JOB | {"trails": 1}).json["error"]
    assert "in the body" in call(idle, "POST", "/jobs", 400, body=JOB, trials=2).json["error"]
    never = [[], {"a": 1}, "x" * 5000, 10**400, float("nan"), float("inf")]
    wrong = {str: [1, True], int: [1.5, True, "1", 2**63], float: [0, -1, True, "1", 1e10], bool: [1, "true"]}
    also = {"workload": ["\ud800", "\0", None], "target": ["\ud800", "\0"], "trials": [0, 10**10], "priority": [101]}
    for name, kind in Api(None).operations["/jobs"]["POST"].fields.items():
        for value in (*never, *wrong[kind], *also.get(name, ())):
            call(idle, "POST", "/jobs", 400, body=JOB | {name: value})
    assert idle.farm.jobs() == []


def test_a_body_from_another_systems_editor_is_read(rig):
    text = json.dumps(JOB | {"trials": 1.0, "request_id": "once"}, indent=1).replace("\n", "\r\n")
    bodies = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    assert len({call(rig, "POST", "/jobs", 201, body=body).json["job"] for body in bodies}) == 1


@pytest.mark.parametrize("path", [f"{PREFIX}/jobs", "/login"])
def test_a_body_that_is_too_large_or_never_ends_is_refused_without_waiting_for_it(idle, monkeypatch, path):
    assert send(idle, "POST", path, headers={"Content-Length": 10**12}).status == 413
    unended = b"%x\r\n%s" % (inputs.MAX_BODY_BYTES + 1, b" " * (inputs.MAX_BODY_BYTES + 1))
    assert send(idle, "POST", path, body=unended, headers={"Transfer-Encoding": "chunked"}).status == 413
    monkeypatch.setattr(inputs, "BODY_S", 0.05)
    assert send(idle, "POST", path, body=b"{", headers={"Content-Length": 10}).status == 408


def test_an_unknown_route_a_wrong_method_and_a_bug_are_json_too(idle, monkeypatch):
    for path in ("/api", "/api/v2/query", f"{PREFIX}/none"):
        assert (answer := send(idle, "GET", path)).status == 404 and "openapi.json" in answer.json["error"]
    wrong = send(idle, "DELETE", f"{PREFIX}/jobs")
    assert (wrong.status, set(wrong.headers["Allow"].split(", "))) == (405, {"GET", "HEAD", "POST"})
    assert "DELETE" in wrong.json["error"] and send(idle, "HEAD", f"{PREFIX}/jobs").status == 200
    monkeypatch.setattr(jobs, "page", lambda *_: {}["a secret"])
    assert call(idle, "GET", "/jobs", 500).json == {"error": "the tracker failed (KeyError); see its log"}
