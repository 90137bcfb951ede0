"""A small made-up kernel, recorded on devices that agree on most things."""

import itertools
import math
import random

from tunefarm.formats.recordings.reading import read_recording

KNOBS = {
    "block_x": (8, 16, 24, 32, 48, 64, 96, 128),
    "block_y": (1, 2, 3, 4, 6, 8),
    "tile": (1, 2, 3, 4, 5, 6),
    "way": "abc",
}


def time_ms(config, device):
    """None where the block is too large to launch."""
    x, y, tile, way = config.values()
    if x * y > 512:
        return None
    quirk = random.Random(f"{device}{config}").random()
    cost = (
        0.2 * math.log2(x / 48) ** 2 + 0.2 * math.log2(y / 3) ** 2 + 0.08 * (tile - 5) ** 2 + (0 if way == "b" else 0.3)
    )
    return round((1 + device) * (1 + cost + 0.03 * quirk), 5)


def write_recording(folder, device=0, kernel="stencil", time_ms=time_ms):
    lines = [",".join([*KNOBS, "status", "time_ms", "note"])]
    for values in itertools.product(*KNOBS.values()):
        if values[0] * values[2] <= 512:  # Not every combination is listed.
            time = time_ms(dict(zip(KNOBS, values, strict=True)), device)
            lines.append(",".join(map(str, [*values, "ok" if time else "run_failed", time or "", "x"])))
    path = folder / kernel / f"gpu{device}.csv"
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def made_up(folder, device=0, **options):
    return read_recording(write_recording(folder, device, **options))


def backwards(config, device):
    return round(10 / (time_ms(config, device) or 100), 5)


def score(recording, rows):
    best, found = (min(row.result.latency_us or math.inf for row in some) for some in (recording.rows, rows))
    return best / found
