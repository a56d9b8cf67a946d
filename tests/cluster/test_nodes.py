"""Nodes and actors that join, stall and die under a running server.

An actor is held with SIGSTOP wherever a test needs it busy, or needs to know which one computes.
"""

import os

import numpy as np
import psutil
import pytest

from tests.cluster.nodes import Cluster, held, only_on, serving, wait_for_workers
from tests.cluster.work import LARGE, SMALL, assert_all_added, items, keep_doubled, plus_one
from tests.support.gpu import EMULATOR
from tests.support.server import Server, assert_problem, npz, suspend, tensors_of, wait_for

ENDLESS = npz(np.savez_compressed, a=np.zeros((9000, 9000), "f2"))
ENDLESS_PARAMS = {"columns": "a:a,b:a", "axes": 1, "outputs": "out"}


@pytest.fixture(scope="module")
def own_cluster():
    with Cluster() as started:
        yield started


@pytest.fixture(scope="module")
def running(own_cluster, tmp_path_factory):
    with serving(own_cluster, tmp_path_factory.mktemp("nodes")) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def pair(own_cluster, running):
    """The server, with one idle worker on each of two nodes."""
    while len(own_cluster.nodes) < 2:
        own_cluster.add_node()
    wait_for_workers(running, 2)
    wait_for(lambda: running.metric("workers_busy") == 0)
    wait_for(lambda: all(len(node.actors) == 1 for node in own_cluster.nodes))
    return running


def test_a_batch_is_spread_over_the_nodes(own_cluster, pair, clients):
    with held(*own_cluster.nodes):
        call = clients.submit(pair.call, "add", items(40))
        wait_for(lambda: pair.metric("workers_busy") == 2)
    assert_all_added(call.result(), 40)


@pytest.mark.parametrize("home", [0, 1])
def test_calls_go_to_their_data(own_cluster, pair, clients, home):
    with only_on(own_cluster.nodes[home], own_cluster, pair, clients):
        keep_doubled(pair, "near")
    # The other worker was idle last, and would be next. A call that went there would hang.
    with held(own_cluster.nodes[1 - home]):
        for _ in range(3):
            out = tensors_of(plus_one(pair, "near", timeout=20))["out"]
            np.testing.assert_array_equal(out, 2 * LARGE + 1)
    with only_on(own_cluster.nodes[1 - home], own_cluster, pair, clients):
        np.testing.assert_array_equal(tensors_of(plus_one(pair, "near"))["out"], 2 * LARGE + 1)


def test_a_user_with_a_queue_does_not_hold_up_another(own_cluster, tmp_path, clients):
    with serving(own_cluster, tmp_path) as server:
        ada, bob = server.as_user("ada", admin=True), server.as_user("bob")
        with held(*own_cluster.nodes):
            endless = (ada.call, "tensordot", ENDLESS)
            first = [clients.submit(*endless, **ENDLESS_PARAMS, timeout=8) for _ in range(2)]
            wait_for(lambda: ada.metric("workers_busy") == 2)
            later = [clients.submit(*endless, **ENDLESS_PARAMS) for _ in range(3)]
            wait_for(lambda: ada.metric("queued_calls") == 3)
            last = clients.submit(bob.call, "softmax", SMALL)
            wait_for(lambda: ada.metric("queued_calls") == 4)
        assert last.result().status_code == 200
        assert not any(call.done() for call in later)
        assert ada.client.delete("/v1/users/ada/calls").is_success
        assert not any(call.result().is_success for call in (*first, *later))


def test_a_deadline_stops_the_work_and_spares_the_actor(pair):
    def spared():
        wait_for_workers(pair, 2)
        restarts = pair.metric("worker_restarts")
        response = pair.call("tensordot", ENDLESS, **ENDLESS_PARAMS, timeout=5)
        assert_problem(response, 504, "deadline_exceeded")
        wait_for(lambda: pair.metric("workers_busy") == 0)
        wait_for_workers(pair, 2)
        return pair.metric("worker_restarts") == restarts

    # An actor has a second to stop, which a pause of the machine can take from it.
    assert any(spared() for _ in range(3))


