import inspect
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire._op_table import OPS

X = np.arange(24.0).reshape(2, 3, 4)


def test_the_methods_are_the_servers_ops(client):
    names = {name for op in client.ops() for name in (op["name"], *op["aliases"])}
    assert {name for name in vars(gradwire.ops) if not name.startswith("_")} == {*names, "grad"}
    assert all(callable(getattr(client, name)) for name in names)
    # A method of the client's own must not hide an op.
    assert not names & vars(gradwire.Client).keys()


def test_each_method_passes_on_all_that_it_is_given():
    class Echo(gradwire.Client):
        def _apply(self, op, inputs, /, **params):
            return op, inputs | params

    for name in OPS:
        method = getattr(Echo(), name)
        given = {each: object() for each in inspect.signature(method).parameters}
        # `stack` numbers the items of its list.
        passed = given | {"x": [given["x"]]} if name == "stack" else given
        expected = {"x.0" if (name, n) == ("stack", "x") else n: v for n, v in given.items()}
        assert method(**passed) == (method.__name__, expected)


def test_each_ops_example(client):
    for op in client.ops():
        name, (params, body, reply) = op["name"], op["example"].values()
        params = {
            key: [int(n) for n in value.split(",")] if kind["type"] == "list" else value
            for kind in op["parameters"]
            for key, value in params.items()
            if key == kind["name"]
        }
        if "condition" in body:
            body["condition"] = np.array(body["condition"], bool)
        body = {key: np.array(v, float) if "Infinity" in str(v) else v for key, v in body.items()}
        results = client.call(name, body, **params)
        assert list(results) == list(reply)
        for key, expected in reply.items():
            assert_allclose(results[key], np.array(expected, float), atol=1e-7, err_msg=name)
        method = getattr(client, name)
        inputs = {key: body[key] for key in inspect.signature(method).parameters if key in body}
        inputs |= {"x": list(body.values())} if "x.0" in body else {}
        assert_allclose(method(**inputs, **params), next(iter(results.values())))


@pytest.mark.parametrize(
    "x",
    [
        X,
        X[::-1, ::2, 1:],
        np.asfortranarray(X),
        X.astype(">f4"),
        X.astype(">i2").T,
        X.astype(ml_dtypes.bfloat16).T,
        X > 7,
        np.broadcast_to(np.float16(2), (3, 2)),
        np.frombuffer(b"\0" + X.tobytes(), offset=1),
        np.zeros((0, 3), np.uint8),
        np.array(2.5, np.float32),
    ],
    ids=lambda x: f"{x.dtype}{x.strides}",
)
def test_any_layout_travels_and_results_are_writable(client, x):
    out = client.transpose(x)
    assert out.dtype.name == x.dtype.name and out.dtype.isnative
    assert out.flags.writeable and out.flags.aligned
    assert_array_equal(out, x.T)


def test_lists_and_numbers_take_a_dtype_that_works(client):
    assert_allclose(client.softmax([1, 1]), [0.5, 0.5])
    assert client.mean([1, 2]) == 1.5 and client.exp(0) == 1
    assert client.gather([10, 20], [1]).dtype == np.int64
    assert client.gather(X, []).shape == (0, 3, 4)
    assert client.add([1, 2], [0.5, 0.5]).tolist() == [1.5, 2.5]
    for single in (np.ones(2, np.float32), client.put("single", np.ones(2, np.float32))):
        assert client.add(single, [1, 2]).dtype == client.add(2, single).dtype == np.float32
    with pytest.raises(gradwire.InvalidRequest, match="one dtype"):
        client.add(np.ones(2, np.int8), [0.5, 300])


def test_parameters_in_numpys_forms(client):
    assert_array_equal(client.tensordot(X, X, ([0, 2], [0, 2])), np.tensordot(X, X, ([0, 2],) * 2))
    assert client.tensormmul(X, X, axes_a=[], axes_b=[]).shape == X.shape * 2
    assert client.cast(X, ml_dtypes.bfloat16).dtype == ml_dtypes.bfloat16
    assert client.sum(x=X, axes=np.array([0, 1]), keepdims=np.True_).shape == (1, 1, 4)


def test_strings_go_by_npz(client):
    ids, x = np.array(["b", "añ", "b"], object), np.ones(3, ml_dtypes.bfloat16)
    for given in (ids, client.put("ids", ids)):
        results = client.call("segment_reduce", {"x": x, "segment_ids": given}, compact=True)
        assert results["out_ids"].tolist() == ["añ", "b"]
        assert results["out"].dtype == x.dtype and results["out"].tolist() == [1, 2]
        assert results["out"].flags.writeable
    assert client.tensor("ids").numpy().tolist() == ids.tolist()


