"""Groups of resident tensors, and their checkpoints."""

import numpy as np
import pytest

import gradwire
from tests.support.server import assert_problem


def values(group):
    return {key: handle.numpy().tolist() for key, handle in group.items()}


def test_a_group_is_listed_and_deleted_by_its_prefix(client):
    client.put_all({"w.a": [1], "w.b.c": [2], "wx": [3]})
    assert [each.name for each in client.tensors(prefix="w.")] == ["w.a", "w.b.c"]
    assert values(client.group("w.")) == {"a": [1], "b.c": [2]}
    with pytest.raises(ValueError, match=r"tensors\(prefix='w.'\)"):
        client.tensors("w.")
    for _ in range(2):
        client.delete_group("w.")
    assert client.group("w.") == {} and client.tensor("wx").numpy() == 3


@pytest.mark.parametrize("query", [{}, {"prefix": ""}, {"prefix": "/"}])
def test_no_prefix_deletes_nothing(client, server, query):
    kept = client.put("w", [1])
    assert_problem(server.send("DELETE", "/v1/tensors", **query), 422, "invalid_parameter")
    assert kept.numpy() == 1


def test_a_checkpoint_and_its_restoring(client):
    w = client.put_all({"a": [1.0], "b": [2.0]}, "w.")
    client.add(w["a"], 10, keep=w["a"], ttl=1000)
    best = client.persist_group("w.", "best.")
    assert all(each.info().durable for each in best.values()) and not w["a"].info().durable
    client.add(w["b"], 10, keep=w["b"])
    assert values(best) == values(client.group("best.")) == {"a": [11], "b": [2]}
    assert values(client.persist_group("w.")) == {"a": [11], "b": [12]}
    assert [(each.durable, each.ttl) for each in client.tensors(prefix="w.")] == [(True, None)] * 2
    client.persist_group("best.", "w.")
    assert values(w) == {"a": [11], "b": [2]}


def test_a_checkpoint_that_fails_leaves_the_one_before(client, server):
    files = server.state_dir / "tensors"
    client.put("w.a", [1])
    before = set(files.iterdir())
    hurt = client.put("w.b", np.ones(1000))
    (file,) = set(files.iterdir()) - before
    best = client.persist_group("w.", "best.")
    client.put("w.a", [2])
    file.write_bytes(b"")
    of_the_group = lambda: client.persist_group("w.", "best."), lambda: client.group("w.")
    for attempt in (*of_the_group, hurt.info, hurt.numpy):
        with pytest.raises(gradwire.Error, match=r"w\.b") as refusal:
            attempt()
        assert refusal.value.code == "tensor_lost"
    assert best["a"].numpy() == 1
    assert repr(hurt) == "<gradwire.Tensor w.b: tensor_lost>"
    client.delete_group("w.")
    assert not file.exists()


@pytest.mark.parametrize(
    ("prefix", "to", "words"),
    [
        ("none.", "best.", "no tensor's name begins"),
        ("w.", "w.best.", "would join the group"),
        ("", "best.", "prefix is empty"),
        ("w.", "b" * 127, "cannot name a tensor"),
    ],
)
def test_a_wrong_checkpoint_stores_nothing(client, prefix, to, words):
    client.put_all({"a": [1], "long": [2]}, "w.")
    before = client.tensors()
    with pytest.raises(gradwire.Error, match=words):
        client.persist_group(prefix, to)
    assert client.tensors() == before


def test_a_tensor_may_be_named_persist(client):
    handle = client.put("persist", np.zeros((2, 3), np.float32)).persist()
    assert repr(handle) == "<gradwire.Tensor persist: float32 (2, 3)>"
    assert handle.numpy().shape == (2, 3)
