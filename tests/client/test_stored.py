"""Resident tensors, stored programs, batches and jobs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SCALE = {
    "inputs": ["x"],
    "steps": [{"name": "y", "op": "multiply", "inputs": {"a": "x", "b": "$by"}}],
    "outputs": {"out": "y"},
}
ITEMS = [{"index": [0]}, {"index": [9]}, {"index": [1, 1]}]


def test_a_handle_is_good_wherever_an_array_is(client):
    w = client.put("w", X)
    assert (w.shape, w.dtype, w.info().durable) == (X.shape, X.dtype, True)
    assert_array_equal(client.add(w, X), 2 * X)
    assert_array_equal(np.asarray(w), X)
    assert client.batch("take", [{"index": 1}], {"x": w})[0]["out"].tolist() == [3, 4, 5]
    w.delete()
    for use in (w.numpy, w.info, w.delete, lambda: client.exp(w)):
        with pytest.raises(gradwire.NotFound) as caught:
            use()
        assert caught.value.code == "tensor_not_found"


def test_keep_update_and_checkpoint(client):
    w = client.multiply(X, 2, keep="w", ttl=500)
    assert (w.info().durable, w.info().ttl) == (False, 500)
    checkpoint = w.persist("checkpoint", share=True)
    client.add(w, 1, keep=w)
    assert_array_equal(w.numpy(), 2 * X + 1)
    assert_array_equal(checkpoint.numpy(), 2 * X)
    assert checkpoint.info().shared and w.persist().info().durable
    results = client.call("exp", {"x": X, "grad_out": 1}, keep={"grad_x": "g"})
    assert_array_equal(results["grad_x"].numpy(), results["out"])


def test_put_all(client):
    stored = client.put_all({"a": X, "b": [1, 2]}, "set.", ttl=500)
    assert stored["b"].numpy().tolist() == [1, 2]
    listed = [(t.name, t.shape, t.ttl) for t in client.tensors() if t.name.startswith("set.")]
    assert listed == [("set.a", (2, 3), 500), ("set.b", (2,), 500)]


def test_a_program_hides_an_op_from_call_alone(client):
    program = client.put_program("relu", SCALE)
    assert_array_equal(client.call("relu", {"x": X}, by=-1)["out"], -X)
    assert_array_equal(client.program("relu")(X, by=3), 3 * X)
    assert_array_equal(client.relu(-X), 0 * X)
    program.delete()
    assert_array_equal(client.call("relu", {"x": X})["out"], X)


def test_a_batch(client):
    items = [{"x": np.ones(n), "grad_out": 1} for n in range(1, 13)]
    results = client.batch("softmax", iter(items))
    for n, each in enumerate(results, 1):
        assert_allclose(each["out"], np.full(n, 1 / n))
    assert len(results) == 12 and client.batch("softmax", []) == []
    with pytest.raises(gradwire.InvalidRequest, match="item 1"):
        client.batch("gather", ITEMS, {"x": X})


def test_a_job(client):
    job, seen = client.submit("exp", {"x": X}, idempotency_key="test_a_job"), []
    assert client.submit("exp", {"x": X}, idempotency_key="test_a_job").id == job.id
    assert job.wait(progress=seen.append) == seen[-1]
    assert (seen[-1].state, seen[-1].finished) == ("done", 1)
    assert_allclose(client.job(job.id).result()["out"], np.exp(X), rtol=1e-6)
    assert job.cancel().state == "done" and job.id in [each.id for each in client.jobs()]
    job.delete()
    with pytest.raises(gradwire.NotFound):
        job.status()


def test_a_failed_item_is_not_passed_over_in_silence(client):
    job = client.submit("gather", ITEMS, {"x": X})
    with pytest.raises(gradwire.InvalidRequest, match="is 9"):
        job.result()
    first, second, third = job.result(partial=True)
    assert (first["out"].shape, second, third["out"].shape) == ((1, 3), None, (2, 3))
    assert job.status().errors[1].code == "index_out_of_range"
    assert client.submit("gather", {"x": X, "index": [9]}).result(partial=True) == [None]
