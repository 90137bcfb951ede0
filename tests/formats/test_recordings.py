import gzip

import pytest

from tunefarm import InputError
from tunefarm.formats.recordings import reading as recordings
from tunefarm.formats.recordings.reading import read_recording, read_recordings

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
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("1024", '"1,024"'),
        CLEAN.replace(",", ";").replace(".", ",").replace("1024", "1.024"),
        CLEAN.replace("32,rows,0.5,ok", "32,rows,\uff10\uff0e\uff15,\uff4f\uff4b"),
        CLEAN + "Total,,2.5,,1201.75,\n",
        "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
        CLEAN.replace(",a\n", ",größe\n").encode("utf-32"),
        "# Results, March\n# " + CLEAN,
        CLEAN.replace("\n", "\r\n") + "\x1a",
        "# The columns are block,way,ratio,status,time_ms\n" + CLEAN,
        CLEAN.replace("\n64", f"\n\ufeff{CLEAN.splitlines()[0]}\n64").encode("utf-8-sig"),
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
        (CLEAN.replace("time_ms", "time_cycles"), "line 1: it has a column time_cycles; did you mean time_ms"),
        (CLEAN.replace("time_ms", "time"), "line 2: time has no unit"),
        (CLEAN.replace("1.25", "1.25 cycles"), "line 2: it has its time in 'cycles', which is no unit of time"),
        ("All times are in µs\n" + CLEAN, "line 3: it has its time both in 'ms' and in 'µs'"),
        (CLEAN.replace("note\n", "note\n,,,,s,\n"), "line 3: it has its time both in 'ms' and in 's'"),
        ("a,status,time_ms,unit\n1,ok,5,us\n", "line 2: it has its time both in 'us' and in 'ms'"),
        (CLEAN.replace("time_ms", "runs"), "no header line with the columns status and time_ms"),
        (CLEAN.replace("way", "block"), "two columns named 'block'"),
        ("status,time_ms\nok,1\n", "no column before status"),
        (CLEAN.splitlines()[0], "a header and no rows"),
        (CLEAN.replace("64,", "#DIV/0!,"), "line 3: block is '#DIV/0!', among numbers"),
        ("a;status;time_ms\n1;ok;980\n2;ok;1.250\n", "line 3: '1.250' may have a decimal point"),
        ("a;status;time_us\n1;ok;3.981\n2;ok;1.251\n", "line 3: '1.251' may have a decimal point"),
        ("a;status;time\n1;ok;1.251 ns\n", "line 2: '1.251' may have a decimal point"),
        ("a;status;time;unit\n1;ok;1.251;us\n", "line 2: '1.251' may have a decimal point"),
        ("a;status;time_us\n1.024;ok;7\n2.048;ok;8\n", "line 2: '1.024' may have a decimal point"),
        ("a\tstatus\ttime_us\n1\tok\t980\n2\tok\t1.250\n", "line 3: '1.250' may have a decimal point"),
        (CLEAN.replace("time_ms", "time (µs)").encode("cp850"), r"did you mean time_ms \(or time_us, "),
        ("", "no header line"),
        (b"\0\1\2", "not a text file"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:30], "cut-off gzip"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"V100\.csv.*{message}"):
        read_recording(save(tmp_path, content))


@pytest.mark.parametrize(
    "saved",
    [
        "a,status,time_us\n1,ok,60\n2,ok,1500\n",
        "a,status,Time (µs)\n1,ok,60\n2,ok,1500\n".encode("cp1252"),
        "a,status,runtime [\u03bcs]\n1,ok,60\n2,ok,1500\n",
        "a,status,latencyNs\n1,ok,60000\n2,ok,1.5e6\n",
        "a;status;Time in seconds\n1;ok;0,00006\n2;ok;0,0015\n",
        "a,status,time_ms\n1,ok,60 µs\n2,ok,1.5ms\n",
        "a,status,time\n1,ok,60us\n2,ok,1.5e-3 s\n",
        "a,status,time\n-,,(usec)\n1,ok,60\n2,ok,1500\n",
        "a,status,time,unit\n1,ok,60,Microseconds\n2,ok,1.5,ms\n",
        "# time unit: microseconds\na,status,time\n1,ok,60\n2,ok,1500\n",
        "a,status,compile_time_s,time_us\n1,ok,7,60\n2,ok,8,1500\n",
    ],
)
def test_a_stated_unit_is_honoured(tmp_path, saved):
    rows = read_recording(save(tmp_path, saved)).rows
    assert [row.config for row in rows] == [{"a": 1}, {"a": 2}]
    assert [row.result.latency_us for row in rows] == pytest.approx([60, 1500])


@pytest.mark.parametrize(
    "saved",
    [
        "a;status;time_ms\n1.024;ok;1,25\n2.048;ok;2\n",
        'a,status,time_ms\n"1,024",ok,1.25\n"2,048",ok,2\n',
        "a;status;time_ms\n1024;ok;1.250\n2048;ok;2.000\n",
        "a;status;time_us\n1024;ok;1.250,0\n2048;ok;2.000,0\n",
        "a;status;time_us\n1024;ok;1250.000\n2048;ok;2000.000\n",
    ],
)
def test_three_digits_after_a_mark_are_read_as_the_rest_of_the_file_says(tmp_path, saved):
    rows = read_recording(save(tmp_path, saved)).rows
    assert [(row.config["a"], row.result.latency_us) for row in rows] == [(1024, 1250), (2048, 2000)]


def test_knobs_that_may_lie_on_either_side_are_named(tmp_path):
    with pytest.warns(UserWarning, match="the knobs are taken to be gflops, and not block"):
        read_recording(save(tmp_path, "gflops,time_ms,status,block\n9,1,ok,32\n"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["©", "größe", "±±± ×× °°"])
def test_a_short_file_keeps_its_letters(tmp_path, word, encoding):
    (row,) = read_recording(save(tmp_path, f"a,status,time_ms\n{word},ok,1".encode(encoding))).rows
    assert row.config == {"a": word}


def test_an_accent_has_one_spelling(tmp_path):
    rows = read_recording(save(tmp_path, "a,b,status,time_ms\n\u00e9,1,ok,1\ne\u0301,2,ok,1\n")).rows
    assert [row.config["a"] for row in rows] == ["\u00e9", "\u00e9"]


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


@pytest.mark.parametrize(
    ("content", "config"),
    [
        ("tile_w,tile_h,time_ms,status\n8,4,1.5,ok\n", {"tile_w": 8, "tile_h": 4}),
        ("status,time_ms,tile_h,block_min,compile_s,build_ms\nok,1.5,4,2,0.3,9\n", {"tile_h": 4, "block_min": 2}),
        ('block,status,time_ms\n"16,16",ok,1.5\n', {"block": "16,16"}),
    ],
)
def test_a_knob_is_taken_for_neither_a_time_nor_a_decimal(tmp_path, content, config):
    assert read_recording(save(tmp_path, content)).rows[0].config == config
