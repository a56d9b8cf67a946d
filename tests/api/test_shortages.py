"""A server with few file descriptors and little address space refuses in words, and recovers."""

import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import psutil
import pytest

from tests.support.server import (
    COMMAND,
    Server,
    assert_problem,
    clean_environment,
    npy,
    npz,
    tensors_of,
    wait_for,
)

MIB = 1 << 20
FILES = 128


def under(*limits):
    script = "".join(f"ulimit {limit} && " for limit in limits) + 'exec "$@"'
    return ["sh", "-c", script, "sh", *COMMAND]


def ones(mebibytes):
    return np.ones(int(mebibytes * MIB) // 4, np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory, cluster):
    if cluster:
        pytest.skip("Ray needs more than these limits allow")
    command = under(f"-n {FILES}", f"-v {1024 * 1024}")
    flags = ("--workers", 1, "--max-body-bytes", 1 << 32)
    with Server(tmp_path_factory.mktemp("tight"), *flags, command=command) as running:
        yield running
        assert running.metric("worker_restarts") == 0
        assert "Traceback" not in running.log


@contextmanager
def lowered(process, kind, soft):
    before = process.rlimit(kind)
    process.rlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        process.rlimit(kind, before)


def no_more_files(server):
    """Even one that is closed now cannot be opened again."""
    return lowered(psutil.Process(server.process.pid), resource.RLIMIT_NOFILE, 3)


def free_idle_buffers(server):
    """Any shortage does that. This leaves one connection open, and no other."""
    front = psutil.Process(server.process.pid)
    wait_for(lambda: len(front.net_connections()) <= 2)
    assert server.put("stored", ones(2)).is_success
    with no_more_files(server):
        refused = server.client.get("/v1/tensors/stored")
    assert_problem(refused, 429, "memory_full", "file descriptors")
    wait_for(lambda: all(m.size < MIB for m in front.memory_maps() if "memfd" in m.path), 10)


def assert_relu_works(server, x):
    assert np.array_equal(tensors_of(server.call("relu", {"x": x}))["out"], x)


@pytest.mark.parametrize(("limit", "words"), [("-n 32", "ulimit -n"), ("-v 400000", "ulimit -v")])
def test_too_little_to_start_is_said_in_one_line(tmp_path, limit, words):
    environment = clean_environment(GRADWIRE_STATE_DIR=str(tmp_path), GRADWIRE_PORT="0")
    done = subprocess.run(under(limit), env=environment, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert words in line
    assert done.returncode == 1


def test_all_promised_connections_are_served_and_a_flood_gets_429(server):
    promised = server.client.get("/v1/limits").json()["max_connections"]
    assert f"max_connections is {promised}, as ulimit -n" in server.log
    with ExitStack() as stack:
        flood = [stack.enter_context(server.connect()) for _ in range(2 * FILES)]
        for each in flood:
            each.sendall(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
        statuses = []
        for each in flood:
            statuses.append(int(each.recv(4096).split()[1]))
            if statuses[-1] == 429:
                each.close()
    # The test's own client has one connection.
    assert statuses == [200] * (promised - 1) + [429] * (len(flood) - promised + 1)


def test_many_calls_at_once_are_right_or_429(server):
    x = ones(1.5)
    options = {"content": npz(x=x), "timeout": 120}
    with httpx.Client(base_url=server.url, trust_env=False) as http, ThreadPoolExecutor(20) as team:
        replies = list(team.map(lambda _: http.post("/v1/ops/relu", **options), range(60)))
    assert {200} <= {reply.status_code for reply in replies} <= {200, 429}
    assert all((tensors_of(r)["out"] == x).all() for r in replies if r.status_code == 200)


def test_a_worker_goes_through_more_residents_than_it_has_descriptors(server):
    server.send("POST", "/v1/tensors", {f"t{n}": np.float32([n]) for n in range(FILES + 9)})
    for n in range(FILES + 9):
        assert server.call("relu", b"", use=f"x:t{n}", format="json").json() == {"out": [n]}
    server.clear()


def test_each_step_of_a_request_may_be_the_one_that_finds_no_descriptor(server):
    x, front = ones(2), psutil.Process(server.process.pid)
    requests = (
        lambda: server.call("relu", {"x": x}, format="npy"),
        lambda: server.client.get("/v1/tensors/stored"),
        lambda: server.put("stored", x),
        lambda: server.call("relu", {"x": x}, {"prefer": "respond-async"}),
    )
    for request in requests:
        for spare in range(12):
            free_idle_buffers(server)
            taken = set(map(int, os.listdir(f"/proc/{front.pid}/fd")))
            free = [fd for fd in range(FILES) if fd not in taken]
            with lowered(front, resource.RLIMIT_NOFILE, free[spare]):
                reply = request()
            if reply.is_success:
                break
            assert_problem(reply, 429, "memory_full", "file descriptors")
        assert reply.is_success and spare > 0
        if reply.headers["content-type"] == "application/x-npy":
            assert reply.content == npy(x)
    job = reply.headers["location"]
    assert server.ended(job)["state"] == "done"
    assert np.array_equal(tensors_of(server.client.get(f"{job}/result"))["out"], x)
    server.clear()


def test_a_connection_waits_for_a_descriptor(server):
    with no_more_files(server):
        waiting = server.connect()
        waiting.sendall(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
        waiting.settimeout(0.2)
        with pytest.raises(TimeoutError):
            waiting.recv(12)
    with waiting:
        waiting.settimeout(60)
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_what_the_limits_admit_fits_the_address_space(server):
    limits = server.client.get("/v1/limits").json()
    largest = limits["max_body_bytes"] / MIB
    assert f"max_body_bytes is {limits['max_body_bytes']}, as ulimit -v" in server.log
    assert_problem(server.call("relu", {"x": ones(largest)}), 413, "body_too_large")
    # Each leaves mappings behind that are too short for the next.
    for share in (0.4, 0.55, 0.7, 0.85, 0.99):
        assert_relu_works(server, ones(share * largest))


def test_address_space_that_runs_out_is_a_429_or_a_413(server):
    front, (worker,) = psutil.Process(server.process.pid), server.workers
    free_idle_buffers(server)
    with lowered(front, resource.RLIMIT_AS, front.memory_info().vms + 8 * MIB):
        assert_problem(server.call("relu", {"x": ones(20)}), 429, "memory_full", "address space")
        assert_problem(server.call("relu", {"x": ones(60)}), 413, "result_too_large", "ulimit -v")
    assert_relu_works(server, ones(20))
    # The worker makes room by dropping the mappings of that call.
    server.put("stored", ones(20))
    with lowered(worker, resource.RLIMIT_AS, worker.memory_info().vms + 8 * MIB):
        assert tensors_of(server.call("mean", b"", use="x:stored", format="npz"))["out"] == 1
        assert_problem(server.call("relu", {"x": ones(60)}), 413, "result_too_large")
    assert_relu_works(server, ones(60))
