import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire import ops

X, W = np.random.default_rng(0).uniform(1, 2, (2, 3, 3)).astype(np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x + w) * (x - w) / w,
        lambda x, w: (1 + x) * (2 - w) + 3 * x - 4 / w + x / 2 - np.float32(1) * -x,
        lambda x, w: x @ w.T @ w[0],
        lambda x, w: x**3 + w**0.5 + x**-2 + 2**w + x**w + x**0 + w**1.7,
        lambda x, w: x.reshape(1, -1).sum(1) + w.reshape((9,)).mean(axis=0, keepdims=True),
        lambda x, w: W @ x + w * X - x[[2, 0, 0]].transpose(1, 0),
        lambda x, w: x.sum() * -np.inf,
        lambda x, w: x,
    ],
)
def test_operators_do_as_numpys(client, function):
    out = client.trace(function)(X, w=W)
    assert out.dtype == np.float32
    assert_allclose(out, function(X, W), rtol=1e-5, atol=1e-5)


def test_ops_are_reached_by_the_client_the_module_and_other_programs(client):
    w = client.put("w", W)
    inner = client.trace(lambda x, *, by=2: x * by)

    @client.trace
    def outer(x, ids):
        pooled = client.call("segment_reduce", {"x": x, "segment_ids": ids}, compact=True)
        return inner(ops.relu(client.tanh(w) @ x)), pooled["out_counts"], 7

    client.put("w", X)
    out, counts, seven = outer(X, [5, 5, 9])
    assert_allclose(out, 2 * np.tanh(X) @ X, rtol=1e-5)
    assert (counts.tolist(), seven) == ([2, 1], 7)


def test_keyword_only_parameters_are_variables(client):
    @client.trace
    def f(x, shift=1.0, *, rows, axis=0, beta=0.5, t=2, unread=None):
        return {
            "y": ops.softmax(x.reshape(rows, -1), axis=axis),
            "z": x * (1 - beta**t) / t + shift,
        }

    assert_allclose(f(X, rows=1)["y"], np.ones((1, 9)))
    results = f(X, 0, rows=9, axis=1, t=1, unread=3)
    assert_allclose(results["y"], np.ones((9, 1)))
    assert_allclose(results["z"], X / 2)
    assert_allclose(client.submit(f, [{"x": X}], rows=3).result()[0]["z"], X * 0.375 + 1)
    assert list(f(X, rows=3, outputs="z")) == ["z"]
    with pytest.raises(gradwire.InvalidRequest, match="rows"):
        f(X)


def test_dropouts_differ_and_are_stable_between_traces(client):
    def twice(dropout_1, *, seed):
        return ops.dropout(dropout_1, seed=seed), ops.dropout(dropout_1, seed=seed)

    def edited(dropout_1, *, seed):
        return twice(dropout_1 * 1 + 0, seed=seed)

    ones = np.ones(200)
    first, second = client.trace(twice)(ones, seed=1)
    assert (first != second).any() and (first != client.trace(twice)(ones, seed=2)[0]).any()
    assert_array_equal(client.trace(edited)(ones, seed=1), (first, second))
    assert client.trace(twice).name == client.trace(twice).name != client.trace(edited).name


def test_gradients(client):
    f = client.trace(lambda x, w: {"loss": (x * w).sum(), "more": x + w}, "named")
    value, (grad_x, grad_w) = f.value_and_grad(X, W, wrt=["x", "w"], grad_out={"loss": 2})
    assert_allclose(value["more"], X + W)
    assert_allclose((grad_x, grad_w), (2 * W, 2 * X))
    assert_allclose(client.call("named", {"x": X, "w": W, "grad_more": W})["grad_x"], W)
    with pytest.raises(TypeError, match="grad_out"):
        f.value_and_grad(X, W, wrt="x")


def test_grad_gives_the_form_of_wrt_and_nests(client):
    def f(x, w):
        energy = (x**3 * w).sum()
        first = ops.grad(energy, {"x": x, "both": [x, w]})
        assert isinstance(first["both"], list)
        held = ops.grad(x * ops.stop_gradient(x), x, grad_out=w)
        return first["both"][1], ops.grad(first["x"], x, 2), held

    assert_allclose(client.trace(f)(X, W), (X**3, 12 * X * W, X * W), rtol=1e-6)


def test_grad_of_a_captured_handle_counts_each_use(client):
    w = client.put("w", W)
    assert_allclose(client.trace(lambda x: ops.grad(x * w * client.tensor("w"), w))(X), 2 * X * W)
    with pytest.raises(gradwire.TraceError, match="no step of this trace has read"):
        client.trace(lambda x: ops.grad(x * W, W.copy()))


def test_value_and_grad_inside_a_trace(client):
    inner = client.trace(lambda a, b, *, k=3: {"dot": (a * b).sum() * k, "twice": 2 * a})

    @client.trace
    def step(x):
        value, grad = inner.value_and_grad(x, x, wrt="a", grad_out={"dot": 1, "twice": W})
        return value["dot"], grad, ops.grad(grad, x)

    dot, grad, second = step(X)
    assert_allclose(dot, 3 * (X * X).sum(), rtol=1e-6)
    assert_allclose((grad, second), (3 * X + 2 * W, np.full_like(X, 3)), rtol=1e-6)


