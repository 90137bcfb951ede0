"""Kernel Tuner's caches and T4 results, with the real package as the judge."""

import csv
import gzip
import json
import warnings
from pathlib import Path

import jsonschema
import kernel_tuner
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kernel_tuner import file_utils

import tunefarm
from tests.support.damage import damaged
from tunefarm.formats.recordings.reading import read_recording, read_recordings
from tunefarm.formats.recordings.writing import write_trials

SOURCE = 'extern "C" float work(float *x) { static_assert(size != 4, ""); return size + 0.5f; }'
LISTS = {"size": [1, 2, 4], "way": ["=1+1", "rows"]}
JOB = tunefarm.JobInfo(
    **dict.fromkeys(("job", "best", "trials", "seconds")),
    state="done",
    outcomes={},
    message="",
    workload="",
    spent_s=0,
    created_unix_s=0,
    target="some-cpu",
    kernel="work",
    sizes=(8,),
)
TRIALS = [
    tunefarm.TrialInfo(
        config={"size": size, "way": way},
        outcome="ok" if size < 4 else "compile_error",
        latency_us=1000 * size + 500 if size < 4 else None,
        samples_us=(1000 * size + 500,) if size < 4 else (),
        origin="measured",
        device="@host",
        message="-1+1\nerror" if size == 4 else "",
    )
    for size in LISTS["size"]
    for way in LISTS["way"]
]
ROWS = [(one.config, one.outcome, one.latency_us) for one in TRIALS]


def rows_of(path):
    return [(row.config, row.result.outcome, row.result.latency_us) for row in read_recording(path).rows]


def tune(cache, source=SOURCE, lists=LISTS, **options):
    with warnings.catch_warnings(action="ignore"):
        return kernel_tuner.tune_kernel(
            "work", source, 8, [np.zeros(8, "f")], lists, lang="C", cache=str(cache), quiet=True, **options
        )[0]


def written(folder, form):
    (path := folder / f"trials.{'csv' if form == 'csv' else 'json'}").write_text(write_trials(form, JOB, TRIALS))
    return path


@pytest.mark.parametrize("form", ["csv", "t4", "kernel-tuner"])
def test_what_is_written_is_read_back(tmp_path, form):
    assert rows_of(written(tmp_path, form)) == ROWS


def test_kernel_tuner_replays_our_cache_and_our_t4_fits_its_schema(tmp_path):
    results = tune(written(tmp_path, "kernel-tuner"), simulation_mode=True)
    assert sorted(one["time"] for one in results if "__error__" not in one) == [1.5, 1.5, 2.5, 2.5]
    schemas = Path(kernel_tuner.__file__).parent / "schema/T4/1.0.0"
    for name in ("results-schema.json", "metadata-schema.json"):
        jsonschema.validate(json.loads(written(tmp_path, "t4").read_text()), json.loads((schemas / name).read_text()))


