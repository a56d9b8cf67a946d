"""One worker, and users who hold it. Nothing here is timed: what is held stays held."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.server import Server, assert_problem, suspend, wait_for

SMALL = {"x": np.zeros(2, np.float32)}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("spares"), "--workers", 1, "--spare-workers", 2) as server:
        assert len(server.workers) == 1
        users = {name: server.as_user(name) for name in ("ann", "bob", "eve")}
        boss = server.as_user("boss", admin=True)
        wait_for(lambda: boss.metric("workers_live") == 2)
        yield SimpleNamespace(boss=boss, **users)
        assert "Traceback" not in server.log


def usage(team, name):
    users = team.boss.client.get("/v1/usage").json()["users"]
    return next(user for user in users if user["name"] == name)


def load_of(team, name):
    return tuple(map(usage(team, name).get, ("running", "queued")))


def suspend_the_worker_of(user):
    """A user's next call goes to the worker that had their last, and so has mapped the file."""
    user.put("mark", SMALL["x"])
    assert user.call("relu", b"", use="x:mark").is_success
    newest = max(
        (user.state_dir / "tensors").iterdir(), key=lambda file: file.stat().st_mtime_ns
    ).name
    (worker,) = (w for w in user.workers if any(newest in m.path for m in w.memory_maps()))
    suspend(worker)
    return worker


# This comes first, as on a slow machine the others may start that spare too.
def test_another_spare_starts_when_a_second_user_holds_the_first(team, clients):
    team.boss.wait_until_idle()
    for worker in (held := team.boss.workers):
        suspend(worker)
    calls = [clients.submit(user.call, "relu", SMALL) for user in (team.ann, team.bob)]
    wait_for(lambda: team.boss.metric("workers_busy") == 2)
    assert len(held) == 2 and team.eve.call("relu", SMALL).is_success
    for worker in held:
        worker.resume()
    assert all(call.result().is_success for call in calls)


def test_a_user_who_holds_every_worker_leaves_the_spare_to_others(team, clients):
    held = suspend_the_worker_of(team.ann)
    job = team.ann.submit("relu", {"0/x": SMALL["x"], "1/x": SMALL["x"]})
    wait_for(lambda: load_of(team, "ann") == (1, 1))
    call = clients.submit(team.ann.call, "relu", SMALL)
    wait_for(lambda: load_of(team, "ann") == (1, 2))
    assert team.bob.call("relu", SMALL).is_success
    assert team.bob.ended(team.bob.submit("relu", SMALL))["state"] == "done"
    assert load_of(team, "ann") == (1, 2)
    held.resume()
    assert call.result().is_success and team.ann.ended(job)["state"] == "done"


def test_a_restart_is_the_time_of_whoever_caused_it(team, clients):
    team.boss.wait_until_idle()
    before, spent = team.boss.workers, usage(team, "ann")["compute_seconds"]
    suspend_the_worker_of(team.ann)
    assert_problem(team.ann.call("relu", b"", use="x:mark", timeout=1), 504, "deadline_exceeded")
    (new,) = wait_for(lambda: [w for w in team.boss.workers if w not in before])
    suspend(new)
    call = clients.submit(team.ann.call, "relu", SMALL)
    wait_for(lambda: load_of(team, "ann") == (0, 1))
    assert team.bob.call("relu", SMALL).is_success
    assert team.bob.client.get("/readyz").status_code == 200
    assert load_of(team, "ann") == (0, 1)
    new.resume()
    assert call.result().is_success
    assert usage(team, "ann")["compute_seconds"] > spent + 1
