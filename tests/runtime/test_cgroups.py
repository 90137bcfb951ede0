"""Limits are read from folders that are laid out as each kind of host lays out /proc and /sys/fs/cgroup."""

import os

import pytest

from tunefarm.core.host import cgroups
from tunefarm.runtime.host import memory_bytes, usable_cores
from tunefarm_agent.devices import find_cpu
from tunefarm_tracker.workers import ray_settings

LIMIT, UNLIMITED = 256 << 20, 9223372036854771712
UNIFIED = ["/ {}/unified rw shared:9 - cgroup2 cgroup2 rw,nsdelegate"]


def version_1(root):
    return [f"{root} {{}}/{name} rw - cgroup cgroup rw,{name}" for name in ("cpuset", "cpu,cpuacct", "memory")]


HOSTS = {
    "a container, version 2": ("0::/", UNIFIED, {"unified/memory.max": LIMIT, "unified/cpu.max": "250000 100000"}),
    "SLURM, version 2": (
        "0::/slurm/job_7/step_0/task_0",
        UNIFIED,
        {
            "unified/slurm/memory.max": 4 * LIMIT,
            "unified/slurm/cpu.max": "125000 50000",
            "unified/slurm/job_7/memory.max": LIMIT,
            "unified/slurm/job_7/cpu.max": "800000 100000",
            "unified/slurm/job_7/step_0/task_0/memory.max": "max",
            "unified/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
            "unified/slurm/job_8/memory.max": 1,
        },
    ),
    "a container, version 1": (
        "4:memory:/docker/a:b c\n3:cpu,cpuacct:/docker/a:b c\n2:cpuset:/",
        version_1(r"/docker/a:b\040c"),
        {
            "memory/memory.limit_in_bytes": LIMIT,
            "cpu,cpuacct/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
    "SLURM, version 1 beside 2": (
        "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/batch/7\n2:cpuset:/other\n0::/",
        [*version_1("/"), *UNIFIED],
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": LIMIT,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
            "cpu,cpuacct/batch/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/batch/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/batch/7/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/batch/7/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(groups, mounts, files):
        lines = ["/ / rw - ext4 /dev/vda rw", *(mount.format(tmp_path) for mount in mounts)]
        mountinfo = "\n".join(f"36 27 0:32 {line}" for line in lines)
        for name, text in {"cgroup": groups, "mountinfo": mountinfo, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return write


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_limits_size_ray_and_the_device(host, lay_out, tmp_path):
    lay_out(*HOSTS[host])
    assert find_cpu().description.memory_bytes == LIMIT
    assert ray_settings.init_arguments(tmp_path, None)["num_cpus"] == 2


@pytest.mark.parametrize(("quota", "cores"), [("10000", 1), ("max", 64), ("12800000", 64)])
def test_a_quota_leaves_at_least_one_core_and_adds_none(quota, cores, lay_out):
    lay_out("0::/", UNIFIED, {"unified/cpu.max": f"{quota} 100000"})
    assert usable_cores() == cores


def test_a_host_with_no_cgroups_or_only_anothers_has_all_its_memory_and_cores(lay_out):
    whole = (os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 64)
    assert (memory_bytes(), usable_cores()) == whole
    lay_out("0::/../outside", *HOSTS["a container, version 2"][1:])
    assert (memory_bytes(), usable_cores()) == whole
