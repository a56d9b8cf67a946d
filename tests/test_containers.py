"""The compose files, the health check, and signals to a container's first process."""

import fcntl
import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import ROOT
from tests.support.image import is_healthy
from tests.support.server import COMMAND, Server, clean_environment, wait_for

AS_PID_1 = ("unshare", "--map-root-user", "--pid", "--fork", "--kill-child")


def test_both_compose_files_give_the_same_services_and_volume():
    root, old = (
        yaml.safe_load((ROOT / f / "docker-compose.yml").read_text()) for f in (".", "docker")
    )
    services = root.pop("services")
    assert old.pop("services") == {
        name: {"extends": {"file": "../docker-compose.yml", "service": name}} for name in services
    }
    assert old == root
    assert (root["name"], list(root["volumes"])) == ("gradwire", ["state"])
    assert len({each["image"] for each in services.values()}) == len(services)
    for build in (each["build"] for each in services.values()):
        assert (ROOT / build["context"] / build["dockerfile"]).is_file()


def test_all_that_the_image_copies_is_in_its_build_context():
    lines = (ROOT / "docker/Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY ") for name in line.split()[1:-1]}
    let_in = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    assert copied == let_in
    assert all((ROOT / name).exists() for name in copied)


def test_the_health_check_follows_readiness(server, tmp_path):
    """The test of TLS runs it too."""
    assert is_healthy(server)
    with Server(tmp_path, "--workers", 1, ready=False) as starting:
        (worker,) = wait_for(lambda: starting.workers)
        worker.suspend()
        assert not is_healthy(starting)


@contextmanager
def container(command, folder):
    if subprocess.call([*AS_PID_1, "true"]):
        pytest.skip("this machine allows no PID namespace")
    (folder / "gradwire-server").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"')
    (folder / "gradwire-server").chmod(0o755)
    environment = clean_environment(
        GRADWIRE_STATE_DIR=str(folder), GRADWIRE_PORT="0", PATH=f"{folder}:{os.environ['PATH']}"
    )
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*AS_PID_1, *command], **options) as outer:
        try:
            (first,) = wait_for(psutil.Process(outer.pid).children)
            yield outer, first
        finally:
            outer.kill()


def test_the_entry_point_obeys_an_early_sigterm_and_still_shows_the_key(tmp_path):
    with container([ROOT / "docker/entrypoint.sh"], tmp_path) as (outer, first):
        wait_for(first.children)
        first.terminate()
        assert "only this once: gw_" in outer.communicate(timeout=60)[0]
        assert outer.returncode == 143


def test_the_server_obeys_an_early_sigterm_as_the_first_process(tmp_path):
    with (
        (tmp_path / "server.lock").open("w") as lock,
        container(COMMAND, tmp_path) as (outer, first),
    ):
        # It waits for this lock, so it cannot get as far as serving.
        fcntl.flock(lock, fcntl.LOCK_EX)
        wait_for(lambda: "numpy" in Path(f"/proc/{first.pid}/maps").read_text())
        first.terminate()
        assert outer.wait(60) == 143
