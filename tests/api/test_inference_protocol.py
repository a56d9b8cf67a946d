"""The stock tritonclient against a real server. It uses gevent, but patches nothing."""

import re
from contextlib import closing

import gevent.monkey
import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from app.calls.options import selection_of
from app.ops import OPS
from app.store.database import connect
from app.store.keys import Keys
from app.tensors import BOOL, NUMBERS, dtype_named
from tests.support.server import PATIENT, Server, npy, tensors_of

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SCALED = {
    "inputs": ["x", "index"],
    "steps": [
        {"name": "taken", "op": "take", "inputs": {"x": "x", "index": "index"}},
        {"name": "scaled", "op": "multiply", "inputs": {"a": "taken", "b": "$scale"}},
    ],
    "outputs": {"y": "scaled"},
}
either_form = pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])


@pytest.fixture
def client(server):
    with InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def inputs_of(tensors, binary=True):
    return [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in tensors.items()
    ]


def infer(client, model, tensors, binary=True, outputs=(), headers=(), **options):
    asked = [InferRequestedOutput(name, binary) for name in outputs]
    # The client writes into the headers that it is given.
    options |= {"outputs": asked, "headers": dict(headers)}
    result = client.infer(model, inputs_of(tensors, binary), **options)
    described = result.get_response()["outputs"]
    assert all(("data" in each) == bool(asked and not binary) for each in described)
    return {each["name"]: result.as_numpy(each["name"]) for each in described}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


def refused(status, words):
    return pytest.raises(InferenceServerException, match=rf"^\[{status}\] .*{re.escape(words)}")


def test_the_server_describes_itself_and_each_op(client):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    index = {each["name"]: each["state"] for each in client.get_model_repository_index()}
    for op in OPS.values():
        assert index[op.name] == "READY" and client.is_model_ready(op.name, "1")
        assert {each["name"] for each in client.get_model_metadata(op.name)["inputs"]} == set(
            op.tensors
        ) - set(op.tangents)
        assert list(client.get_model_config(op.name, "1")["parameters"]) == list(op.defaults)
    assert [tuple(each.values()) for each in client.get_model_config("take")["input"]] == [
        ("x", "TYPE_FP32", [-1], False),
        ("index", "TYPE_INT64", [-1], False),
        ("grad_out", "TYPE_FP32", [-1], True),
    ]
    assert not client.is_model_ready("nothing") and not client.is_model_ready("take", "2")
    assert not gevent.monkey.is_anything_patched()


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_each_op_answers_as_it_does_under_v1(server, client, op):
    integral = selection_of(op).integral
    tensors = {
        name: np.array(value, None if name in integral else float)
        for name, value in op.example.body.items()
    }
    parameters = {
        name: ",".join(map(str, value)) if isinstance(value, list) else value
        for name, value in op.example.params.items()
    }
    expected = tensors_of(server.call(op.name, tensors, **parameters))
    assert_same(infer(client, op.name, tensors, parameters=parameters), expected)
    assert_same(infer(client, op.name, tensors, False, expected, parameters=parameters), expected)
    assert set(expected) <= {each["name"] for each in client.get_model_metadata(op.name)["outputs"]}


@pytest.mark.parametrize("dtype", [*NUMBERS, BOOL])
def test_each_datatype_after_a_tensor_of_odd_length(client, dtype):
    x, index = X.astype(dtype_named(dtype)), np.int8([1, 0, 1])
    # The client has no JSON form for BF16.
    for binary in (True, dtype == "bfloat16"):
        found = infer(client, "take", {"index": index, "x": x}, binary, ["out"])
        assert_same(found, {"out": x[index]})


@either_form
@pytest.mark.parametrize(
    "x",
    [np.float32(3), X[:0], np.float16([np.nan, np.inf, -np.inf]), np.arange(1e5)],
    ids=["0-d", "empty", "not finite", "large"],
)
def test_odd_tensors(client, x, binary):
    x = np.asarray(x)
    found = infer(client, "add", {"a": x, "b": x}, binary, ["out"])
    assert_same(found, {"out": np.asarray(x + x)})


