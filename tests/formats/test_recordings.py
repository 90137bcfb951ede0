import gzip

import pytest

from tunefarm import InputError
from tunefarm.formats import recordings
from tunefarm.formats.recordings import read_recording, read_recordings

CLEAN = (
    "block,way,ratio,status,time_ms,note\n32,rows,0.5,ok,1.25,a\n"
    "64,rows,0.5,compile_failed,,b\n1024,cols,1.5,ok,1200.5,c\n"
)


def save(tmp_path, content, name="V100.csv"):
    (tmp_path / "gemm").mkdir(exist_ok=True)
    (path := tmp_path / "gemm" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_the_folder_names_the_kernel_and_the_file_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path, CLEAN).parent)
    recording = read_recording(type(tmp_path)("V100.csv"))
    assert (str(recording.workload), recording.device) == ("recording gemm", "V100")
    assert [(row.number, row.config, row.result.outcome, row.result.latency_us) for row in recording.rows] == [
        (0, {"block": 32, "way": "rows", "ratio": 0.5}, "ok", 1250),
        (1, {"block": 64, "way": "rows", "ratio": 0.5}, "compile_error", None),
        (2, {"block": 1024, "way": "cols", "ratio": 1.5}, "ok", 1_200_500),
    ]
    target = recording.problem.target
    assert (target.answers_to("recording:v100"), target.answers_to("v100")) == (True, False)


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace("1200.5", '"1,200.5"').replace("32,", "32.0,"),
        "Results, March\n\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
        CLEAN.replace("status,time_ms", "Status,Time (ms)").replace("ok", "OK").replace(",", " , "),
        "".join(f"{number - 1 if number else ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("compile_failed,", "compile_failed,10000"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert read_recording(save(tmp_path, saved)) == read_recording(save(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.25", "0"), "line 2: the status is ok, but time_ms is '0'"),
        (CLEAN.replace("1.25", "nan"), "line 2: the status is ok, but time_ms is 'nan'"),
        (CLEAN.replace("1.25", "-1"), "line 2"),
        (CLEAN.replace("1.25", "1,25"), "line 2: it has 7 cells under 6 headings"),
        (CLEAN.replace("1.25", '"1,250"').replace("1200.5", "7"), "line 2: '1,250' may have a decimal comma"),
        (CLEAN.replace("ok,1200", "success,1200"), "line 4: the status is 'success', but there is a time"),
        (CLEAN.replace("64,rows", "64,"), "line 3: way is empty"),
        (CLEAN.replace("compile_failed", ""), "line 3: the status is empty"),
        (CLEAN.replace("time_ms", "time_us"), "line 1: it has a column time_us; did you mean time_ms"),
        (CLEAN.replace("time_ms", "runs"), "no header line with the columns status and time_ms"),
        (CLEAN.replace("way", "block"), "two columns named 'block'"),
        ("status,time_ms\nok,1\n", "no column before status"),
        (CLEAN.splitlines()[0], "a header and no rows"),
        (CLEAN.replace("64,", "#DIV/0!,"), "line 3: block is '#DIV/0!', among numbers"),
        ("a;status;time_ms\n1;ok;980\n2;ok;1.250\n", "line 3: '1.250' may have a decimal point"),
        ("", "no header line"),
        (b"\0\1\2", "not a text file"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:30], "cut-off gzip"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"V100\.csv.*{message}"):
        read_recording(save(tmp_path, content))


def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "_MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="more than 1 MiB"):
        read_recording(save(tmp_path, gzip.compress(b"1," * (1 << 20))))


def test_a_first_column_named_workload_holds_shapes(tmp_path):
    path = save(tmp_path, "workload,block,status,time_ms\n8x64,1,ok,1\n16x64,1,ok,2\n8x64,2,ok,3\n", "T4.csv.gz")
    found = [(one.device, one.workload.extents, [row.number for row in one.rows]) for one in read_recordings(path)]
    assert found == [("T4", (8, 64), [0, 2]), ("T4", (16, 64), [1])]
    with pytest.raises(InputError, match="holds 2 shapes"):
        read_recording(path)


def test_rows_that_differ_are_never_merged_and_repeats_are_reported(tmp_path):
    lines = ['"1,1",9007199254740992', '"1,10",9007199254740992', '"1,1",9007199254740993', '"1,1",9007199254740993']
    with pytest.warns(UserWarning, match="1 rows repeat"):
        recording = read_recording(
            save(tmp_path, "tile,mask,status,time_ms\n" + "".join(f"{one},ok,1\n" for one in lines))
        )
    assert [tuple(row.config.values()) for row in recording.rows] == [
        ("1,1", 2**53),
        ("1,10", 2**53),
        ("1,1", 2**53 + 1),
    ]
