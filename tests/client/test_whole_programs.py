"""A stored program needs nothing from the process that traced it."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire import ops
from tests.support.server import assert_problem

X, W = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)
LARGE = np.random.default_rng(1).normal(size=(3, 6000)).astype(np.float32)


@pytest.fixture
def other(server):
    with gradwire.Client(server.url, key="") as other:
        yield other


def test_a_loaded_program_is_the_traced_one(client, other):
    bias = client.put("bias", W[0])

    def layer(w, x, shift=1.5, *, scale=2, axes=(0,), unread=print):
        h = (x @ w["a"] + w[1] + bias) @ W * scale + shift
        return {"h": h, "more": (h.sum(axes), {7: (h @ LARGE).mean()})}

    traced, w = client.trace(layer, groups={"w": ["a", 1]}), {"a": W, 1: W[1]}
    loaded = other.load(traced.name)
    np.testing.assert_equal(loaded(w, X), traced(w, X))
    given = {"x": X, "shift": W, "scale": -1, "axes": [0, 1], "unread": 3}
    np.testing.assert_equal(loaded(w, **given), traced(w, **given))
    grads = [f.value_and_grad(w, X, wrt="w", grad_out={"h": 1}) for f in (loaded, traced)]
    np.testing.assert_equal(*grads)
    assert repr(loaded) == repr(traced)
    assert "w.a, w.1, x, shift, captured_1" in repr(other.program(traced.name))

    before = loaded(w, X)["h"]
    client.put("bias", W[0] + 1)
    assert_allclose(loaded(w, X)["h"] - before, np.tile(2 * W.sum(0), (3, 1)), atol=1e-5)
    loaded.delete()
    assert [each.name for each in client.tensors(prefix="constants.")] == []


@pytest.mark.parametrize(
    "constant",
    [
        np.float32([np.nan, -np.inf, -0.0, 1e-45, 0.1]),
        np.array([0.1, 3e38], bfloat16),
        np.uint64([2**64 - 1, 1]),
        np.zeros((0, 2), np.int8),
        np.array([[True], [False]]),
        np.float64([[1, 2], [3, 4]]).astype(">f8").T,
    ],
    ids=lambda constant: str(constant.dtype),
)
def test_a_constant_is_stored_exactly(client, other, constant):
    traced = client.trace(lambda: constant)
    for found in (other.load(traced.name)(), other.call(traced.name)["out"]):
        assert (found.dtype, found.shape) == (traced().dtype, constant.shape)
        assert found.tobytes() == traced().tobytes()


def test_other_constants_make_another_program(client):
    first, second = (client.trace(lambda x, w=w: x * w) for w in (W, X))
    assert_array_equal(client.load(first.name)(X), X * W)
    assert_array_equal(client.load(second.name)(X), X * X)


def test_large_constants_are_replaced_with_their_program(client):
    for factor in (1, 2):
        client.trace(lambda x, w=LARGE * factor: x @ w, "wide")
    with pytest.raises(gradwire.InvalidRequest):
        client.trace(lambda x: ops.dropout(x @ LARGE, p=2), "wide")
    assert len(client.tensors(prefix="constants.")) == 1
    assert_allclose(client.load("wide")(X), X @ LARGE * 2, atol=1e-5)


def test_the_server_fills_in_what_any_caller_leaves_out(server, client):
    w, ids = client.put("w", W), np.array(["b", "a", "b"])

    def function(x, *, scale=2.0):
        return ops.segment_reduce((x @ w + X) * scale, ids, compact=True)

    name = client.trace(function).name
    expected = 2 * (X @ W + X)
    expected = np.stack([expected[1], expected[0] + expected[2]])
    assert_allclose(client.call(name, {"x": X})["out"], expected, atol=1e-5)
    items = [{"x": X}, {"x": X, "captured_1": 0 * W, "captured_2": 0 * W}]
    for results in (
        client.batch(name, items, scale=1),
        client.submit(name, items, scale=1).result(),
    ):
        assert_allclose([each["out"] for each in results], [expected / 2, 0 * expected], atol=1e-5)
    config = server.client.get(f"/v2/models/{name}/config").json()
    assert [each["name"] for each in config["input"] if not each["optional"]] == ["x"]

    w.delete()
    with pytest.raises(gradwire.NotFound, match="captured_1 is by default the author's tensor 'w'"):
        client.call(name, {"x": X})
    assert_allclose(client.program(name)(X, W), expected, atol=1e-5)


def test_defaults_that_are_written_by_hand(server, client):
    step = {"name": "picked", "op": "take", "inputs": {"x": "x", "index": "i"}}
    source = {"inputs": ["x", "i"], "steps": [step], "outputs": {"out": "picked"}}
    client.put_program("first", source | {"defaults": {"i": [0]}})
    assert client.load("first")([5, 6]).tolist() == [5]
    for defaults, code in (
        ({"j": 0}, "invalid_program"),
        ({"$i": 0}, "invalid_program"),
        ({"i": [[0], [1, 2]]}, "invalid_shape"),
        ({"i": {"resident": "w"}}, "invalid_value"),
    ):
        refused = server.client.put("/v1/programs/first", json=source | {"defaults": defaults})
        assert_problem(refused, 422, code)


def test_a_loaded_program_can_be_a_part_of_a_trace(client, other):
    def inner(w, x, *, k=2, floor=-np.inf):
        h = ops.maximum(x[: x.shape[0] - 1] @ w["m"] @ W, floor) * k
        return h.sum(), ops.grad(h, x)

    traced = client.trace(inner, groups={"w": "m"})
    loaded = other.load(traced.name)
    outer = other.trace(lambda x, *, k: loaded({"m": x}, x, k=k))
    for ours, theirs in zip(outer(X, k=3), traced({"m": X}, X, k=3), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5)
    with pytest.raises(gradwire.TraceError, match="no parameter j"):
        other.trace(lambda x: loaded({"m": x}, x, j=1))


def test_a_program_keeps_the_constants_of_one_that_it_called(client, other):
    client.trace(lambda x: x @ LARGE, "encoder")
    encoder = client.load("encoder")
    head = client.trace(lambda x: encoder(x).sum(), "head")
    encoder.delete()
    for program in (head, other.load("head")):
        assert_allclose(program(X), (X @ LARGE).sum(), rtol=1e-4)


def test_old_constants_never_meet_new_steps(client, other):
    old = client.trace(lambda x: x * W, "again")
    same_steps = other.trace(lambda x: x * X, "again")
    assert_array_equal(old(X), X * W)
    new = other.trace(lambda x: x + W, "again")
    for stale in (old, same_steps):
        with pytest.raises(gradwire.TraceError, match="stored again"):
            stale(X)
    assert_array_equal(new(X), X + W)


def test_a_program_that_another_process_replaced(server, client):
    with_constant = client.trace(lambda x: x.clip(max=np.inf) * W, "again")
    assert_array_equal(with_constant(X), X * W)
    loaded, plain = client.load("again"), client.trace(lambda x: (x, -x), "again")
    source = client.trace(lambda x: x + W).source
    assert server.client.put("/v1/programs/again", json=source).is_success
    for call in (
        lambda: with_constant(X, keep="y"),
        lambda: loaded.value_and_grad(X, wrt="x"),
        lambda: client.batch(loaded, [{"x": X}]),
        lambda: client.submit(loaded, {"x": X}),
        lambda: plain(X),
    ):
        with pytest.raises(gradwire.TraceError, match="stored again") as refusal:
            call()
        assert refusal.value.code == "program_replaced"
    assert client.tensors(prefix="y") == []


def test_a_pattern_leaves_captured_tensors_alone(server, client):
    name = client.trace(lambda x, shift=X: x * W + shift).name
    client.put_all({"x": X, "shift": W, "captured_1": 0 * W}, "m.")
    for use, expected in (("*:m.*", X * W + W), ("*:m.*,captured_1:m.x", X * X + W)):
        assert server.run(name, b"", use=use, keep="out:y").status_code == 204
        assert_allclose(client.tensor("y").numpy(), expected, atol=1e-6)