@either_form
def test_string_ids(client, binary):
    tensors = {"x": np.float32([1, 2, 4, 8]), "segment_ids": np.array(["é", "", "é", "ab"], object)}
    outputs, compact = ["out_ids", "out"], {"compact": True}
    found = infer(client, "segment_reduce", tensors, binary, outputs, parameters=compact)
    ids = [each.decode() if binary else each for each in found["out_ids"]]
    assert (ids, found["out"].tolist()) == (["", "ab", "é"], [2, 8, 5])


def test_forms_mix_and_the_reply_names_its_request(client):
    inputs = inputs_of({"x": X}) + inputs_of({"grad_out": np.array(2.0)}, binary=False)
    outputs = [InferRequestedOutput("grad_x", False), InferRequestedOutput("out")]
    hints = {"priority": 2, "sequence_id": 7, "sequence_start": True, "timeout": 60_000_000}
    result = client.infer("sum", inputs, "1", outputs, "mine", **hints)
    reply = result.get_response()
    assert (reply["model_name"], reply["model_version"], reply["id"]) == ("sum", "1", "mine")
    assert reply["outputs"][0]["data"] == [2] * 6 and result.as_numpy("out") == 15


@either_form
@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_compression_both_ways(client, encoding, binary):
    x = np.random.default_rng(0).random(300_000 if binary else 9)
    options = {f"{way}_compression_algorithm": encoding for way in ("request", "response")}
    assert_same(infer(client, "sqrt", {"x": x}, binary, ["out"], **options), {"out": np.sqrt(x)})


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [
        ("gzip, deflate", None),
        ("br", None),
        ("gzip;q=0", None),
        ("gzip", "gzip"),
        ("deflate, identity;q=0", "deflate"),
    ],
)
def test_a_reply_is_compressed_only_for_a_client_that_insists(server, accepted, chosen):
    body = {"inputs": [{"name": "x", "datatype": "FP64", "shape": [1, 2], "data": [[-1, 1]]}]}
    reply = server.client.post(
        "/v2/models/relu/infer", json=body, headers={"accept-encoding": accepted}
    )
    assert reply.headers.get("content-encoding") == chosen
    assert reply.json()["id"] == reply.headers["x-request-id"]
    assert reply.json()["outputs"][0]["data"] == [0, 1]


def test_residents_are_kept_and_used(server, client):
    keep = {"keep": "out:inferred", "ttl": 600, "device": "numpy"}
    assert infer(client, "relu", {"x": X}, parameters=keep) == {}
    for binary in (True, False):
        found = infer(client, "relu", {}, binary, ["out"], parameters={"use": "x:inferred"})
        assert_same(found, {"out": X})
    ids = npy(np.array(["é", "a"]))
    assert server.client.put("/v1/tensors/inferred", content=ids).is_success
    parameters = {"use": "segment_ids:inferred", "compact": True}
    found = infer(client, "segment_reduce", {"x": X}, parameters=parameters)
    assert found["out_ids"].tolist() == [b"a", "é".encode()]
    assert server.client.delete("/v1/tensors/inferred").is_success


