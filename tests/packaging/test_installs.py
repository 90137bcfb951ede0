"""Runs the manual's lines that install tunefarm, with no network, and uses each extra outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import uv

from tests.docs.pages import INSTALLS, PAGES, ROOT, shell_lines
from tests.docs.stand_ins import save_checkpoint, save_onnx
from tests.packaging.environments import closure, link
from tests.packaging.floors import EXTRAS, SETTINGS, floors
from tests.support.programs import need

NEEDS_AN_INDEX = ("torch<2.11", "nvidia-cublas-cu12")
"""A line with one of these downloads what no environment for tests has."""
LINES = sorted(
    line
    for line in {line.split("#")[0].strip() for page in PAGES for line in shell_lines(page)}
    if re.match(INSTALLS, line) and not any(package in line for package in NEEDS_AN_INDEX)
)
COMPILING = """
import torch
model, x = torch.nn.Linear(32, 32), torch.ones(8, 32)
with torch.no_grad():
    fast = torch.compile(model, backend="tunefarm", options={"trials": 1, "compare": False})
    torch.testing.assert_close(fast(x), model(x))
import tunefarm
print([use.status for use in tunefarm.backend_reports()[0].kernels])
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def extras_of(line):
    return [extra for listed in re.findall(r"\[(.*?)]", line) for extra in listed.split(",")]


def use_cuda(programs, _):
    output(
        programs / "tunefarm", "export", "matmul", "32", "32", "32", "--target=v100", "--allow-unverified", "-o", "."
    )
    assert next(Path().glob("*.cubin")).read_bytes().startswith(b"\x7fELF")


def use_onnx(programs, _):
    words = [save_onnx("linear.onnx"), "--dim", "batch_size=1", "--dim", "sequence_length=8", "--json"]
    assert json.loads(output(programs / "tunefarm", "tune", *words, "--trials", "1"))["state"] == "done"
    assert json.loads(output(programs / "tunefarm", "export", *words, "-o", "out"))["model"]["operators"] == 1


def use_torch(programs, _):
    assert output(programs / "python", "-c", COMPILING) == "['hit']\n"


def use_checkpoints(programs, _):
    save_checkpoint(Path("checkpoint"))
    program = "import torch, tunefarm as t; print(t.load_quantized('checkpoint')(torch.ones(1, 3).long()).logits.shape)"
    assert output(programs / "python", "-c", program) == "torch.Size([1, 3, 56])\n"


def use_postgres(programs, request):
    url = request.getfixturevalue("postgres").new_database()
    command = [programs / "tunefarm", "tracker", "--listen", "127.0.0.1:0", "--db", url, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tracker:
        try:
            assert json.loads(tracker.stdout.readline())["address"]
        finally:
            tracker.terminate()


USES = {
    "checkpoints": use_checkpoints,
    "cuda": use_cuda,
    "onnx": use_onnx,
    "postgres": use_postgres,
    "torch": use_torch,
}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with the files of the working tree that git does not ignore."""
    folder = tmp_path_factory.mktemp("clone") / "tunefarm"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__", "tests"))
    git = [need("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        output(*git, *words)
    return folder


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Settings with which pip and uv build with this Python's hatchling, and reach no index."""
    link(closure(["pip", "hatchling"]), folder := tmp_path_factory.mktemp("installers"))
    settings = {"PYTHONPATH": str(folder), "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_COMPILE": "0"}
    return settings | {
        "UV_OFFLINE": "1",
        "UV_NO_BUILD_ISOLATION": "1",
        "UV_NO_CACHE": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }


@pytest.mark.parametrize("line", LINES)
def test_an_install_is_whole_and_its_extra_works_outside_the_checkout(line, clone, offline, tmp_path, request):
    environment, needed = tmp_path / "tunefarm", closure([f"tunefarm[{','.join(extras_of(line))}]"])
    site = environment / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    settings = os.environ | offline
    if is_tool := "uv tool" in line:  # It makes the environment itself, so the dependencies are linked afterwards.
        (tmp_path / "excluded").write_text("\n".join(needed))
        settings |= {"UV_TOOL_DIR": str(tmp_path), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
        settings |= {"UV_EXCLUDE": str(tmp_path / "excluded"), "UV_PYTHON": sys.executable}
    else:
        venv.create(environment, symlinks=True)
        link(needed, site)
        settings["VIRTUAL_ENV"] = str(environment)
    command = line.replace("URL", f"file://localhost{clone}")
    installers = f'pip() {{ {environment}/bin/python -m pip "$@"; }}; uv() {{ {uv.find_uv_bin()} "$@"; }}'
    output("bash", "-c", f"{installers}; {command}", cwd=clone, env=settings)
    if is_tool:
        link(needed, site)

    for package in map(Path, SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]):
        files = [path.relative_to(clone / package) for path in (clone / package).rglob("*.*")]
        assert files and not [file for file in files if not (site / package.name / file).exists()]
    request.getfixturevalue("monkeypatch").chdir(tmp_path)
    assert output(environment / "bin/tunefarm", "--version") == f"tunefarm {SETTINGS['project']['version']}\n"
    if any(own.startswith(line) for own in shell_lines("install.md")):
        for extra in extras_of(line):
            USES[extra](environment / "bin", request)


def test_the_page_on_installing_has_a_line_for_each_extra():
    used = {extra for line in LINES if line in PAGES["install.md"].read_text() for extra in extras_of(line)}
    assert used == set(EXTRAS) == set(USES)


def test_each_dependency_has_one_floor():
    names = [floor.partition("==")[0] for floor in floors()]
    assert len(names) == len(set(names)) and {"numpy", "psycopg", "torch", "hatchling"} <= set(names)
