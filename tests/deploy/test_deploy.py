"""The files in deploy/ pass their own tools, and name only what exists."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from tests.support.programs import need
from tunefarm.cli.main import app
from tunefarm_agent.metrics import AgentMetrics
from tunefarm_tracker import metrics
from tunefarm_tracker.metrics import REGISTRY

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PANELS = json.loads((DEPLOY / "grafana/tunefarm.json").read_text())["panels"]
SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}


def check(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def command_lines():
    for path in DEPLOY.glob("docker/*.Dockerfile"):
        yield json.loads(re.search("^CMD (.*)", path.read_text(), re.M)[1])
    for path in DEPLOY.glob("systemd/*.service"):
        yield shlex.split(re.search("^ExecStart=(.*)", path.read_text(), re.M)[1])[1:]
    for name in ("tracker", "agents"):
        yield documents(f"kubernetes/{name}.yaml")[-1]["spec"]["template"]["spec"]["containers"][0]["args"]
    yield documents("compose.yaml")[0]["services"]["tracker"]["command"]


@pytest.mark.parametrize("words", list(command_lines()), ids=lambda words: words[0])
def test_every_command_line_parses(words):
    command = typer.main.get_command(app).commands[words[0]]
    assert any(command.make_context(words[0], list(words[1:])).params.values())
    with pytest.raises(typer.TyperException):
        command.make_context(words[0], [*words[1:], "--no-such-flag"])


@pytest.mark.parametrize("file", ["deploy/prometheus/alerts.yml", "deploy/grafana/tunefarm.json", "docs/monitoring.md"])
def test_every_metric_that_is_named_exists(file):
    families = [*REGISTRY.collect(), *AgentMetrics([]).collect()]
    known = {family.name + suffix for family in families for suffix in SUFFIXES[family.type]}
    named = set(re.findall(r"\b(?:tunefarm|process)_[a-z_]+\b(?!\.)", (ROOT / file).read_text()))
    if file.startswith("docs"):
        known = {
            f"{family.name}_total" if family.type == "counter" else family.name
            for family in families
            if "tunefarm" in family.name
        }
        assert named == known
    assert len(named) > 5 and named <= known


def test_every_variable_that_is_set_is_read():
    source = "".join(
        path.read_text() for folder in ("farm", "tracker", "device_agent") for path in (ROOT / folder).rglob("*.py")
    )
    texts = (path.read_text() for path in DEPLOY.rglob("*") if path.is_file() and path.suffix != ".sbatch")
    named = {name for text in texts for name in re.findall("TUNEFARM_[A-Z_]+", text)}
    assert named and all(f'"{name}"' in source for name in named)


def test_the_lean_requirements_are_among_the_projects():
    lean = [line for line in (DEPLOY / "agent-requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert set(lean) < set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def test_prometheus_takes_its_configuration_the_alerts_and_the_dashboards_queries(tmp_path):
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")
    (folder / "reader-token").touch(), (folder / "tracker.crt").touch()
    check(need("promtool"), "check", "config", folder / "prometheus.yml")
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]]
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(queries)]
    (folder / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    check("promtool", "check", "rules", folder / "panels.yml")


def test_compose_takes_its_file_and_everything_that_it_mounts_exists():
    settings = dict.fromkeys(("POSTGRES_PASSWORD", "GRAFANA_PASSWORD", "TRACKER_HOST"), "x")
    path = os.pathsep.join(part for part in os.environ["PATH"].split(os.pathsep) if not part.startswith(sys.prefix))
    done = check(need("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", env={"PATH": path, **settings})
    assert set(yaml.safe_load(done.stdout)["services"]) == {"postgres", "tracker", "prometheus", "grafana"}
    mounts = [
        one.split(":")[0] for service in documents("compose.yaml")[0]["services"].values() for one in service["volumes"]
    ]
    assert all((DEPLOY / mount).exists() for mount in mounts if mount.startswith("."))


@pytest.mark.parametrize("unit", sorted(DEPLOY.glob("systemd/*.service")), ids=lambda path: path.stem)
def test_systemd_takes_its_units(unit, tmp_path):
    (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/tunefarm", sys.prefix))
    assert unit.name not in check(need("systemd-analyze"), "verify", tmp_path / unit.name).stderr


@pytest.mark.parametrize("unit", sorted(DEPLOY.glob("systemd/*.service")), ids=lambda path: path.stem)
def test_a_unit_outlives_a_child_that_is_killed_for_memory(unit):
    assert re.search("^OOMPolicy=continue$", unit.read_text(), re.M)


@pytest.mark.parametrize(("image", "needed"), [("tracker", {"gcc", "g++"}), ("agent", {"libgomp1", "libstdc++6"})])
def test_the_images_can_build_and_load_kernels_in_c_and_cpp(image, needed):
    text = (DEPLOY / f"docker/{image}.Dockerfile").read_text()
    assert needed <= set(re.search("apt-get install (.*)", text)[1].split())


def test_leases_are_lost_fires_on_a_new_trackers_first_burst(tmp_path):
    fresh = runpy.run_path(metrics.__file__)["REGISTRY"]
    first = fresh.get_sample_value("tunefarm_leases_ended_total", {"family": "t4", "end": "lost"})
    series = {
        "series": 'tunefarm_leases_ended_total{family="t4",end="lost"}',
        "values": f"{'_' if first is None else first}x5 8x5",
    }
    alert = {
        "exp_labels": {"family": "t4", "severity": "warning"},
        "exp_annotations": {"summary": "t4 agents die or fall silent while they hold work."},
    }
    expected = {"eval_time": "9m", "alertname": "LeasesAreLost", "exp_alerts": [alert]}
    case = {"interval": "1m", "input_series": [series], "alert_rule_test": [expected]}
    rules = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": [case]}
    (tmp_path / "case.yml").write_text(yaml.safe_dump(rules))
    check(need("promtool"), "test", "rules", tmp_path / "case.yml")


def test_root_loads_nvidia_uvm_for_the_agent_whose_dynamic_user_cannot():
    unit = (DEPLOY / "systemd/tunefarm-agent.service").read_text()
    assert re.search(r"^ExecStartPre=-\+nvidia-modprobe -u -c 0$", unit, re.M)


def test_the_shell_takes_the_slurm_script():
    check(need("shellcheck"), DEPLOY / "slurm/agent.sbatch")
