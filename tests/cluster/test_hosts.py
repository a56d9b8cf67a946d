"""The commands of docs/scaling.md, on three hosts that share no memory, files or processes.

The head computes nothing, so every answer has crossed a link.
"""

import secrets
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from app.store import database
from app.store.keys import Keys
from tests.cluster.hosts import network
from tests.cluster.nodes import Node, held, only_on, wait_for_workers
from tests.cluster.work import LARGE, assert_all_added, items, keep_doubled, plus_one
from tests.support.server import (
    COMMAND,
    Server,
    assert_problem,
    clean_environment,
    tensors_of,
    wait_for,
)

HEAD = "10.0.0.1:6379"
SECOND_ADDRESS = "10.0.0.33"
TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


def start_node(host, *flags):
    log = host.tmp / f"node-{secrets.token_hex(4)}.log"
    node = Node(log, flags, TOKEN, command=(*host.enter, *COMMAND))
    wait_for(node.has_started, 120)
    return node


@contextmanager
def serving_on(host):
    with closing(database.connect(host.tmp / "state")) as connection:
        key = Keys(connection).create("admin", True)
    flags = ("--ray", HEAD, "--workers", 1, "--host", host.ip, "--state-dir", "/tmp/state")
    with Server(host.tmp, *flags, command=(*host.enter, *COMMAND), env=TOKEN, ready=False) as run:
        run.url = f"http://{host.ip}:{run.port}"
        server = run.with_key(key)
        # nsenter passes no signal on.
        (process,) = psutil.Process(run.process.pid).children()
        try:
            yield server
        finally:
            server.client.close()
            process.terminate()
            run.process.wait(60)
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with network(tmp_path_factory.mktemp("hosts"), "head", "near", "far") as made:
        made[2].add_address(SECOND_ADDRESS)
        yield made
        assert [host.attempts_to_leave for host in made] == [0, 0, 0]


@pytest.fixture(scope="module")
def started(hosts):
    head, near, _ = hosts
    start_node(head, "--head", HEAD, "--cpus", 0)
    with serving_on(head) as server:
        yield SimpleNamespace(server=server, nodes=[start_node(near, "--join", HEAD)])


@pytest.fixture
def trio(hosts, started):
    """With one idle worker on each of the two other hosts."""
    if len(started.nodes) < 2:
        started.nodes.append(start_node(hosts[2], "--join", "head:6379", "--ip", SECOND_ADDRESS))
    wait_for_workers(started.server, 2)
    wait_for(lambda: all(len(node.actors) == 1 for node in started.nodes))
    return started


def test_a_node_has_the_address_that_it_names_or_that_of_its_route(trio):
    for address in ("10.0.0.1", "10.0.0.2", SECOND_ADDRESS):
        assert f"at {address} joined" in trio.server.log


def test_a_node_with_a_wrong_token_is_told_so(hosts, started):
    command = [*hosts[2].enter, *COMMAND, "node", "--join", HEAD]
    env = clean_environment(RAY_AUTH_TOKEN="0" * 64)
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert ended.returncode and "cannot join" in ended.stderr and "Traceback" not in ended.stderr


def test_the_object_store_fits_a_small_shared_memory(trio):
    for node in trio.nodes:
        (raylet,) = (process for process in node.processes if process.name() == "raylet")
        assert "--plasma_directory=/dev/shm" in raylet.cmdline()


def test_tensors_reach_each_host_from_the_server_and_from_the_other(trio, clients):
    server, (near, far) = trio.server, trio.nodes
    assert server.put("durable", LARGE).is_success
    for node in (near, far):
        with only_on(node, trio, server, clients):
            if node is near:
                keep_doubled(server, "kept")
            np.testing.assert_array_equal(tensors_of(plus_one(server, "durable"))["out"], LARGE + 1)
            out = tensors_of(plus_one(server, "kept"))["out"]
            np.testing.assert_array_equal(out, 2 * LARGE + 1)
    np.testing.assert_array_equal(server.fetch("kept"), 2 * LARGE)


def test_a_server_can_run_on_a_host_that_joined(hosts, trio):
    with serving_on(hosts[1]) as server:
        wait_for_workers(server, 2)
        assert_all_added(server.call("add", items(8)), 8)


def test_a_link_that_is_cut_loses_only_what_was_kept_beyond_it(hosts, trio, clients):
    server, (near, far) = trio.server, trio.nodes
    assert server.put("durable", LARGE).is_success
    with only_on(far, trio, server, clients):
        assert plus_one(server, "durable").status_code == 200
        keep_doubled(server, "gone")
    with held(near, far):
        job = server.submit("add", items(40))
        wait_for(lambda: server.metric("workers_busy") == 2)
        hosts[2].set_link("down")
        trio.nodes.remove(far)
    try:
        # Asked before anyone can know, so the other node tries to fetch it.
        assert_problem(plus_one(server, "gone"), 410, "tensor_lost")
        described = server.ended(job)
    finally:
        hosts[2].set_link("up")
    assert (described["state"], described["finished"], described["errors"]) == ("done", 40, {})
    assert_all_added(server.client.get(f"{job}/result"), 40)
    np.testing.assert_array_equal(tensors_of(plus_one(server, "durable"))["out"], LARGE + 1)
    # It has been given up for good, so it must end, for its supervisor to start it again.
    assert far.process.wait(120) != 0


def test_a_host_that_was_cut_off_can_join_again(trio, clients):
    with only_on(trio.nodes[1], trio, trio.server, clients):
        assert_all_added(trio.server.call("add", items(1)), 1)
