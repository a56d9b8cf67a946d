"""A real server process on a free port, and bodies to send to it."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import psutil

from app.tensors import dtype_named
from tests.support import ROOT

COMMAND = (sys.executable, str(ROOT / "gradwire_server.py"))


def clean_environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("GRADWIRE_")} | variables


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, folder, *flags, command=COMMAND, env=None, cwd=None, ready=True):
        self.state_dir = Path(folder, "state")
        self._log = Path(folder, "server.log")
        environment = clean_environment(GRADWIRE_PORT="0", GRADWIRE_STATE_DIR=str(self.state_dir))
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, flags)],
                stdout=log,
                stderr=log,
                env=environment | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )
        try:
            self.port = int(wait_for(self._announced_port))
            self.url = f"http://127.0.0.1:{self.port}"
            self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
            if ready:
                self.wait_until_ready()
        except BaseException:
            self.process.kill()
            raise

    def _announced_port(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on http://\S+:(\d+)", self.log)
        return found and found[1]

    def wait_until_ready(self):
        wait_for(lambda: self.client.get("/readyz").status_code == 200, seconds=300)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    def metric(self, name):
        return float(
            re.search(rf"^gradwire_{name} (\S+)", self.client.get("/metrics").text, re.M)[1]
        )

    def call(self, op, body, headers=None, **params):
        """`body` is bytes, or tensors to send as npz."""
        content = npz(**body) if isinstance(body, dict) else body
        query = {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in params.items()}
        return self.client.post(f"/v1/ops/{op}", content=content, params=query, headers=headers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(60)
        finally:
            self.process.kill()


def npz(save=np.savez, **tensors):
    file = io.BytesIO()
    save(file, **tensors)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def tensors_of(response):
    assert response.status_code == 200, response.text
    return {
        name: array.view(dtype_named("bfloat16")) if array.dtype.kind == "V" else array
        for name, array in np.load(io.BytesIO(response.content)).items()
    }


def assert_problem(response, status, code, *words, field=...):
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert set(problem) == {"status", "code", "detail", "field"}
    assert (problem["status"], problem["code"]) == (status, code), problem
    assert field in (..., problem["field"]), problem
    for word in words:
        assert word in problem["detail"], problem
