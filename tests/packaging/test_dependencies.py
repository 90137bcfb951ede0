"""What an install brings, and how a lean one is told from a whole one."""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tunefarm.core.host.environment import is_lean_install, missing_for_tracker

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LEAN = (ROOT / "deploy/agent-requirements.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def modules():
    """Each installed distribution's top-level package."""
    owners = metadata.packages_distributions()
    return {canonicalize_name(name): module for module, names in owners.items() for name in names}


@pytest.mark.parametrize("name", [Requirement(one).name for one in PROJECT["dependencies"] if one not in LEAN])
def test_an_install_is_lean_if_it_lacks_any_of_the_trackers_needs(name, modules, monkeypatch):
    assert not is_lean_install()
    monkeypatch.setitem(sys.modules, module := modules.get(name, name), None)
    assert is_lean_install() and missing_for_tracker() == [module]


def test_no_install_brings_a_variant_that_would_replace_a_users_package():
    lines = [*PROJECT["dependencies"], *(one for extra in PROJECT["optional-dependencies"].values() for one in extra)]
    names = {Requirement(line).name for line in lines}
    assert "xgboost" in names and not [name for name in names if name.endswith(("-cpu", "-gpu"))]