@pytest.mark.parametrize("layout", [np.asarray, np.transpose, lambda x: x.view(">i4")])
def test_a_large_call_holds_little_but_its_result(client, layout):
    x = layout(np.arange(1 << 23, dtype=np.int32).reshape(2, -1))
    tracemalloc.start()
    out = client.reshape(x, x.shape)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * x.nbytes
    assert np.array_equal(out, x)


def test_a_dry_run_gives_specs(client):
    tensors = {"x": np.ones((1 << 16, 4), np.float32), "segment_ids": np.zeros(1 << 16, int)}
    specs = client.call("segment_reduce", tensors, dry_run=True)
    assert specs == {"out": gradwire.Spec(np.dtype("float32"), (None, 4))}


def test_errors_carry_the_servers_words(client):
    with pytest.raises(gradwire.InvalidRequest) as caught:
        client.gather(X, [0, 7])
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.status, error.code, error.field) == (422, "index_out_of_range", "index")
        assert "is 7" in error.detail and str(error) == error.detail
    with pytest.raises(gradwire.NotFound, match="no program or op 'sofmax'"):
        client.call("sofmax", {"x": X})
    for bad in ([[1], [1, 2]], X.astype(complex), {"a": 1}):
        with pytest.raises(gradwire.InvalidRequest, match=r"^x is"):
            client.softmax(bad)
    with pytest.raises(TypeError, match=r"client\.call"):
        client.softmax(X, grad_out=1)


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(6) as threads:
        outs = threads.map(lambda n: client.multiply(X, n), range(60))
    assert all(np.array_equal(out, X * n) for n, out in enumerate(outs))


def test_a_mask_is_not_dropped(client):
    with pytest.raises(gradwire.InvalidRequest, match="filled"):
        client.sum(np.ma.masked_array([1.0, 2], [False, True]))
    assert client.sum(np.ma.masked_array([1.0, 2])) == 3


def test_tensordot_takes_numpys_pair_of_axes_everywhere(client):
    axes, tensors = ([0, 2], [0, 2]), {"a": X, "b": X}
    traced = client.trace(lambda a, b: client.call("tensordot", {"a": a, "b": b}, axes=axes))
    for results in (
        client.call("tensordot", tensors, axes=axes),
        client.batch("tensormmul", [tensors], axes=axes)[0],
        traced(X, X),
    ):
        assert_allclose(results["out"], np.tensordot(X, X, axes))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ([2**63 + 1, 5], "uint64"),
        (([2**64 - 1], [True]), "uint64"),
        (range(2**63 - 1, 2**63 + 2), "uint64"),
        ([np.uint64(2**53 + 1), -1], "int64"),
        ([np.uint64([2**63 + 1]), np.int64([5])], "uint64"),
    ],
)
def test_a_list_of_integers_stays_exact(client, given, dtype):
    expected = np.array([np.array(row, object).tolist() for row in given], dtype)
    for found in (client.put("ids", given).numpy(), client.reshape(given, expected.shape)):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_lists_of_integers_stay_exact_together(client):
    assert (
        client.add([2**63 + 1], [1]).tolist() == client.add([2**63 + 1], 1).tolist() == [2**63 + 2]
    )
    assert client.concat([2**53 + 1], []).tolist() == [2**53 + 1]
    pooled = client.segment_reduce([1, 2, 4], [2**63 + 1, 2**63 + 2, 5], compact=True)
    assert pooled.tolist() == [4, 1, 2]
    for a, b in (([2**63, -1], [0, 0]), ([2**63], [-1]), ([2**64], [0])):
        with pytest.raises(gradwire.InvalidRequest, match="no integer dtype holds"):
            client.add(a, b)


def test_times_are_ids(client):
    times = pd.Series(pd.to_datetime(["2024-03-01", "2024-01-01", "2024-03-01"]))
    ids = client.put("times", times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    np.testing.assert_array_equal(ids.numpy(), times.to_numpy(), strict=True)
    assert ids.dtype.kind == "M"
    assert client.segment_softmax([0, 7, 0], ids).tolist() == [0.5, 1, 0.5]
    found = client.call("segment_reduce", {"x": [1, 2, 4], "segment_ids": times}, compact=True)
    np.testing.assert_array_equal(found["out_ids"], times[1:])


def test_offsets_stand_in_for_ids(client):
    x, weight = np.ones((3, 1)), np.array([[[2.0]], [[3.0]]])
    assert client.segment_matmul(x, weight=weight, offsets=[0, 1, 3]).tolist() == [[2], [3], [3]]
    with pytest.raises(gradwire.InvalidRequest, match="needs x, segment_ids or offsets, and got x"):
        client.segment_reduce(x)
    with pytest.raises(gradwire.InvalidRequest, match=r"k.* 0"):
        client.segment_topk([1.0], [0], k=-1)
