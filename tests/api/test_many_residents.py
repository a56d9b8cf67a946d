"""Thousands of resident tensors, on a server that may open only 1024 files."""

import os
from pathlib import Path

import numpy as np
import pytest

import gradwire
from tests.support.server import PATIENT, Server, assert_problem, tensors_of, wait_for

WEIGHTS = 1000
MIB = 1 << 20


@pytest.fixture(scope="module")
def ann(tmp_path_factory):
    command = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *PATIENT)
    with Server(tmp_path_factory.mktemp("few_files"), "--workers", 1, command=command) as server:
        yield server.as_user("ann")
        assert "Traceback" not in server.log


@pytest.fixture
def client(ann):
    with gradwire.Client(ann.url, ann.key) as client:
        yield client
        client.delete_group("t.")


def shared_memory(server):
    """The bytes behind the front process's buffers."""
    total = 0
    for fd in Path(f"/proc/{server.process.pid}/fd").iterdir():
        try:
            total += 512 * fd.stat().st_blocks if "memfd:gradwire" in os.readlink(fd) else 0
        except FileNotFoundError:
            continue
    return total


def test_a_step_with_a_thousand_weights_and_their_state(ann, client):
    def step(w, m, v, *, rate):
        return {key: w[key] + rate for key in w}, v, m

    values = {f"encoder.layers.{n}.weight": np.full(n % 3, n, np.float32) for n in range(WEIGHTS)}
    w = client.put_all(values, "t.w.")
    m, v = ({key: value * scale for key, value in values.items()} for scale in (2, 3))
    program = client.trace(step, groups=dict.fromkeys("wmv", w))
    w, m, v = program(w, m, v, rate=1, keep=("t.w", "t.m", "t.v"))
    program(w, m, v, rate=2, keep=(w, m, v))
    keep = "out.0.*:t.w.*,out.1.*:t.m.*,out.2.*:t.v.*"
    assert ann.run(program.name, b"", use="*:t.*", keep=keep, rate=4).status_code == 204

    best = client.persist_group("t.w.encoder.layers.10", "t.best.")
    assert best["1.weight"].numpy().tolist() == [108, 108]
    found = program(w, m, v, rate=0)
    for key, value in values.items():
        assert [group[key].tolist() for group in found] == [
            each.tolist() for each in (value + 7, 2 * value, 3 * value)
        ]


def test_tiny_tensors_that_are_kept_one_by_one_share_buffers(ann, client):
    def sums(ids):
        return client.segment_reduce(np.ones((2000, 2)), ids, num_segments=9)[:, 0].tolist()

    # A worker remembers how each index sorts, which must not outlast its place in memory.
    indices = np.random.default_rng(0).integers(0, 9, (30 if ann.cluster else 300, 2000))
    kept = []
    for number, ids in enumerate(indices):
        kept.append(client.reshape(ids, (-1,), keep=f"t.{number}"))
        assert sums(kept[-1]) == np.bincount(ids).tolist()
    for handle, ids in zip(kept, indices, strict=True):
        assert (handle.numpy() == ids).all()
    assert sums(kept[0]) == np.bincount(indices[0]).tolist()


def test_a_user_who_has_used_up_the_buffers_leaves_some_for_others(ann, client):
    if ann.cluster:
        pytest.skip("what a node keeps takes no buffer of the server's")
    client.put("t.x", np.ones(MIB + 1, np.int8))

    def keep(user, name):
        return user.call("reshape", b"", use="x:t.x", shape=-1, keep=f"out:{name}")

    assert all(keep(ann, f"t.{number}").is_success for number in range(256))
    assert_problem(keep(ann, "t.more"), 507, "quota_exceeded", "256 buffers")
    assert keep(ann, "t.0").is_success
    assert ann.as_user("bob").call("relu", {"x": [1.0]}, keep="out:mine").is_success


def test_a_survivor_does_not_pin_the_memory_of_its_neighbours(ann, client):
    if ann.cluster:
        pytest.skip("on a node each tensor is an object of its own")
    same = {"inputs": [*"abc"], "steps": [], "outputs": {name: name for name in "abc"}}
    client.put_program("same", same)
    large, small = np.ones(40 * MIB, np.int8), np.arange(1500)
    client.put_all({"a": large, "b": small, "c": large}, "t.in.")
    assert ann.run("same", b"", use="*:t.in.*", keep="*:t.out.*").status_code == 204
    full = shared_memory(ann)
    client.tensor("t.out.a").delete(), client.tensor("t.out.c").delete()
    wait_for(lambda: shared_memory(ann) < full - 79 * MIB, seconds=10)
    assert (client.tensor("t.out.b").numpy() == small).all()
    assert (tensors_of(ann.call("reshape", b"", use="x:t.out.b", shape=-1))["out"] == small).all()
