"""A traced function gives what the same function gives on NumPy's arrays."""

import cProfile
import enum
import inspect
import operator
import sys
from numbers import Integral
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import ops

RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.normal(size=(4, 3, 5)).astype(np.float32),
    "y": RNG.normal(size=(3, 5)).astype(np.float32),
    "i": np.array([2, -1, 0, 2]),
    "u": np.uint8([0, 5, 255, 12]),
    "m": np.array([True, False, True, True]),
}


def each_result(client, function, **variables):
    names = [name for name in inspect.signature(function).parameters if name in ARRAYS]
    arrays = [ARRAYS[name] for name in names]
    found, expected = client.trace(function)(*arrays, **variables), function(*arrays, **variables)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True, err_msg=f"result {number}")


FUNCTIONS = {
    "comparisons": lambda x, y, i: (x < y, x <= 0, x >= 1, i == 2, i != 0.5, ARRAYS["y"] < x),
    "logic": lambda x, m: ((x > 0) & ~(x > 1) | (x < -1), m ^ True, False | m, ARRAYS["m"] & m),
    "bits": lambda i, u: (i & 1, 4 | i, i ^ i[::-1], ~i, ~u, u & 6),
    "arithmetic": lambda x, i, u: (abs(x), -u, 3 - u, i // 2, i % 3, 7 // abs(x), abs(x) ** 1.5),
    "masks as numbers": lambda x, i, m: (x * (x > 0), m + i, (x > 0) * x.sum(), m.sum()),
    "masks beside numbers": lambda m: (m * 1.5, 1 - m, m / 2.0, m * m.shape[0]),
    "slices": lambda x: (x[1], x[-1, 1:], x[::-2, :, 1:4], x[..., 0], x[:, None], x[()], x[9:]),
    "indices": lambda x, i: (x[i], x[:, i], x[i, i], x[i, :, i], x[0, :, i], x[[1, 0]], x[[]]),
    "masks": lambda x, y, m, i: (x[m], x[x > 0], x[:, y > 0], x[m, i[:3]], x[ARRAYS["m"], None]),
    "reductions": lambda x: (
        x.max(), x.min(1), x.max(axis=(0, 2), keepdims=True), x.argmax(), x.argmin(-1), x.var(0),
        x.std(ddof=1), (x > 0).any(1), (x > -9).all(), x.cumsum(1), x.flatten(),
    ),
    "clip": lambda x, y: (x.clip(0, 1), x.clip(max=0), x.clip(y, 0.5), x.clip(None, y)),
    "sizes as numbers": lambda x: (
        x / x.shape[0], x.sum() / x.size, x * x.shape[-1] ** -0.5, x.shape[1] / x.sum(),
        x * (1 / x.shape[0]), x * (x.shape[0] / x.shape[1]), x.shape[0] * x.shape[1] - 1,
    ),
    "sizes as parameters": lambda x, y, i: (
        x.reshape(x.shape[0], -1), x.reshape(x.shape[0] * x.shape[1], x.shape[2]),
        x.reshape(*x.shape[-2:], -1), x.reshape(x.shape[:1] + (5, 3)), x[: y.shape[0]],  # noqa: RUF005
        x[..., x.shape[2] // 2 :], x[x.shape[0] - 1], x[i[0] :], x[x > 0].reshape(1, -1),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_traced_tensor_does_as_numpys(client, name):
    each_result(client, FUNCTIONS[name])


def test_variables_in_subscripts_and_sizes(client):
    def function(x, *, k):
        return x[k], x[:k], x[::k], x[k - 1 : k + 1, k], x.reshape(k * k, -1), k * x.shape[0] + x

    each_result(client, function, k=2)
    each_result(client, lambda x, *, k: (x[k], x[:k], x[::k]), k=-1)


def test_a_size_serves_each_call(client):
    @client.trace
    def pooled(h, target):
        return ops.segment_reduce(h, target, num_segments=h.shape[0]), ops.arange(h.shape[0])

    for nodes in (3, 6):
        out, places = pooled(np.ones(nodes), np.zeros(nodes, int))
        assert out.tolist() == [nodes] + [0] * (nodes - 1) and places.tolist() == [*range(nodes)]


def test_numpys_spellings_of_ops(client):
    def function(on, y):
        return (
            on.concat([y, y * 2, y], axis=1), on.concat((y, y), 1), on.stack([y, y], axis=1),
            on.sum(y, axis=1), on.einsum("ij,kj->ik", y, y), on.einsum("ij->j", y),
        )  # fmt: skip

    y = ARRAYS["y"]
    for found in (function(client, y), client.trace(lambda y: function(ops, y))(y)):
        for ours, theirs in zip(found, function(np, y), strict=True):
            assert_allclose(ours, theirs, rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "words", "field"),
    [
        (lambda x, i: x[0, 0, 0, i], "needs 4 axes", "x"),
        (lambda x, i: x[:, i + 1], r"index\[0\] is 3, but axis 1", "add_1"),
        (lambda x, i: x[i, None, i + 1], "is 3, but axis 1", "getitem_1"),
        (lambda x, i: x[:, i > 0], "as a mask", "greater_1"),
        (lambda x, i: x[i, i[:3]], "must broadcast", "getitem_1"),
        (lambda x, i: x[x], "float32", "x"),
        (lambda x, i: x[:: i[0]], "the step of a slice", "getitem_2"),
        (lambda x, i: x[:i], "one number", "getitem_1"),
        (lambda x, i: x * np.array("2"), "is string", "captured_1"),
        (lambda x, i: x & x, "float32", "x"),
        (lambda x, i: x.shape[3] * x, "3 dimensions", "size_1"),
    ],
)
def test_what_numpy_refuses_is_refused(client, function, words, field):
    with pytest.raises(gradwire.InvalidRequest, match=words) as refusal:
        client.trace(function)(ARRAYS["x"], ARRAYS["i"])
    assert refusal.value.field == field


def test_a_buffer_that_is_reused(client):
    def weighed(y):
        mask, total = np.zeros(5, np.float32), y * 0
        for column in range(3):
            mask[:] = np.arange(5) == column
            total = total + y * mask + y[:, :2].sum() * mask[:1]
        mask[:] = 7
        return total

    assert_allclose(client.trace(weighed)(ARRAYS["y"]), weighed(ARRAYS["y"]), 1e-5)


def test_numpys_element_wise_functions(client):
    def scaled(y):
        return np.maximum(np.exp(np.transpose(y)), 1) / np.sqrt(y.shape[-1]) - np.float32(2) * y.T

    assert_allclose(client.trace(scaled)(ARRAYS["y"]), scaled(ARRAYS["y"]), 1e-5)
    stacked = client.trace(lambda y: ops.stack([y, -y], 1).astype("f2"))(ARRAYS["y"])
    assert np.array_equal(stacked, np.stack([ARRAYS["y"], -ARRAYS["y"]], 1).astype("f2"))
    for code in ("f2", "<i4", "B", "?"):
        assert client.cast([1.0], code).dtype == code


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, *, how="mean": x.mean() if how in {"mean", "avg"} else x.sum(), "branch"),
        (lambda x, *, how="mean": {"mean": x.mean}.get(how, x.sum)(), "branch"),
        (lambda x, *, how=None: x if how is None else -x, "branches on how"),
        (lambda x, *, how=1: x * (2 if isinstance(how, int) else 3), "branches on how"),
        (lambda x, *, k=2: x * k if isinstance(k, int) else x + k, "branches on k"),
        (lambda x, *, how=None: x if {"how": how}.get("how") is None else -x, "branches on how"),
        (lambda x, *, how: x if f"{how}" == "same" else -x, "reads how only as text"),
        (lambda x: {"a.b": x, "a": {"b": -x}}, "2 results would be named a.b"),
        (lambda x: ops.grad(x[0] ** 2, x[0]), "made after"),
        (lambda x: np.concatenate([x, x]), "ops.concat"),
        (lambda x: np.where(x > 0, x, 0), "ops.where"),
        (lambda x: np.sum(x), "ops.sum"),
        (lambda x: np.add(x, 1, out=np.zeros(3)), "in place"),
    ],
)
def test_what_would_take_a_wrong_turn_raises(client, function, words):
    with pytest.raises(gradwire.TraceError, match=words):
        client.trace(function)


