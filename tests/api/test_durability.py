"""What was acknowledged outlasts `kill -9`, a full disk and an upgrade."""

import sqlite3
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from app.store import database
from app.store.keys import Keys
from tests.support.server import (
    ASYNC,
    COMMAND,
    PATIENT,
    Server,
    assert_problem,
    clean_environment,
    suspend,
    tensors_of,
    wait_for,
)

DOUBLE = {
    "inputs": ["x"],
    "steps": [{"name": "y", "op": "multiply", "inputs": {"a": "x", "b": 2}}],
    "outputs": {"out": "y"},
}
# Much work for each item, from little data.
HEAVY = {
    "inputs": ["x", "w"],
    "steps": [
        {"name": "scaled", "op": "multiply", "inputs": {"a": "w", "b": "x"}},
        {
            "name": "square",
            "op": "tensordot",
            "inputs": {"a": "scaled", "b": "w"},
            "params": {"axes": 1},
        },
        {"name": "total", "op": "sum", "inputs": {"x": "square"}},
    ],
    "outputs": {"out": "total"},
}
# The same with many more products, so that HUGE_W takes minutes on any machine.
ENDLESS = HEAVY | {
    "steps": [
        {"name": "p0", "op": "multiply", "inputs": {"a": "w", "b": "x"}},
        *(
            {
                "name": f"p{n + 1}",
                "op": "tensordot",
                "inputs": {"a": f"p{n}", "b": "w"},
                "params": {"axes": 1},
            }
            for n in range(300)
        ),
        {"name": "total", "op": "sum", "inputs": {"x": "p300"}},
    ]
}
SMALL_W, HUGE_W = np.eye(2, dtype=np.float32), np.zeros((4000, 4000), np.float32)
WEIGHTS = np.random.default_rng(0).standard_normal((700, 700), np.float32)
ONE_WORKER = ("--workers", 1, "--threads", 1)


def items(count):
    return {f"{item}/x": np.float32(item + 1) for item in range(count)}


def paused_midway(server, job):
    """Lets the held worker run in spurts until some items are finished. Gives their number.

    The server is suspended meanwhile, so a spurt of any length finishes one chunk at most.
    """
    (worker,) = server.workers

    def spurt():
        with server.suspended():
            worker.resume()
            time.sleep(0.05)
            suspend(worker)
        return server.client.get(job).json()["finished"]

    return wait_for(spurt)


def bytes_of_inputs_read(worker):
    return sum(each.rss for each in worker.memory_maps() if each.path.endswith("/inputs"))


def test_tensors_programs_and_jobs_survive_kill_9(tmp_path):
    with Server(tmp_path, *ONE_WORKER) as first:
        first.client.put("/v1/programs/heavy", json=HEAVY)
        for name in ("stored", "replaced", "deleted"):
            first.put(name, [1.0])
        first.call("relu", {"x": [2.0]}, keep="out:replaced,x:persisted")
        first.call("relu", {"x": WEIGHTS}, keep="x:kept")
        first.client.post("/v1/tensors/persisted/persist")
        first.client.delete("/v1/tensors/deleted")
        first.put("w", WEIGHTS)
        expected = first.run("heavy", items(40), use="w:w").content
        first.ended(done := first.submit("relu", {"x": [-1, 1]}))

        first.hold_the_worker()
        jobs = [
            first.run("heavy", items(40), ASYNC | {"idempotency-key": name}, use=f"w:{name}")
            for name in ("w", "kept")
        ]
        jobs = [response.headers["location"] for response in jobs]
        assert_problem(first.client.get(f"{jobs[0]}/result"), 409, "job_not_ready")
        # A job has the program and the inputs as they were when it was made.
        first.client.put("/v1/programs/heavy?share=true", json=DOUBLE)
        first.put("w", [0.0])
        finished = paused_midway(first, jobs[0])
        assert finished < 40
        results = first.state_dir / jobs[0].removeprefix("/v1/") / "results"
        written = results.read_bytes()
        first.crash()

    with Server(tmp_path, *ONE_WORKER, ready=False) as second:
        assert second.client.get(jobs[0]).json()["finished"] >= finished
        assert second.client.get("/v1/programs").json()["programs"][0]["shared"]
        assert list(second.listed()) == ["persisted", "stored", "w"]
        assert [second.fetch(name).tolist() for name in second.listed()] == [[2], [1], [0]]
        for name in ("kept", "replaced"):
            assert_problem(second.call("relu", b"", use=f"x:{name}"), 410, "tensor_lost", name)
        assert second.client.delete("/v1/tensors/kept").status_code == 204
        assert_problem(second.client.get("/v1/tensors/kept"), 404, "tensor_not_found")

        for job in jobs:
            assert second.ended(job)["finished"] == 40
            assert second.client.get(f"{job}/result").content == expected
        assert results.read_bytes().startswith(written[:4]) and results.stat().st_size <= 40 * 64
        again = second.run("heavy", {"x": 1}, ASYNC | {"idempotency-key": "w"})
        assert again.headers["location"] == jobs[0]
        assert tensors_of(second.client.get(f"{done}/result"))["out"].tolist() == [0, 1]
        assert tensors_of(second.run("heavy", b"", use="x:stored"))["out"].tolist() == [2]

        refused = subprocess.run(
            [*COMMAND, "--port", "0", "--state-dir", second.state_dir],
            env=clean_environment(), capture_output=True, text=True, timeout=100,
        )  # fmt: skip
        assert refused.returncode == 1 and "another server uses" in refused.stderr


