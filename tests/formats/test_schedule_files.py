import json

import pytest

from tunefarm.formats.schedule_files import read_schedule_lines

ENTRIES = [{"about": "a, ] // b", "config": {"tile": number}, "format": 1} for number in (1, 2)]
LINES = "".join(f"{json.dumps(one)}\n" for one in ENTRIES)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ENTRIES),
        json.dumps(ENTRIES, indent=1),
        "".join(f"{json.dumps(one, indent=2)}\n" for one in ENTRIES),
        f"```json\n// From the V100s.\n{LINES}```",
        LINES.replace("1}\n", "1,},\n"),
    ],
)
def test_schedules_read_the_same_however_they_were_saved(tmp_path, text):
    (tmp_path / "tuned.jsonl").write_text(text)
    assert list(map(json.loads, read_schedule_lines(tmp_path / "tuned.jsonl").values())) == ENTRIES