def test_an_actor_that_ignores_a_cancel_is_replaced(own_cluster, pair):
    restarts = pair.metric("worker_restarts")
    with held(*own_cluster.nodes):
        assert_problem(pair.call("softmax", SMALL, timeout=5), 504, "deadline_exceeded")
        wait_for(lambda: pair.metric("worker_restarts") == restarts + 1)
    assert pair.call("softmax", SMALL).status_code == 200


def test_an_actor_that_dies_fails_its_call_and_loses_no_tensor(own_cluster, pair, clients):
    keep_doubled(pair, "safe")
    actors = [actor for node in own_cluster.nodes for actor in node.actors]
    before = [actor.cpu_times().user for actor in actors]
    call = clients.submit(pair.call, "tensordot", ENDLESS, **ENDLESS_PARAMS)
    # A call that has not reached its actor yet would run again.
    wait_for(lambda: any(a.cpu_times().user > t + 1 for a, t in zip(actors, before, strict=True)))
    for actor in actors:
        actor.kill()
    assert_problem(call.result(), 500, "worker_died")
    wait_for_workers(pair, 2)
    np.testing.assert_array_equal(tensors_of(plus_one(pair, "safe"))["out"], 2 * LARGE + 1)


def test_a_fault_in_the_relay_fails_the_call_and_spares_the_actor(own_cluster, tmp_path, clients):
    with serving(own_cluster, tmp_path) as server:
        assert server.put("unreadable", LARGE).is_success
        (file,) = (path for path in (server.state_dir / "tensors").rglob("*") if path.is_file())
        # The server checks the file first, so it is spoiled while the call waits for the relay.
        (relay,) = psutil.Process(server.process.pid).children()
        suspend(relay)
        call = clients.submit(plus_one, server, "unreadable", timeout=20)
        wait_for(lambda: server.metric("workers_busy") == 1)
        file.unlink()
        file.mkdir()
        relay.resume()
        assert_problem(call.result(), 500, "internal_error")
        assert server.metric("worker_restarts") == 0


def test_a_job_survives_the_server_and_no_actor_does(own_cluster, pair, tmp_path):
    def actors():
        return sum(len(node.actors) for node in own_cluster.nodes)

    with serving(own_cluster, tmp_path) as first, held(*own_cluster.nodes):
        job = first.submit("add", items(8))
        wait_for(lambda: first.metric("workers_busy") == 2)
        first.process.kill()
    wait_for(lambda: actors() == 2, 120)
    with serving(own_cluster, tmp_path) as second:
        assert second.ended(job)["state"] == "done"
        assert_all_added(second.client.get(f"{job}/result"), 8)


def test_an_actor_that_dies_on_a_chunk_costs_no_item(own_cluster, pair):
    with held(*own_cluster.nodes) as actors:
        job = pair.submit("add", items(12))
        wait_for(lambda: pair.metric("workers_busy") == 2)
        for actor in actors:
            actor.kill()
    assert pair.ended(job)["errors"] == {}
    assert_all_added(pair.client.get(f"{job}/result"), 12)


def test_a_node_that_dies_loses_only_what_it_kept(own_cluster, pair, clients):
    head, doomed = own_cluster.nodes
    assert pair.put("durable", LARGE).is_success
    with only_on(doomed, own_cluster, pair, clients):
        assert plus_one(pair, "durable").status_code == 200
        keep_doubled(pair, "gone")
    with only_on(head, own_cluster, pair, clients):
        keep_doubled(pair, "stays")
    with held(head, doomed):
        job = pair.submit("add", items(40))
        wait_for(lambda: pair.metric("workers_busy") == 2)
        own_cluster.kill_node(doomed)

    described = pair.ended(job)
    assert (described["state"], described["finished"], described["errors"]) == ("done", 40, {})
    assert_all_added(pair.client.get(f"{job}/result"), 40)
    wait_for_workers(pair, 1)
    assert_problem(plus_one(pair, "gone"), 410, "tensor_lost")
    assert "gone" not in pair.listed()
    np.testing.assert_array_equal(tensors_of(plus_one(pair, "durable"))["out"], LARGE + 1)
    np.testing.assert_array_equal(pair.fetch("stays"), 2 * LARGE)