def test_what_kernel_tuner_writes_is_read_whole_gzipped_or_interrupted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lists, cache = {"size": [1, 2]}, tmp_path / "cache.json"
    results = tune(cache, lists=lists)
    expected = [({"size": size}, "ok", 1000 * size + 500) for size in (1, 2)]
    assert rows_of(cache) == expected
    assert str(read_recording(cache).workload) == "recording work 8"
    (tmp_path / "t4.json").write_text(json.dumps(file_utils.get_t4_results(results, lists)))
    assert rows_of(tmp_path / "t4.json") == expected
    open_ended = cache.read_text().rstrip("} \n")
    for text, count in ((open_ended + "},", 2), (open_ended[:-9], 1), (cache.read_text().replace("\n", "\r\n"), 2)):
        (tmp_path / "other.json.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
        assert rows_of(tmp_path / "other.json.gz") == expected[:count]


def t4(name="time", value=60, unit="", runtimes=(), about=None, **more):
    measurements = [{"name": name, "value": value, "unit": unit}] if name else []
    result = {"configuration": {"a": 1}, "invalidity": "correct", "correctness": 1, "objectives": [name or "time"]}
    result |= {"times": {"runtimes": list(runtimes)}, "measurements": measurements, **more}
    return {"results": [result], **({"metadata": about} if about else {})}


def cache(entry, **more):
    return {"tune_params_keys": ["unit"], "cache": {"1": {"unit": 1, **entry}}, **more}


def saved(folder, document):
    (path := folder / "card.json").write_text(document if isinstance(document, str) else json.dumps(document, indent=1))
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "document",
    [
        t4("TotalDuration", 60, "Microseconds", [60]),
        t4("cost", 60e3, "nsec", [1]),
        t4("Time (µs)"),
        t4("time.", "60", "\u03bcs"),
        t4(value="6e-5 s"),
        t4(value=[50, 60, 900], unit="us"),
        t4(value=0.06),
        t4(value=0.06, unit="miliseconds", about={"timeunit": "seconds"}),
        t4(about={"TimeUnit": "Microseconds"}),
        t4(about={"units": {"time": "us", "power": "W"}, "hardware": {"clock": {"unit": "MHz"}}}),
        t4(about={"General": {"TimeUnit": "Microseconds"}}),
        t4(time_unit="us"),
        {**t4(), "timeunit": "us"},
        t4("", runtimes=[50, 60, 900], about={"timeunit": "microseconds"}),
        t4("", times={"runtimes": [60], "unit": "us"}),
        t4("", times={"runtimes_ns": [60e3]}),
        t4("", runtimes=["0.05 ms", {"value": 60, "unit": "us"}, "1 s"]),
        cache({"time": 0.06, "time_us": 1}),
        cache({"time": "0.06"}),
        cache({"time": 60}, timeunit="us"),
        cache({"time": 60}, metadata={"time_unit": "microseconds"}),
        cache({"time": 60, "time_unit": "us"}),
        cache({"time_us": 60}, objective="time_us"),
        cache({"times": [0.05, 0.06, 0.9]}),
    ],
)
def test_a_stated_unit_is_honoured(tmp_path, document):
    assert rows_of(saved(tmp_path, document))[0][1:] == ("ok", pytest.approx(60))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (t4(unit="cycles", runtimes=[1]), "result 1 has its time in 'cycles'"),
        (t4(about={"timeunit": "ticks"}), "in 'ticks', which is no unit of time"),
        (t4(unit="1/s"), "in '1/s'"),
        (t4("time_us", unit="ms"), "both in 'us' and in 'ms'"),
        (t4("energy", 3, "J"), "has no run time, only the objective 'energy'"),
        (t4("GFLOP/s", 3), "only the objective 'GFLOP/s'"),
        (t4("compile_time", 3, "us", [60]), "no unit for its runtimes, and has other times in 'us'"),
        (cache({"energy": 3}, objective="energy"), "the entry '1' has no run time, only the objective 'energy'"),
        (cache({"time": 60}, timeunit="cycles"), "in 'cycles'"),
    ],
)
def test_what_is_no_time_is_refused_by_name(tmp_path, document, message):
    with pytest.raises(tunefarm.InputError, match=message):
        rows_of(saved(tmp_path, document))


@pytest.mark.parametrize(
    ("document", "result"),
    [
        (t4("energy", 3, "J", [0.5]), ("ok", 500)),
        (cache({"energy": 3, "time": 0.5}, objective="energy"), ("ok", 500)),
        (cache({"energy": "CompilationFailedConfig"}, objective="energy"), ("compile_error", None)),
    ],
)
def test_another_objective_is_named_and_never_taken_for_a_time(tmp_path, document, result):
    with pytest.warns(UserWarning, match="tuned for 'energy', but only its run times are read"):
        assert rows_of(saved(tmp_path, document))[0][1:] == result


def test_a_cache_that_was_edited_by_hand_reads_the_same(tmp_path):
    text = """```json
    // Measured at night.
    {"kernel_name": " a//b ", "device_name": "RTX\u00a0A4000", /* "problem_size": 1, */ "problem_size": [100.0, "8"],
     "tune_params_keys": ["a",], "cache": {"1": {"a": 1, "time": "0.5"}, "2": {"a": "2", "time": 1},},}
    ```"""
    recording = read_recording(saved(tmp_path, text))
    assert (str(recording.workload), recording.device) == ("recording a//b 100x8", "RTX A4000")
    assert rows_of(tmp_path / "card.json") == [({"a": 1}, "ok", 500), ({"a": 2}, "ok", 1000)]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    cells = [cell for row in csv.reader(written(tmp_path, "csv").open()) for cell in row]
    assert "'=1+1" in cells and not any(cell.startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(
    ("content", "message"),
    [(lambda: gzip.compress(b" " * (200 << 20), 9), "holds more than"), (lambda: b"[" * 10**6, "too deeply nested")],
)
def test_a_bomb_is_refused(tmp_path, content, message):
    (tmp_path / "bomb.json").write_bytes(content())
    with pytest.raises(tunefarm.InputError, match=message):
        read_recordings(tmp_path / "bomb.json")


@pytest.mark.filterwarnings("ignore:.*rows repeat")
@pytest.mark.parametrize("form", ["csv", "t4", "kernel-tuner"])
@settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, form, data):
    path = written(tmp_path, form)
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    try:
        (recording,) = read_recordings(path)
    except tunefarm.InputError as error:
        assert "\n" not in str(error)
    else:
        assert recording.problem.choices and 0 < len(recording.rows) <= len(TRIALS)
