"""The limits of the process's own cgroup, in the layouts that Linux, systemd and Docker give."""

import os

import pytest

from app import machine
from app.settings import GIB, Settings

V2 = "0::/system.slice/a.service"
V1 = "5:cpuset:/\n4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n0::/"
NO_V1_LIMIT = 9223372036854771712


def v2(root="/"):
    return [(root, "", "cgroup2", "rw,nsdelegate")]


def v1(root):
    names = ("cpuset", "memory", "cpu,cpuacct")
    return [("/", "unified", "cgroup2", "rw"), *((root, n, "cgroup", f"rw,{n}") for n in names)]


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


LAYOUTS = {
    "v2, in a container": ("0::/", v2(), {"memory.max": GIB, "cpu.max": "250000 100000"}),
    "v2, as a service": (
        V2,
        v2(),
        {
            "system.slice/a.service/memory.max": "max",
            "system.slice/a.service/memory.high": GIB,
            "system.slice/a.service/cpu.max": "30000 10000",
            "system.slice/other.service/memory.max": 1,
        },
    ),
    "v2, bound by its slice": (
        V2,
        v2(),
        {
            "system.slice/a.service/memory.max": 2 * GIB,
            "system.slice/a.service/cpu.max": "max 100000",
            "system.slice/memory.max": GIB,
            "system.slice/cpu.max": "300000 100000",
        },
    ),
    "v2, under a mount with an escaped root": (
        "0::/a\\x2db.scope/inner",
        v2("/a\\134x2db.scope"),
        {"inner/memory.max": GIB, "cpu.max": "300000 100000"},
    ),
    "v1, on the host": (
        V1,
        v1("/"),
        {
            "memory/memory.limit_in_bytes": NO_V1_LIMIT,
            "memory/docker/1f/memory.limit_in_bytes": GIB,
            **quota("cpu,cpuacct", -1),
            **quota("cpu,cpuacct/docker/1f", 250000),
        },
    ),
    "v1, in a container whose pod has the limit": (
        V1,
        v1("/docker/1f"),
        {
            "memory/memory.limit_in_bytes": NO_V1_LIMIT,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {GIB}",
            **quota("cpu,cpuacct", 300000),
        },
    ),
}


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_cgroup_counts(tmp_path, layout):
    own, mounts, files = LAYOUTS[layout]
    lines = [
        f"36 27 0:32 {root} {tmp_path}/c\\040g/{folder} rw shared:9 - {kind} {kind} {options}"
        for root, folder, kind, options in [("/", "..", "ext4", "rw"), *mounts]
    ]
    files = {f"c g/{name}": text for name, text in files.items()}
    for name, text in (files | {"cgroup": own, "mountinfo": "\n".join(lines)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.memory(tmp_path), machine.cores(tmp_path)) == (GIB, 3)


def test_with_no_cgroups_the_machine_counts(tmp_path):
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (machine.memory(tmp_path), machine.cores(tmp_path)) == (installed, 64)


@pytest.mark.parametrize(
    ("memory", "workers", "body"),
    [(GIB // 2, 2, GIB // 32), (2 * GIB, 2, 3 * GIB // 8), (64 * GIB, 8, 4 * GIB)],
)
def test_the_defaults_fit_the_memory(monkeypatch, memory, workers, body):
    monkeypatch.setattr(machine, "memory", lambda: memory)
    monkeypatch.setattr(machine, "cores", lambda: 64)
    settings = Settings()
    assert (settings.workers, settings.limits.max_body_bytes) == (workers, body)
    assert settings.limits.max_buffer_bytes + settings.limits.max_kept_bytes < memory