def test_training_on_groups_of_residents(client):
    def error(w, x, y):
        return ((x @ w["matrix"] + w["bias"] - y) ** 2).mean()

    def momentum(w, g, m, *, rate=0.1):
        m = {key: 0.5 * m[key] + g[key] for key in w}
        return {key: w[key] - rate * m[key] for key in w}, m

    start = {"matrix": 0 * W, "bias": 0 * W[0]}
    w, m = client.put_all(start, "w."), client.put_all(start, "m.")
    loss = client.trace(error, groups={"w": w})
    update = client.trace(momentum, groups=dict.fromkeys("wgm", w))
    losses = []
    for _ in range(10):
        value, g = loss.value_and_grad(w, X, X @ W, wrt="w", keep_grad="g")
        w, m = update(w, g, m, keep=(w, m))
        losses.append(value)
    assert losses[-1] < losses[0] / 100
    assert [g["bias"].name, w["bias"].name] == ["g.bias", "w.bias"]
    local = {key: handle.numpy() for key, handle in w.items()}
    assert_allclose(loss(w, X, X @ W), error(local, X, X @ W), rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x else -x, "cannot branch"),
        (lambda x: x if x.sum() > 0 else -x, "cannot branch"),
        (lambda x, *, mode: x if mode == "train" else -x, r"\$mode is traced"),
        (lambda x, *, layers: [x for _ in range(layers)], "loop"),
        (lambda x: x.reshape(x.shape), "no rank"),
        (lambda x: x.reshape(*x.shape[:-1], -1), "no rank"),
        (lambda x: x.reshape(*x.shape[1:]), "no rank"),
        (lambda x: x if x.shape == (3, 3) else -x, "no rank"),
        (lambda x: x.astype(x.dtype), "no rank, length or dtype"),
        (lambda x: x / len(x), r"x.shape\[0\] for len"),
        (lambda x: (0 < x < 1) * x, "cannot branch"),
        (lambda x: x["bias"], "groups"),
        (lambda x: x.__setitem__(0, 1), "in place"),
        (lambda x: x.sum(x.shape[0]), "not the tensor size_1"),
        (lambda x, *, seed: ops.dropout(x, seed=seed + 1), "mask of its own"),
        (lambda x: ops.exp(x, keep="y"), "whole program"),
        (lambda x: None, "must return"),
        (lambda *xs: xs, "groups"),
    ],
)
def test_what_cannot_be_traced_says_so(client, function, words):
    with pytest.raises(gradwire.TraceError, match=words):
        client.trace(function)
    assert client.exp(0.0) == 1


def test_traced_values_do_not_outlive_their_trace(client):
    leaked = []
    client.trace(lambda x: leaked.append(x) or x)
    with pytest.raises(gradwire.TraceError, match="another trace"):
        client.trace(lambda x: x + leaked[0])
    with pytest.raises(gradwire.TraceError, match=r"client\.exp"):
        ops.exp(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, *, b: (1 - b) * x.sum() + b * x.mean(),
        lambda x, *, b: 2 * b + x.sum(),
        lambda x, *, b: b**2 - x.sum(),
        lambda x, *, b: (1 - b) / x.sum(),
        lambda x, *, b: (1 - b) / x,
    ],
)
def test_a_computed_number_does_not_widen_a_tensor(client, function):
    out, grad = client.trace(function).value_and_grad(X, b=0.25, wrt="x")
    assert_allclose(out, function(X, b=0.25), rtol=1e-5, strict=True)
    wide, step = X.astype(float), 1e-6
    slope = (function(wide + step, b=0.25) - function(wide, b=0.25)).sum() / step
    assert_allclose(grad.sum(), slope, rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: q @ k,
        lambda q, k: W @ (2 * k).T,
        lambda q, k: q @ (k @ W).transpose(0, 2, 1),
        lambda q, k: q @ k.sum(0)[[[0, 1, 2]] * 3],
    ],
)
def test_a_batched_product_is_numpys(client, function):
    cube = np.stack([X, W, X])
    assert_allclose(client.trace(function)(cube, cube), function(cube, cube), rtol=1e-5)


def test_a_batch_times_a_matrix(client):
    def function(q, k):
        return q @ k[0] @ k.mean(1) @ k.reshape(3, -1)

    cube = np.stack([X, W, X])
    assert_allclose(client.trace(function)(cube, cube), function(cube, cube), rtol=1e-5)


@pytest.mark.parametrize("index", [True, np.False_, np.array(True), [True, False, True]], ids=repr)
def test_a_bool_is_never_read_as_a_position(client, index):
    for attempt in (
        lambda: client.trace(lambda x: ops.take(x, index))(X),
        lambda: client.trace(lambda x, *, i: x[i])(X, i=index),
        lambda: client.trace(lambda x: x.sum(index))(X),
        lambda: client.take(X, index),
        lambda: client.trace(lambda x: x[0, np.all(index)])(X),
        lambda: client.trace(lambda x, i: x[i])(X, np.all(index)),
    ):
        with pytest.raises((gradwire.TraceError, gradwire.InvalidRequest)):
            attempt()


def test_keep_and_outputs_mean_the_same_in_each_kind_of_call(client):
    w = client.put_all({0: W}, "w.")
    client.trace(lambda w: {0: w[0] * 2}, groups={"w": w})(w, keep="w.")
    assert_array_equal(w[0].numpy(), 2 * W)
    pair = client.trace(lambda x: ((x * x).sum(), -x))
    (_, kept), _ = pair.jvp(X, tangents={"x": 1}, keep=(None, "negated"))
    assert_array_equal(kept.numpy(), -X)
    steps, grad = pair.value_and_grad(X, wrt="x", grad_out=(1, None), outputs="multiply_1")
    assert list(steps) == ["multiply_1"]
    assert_allclose((steps["multiply_1"], grad), (X * X, 2 * X))
    for keep, words in ((("a", "b", "c"), "3 entries for 2"), ((True, None), "not a bool")):
        with pytest.raises(TypeError, match=words):
            pair(X, keep=keep)
