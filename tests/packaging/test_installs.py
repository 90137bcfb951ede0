"""Installs tunefarm as users do, and runs it outside the checkout. Its dependencies are borrowed from this Python."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.programs import need

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def from_git(source, _):
    git = [need("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        output(*git, *words)
    return f"git+file://{source}"


def from_wheel(source, folder):
    output(*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_an_install_tunes_outside_the_checkout(package, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__"))
    venv.create(environment, symlinks=True)
    python, site = environment / "bin/python", next(environment.glob("lib/*/site-packages"))
    # A folder named in a .pth file is searched, but its own .pth files are not, so the checkout stays out of sight.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    output(python, *PIP[1:], "install", *options, package(source, tmp_path))
    shutil.rmtree(source)
    where = "import tunefarm_tracker, tunefarm_agent, tunefarm_api, tunefarm; print(tunefarm.__file__)"
    assert output(python, "-c", where, cwd=tmp_path).startswith(str(site))
    command = [environment / "bin/tunefarm", "tune", "bmm", "16", "384", "384", "64", "--trials", "2", "--json"]
    assert json.loads(output(*command, cwd=tmp_path))["best"]["verified"]
