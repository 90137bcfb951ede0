"""Virtual environments that hold only what some requirements bring, linked from this Python's own packages."""

import shutil
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.packaging.floors import EXTRAS, SETTINGS

_NAMESPACES = ("google", "nvidia")


def closure(lines):
    """The names of the distributions that these requirements bring. tunefarm's own come from pyproject.toml."""
    seen, waiting = set(), [Requirement(line) for line in lines]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        for extra in {"", *wanted.extras} - {extra for other, extra in seen if other == name}:
            seen.add((name, extra))
            if name == "tunefarm":
                needs = EXTRAS[extra] if extra else SETTINGS["project"]["dependencies"]
            else:
                needs = metadata.requires(name) or ()
            waiting += [
                one for one in map(Requirement, needs) if not one.marker or one.marker.evaluate({"extra": extra})
            ]
    return {name for name, _ in seen} - {"tunefarm"}


def link(names, site):
    """Installers then take these distributions for installed, and download nothing."""
    for distribution in map(metadata.distribution, names):
        files = [file.parts for file in distribution.files if file.parts[0] not in ("..", "__pycache__")]
        for top in {Path(*parts[: 2 if parts[0] in _NAMESPACES else 1]) for parts in files}:
            (site / top).parent.mkdir(parents=True, exist_ok=True)
            if top.suffix == ".dist-info":
                shutil.copytree(distribution.locate_file(top), site / top)
            elif not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
