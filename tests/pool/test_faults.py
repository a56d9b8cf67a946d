"""Real workers that are busy, stuck, killed or told to stop.

A worker is held with SIGSTOP wherever a test needs it busy, so that no test races a computation.
"""

import os
import signal

import httpx
import numpy as np
import psutil
import pytest

from tests.support.server import PATIENT, Server, assert_problem, npz, tensors_of, wait_for

SMALL = {"x": np.zeros(2)}
# Many seconds of work from a small request.
ENDLESS = npz(np.savez_compressed, a=np.zeros((9000, 9000), "f2"))
ENDLESS_PARAMS = {"columns": "a:a,b:a", "axes": 1, "outputs": "out"}


LONE = ("--workers", 1, "--threads", 1, "--max-queue", 2)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("lone"), *LONE, command=PATIENT) as running:
        yield running


@pytest.fixture
def lone(shared):
    """With its one worker idle."""
    shared.wait_until_idle()
    return shared


@pytest.fixture
def doomed(tmp_path):
    with Server(tmp_path, *LONE) as running:
        yield running


def hold_a_call(server, clients):
    server.hold_the_worker()
    call = clients.submit(server.call, "softmax", SMALL)
    wait_for(lambda: server.metric("workers_busy") == 1)
    return call


def start_a_long_call(server, clients, **params):
    """Returns once a worker is well into it, with that worker."""
    # One that is still starting is busy too.
    server.wait_for_all_workers()
    before = {worker: worker.cpu_times().user for worker in server.workers}
    call = clients.submit(server.call, "tensordot", ENDLESS, **ENDLESS_PARAMS, **params)
    busy = wait_for(lambda: [w for w, spent in before.items() if w.cpu_times().user > spent + 0.3])
    return call, busy[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_full_queue_is_refused_while_health_and_checks_go_on(lone, clients):
    calls = [hold_a_call(lone, clients)]
    assert_problem(lone.call("softmax", SMALL, axis=3), 422, "invalid_parameter")
    calls += [clients.submit(lone.call, "softmax", SMALL) for _ in range(2)]
    wait_for(lambda: lone.metric("queued_calls") == 2)

    refused = lone.call("softmax", SMALL)
    assert_problem(refused, 429, "queue_full")
    assert refused.headers["retry-after"] == "1"
    assert lone.client.get("/healthz").status_code == lone.client.get("/readyz").status_code == 200
    lone.workers[0].resume()
    assert [tensors_of(call.result())["out"].tolist() for call in calls] == [[0.5, 0.5]] * 3


def test_a_deadline_counts_the_time_in_the_queue(lone, clients):
    first = hold_a_call(lone, clients)
    assert_problem(lone.call("softmax", SMALL, timeout=0.1), 504, "deadline_exceeded", "0.1 s")
    assert lone.metric("queued_calls") == 0
    lone.workers[0].resume()
    assert first.result().status_code == 200


def test_a_deadline_stops_the_work_and_spares_the_worker(lone):
    workers = lone.workers
    response = lone.call("tensordot", ENDLESS, **ENDLESS_PARAMS, timeout=3)
    assert_problem(response, 504, "deadline_exceeded")
    assert lone.call("softmax", SMALL).status_code == 200
    assert lone.workers == workers


def test_a_worker_that_ignores_a_cancel_is_replaced(doomed):
    doomed.put("x", SMALL["x"])
    stuck = doomed.hold_the_worker()
    # With no body to wait for, the call reaches the worker before its deadline can pass.
    assert doomed.call("softmax", b"", use="x:x", timeout=1).status_code == 504
    assert doomed.call("softmax", SMALL).status_code == 200
    assert is_gone(stuck)


def test_a_client_that_hangs_up_leaves_the_queue(lone, clients):
    first = hold_a_call(lone, clients)
    with lone.connect() as connection:
        connection.sendall(b'POST /v1/ops/softmax HTTP/1.1\r\nContent-Length: 10\r\n\r\n{"x": [1]}')
        wait_for(lambda: lone.metric("queued_calls") == 1)
    wait_for(lambda: lone.metric("queued_calls") == 0)
    lone.workers[0].resume()
    assert first.result().status_code == 200
    wait_for(lambda: lone.metric("buffer_bytes_in_use") == 0)


def test_a_worker_that_dies_fails_only_its_own_call(lone, clients):
    lost, worker = start_a_long_call(lone, clients)
    queued = clients.submit(lone.call, "softmax", SMALL)
    wait_for(lambda: lone.metric("queued_calls") == 1)
    worker.kill()
    assert_problem(lost.result(), 500, "worker_died", "Killed")
    assert queued.result().status_code == 200
    assert len(lone.workers) == 1 and lone.metric("buffer_bytes_in_use") == 0


def test_a_call_that_a_dead_worker_never_saw_goes_to_the_next(lone, clients):
    call = hold_a_call(lone, clients)
    lone.workers[0].kill()
    assert call.result().status_code == 200


@pytest.mark.parametrize("sign", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(doomed, clients, sign):
    workers = doomed.workers
    calls = [hold_a_call(doomed, clients), clients.submit(doomed.call, "softmax", SMALL)]
    wait_for(lambda: doomed.metric("queued_calls") == 1)
    # To the whole group, as a terminal sends it.
    os.killpg(doomed.process.pid, sign)
    wait_for(lambda: doomed.client.get("/readyz").status_code == 503)
    assert_problem(doomed.call("softmax", SMALL), 503, "draining")

    workers[0].resume()
    assert [call.result().status_code for call in calls] == [200, 200]
    assert doomed.process.wait(20) == 0
    assert all(map(is_gone, workers)) and "Traceback" not in doomed.log


def test_a_second_ctrl_c_stops_at_once(doomed, clients):
    call = hold_a_call(doomed, clients)
    doomed.process.send_signal(signal.SIGINT)
    wait_for(lambda: doomed.client.get("/readyz").status_code == 503)
    doomed.process.send_signal(signal.SIGINT)
    assert_problem(call.result(), 503, "draining")
    assert doomed.process.wait(20) == 0


def test_an_upload_that_outlasts_the_drain_is_told_so(tmp_path):
    with Server(tmp_path, "--drain-timeout", 0) as server, server.connect() as connection:
        connection.sendall(b"POST /v1/ops/softmax HTTP/1.1\r\nContent-Length: 99\r\n\r\nPK")
        wait_for(lambda: server.metric("buffer_bytes_in_use") == 2)
        server.process.terminate()
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 503")
        assert server.process.wait(20) == 0 and "Traceback" not in server.log


def test_kill_9_leaves_nothing_behind(tmp_path, clients):
    with Server(tmp_path, "--workers", 2, "--threads", 1) as server:
        workers = server.workers
        call, busy = start_a_long_call(server, clients)
        shared = [m.path for m in busy.memory_maps() if "gradwire" in m.path and "memfd" in m.path]
        assert shared and not any("/dev/shm" in m.path for m in busy.memory_maps())
        server.process.kill()
        wait_for(lambda: all(map(is_gone, workers)), seconds=5)
        assert isinstance(call.exception(), httpx.TransportError)


def test_calls_are_refused_until_a_worker_is_ready(tmp_path):
    cold = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    with Server(tmp_path, "--workers", 1, env=cold, ready=False) as server:
        assert server.client.get("/healthz").status_code == 200
        assert_problem(server.client.get("/readyz"), 503, "starting")
        assert_problem(server.call("softmax", SMALL), 503, "starting")