class Mode(enum.StrEnum):
    MAX = "max"


def _is_on(options):
    return options["flag"] is True


def _matched(x, *, k):
    match k:
        case None:
            return x
        case str():
            return -x
        case int():
            return x + k
    return x * k


def _renamed(x, *, k):
    options = SimpleNamespace(factor=k)
    return x * k if options.factor is not False else x


@pytest.mark.parametrize(
    ("function", "traced", "untraced"),
    [
        (lambda x, *, k: x if k is None else -x, 1, [None]),
        (lambda x, *, k=2.0: x if k is None else x * k, 3, [None]),
        (lambda x, *, k=None: x if k is None else x * k, 3, [None]),
        (lambda x, *, k: x if _is_on({"flag": k}) else -x, False, [True]),
        (lambda x, *, k=0.5: x + k if isinstance(k, int | str) else x * k, 1.5, [2, True]),
        (lambda x, *, k: x + k if isinstance(k, Integral) else x * k, 1.5, [2, np.int8(2)]),
        (lambda x, *, k: x.sum(k if isinstance(k, (list, tuple)) else (k,)), 1, [(0, 1)]),
        (lambda x, *, k: x + k if type(k) in (int, bool) else x * k, 1.5, [2]),
        (lambda x, *, k: x if k is Mode.MAX else -x, "other", [Mode.MAX]),
        (lambda x, *, k: x if isinstance(k, dict) else x * k, 2, []),
        (_matched, 1.5, [None, "a", 2]),
        (_renamed, 2, [False]),
    ],
)
def test_a_branch_that_was_not_traced_is_refused(client, function, traced, untraced):
    y, program = ARRAYS["y"], client.trace(function)
    loaded = client.load(program.name)
    for each in (program, loaded, client.trace(lambda x, *, k: loaded(x, k=k))):
        assert_allclose(each(y, k=traced), function(y, k=traced), 1e-5)
        for value in untraced:
            with pytest.raises(gradwire.TraceError, match="branches on k"):
                each(y, k=value)


