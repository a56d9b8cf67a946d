"""The installed command, away from the checkout, beside a user's own package named `app`."""

import os
import re
import shutil
import sys
from pathlib import Path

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
