import json

from tests.support.commands import read_until, run, run_json, running
from tests.support.recordings import score, write_recording
from tests.support.training_logs import read_log
from tunefarm.formats.recordings.reading import read_recording


def test_replay_prints_rows_or_how_near_the_best_it_came_and_starts_no_farm(tmp_path, home):
    own, other, foreign = write_recording(tmp_path), write_recording(tmp_path, 1), write_recording(tmp_path, kernel="b")
    recording = read_recording(own)
    runs = run_json("replay", own, "--pool", other, "--trials", 5, "--seeds", 2)["runs"]
    assert [(len(set(rows)), score(recording, [recording.rows[row] for row in rows]) > 0.97) for rows in runs] == [
        (5, True)
    ] * 2
    done = run("replay", own, "--pool", foreign, "--trials", 20)
    assert done.stdout.splitlines()[-1].split()[0] == "20"
    assert "left out" in done.stderr
    assert not home.exists()


def test_bad_input_gets_one_line(tmp_path):
    good = write_recording(tmp_path)
    (bad := good.with_name("bad.csv")).write_text("a,status,time_ms\n1,ok,fast\n")
    for words, message in [
        (("import", good, bad), "bad.csv, line 2"),
        (("replay", good, "--seeds", 0), "--seeds"),
        (("replay", tmp_path / "none.csv"), "cannot read"),
        (("tune", good), "write recording stencil --target recording:gpu0"),
        (("agent", "--device", f"replay:{good}", "--replay-noise", 5), "--replay-noise"),
        (("tracker", "--model-under-training", good.parent), "bundle.json is missing"),
        (("tracker", "--output-spec-override", good), "is for --model-under-training"),
        (("tracker", "--training-log", tmp_path), "cannot write the training log"),
    ]:
        (line,) = run(*words, status=2).stderr.splitlines()
        assert message in line
    assert run_json("model", "list") == {"items": []}


def test_a_recording_is_imported_learned_from_exported_and_used_on_a_replay_device(tmp_path, monkeypatch):
    own, other, bundle = write_recording(tmp_path), write_recording(tmp_path, 1), tmp_path / "bundle"
    with running("tracker", "--listen", "127.0.0.1:0", "--training-log", tmp_path / "log") as tracker:
        read_until(tracker.stderr, "listening on")
        assert run_json("import", other)["added"] == len(read_recording(other).rows)
        assert "promoted" in read_until(tracker.stderr, "for recording.stencil")
        assert "recording.stencil" in run("model", "list").stdout
        assert "of pairs in order" in run("model", "show").stdout
        assert "knob:tile" in run_json("model", "show", "recording.stencil")["report"]["features"]
        run("model", "export", "-o", bundle)
        assert json.loads((bundle / "output_spec.json").read_text())[0]["logging_name"] == "speed"
        report = run_json("model", "eval", bundle)["report"]
        assert report["held_out"] == report["incumbent"]
        with running("agent", "--device", f"replay:{own}") as agent:
            assert "replayed, not measured here" in run("tune", "recording", "stencil", "--trials", 4).stdout
            assert "replayed" in run("cache").stdout
        assert [len(rows) for rows in read_log(tmp_path / "log").values()] == [4]
        assert run_json("model", "train")["items"][0]["source"] == "trained"
        assert run_json("model", "import", bundle, "--force")["state"] == "promoted"
        assert run_json("model", "rollback", 1)["id"] == 1
    assert (tracker.returncode, agent.returncode) == (0, 0)
