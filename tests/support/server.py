"""A real server process on a free port, and bodies to send to it."""

import copy
import io
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from app.store import database
from app.store.keys import Keys
from app.tensors import dtype_named
from tests.support import ROOT

COMMAND = (sys.executable, str(ROOT / "gradwire_server.py"))
# For a test that cancels a call or is refused midway, and is not about what comes a second later.
PATIENT = (sys.executable, str(ROOT / "tests/support/patient.py"))
ASYNC = {"prefer": "respond-async"}


def clean_environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("GRADWIRE_")} | variables


def as_query(params):
    return {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in params.items()}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def suspend(process):
    """Returns once each of its threads has stopped."""

    def stopped():
        with suppress(psutil.NoSuchProcess):
            threads = [psutil.Process(thread.id) for thread in process.threads()]
            return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)

    process.suspend()
    wait_for(stopped)


class Server:
    # The Ray cluster that servers use, unless their flags name one.
    cluster = None

    def __init__(self, folder, *flags, command=COMMAND, env=None, cwd=None, ready=True):
        self.state_dir = Path(folder, "state")
        self._log = Path(folder, "server.log")
        environment = clean_environment(GRADWIRE_PORT="0", GRADWIRE_STATE_DIR=str(self.state_dir))
        # Most tests count the workers, or hold them all. A flag overrides this.
        environment["GRADWIRE_SPARE_WORKERS"] = "0"
        if self.cluster and "--ray" not in flags:
            environment |= self.cluster.env | {"GRADWIRE_RAY": self.cluster.address}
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
        found = re.search(r"listening on https?://\S+:(\d+)", self.log)
        return found and found[1]

    def wait_until_ready(self):
        wait_for(lambda: self.client.get("/readyz").status_code == 200, seconds=300)

    def wait_for_all_workers(self):
        wait_for(lambda: self.metric("workers_live") == len(self.workers), seconds=300)

    def wait_until_idle(self):
        """A cancelled call occupies its worker for a moment after the reply."""

        def idle():
            devices = self.client.get("/v1/status").json()["devices"]
            return all(d["live"] == d["workers"] and not d["busy"] + d["queued"] for d in devices)

        wait_for(idle, seconds=300)

    def hold_the_worker(self):
        """Suspends the only one while it has no call, so that the next call stays in it."""
        self.wait_until_idle()
        (worker,) = self.workers
        suspend(worker)
        return worker

    @contextmanager
    def suspended(self):
        """The front process alone."""
        suspend(front := psutil.Process(self.process.pid))
        try:
            yield
        finally:
            front.resume()

    def clear(self):
        """Removes all that is stored, idempotency keys included."""
        for kind, key in (("jobs", "id"), ("tensors", "name"), ("programs", "name")):
            for each in self.client.get(f"/v1/{kind}").json()[kind]:
                self.client.delete(f"/v1/{kind}/{each[key]}")

    @property
    def log(self):
        return self._log.read_text()

    @property
    def workers(self):
        if self.cluster:
            pytest.skip("it handles local worker processes; tests/cluster does so with actors")
        return psutil.Process(self.process.pid).children()

    def metric(self, name):
        return float(
            re.search(rf"^gradwire_{name} (\S+)", self.client.get("/metrics").text, re.M)[1]
        )

    def as_user(self, name, admin=False):
        """Makes a key, which locks the server."""
        with closing(database.connect(self.state_dir)) as connection:
            return self.with_key(Keys(connection).create(name, admin))

    def with_key(self, key):
        user = copy.copy(self)
        user.key, headers = key, {"authorization": f"Bearer {key}"}
        user.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False, headers=headers)
        return user

    def send(self, method, path, body=b"", headers=None, **params):
        """`body` is bytes, or tensors to send as npz."""
        content = npz(**body) if isinstance(body, dict) else body
        query = as_query(params)
        return self.client.request(method, path, content=content, params=query, headers=headers)

    def call(self, op, body, headers=None, **params):
        return self.send("POST", f"/v1/ops/{op}", body, headers, **params)

    def run(self, program, body, headers=None, **params):
        return self.send("POST", f"/v1/programs/{program}", body, headers, **params)

    def put(self, name, array, **params):
        return self.send("PUT", f"/v1/tensors/{name}", npy(array), **params)

    def fetch(self, name):
        response = self.client.get(f"/v1/tensors/{name}")
        assert response.status_code == 200, response.text
        return np.load(io.BytesIO(response.content))

    def listed(self, **params):
        return {t["name"]: t for t in self.send("GET", "/v1/tensors", **params).json()["tensors"]}

    def submit(self, op, body, headers=None, **params):
        """Gives the job's path."""
        response = self.call(op, body, ASYNC | (headers or {}), **params)
        assert response.status_code == 202, response.text
        return response.headers["location"]

    def ended(self, job):
        described = self.send("GET", job, wait=100).json()
        assert described["state"] not in ("queued", "running"), described
        return described

    def crash(self):
        workers = psutil.Process(self.process.pid).children()
        self.process.kill()
        self.process.wait()
        # One that a test has suspended would never notice.
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(60)
        finally:
            self.process.kill()


def rows_of(state_dir, query):
    with closing(database.read_only(state_dir)) as connection:
        return connection.execute(query).fetchall()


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