def test_a_batch(client):
    tensors = {"0/a": X, "1/a": X[0], "b": np.array(1.0)}
    assert_same(infer(client, "add", tensors, False, ["out"]), {"0/out": X + 1, "1/out": X[0] + 1})
    assert_same(infer(client, "add", tensors, True, ["1/out"]), {"1/out": X[0] + 1})
    with refused(422, "no output 2/out"):
        infer(client, "add", tensors, True, ["2/out"])


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model_name": "nothing"}, 404, "no model 'nothing'"),
        ({"model_version": "2"}, 404, "only version 1"),
        ({"parameters": {"format": "npz"}}, 422, "no parameter 'format'; it has axis"),
        ({"parameters": {"axis": 2}}, 422, "axis"),
        ({"parameters": {"axis": [0]}}, 422, "a list is written as"),
        ({"parameters": {"device": "cuda:99"}}, 422, "device"),
        ({"query_params": {"axis": 0}}, 422, "no parameter 'axis'"),
        ({"timeout": 1}, 504, "1e-06 s"),
        ({"timeout": -1}, 422, "microseconds"),
        ({"inputs": inputs_of({"y": X})}, 422, "no tensor 'y'"),
        ({"inputs": inputs_of({"x": X}) * 2}, 422, "x twice"),
        ({"inputs": [inputs_of({"x": X})[0].set_shape([7])]}, 400, "x is FP32 [7]"),
        ({"inputs": [inputs_of({"x": X}, False)[0].set_shape([7])]}, 422, "x has the shape"),
        ({"inputs": [InferInput("x", [1], "FP32").set_shared_memory("r", 4)]}, 422, "shared mem"),
        ({"outputs": [InferRequestedOutput("out", class_count=2)]}, 422, "classification"),
        ({"outputs": [InferRequestedOutput("grad_x")]}, 422, "grad_out"),
    ],
)
def test_refusals(client, options, status, words):
    with refused(status, words):
        client.infer(**{"model_name": "softmax", "inputs": inputs_of({"x": X})} | options)