def test_a_node_that_joins_helps_a_running_job_and_a_call_outlives_it(
    own_cluster, running, clients
):
    for node in own_cluster.nodes[1:]:
        own_cluster.kill_node(node)
    wait_for_workers(running, 1)
    with held(own_cluster.nodes[0]):
        job = running.submit("add", items(8))
        wait_for(lambda: running.metric("workers_busy") == 1)
        newcomer = own_cluster.add_node()
        wait_for(lambda: running.client.get(job).json()["finished"] > 0, 300)
        wait_for(lambda: running.metric("workers_busy") == 1)
        with held(newcomer):
            call = clients.submit(running.call, "softmax", SMALL)
            wait_for(lambda: running.metric("workers_busy") == 2)
            own_cluster.kill_node(newcomer)
    assert tensors_of(call.result())["out"].tolist() == [0.5, 0.5]
    assert running.ended(job)["state"] == "done"
    assert_all_added(running.client.get(f"{job}/result"), 8)


def test_a_gpu_comes_and_goes_with_its_node(own_cluster, running):
    assert_problem(running.call("softmax", SMALL, device="cuda"), 422, "device_unavailable")
    path = os.pathsep.join(filter(None, [str(EMULATOR), os.environ.get("PYTHONPATH")]))
    node = own_cluster.add_node(PYTHONPATH=path, RAY_OVERRIDE_RESOURCES='{"GPU": 1}')
    wait_for_workers(running, 1, "cuda:0")
    few = {"a": LARGE[:99], "b": LARGE[:99]}
    for name in ("copied", "only_there"):
        assert running.call("add", few, keep=f"out:{name}", device="cuda").status_code == 204
    there = plus_one(running, "copied")
    assert there.headers["gradwire-device"] == "cuda:0"
    for response in (there, plus_one(running, "copied", device="cpu")):
        np.testing.assert_array_equal(tensors_of(response)["out"], 2 * LARGE[:99] + 1)

    own_cluster.kill_node(node)
    wait_for_workers(running, 0, "cuda:0")
    assert_problem(plus_one(running, "only_there"), 410, "tensor_lost")
    assert_problem(running.call("softmax", SMALL, device="cuda"), 503, "starting")
    assert plus_one(running, "copied").status_code == 200
    assert running.client.get("/readyz").status_code == 200


def test_the_server_outlasts_its_cluster(own_cluster, running, clients):
    assert running.put("durable", LARGE).is_success
    keep_doubled(running, "gone")
    with held(*own_cluster.nodes):
        job = running.submit("add", items(8))
        call = clients.submit(running.call, "softmax", SMALL)
        wait_for(lambda: running.metric("queued_calls") + running.metric("workers_busy") >= 3)
        own_cluster.kill()
    assert_problem(call.result(), 503, "starting", "cannot be reached")
    assert_problem(running.call("softmax", SMALL), 503, "starting", "cannot be reached")
    assert_problem(running.client.get("/readyz"), 503, "starting")
    assert running.client.get("/healthz").status_code == 200
    np.testing.assert_array_equal(running.fetch("durable"), LARGE)

    own_cluster.add_node()
    running.wait_until_ready()
    assert running.ended(job)["state"] == "done"
    assert_all_added(running.client.get(f"{job}/result"), 8)
    np.testing.assert_array_equal(tensors_of(plus_one(running, "durable"))["out"], LARGE + 1)
    assert_problem(plus_one(running, "gone"), 410, "tensor_lost")


def test_a_wrong_token_gets_no_workers(own_cluster, tmp_path):
    env = own_cluster.env | {"RAY_AUTH_TOKEN": "0" * 64}
    with Server(tmp_path, "--ray", own_cluster.address, env=env, ready=False) as server:
        wait_for(lambda: "no Ray cluster at" in server.log, 120)
        assert_problem(server.call("softmax", SMALL), 503, "starting")
