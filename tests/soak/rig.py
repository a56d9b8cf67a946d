"""The server under test, and the faults that are done to it."""

import json
import time
from contextlib import closing, suppress

import psutil

from app.store import database
from app.store.keys import Keys
from tests.soak.tally import OTHER
from tests.support.server import PATIENT, Server, wait_for

WORKERS = 2
PATIENCE = 120
_LOOK_OUT_SECONDS = 3


def _is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def _look_out_for(good_moment):
    end = time.monotonic() + _LOOK_OUT_SECONDS
    while not good_moment() and time.monotonic() < end:
        time.sleep(0.003)


class Rig:
    def __init__(self, folder, disk, tally, rng):
        self._folder, self._disk, self._tally, self._rng = folder, disk, tally, rng
        self.state_dir = folder / "state"
        # Each is counted before it is done, so that a user who meets its effects sees it.
        self.server_kills = self.worker_kills = 0
        # None while the server is down.
        self.port = None
        # The worker that is never killed, so that its memory can be followed.
        self.spared = None
        self._admin_key = self.make_key("admin", admin=True)
        self._start()

    @property
    def kills(self):
        return self.server_kills + self.worker_kills

    def make_key(self, name, admin=False):
        with closing(database.connect(self.state_dir)) as connection:
            return Keys(connection).create(name, admin)

    def _start(self):
        flags = ("--workers", WORKERS, "--spare-workers", 1, "--threads", 2)
        self._server = Server(self._folder, *flags, command=PATIENT, ready=False)
        self._admin = self._server.with_key(self._admin_key).client
        self.process = psutil.Process(self._server.process.pid)
        self.port = self._server.port

    def status(self):
        return self._admin.get("/v1/status").json()

    def wait_for_all_workers(self):
        wait_for(lambda: self.status()["devices"][0]["live"] == WORKERS + 1, 300)

    def _unfinished_jobs(self):
        return [job for job in self.status()["jobs"] if job["expires"] is None]

    def _check_the_log(self):
        for line in self._server.log.splitlines():
            if "Traceback" in line:
                with suppress(ValueError, KeyError):
                    line = json.loads(line)["traceback"]
                self._tally.fail(OTHER, f"the server logged: {line}")

    def kill_a_worker(self):
        """Preferably in the middle of a task."""
        self.wait_for_all_workers()
        victim = self._rng.choice([each for each in self.process.children() if each != self.spared])
        restarts = self.status()["devices"][0]["restarts"]
        _look_out_for(lambda: victim.status() == psutil.STATUS_RUNNING)
        self.worker_kills += 1
        victim.kill()
        self._tally.count("faults", "worker killed")
        wait_for(lambda: self.status()["devices"][0]["restarts"] > restarts, PATIENCE)

    def kill_the_server(self):
        """Preferably in the middle of a job."""
        _look_out_for(lambda: any(job["finished"] for job in self._unfinished_jobs()))
        workers = self.process.children()
        self.port = None
        self.server_kills += 1
        self._server.process.kill()
        self._server.process.wait()
        self._tally.count("faults", "server killed")
        wait_for(lambda: all(map(_is_gone, workers)), PATIENCE)
        self.stop()
        self._start()
        for job in self._unfinished_jobs():
            self._tally.count("jobs resumed", "part done" if job["finished"] else "not begun")
        self._server.wait_until_ready()

    def fill_the_disk(self, meanwhile=None):
        with self._disk.full(self, room=self._rng.choice([0, 1 << 16, 1 << 20])):
            self._tally.count("faults", "disk full")
            time.sleep(self._rng.uniform(0.5, 1.5))
            if meanwhile:
                meanwhile()

    def kill_the_server_on_a_full_disk(self):
        self.fill_the_disk(self.kill_the_server)

    def stop(self):
        self._admin.close()
        self._server.__exit__()
        self._check_the_log()