class TestWorkersThatDie:
    @pytest.fixture(scope="class")
    @staticmethod
    def lone(tmp_path_factory):
        with Server(tmp_path_factory.mktemp("lone"), *ONE_WORKER, command=PATIENT) as server:
            server.client.put("/v1/programs/heavy", json=HEAVY)
            server.client.put("/v1/programs/endless", json=ENDLESS)
            yield server

    def test_an_item_that_kills_its_worker_twice_fails_alone(self, lone):
        # On a cluster this skips the test, before it leaves an endless job behind.
        lone.wait_for_all_workers()
        lone.call("relu", {"x": [3.0]}, keep="out:kept")
        body = {"w": SMALL_W, "2/w": HUGE_W} | items(5)
        job = lone.run("endless", body, ASYNC).headers["location"]
        for death in range(2):
            wait_for(lambda death=death: lone.metric("worker_restarts") == death, 120)
            wait_for(lambda: lone.metric("workers_busy") == 1, 120)
            (worker,) = lone.workers
            wait_for(lambda w=worker: bytes_of_inputs_read(w) > HUGE_W.nbytes / 2, 120)
            worker.kill()
        ended = lone.ended(job)
        assert {item: each["code"] for item, each in ended["errors"].items()} == {
            "2": "worker_died"
        }
        found = tensors_of(lone.client.get(f"{job}/result"))
        assert found == {f"{item}/out": 2 * (item + 1) for item in (0, 1, 3, 4)}
        assert lone.fetch("kept").tolist() == [3]

    def test_a_cancel_keeps_the_items_that_finished(self, lone):
        body = {"w": SMALL_W, "39/w": HUGE_W} | items(40)
        job = lone.run("endless", body, ASYNC).headers["location"]
        wait_for(lambda: lone.client.get(job).json()["finished"])
        cancelled = lone.client.post(f"{job}/cancel").json()
        assert cancelled["state"] == "cancelled" and 0 < cancelled["finished"] < 40
        lone.wait_until_idle()
        assert len(tensors_of(lone.client.get(f"{job}/result"))) == cancelled["finished"]

    def test_a_jobs_deadline_fails_the_items_that_are_left(self, lone):
        job = lone.run("heavy", {"w": WEIGHTS} | items(2000), ASYNC, timeout=0.2)
        ended = lone.ended(job.headers["location"])
        assert ended["finished"] == 2000 and ended["errors"]["1999"]["status"] == 504

    def test_a_running_call_keeps_the_value_that_it_began_with(self, lone, clients):
        lone.put("w", [1.0])
        worker = lone.hold_the_worker()
        call = clients.submit(lone.call, "relu", b"", use="x:w")
        wait_for(lambda: lone.metric("workers_busy") == 1)
        lone.put("w", [2.0])
        lone.client.delete("/v1/tensors/w")
        worker.resume()
        assert tensors_of(call.result())["out"].tolist() == [1]
        # A call lets go of its inputs after its reply.
        wait_for(lambda: not list((lone.state_dir / "tensors").iterdir()))


def test_a_full_disk_is_a_507_that_harms_nothing(tmp_path):
    small_disk = 'mkdir -p "$0" && mount -t tmpfs -o size=12m none "$0" && exec "$@"'
    if subprocess.run(
        ["unshare", "-rm", "sh", "-c", small_disk, tmp_path / "state", "true"]
    ).returncode:
        pytest.skip("this machine allows no mount namespace, which the small disk needs")
    command = ["unshare", "-rm", "sh", "-c", small_disk, tmp_path / "state", *COMMAND]
    with Server(tmp_path, *ONE_WORKER, command=command) as server:
        disk = f"/proc/{server.process.pid}/root{server.state_dir}"
        value = np.arange(2**20, dtype=np.float32)
        assert server.put("first", value).is_success and server.put("second", value).is_success
        free = psutil.disk_usage(disk).free
        assert_problem(server.put("first", -value), 507, "disk_full")
        assert_problem(server.send("POST", "/v1/tensors", {"a": [1], "b": value}), 507, "disk_full")
        assert_problem(server.call("relu", {"x": value}, ASYNC), 507, "disk_full")
        assert psutil.disk_usage(disk).free == free and list(server.listed()) == ["first", "second"]

        job = server.submit("relu", b"", use="x:first")
        wait_for(lambda: (server.client.get(job).json()["waiting_for"] or {}).get("status") == 507)

        def fill_for_good():
            """Each attempt of the job takes the free room for a moment, and then gives it back."""
            with server.suspended(), open(f"{disk}/filler", "ab", buffering=0) as filler:
                with pytest.raises(OSError):
                    while True:
                        filler.write(bytes(4096))
                return not Path(disk, job.removeprefix("/v1/"), "results").stat().st_size

        wait_for(fill_for_good)
        assert_problem(server.client.put("/v1/programs/p", json=DOUBLE), 507, "disk_full")
        assert (tensors_of(server.call("relu", b"", use="x:first"))["out"] == value).all()

        assert server.client.delete("/v1/tensors/second").status_code == 204
        subprocess.run(["rm", f"{disk}/filler"], check=True)
        assert server.ended(job)["state"] == "done"
        assert (tensors_of(server.client.get(f"{job}/result"))["out"] == value).all()
        assert "Traceback" not in server.log


def test_a_folder_of_format_1_keeps_its_keys(tmp_path):
    old = sqlite3.connect(tmp_path / "gradwire.db", isolation_level=None)
    old.executescript(f"{database._MIGRATIONS[0]} PRAGMA user_version = 1;")
    key = Keys(old).create("ada", admin=True)
    old.close()
    new = database.connect(tmp_path)
    assert Keys(new).user_of(key).name == "ada"
    assert new.execute("SELECT count(*) FROM tensors").fetchone() == (0,)
    new.close()
