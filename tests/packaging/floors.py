"""Prints the oldest release that pyproject.toml allows of each dependency, as a constraints file."""

import re
import tomllib
from pathlib import Path

SETTINGS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
EXTRAS = {
    name: lines for name, lines in SETTINGS["project"]["optional-dependencies"].items() if name not in ("dev", "bench")
}
"""Those that users install."""


def floors():
    lines = [*SETTINGS["build-system"]["requires"], *SETTINGS["project"]["dependencies"]]
    lines += [line for extra in EXTRAS.values() for line in extra if not line.startswith("tunefarm[")]
    for line in lines:
        found = re.match(r"([\w-]+)(?:\[.*])?>=([\d.]+)", line)
        assert found, f"{line} has no floor; write it as NAME>=VERSION"
        yield f"{found[1]}=={found[2]}"


if __name__ == "__main__":
    print(*floors(), sep="\n")
