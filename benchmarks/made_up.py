"""A large made-up recording, for benchmarks of the farm itself. Its times are no GPU's."""

import itertools
import random
from pathlib import Path


def write_recording(folder, knobs, values=7):
    rng, path = random.Random(0), Path(folder, "made_up", "none.csv")
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        print(*(f"k{number}" for number in range(knobs)), "status", "time_ms", sep=",", file=file)
        for config in itertools.product(range(values), repeat=knobs):
            print(
                *config, "ok", f"{1 + rng.random() + sum((value - 4) ** 2 for value in config):.4f}", sep=",", file=file
            )
    return path
