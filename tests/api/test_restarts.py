"""What the server held only in memory is saved when it stops, and its clocks run on."""

import time

import numpy as np

from tests.api.test_durability import ENDLESS, HUGE_W, ONE_WORKER, bytes_of_inputs_read
from tests.support.server import ASYNC, Server, assert_problem, rows_of, wait_for


def test_kept_tensors_are_saved_as_far_as_the_quota_allows(tmp_path):
    flags = (*ONE_WORKER, "--user-max-storage-bytes", 4000, "--drain-timeout", 3)
    with Server(tmp_path, *flags) as first:
        first.put("w", [1.0], share=True)
        first.call("add", {"b": 1.0}, use="a:w", keep="out:w")
        first.call("relu", {"x": np.ones(1000)}, keep="out:large")
        first.call("relu", {"x": [1.0]}, keep="out:passing", ttl=1000)
        # This call outlasts the drain, which must not leave the others unsaved.
        stuck = first.connect()
        stuck.sendall(
            b"POST /v1/ops/relu HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n"
            b"expect: 100-continue\r\n\r\n"
        )
        assert b" 100 " in stuck.recv(100)
    stuck.close()
    assert first.process.returncode == 0 and "saved 1 kept" in first.log
    (lost,) = (line for line in first.log.splitlines() if "could not be saved" in line)
    assert "tensor large" in lost and "your limit is" in lost

    with Server(tmp_path, *ONE_WORKER, "--drain-timeout", 0) as second:
        assert second.fetch("w").tolist() == [2]
        assert [(n, t["durable"], t["shared"]) for n, t in second.listed().items()] == [
            ("w", True, True)
        ]
        for name in ("large", "passing"):
            assert_problem(second.client.get(f"/v1/tensors/{name}"), 410, "tensor_lost")
        second.call("relu", {"x": [1.0]}, keep="out:late")
    assert "late is lost, as it could not be saved: --drain-timeout" in second.log


def test_a_ttl_and_an_items_dead_workers_count_across_a_crash(tmp_path):
    def kill_the_worker_on_the_item(server):
        (worker,) = server.workers
        wait_for(lambda: bytes_of_inputs_read(worker) > HUGE_W.nbytes / 2)
        worker.kill()

    with Server(tmp_path, *ONE_WORKER) as first:
        first.wait_for_all_workers()
        first.client.put("/v1/programs/endless", json=ENDLESS)
        job = first.run("endless", {"w": HUGE_W, "x": np.float32(1)}, ASYNC).headers["location"]
        kill_the_worker_on_the_item(first)
        wait_for(lambda: first.metric("worker_restarts") == first.metric("workers_busy") == 1)
        first.put("brief", [1.0], ttl=1)
        first.put("used", [1.0], ttl=60)
        time.sleep(1.1)
        first.fetch("used")
        used_at = time.time()
        first.put("down", [1.0], ttl=0.5)
        first.crash()
    time.sleep(0.55)

    with Server(tmp_path, *ONE_WORKER, ready=False) as second:
        assert list(second.listed()) == ["used"]
        (expires,) = rows_of(second.state_dir, "SELECT expires FROM tensors WHERE name = 'used'")[0]
        assert expires > used_at + 60
        second.wait_until_ready()
        kill_the_worker_on_the_item(second)
        assert second.ended(job)["errors"]["0"]["code"] == "worker_died"
