"""The installed command, away from the checkout, beside a user's own package named `app`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.installing import install_source, run
from tests.support.server import Server


def install(folder, origin):
    source = folder / "source"
    shutil.copytree(ROOT / "app", source / "app", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "gradwire_server.py"):
        shutil.copy(ROOT / name, source)
    return install_source(folder, origin, "gradwire_server")


def installed_files(folder):
    packages = next(folder.glob("env/lib/*/site-packages"))
    files = [*packages.glob("app/**/*"), packages / "gradwire_server.py"]
    return {
        path.relative_to(packages): path.read_bytes()
        for path in files
        if path.is_file() and path.suffix != ".pyc"
    }


def test_the_installed_command_serves(tmp_path):
    command = install(tmp_path / "wheel", "wheel") / "gradwire-server"
    run(install(tmp_path / "git", "git") / "gradwire-server", "--version")
    assert installed_files(tmp_path / "git") == installed_files(tmp_path / "wheel")
    project = tmp_path / "project"
    (project / "app").mkdir(parents=True)
    (project / "app/__init__.py").write_text("raise SystemExit('the wrong app')")
    options = {"command": [command], "cwd": project, "env": {"PYTHONPATH": str(project)}}
    with Server(tmp_path, **options) as server:
        reply = server.call("softmax", b'{"x": [0, 0], "grad_out": [1, 0]}').json()
        assert reply == {"out": [0.5, 0.5], "grad_x": [0.25, -0.25]}
        assert all(str(tmp_path) in worker.cmdline()[2] for worker in server.workers)


def test_the_images_entry_point_prints_an_admin_key_once(tmp_path):
    options = {
        "command": [ROOT / "docker/entrypoint.sh"],
        "env": {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        "ready": False,
    }
    with Server(tmp_path, **options) as first:
        (key,) = re.findall(r"gw_\S+", first.log)
        assert first.client.get("/v1/ops").status_code == 401
    with Server(tmp_path, **options) as second:
        assert "gw_" not in second.log
        assert second.client.get("/v1/ops", headers={"authorization": f"Bearer {key}"}).is_success


@pytest.mark.parametrize(
    ("pretence", "status", "words"),
    [
        ("platform.system = lambda: 'Windows'; sys.modules['fcntl'] = None", 1, "not Windows"),
        ("sys.version_info = (3, 10)", 1, "needs Python 3.11"),
        ("platform.machine = lambda: 'riscv64'", 0, "Linux on riscv64 is untested"),
    ],
)
def test_a_system_that_is_not_supported_is_named_in_one_line(pretence, status, words):
    script = f"import gradwire_server, platform, sys; {pretence}; gradwire_server.main()"
    command = [sys.executable, "-c", script, "--version"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert words in line
    assert done.returncode == status


def test_make_test_says_that_it_needs_linux_before_it_installs(tmp_path):
    (tmp_path / "uname").write_text("#!/bin/sh\necho Darwin")
    (tmp_path / "uname").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["make", "--dry-run", "test"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert "need Linux, and this is Darwin" in line
    assert (done.returncode, done.stdout) == (2, "")