def test_none_is_not_taken_for_the_default(client):
    y = ARRAYS["y"]
    total = client.trace(lambda x, b=y, *, axis=0: (x if b is None else x + b).sum(axis))
    with pytest.raises(gradwire.InvalidRequest, match="axis is None"):
        total(y, axis=None)
    with pytest.raises(gradwire.TraceError, match="branches on b"):
        total(y, None)


def test_a_function_runs_once_and_leaves_a_profiler_running(client):
    runs = []
    with cProfile.Profile():
        before = sys.getprofile()
        client.trace(lambda x, *, k=2: runs.append(k is None) or x * k)
        assert (runs, sys.getprofile()) == ([False], before)


@pytest.mark.filterwarnings("ignore:keep has 1 entries")
def test_a_short_keep_does_not_replace_weights_with_a_loss(client):
    w = client.put("w", ARRAYS["y"])
    with pytest.raises(TypeError, match=r"out.0 of shape \(\) would replace w, .* of out.1"):
        client.trace(lambda w: (w.sum(), w * 2))(w, keep=(w,))
    with pytest.raises(TypeError, match="too few entries"):
        client.trace(lambda w: {"a": (w.sum(), w * 2)})(w, keep={"a": ["w"]})
    client.trace(lambda w: (w * 2, w.sum()))(w, keep=(w,), ttl=100)
    assert np.array_equal(w.numpy(), ARRAYS["y"] * 2)