def test_every_error_has_the_shape_of_the_protocol(server, client):
    for path, status in (("/v2/nowhere", 404), ("/v2/models/take/infer", 405)):
        reply = server.client.get(path)
        assert (reply.status_code, list(reply.json())) == (status, ["error"])
    for length in ("ten", "0", "5", "9999"):
        headers = {"inference-header-content-length": length}
        reply = server.client.post("/v2/models/take/infer", json={"inputs": []}, headers=headers)
        assert reply.status_code == 400 and "Header-Content-Length" in reply.json()["error"]
    with refused(404, "shared memory is not offered"):
        client.get_system_shared_memory_status()
    with refused(404, "PUT and DELETE"):
        client.load_model("take")


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A server with a small limit on bodies, and the headers of its two users."""
    folder = tmp_path_factory.mktemp("locked")
    with Server(folder, "--workers", 1, "--max-body-bytes", 1 << 20, command=PATIENT) as server:
        with closing(connect(server.state_dir)) as database:
            keys = [Keys(database).create(name, admin=False) for name in ("ada", "bob")]
        with InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            yield server, client, *({"Authorization": f"Bearer {key}"} for key in keys)


def test_only_health_needs_no_key(locked):
    _, client, ada, _ = locked
    assert client.is_server_live() and client.is_server_ready()
    with refused(401, "Bearer"):
        client.get_server_metadata()
    with refused(401, "Bearer"):
        infer(client, "relu", {"x": X})
    assert_same(infer(client, "relu", {"x": X}, headers=ada), {"out": X})


def test_programs_and_statistics_are_each_user_s_own(locked):
    server, client, ada, bob = locked
    for name in ("scaled", "take"):
        assert server.client.put(f"/v1/programs/{name}", json=SCALED, headers=ada).is_success
    tensors = {"x": X, "index": np.array([1])}
    seeded, scale = tensors | {"grad_y": np.array(1.0)}, {"scale": 0.5}
    expected = {"y": X[1:] / 2, "grad_x": np.float32([[0] * 3, [0.5] * 3])}
    for binary in (True, False):
        found = infer(client, "take", seeded, binary, expected, parameters=scale, headers=ada)
        assert_same(found, expected)
    with refused(422, "scale"):
        infer(client, "take", tensors, headers=ada)
    assert_same(infer(client, "take", tensors, headers=bob), {"out": X[1:]})

    metadata = client.get_model_metadata("scaled", headers=ada)
    assert {
        each["name"]: each["datatype"] for each in metadata["inputs"] + metadata["outputs"]
    } == {
        "index": "INT64",
        **dict.fromkeys(["x", "grad_y", "y", "grad_x"], "FP32"),
    }
    with refused(404, "no model"):
        client.get_inference_statistics("scaled", headers=bob)
    for user, names in ((ada, {*OPS, "scaled"}), (bob, OPS)):
        assert [each["name"] for each in client.get_model_repository_index(user)] == sorted(names)
        everything = client.get_inference_statistics(headers=user)["model_stats"]
        assert [each["name"] for each in everything] == sorted(names)

    def counts(user):
        (found,) = client.get_inference_statistics("take", headers=user)["model_stats"]
        times = found["inference_stats"]
        assert (times["compute_infer"]["ns"] > 0) == (found["inference_count"] > 0)
        return found["inference_count"], times["success"]["count"], times["fail"]["count"]

    assert (counts(ada), counts(bob)) == ((2, 2, 1), (1, 1, 0))
    assert server.client.delete("/v1/programs/take", headers=ada).is_success
    assert counts(ada) == (0, 0, 0)
    metrics = server.as_user("admin", admin=True).client.get("/metrics").text
    assert 'calls_total{op="program",outcome="ok"} 2' in metrics
    assert 'calls_total{op="program",outcome="invalid_parameter"} 1' in metrics


def test_bombs(locked):
    _, client, ada, _ = locked
    for encoding in (None, "gzip", "deflate"):
        with refused(413, "1 MiB"):
            options = {"headers": ada, "request_compression_algorithm": encoding}
            infer(client, "relu", {"x": np.zeros(1 << 18)}, **options)
    ids = np.array(["a" * 2000] + [""] * 2000, object)
    with refused(413, "1 MiB"):
        infer(client, "segment_reduce", {"segment_ids": ids}, headers=ada)


def test_kserve_s_client_finds_the_json_that_it_reads(server):
    assert server.client.get("/v2/health/live").json() == {"live": True}
    assert server.client.get("/v2/health/ready").json() == {"ready": True}
    assert server.client.get("/v2/models/take/ready").json() == {"name": "take", "ready": True}


def test_perf_analyzer_finds_each_statistic_that_it_reads(client):
    phases = ("success", "queue", "compute_input", "compute_infer", "compute_output")
    for model in client.get_inference_statistics()["model_stats"]:
        assert {"name", "version", "inference_count", "execution_count"} <= model.keys()
        durations = model["inference_stats"]
        assert all(durations[phase].keys() == {"count", "ns"} for phase in phases)
        assert durations["cache_hit"] == durations["cache_miss"] == {"count": 0, "ns": 0}


def from_mlserver(server, model, content_type, *inputs, headers=None):
    """A request as `model_dump()` gives it. Each input is (name, datatype, shape, data, kind)."""
    keys = ("name", "datatype", "shape", "data", "parameters")
    listed = [
        dict(zip(keys, (*each, kind and {"content_type": kind, "headers": None}), strict=True))
        for *each, kind in inputs
    ]
    parameters = {"content_type": content_type, "headers": headers}
    if model == "segment_reduce":
        parameters["compact"] = True
    body = {"id": None, "parameters": parameters, "inputs": listed, "outputs": None}
    reply = server.client.post(f"/v2/models/{model}/infer", json=body)
    assert reply.status_code == 200, reply.text
    return next((o["shape"], o["data"]) for o in reply.json()["outputs"] if o["name"] == "out")


def test_the_requests_of_mlserver_s_codecs(server):
    array = ("input-1", "FP64", [2, 1], [-1, 2], "np")
    assert from_mlserver(server, "relu", "np", array, headers={"a": "b"}) == ([2, 1], [0, 2])
    column = ("x", "FP64", [2, 1], [3, 3], None)
    assert from_mlserver(server, "softmax", "pd", column) == ([2], [0.5, 0.5])
    ids = ("segment_ids", "BYTES", [2, 1], ["a", "a"], "str")
    assert from_mlserver(server, "segment_reduce", None, column, ids) == ([1, 1], [6])
