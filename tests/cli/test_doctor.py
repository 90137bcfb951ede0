"""Each check is shown to fail, with its fix, by breaking the thing that it checks."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from tests.support.commands import free_port, run, run_json
from tests.support.farms import TOKEN, Rig
from tests.support.programs import need
from tunefarm.cli.checks import host, packages, run_checks
from tunefarm.cli.checks.link import check_tracker
from tunefarm.cli.checks.results import attempt
from tunefarm.wire import versions
from tunefarm_agent.devices import find_cpu
from tunefarm_tracker.access.certificates import Identity
from tunefarm_tracker.access.listening import Listeners


def doctor(*words, **options):
    return {one["name"]: one for one in run_json("doctor", *words, **options)["items"]}


def first_failure(address):
    """Its step and its fix. The steps before it passed, and those after it were not tried."""
    checks = list(check_tracker(address, None, set()))
    at = [one.status for one in checks].index("failed")
    assert {one.status for one in checks[:at]} <= {"ok"} and {one.status for one in checks[at + 1 :]} <= {"skipped"}
    return checks[at].name.removeprefix("tracker "), checks[at].fix


def test_a_sound_host_passes():
    checks = doctor()
    assert {checks[name]["status"] for name in ("disk", "driver", "tracker", "compiler", "C++", "Ray", "store")} == {
        "ok"
    }


def test_a_broken_compiler_ray_store_and_disk_are_each_named(home, tmp_path):
    home.mkdir(mode=0o700)
    (home / "tunefarm.db").write_bytes(b"not a database" * 1000)
    (tmp_path / "ray.py").write_text("raise ImportError('half installed')")
    (tmp_path / "sitecustomize.py").write_text("from resource import *\nsetrlimit(RLIMIT_FSIZE, (1 << 20, 1 << 20))")
    broken = os.environ | {"CC": "/bin/false", "PYTHONPATH": str(tmp_path)}
    checks = doctor(status=1, env=broken)
    for name, fix in {
        "disk": "TUNEFARM_HOME",
        "compiler": "CC",
        "Ray": "reinstall",
        "store": "restore a backup",
    }.items():
        assert checks[name]["status"] == "failed" and fix in checks[name]["fix"], checks[name]


def test_an_unreachable_database_server_is_named_without_its_password():
    check = attempt("store", host.store, f"postgresql://me:hush@127.0.0.1:{free_port()}/farm")
    assert "the server runs" in check.fix and "hush" not in check.detail


def test_nvrtc_13_fails_for_volta_alone(only_nvrtc):
    only_nvrtc(13)
    assert attempt("", host.nvrtc, 75).status == "ok"
    assert "nvidia-cuda-nvrtc-cu12" in attempt("", host.nvrtc, 70).fix


def test_other_work_on_the_agents_core_is_a_warning():
    spin = f"import os; os.sched_setaffinity(0, [{find_cpu().cores[0]}]); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as busy:
        busy.stdout.readline()
        check = attempt("timing", host.timing, failure="warning")
        busy.kill()
    assert check.status == "warning" and "--cores" in check.fix


def test_each_step_to_the_tracker_fails_by_itself(rig, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TOKEN", rig.token("agent"))
    printed = run("doctor", "--tracker", rig.address).stdout
    assert (
        "with the role agent" in printed
        and "no device is online" in printed
        and "run doctor on the tracker's host" in printed
    )
    assert first_failure(f"127.0.0.1:{free_port()}")[0] == "connection"
    assert first_failure(f"tls://{rig.address}")[0] == "TLS"
    with monkeypatch.context() as patch:
        patch.setenv("TUNEFARM_TOKEN", "wrong")
        step, fix = first_failure(rig.address)
        assert step == "token" and "TUNEFARM_TOKEN" in fix
    with monkeypatch.context() as patch:
        patch.setattr(versions, "OLDEST_CALLER", versions.PROTOCOL + 1)
        assert first_failure(rig.address) == ("version", "upgrade tunefarm on this host")
    with monkeypatch.context() as patch:
        patch.setattr(rig.tracker.context.database, "trouble", "the disk is full; free some space")
        assert first_failure(rig.address) == ("store", "free some space")


def test_a_token_that_cannot_register_a_host_is_pointed_out_and_devices_are_counted(rig, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TOKEN", rig.token("submitter"))
    rig.add_agent().joined.wait(60)
    details = {one.name: one.detail for one in check_tracker(rig.address, None, set())}
    assert "cannot register a host" in details["tracker token"] and details["tracker fleet"] == "1 device is online"


def test_a_stopped_tracker_is_a_warning(home):
    home.mkdir(mode=0o700)
    (home / "join").touch()
    check = next(one for one in run_checks(None, None, None) if one.name == "tracker")
    assert check.status == "warning" and "start it again" in check.fix


def test_a_lean_install_asks_for_a_tracker_and_skips_its_needs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['sqlalchemy'] = None")
    lean = os.environ | {"PYTHONPATH": str(tmp_path)}
    checks = doctor(status=1, env=lean)
    assert "--tracker" in checks["tracker"]["fix"] and checks["Ray"]["status"] == checks["store"]["status"] == "skipped"
    assert "pass --tracker" in run("jobs", status=4, env=lean).stderr
    assert "error: this command needs sqlalchemy" in run("backup", tmp_path / "copy.db", status=1, env=lean).stderr


@pytest.mark.parametrize(
    ("installed", "fix"),
    [
        ("xgboost", ""),
        ("xgboost-cpu", ""),
        ("xgboost xgboost-cpu", "pip install xgboost==3.0"),
        ("torch:nvidia-nccl-cu12 nvidia-nccl-cu12", ""),
        ("torch:nvidia-nccl-cu13 nvidia-nccl-cu12 nvidia-nccl-cu13", ""),
        ("torch:nvidia-nccl-cu12 nvidia-nccl-cu12 nvidia-nccl-cu13", "'xgboost<3.3' torch==3.0"),
    ],
)
def test_packages_that_share_their_files_are_a_warning(installed, fix, tmp_path, monkeypatch):
    for name, _, needs in (one.partition(":") for one in installed.split()):
        (folder := tmp_path / f"{name.replace('-', '_')}-3.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 3.0\nRequires-Dist: {needs or 'numpy'}\n")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        check = attempt("packages", packages.overwritten, failure="warning")
    assert check.status == ("warning" if fix else "ok") and fix in check.fix


def test_a_compiler_without_cpp_is_pointed_out(tmp_path, monkeypatch):
    (compiler := tmp_path / "cc").write_text(
        f'#!/bin/sh\ncase "$*" in *.cpp*) exit 1;; esac\nexec {need("gcc")} "$@"\n'
    )
    compiler.chmod(0o755)
    assert attempt("C++", host.cpp_compiler).status == "ok"
    monkeypatch.setenv("CC", str(compiler))
    assert attempt("C++", host.cpp_compiler).fix == "install g++"


def test_a_cpu_quota_below_the_agents_cores_is_a_warning(monkeypatch):
    monkeypatch.setattr(host, "cpu_quota", lambda: 0.5)
    check = attempt("timing", host.timing, failure="warning")
    assert "the CPU quota covers only 0.5 of" in check.detail and "--threads" in check.fix


def test_a_name_that_does_not_resolve(monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)  # A real lookup would leave loopback.
    assert first_failure("trakcer:7470") == ("name", "check its spelling, or use its IP address")


def test_a_missing_scheme_a_missing_pin_and_a_wrong_pin_fail_at_tls(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFARM_TOKEN", TOKEN)
    listeners = Listeners(identity=Identity.from_flags(tmp_path, True, None, None, None))
    with contextlib.closing(Rig(tmp_path / "farm.db", listeners)) as rig:
        assert {one.status for one in check_tracker(rig.address, None, set()) if "fleet" not in one.name} == {"ok"}
        unpinned, pin = rig.address.split("/sha256:")
        for address in (unpinned.removeprefix("tls://"), unpinned, f"{unpinned}/sha256:{pin[::-1]}"):
            step, fix = first_failure(address)
            assert step == "TLS" and "run doctor again" not in fix