def test_mistakes_in_a_call_are_named(client):
    pair = client.trace(lambda y: (y.sum(), y * 2))
    with pytest.warns(UserWarning, match="1 entries for 2 results"):
        pair(ARRAYS["y"], keep=("first",))
    for whole in ([1, 2], client.put("whole", [1, 2])):
        with pytest.raises(gradwire.InvalidRequest, match="y is int64, and only floats"):
            pair.value_and_grad(whole, wrt="y", grad_out=(1, None))
    with pytest.raises(gradwire.InvalidRequest, match="nan among strings"):
        client.segment_reduce([1.0, 2, 3], ["a", np.nan, "nan"], compact=True)
    with pytest.raises(TypeError, match="first argument is the name"):
        client.put(ARRAYS["y"], "y")


def test_an_assignment_in_place_is_never_lost(client):
    def accumulate(y):
        total = first = y.sum()
        total += 1
        y *= 2
        return total, first, y

    def decay(w):
        for each in w.values():
            each *= 0.5
        return w

    y, inner = ARRAYS["y"], client.trace(accumulate)
    found = client.trace(lambda y: (*inner(y), y + 1))(y)
    for ours, theirs in zip(found, (*accumulate(y.copy()), y + 1), strict=True):
        assert_allclose(ours, theirs, 1e-5)
    with pytest.raises(gradwire.TraceError, match=r"changes w\.a in place"):
        client.trace(decay, groups={"w": ["a"]})
    for array in (y, y[0, :1]):
        with pytest.raises(gradwire.InvalidRequest, match="step changed_in_place"):
            client.trace(lambda y: (operator.iadd(y, 1), y))(array)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (operator.iadd(y.reshape(-1), 1), y),
        lambda y: (view := y.T, operator.iadd(y, 1), view),
        lambda y: (view := y.T, operator.imul(y.T.reshape(-1), 2), view + 1),
    ],
)
def test_an_assignment_in_place_is_not_lost_through_a_view(client, function):
    with pytest.raises(gradwire.TraceError, match="in place"):
        client.trace(function)


def doubled_if_a_number(n):
    return n * 2 if isinstance(n, int | float) else n


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda y, train=True: y * 2 if train is True else y, {}),
        (lambda y, train: y * 2 if train is True else y, {"train": True}),
        (lambda y, k: y * doubled_if_a_number(k), {"k": 2}),
        (lambda y: y * doubled_if_a_number(y.shape[0]), {}),
        (lambda y, *, k=3: y * doubled_if_a_number(k + 1), {}),
    ],
)
def test_a_type_test_of_an_input_or_a_computed_number_is_not_lost(client, function, given):
    with pytest.raises(gradwire.TraceError, match="branches on"):
        client.trace(function)(ARRAYS["y"], **given)


def test_an_array_takes_the_branch_that_was_traced(client):
    y, program = ARRAYS["y"], client.trace(lambda y, k: np.square(y) * doubled_if_a_number(k))
    assert_allclose(program(y, y), y**3, 1e-6)


def test_nothing_is_divided_by_the_size_of_an_empty_tensor(client):
    program = client.trace(lambda i: (i % i.shape[0], i // i.shape[0]))
    assert [each.shape for each in program(np.int64([]))] == [(0,), (0,)]
    assert [each.tolist() for each in program(np.int64([3, 4]))] == [[1, 0], [1, 2]]


def test_numpy_does_not_freeze_a_captured_handle(client):
    y, w = ARRAYS["y"], client.put("w", np.zeros(5, np.float32))

    def function():
        out = y @ w + np.exp(w).sum()
        return out, ops.grad(out, w)

    program = client.trace(function)
    client.put("w", y[0])
    out, grad = program()
    assert_allclose(out, y @ w + np.exp(w).sum(), 1e-5)
    assert_allclose(grad, y.sum(0) + 3 * np.exp(y[0]), 1e-5)
    with pytest.raises(TypeError, match="w is a handle"):
        client.trace(lambda x: ops.where(w == 0, x, -x))
