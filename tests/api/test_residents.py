"""Resident tensors, on a server that keeps running."""

import gzip
import io
import time

import numpy as np
import pyarrow as pa
import pytest

from app.tensors import dtype_named
from tests.support.server import assert_problem, npy, npz, tensors_of, wait_for

X = np.float32([[0, 0], [1, -np.inf]])


@pytest.mark.parametrize(
    "array",
    [
        X,
        np.float64(3),
        np.zeros((0, 3), np.int8),
        np.array([True, False]),
        np.array(["a", "éé"]),
        np.asfortranarray(np.arange(6, dtype=">u2").reshape(2, 3)),
        np.arange(4).astype(dtype_named("bfloat16")),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_what_is_stored_or_kept_comes_back(server, array):
    described = server.put("any", array).json()
    assert (described["shape"], described["bytes"]) == (list(array.shape), array.nbytes)
    assert server.listed()["any"] == described and described["durable"]
    native = array.astype(array.dtype.newbyteorder("="), order="C")
    assert server.fetch("any").tobytes() == native.tobytes()
    if array.dtype.kind != "U":
        assert server.call("reshape", b"", use="x:any", keep="x:copy", shape=-1).is_success
        assert server.fetch("copy").shape == array.shape
        assert server.fetch("copy").tobytes() == native.tobytes()


def test_any_format_in_and_out(server):
    body = gzip.compress(npz(np.savez_compressed, other=[1], whatever=X))
    headers = {"content-encoding": "gzip"}
    assert server.send("PUT", "/v1/tensors/f", body, headers, columns="whatever").is_success
    assert server.send("GET", "/v1/tensors/f", format="json").json() == {
        "f": [[0, 0], [1, "-Infinity"]]
    }
    assert (tensors_of(server.send("GET", "/v1/tensors/f", format="npz"))["f"] == X).all()
    table = server.client.get(
        "/v1/tensors/f", headers={"accept": "application/vnd.apache.arrow.stream"}
    )
    assert pa.ipc.open_stream(table.content).read_all().num_rows == 2


def test_many_are_stored_all_or_none(server):
    assert server.send("POST", "/v1/tensors", {"a": [1], "b": [2]}, prefix="set.").is_success
    refused = server.send("POST", "/v1/tensors", {"a": [5], "no good": [6]}, prefix="set.")
    assert_problem(refused, 422, "invalid_name", "no good")
    assert [server.fetch(f"set.{name}").tolist() for name in "ab"] == [[1], [2]]


def test_use_supplies_inputs_and_the_body_the_rest(server):
    server.put("table", np.float32([10, 20, 30]))
    assert tensors_of(server.call("gather", npy([2, 0]), use="x:table"))["out"].tolist() == [30, 10]
    reply = server.call("gather", b'{"index": [1], "grad_out": 1}', use="x:table").json()
    assert reply == {"out": [20], "grad_x": [0, 1, 0]}
    assert server.call("relu", b"", use="x:table", dry_run=True, keep="out:never").json() == {
        "out": {"dtype": "float32", "shape": [3]}
    }
    assert "never" not in server.listed()


def test_keep_takes_results_out_of_the_reply(server):
    body = {"x": X, "grad_out": [[1, 0], [1, 0]]}
    assert list(tensors_of(server.call("softmax", body, keep="out:p"))) == ["grad_x"]
    nothing = server.call("softmax", body, keep="grad_x:g,out:p")
    assert (nothing.status_code, nothing.content) == (204, b"") and nothing.headers["server-timing"]
    assert list(tensors_of(server.call("softmax", body, keep="grad_x:g", outputs="out"))) == ["out"]
    assert server.fetch("g").tolist() == [[0.25, -0.25], [0, 0]]
    assert not server.listed()["g"]["durable"]


def test_a_kept_size_that_the_data_decides_from_a_body_that_hides_its_shapes(server):
    body = gzip.compress(npz(x=np.float32([1, 2]), segment_ids=[0, 70_000]))
    assert server.call("segment_reduce", body, keep="out:sums").status_code == 204
    assert server.fetch("sums").shape == (70_001,) and server.fetch("sums").sum() == 3


def test_an_update_in_a_loop_reuses_its_memory(server):
    server.put("w", np.zeros(300_000, np.float32))
    for _ in range(20):
        assert server.call("add", {"b": 1}, use="a:w", keep="out:w").status_code == 204
    assert (server.fetch("w") == 20).all()
    wait_for(lambda: server.metric("buffer_bytes_in_use") == 0)


def test_a_replaced_index_is_grouped_anew(server):
    x = np.arange(4000, dtype=np.float32).reshape(2000, 2)
    for seed in range(8):
        ids = np.random.default_rng(seed).integers(0, 9, 2000)
        if seed % 4:
            server.call("reshape", {"x": ids}, shape=-1, keep="out:ids")
        else:
            server.put("ids", ids)
        for _ in range(2):
            out = tensors_of(server.call("segment_reduce", npy(x), use="segment_ids:ids"))["out"]
            assert out[:, 0].tolist() == np.bincount(ids, x[:, 0]).tolist()


def test_a_call_that_fails_keeps_nothing(server):
    server.put("old", [7])
    failed = server.call("gather", {"x": [1], "index": [5]}, keep="out:old,x:new")
    assert failed.status_code == 422
    assert server.fetch("old").tolist() == [7] and "new" not in server.listed()


def test_persist_and_checkpoints(server):
    server.call("relu", {"x": [1.0]}, keep="out:state", ttl=1000)
    assert server.send("POST", "/v1/tensors/state/persist", **{"as": "state.1"}).json()["durable"]
    assert not server.listed()["state"]["durable"]
    server.call("add", {"b": 1}, use="a:state", keep="out:state", ttl=1000)
    described = server.send("POST", "/v1/tensors/state/persist").json()
    assert described["durable"] and described["ttl"] is None
    assert (server.fetch("state").tolist(), server.fetch("state.1").tolist()) == ([2], [1])


def test_what_is_unused_for_its_ttl_is_removed(server):
    server.call("relu", {"x": [1.0]}, keep="out:brief", ttl=0.05)
    server.call("relu", {"x": [1.0]}, keep="out:lasting", ttl=1000)
    time.sleep(0.1)
    assert_problem(server.client.get("/v1/tensors/brief"), 404, "tensor_not_found")
    assert "lasting" in server.listed() and "brief" not in server.listed()


def test_deleting_or_replacing_frees_the_file_in_every_process(server):
    files = server.state_dir / "tensors"
    before = set(files.iterdir())
    for _ in range(2):
        server.put("gone", X)
        server.call("softmax", b"", use="x:gone")
    (file,) = set(files.iterdir()) - before
    assert (np.load(file) == X).all()
    assert server.client.delete("/v1/tensors/gone").status_code == 204
    assert not file.exists()
    wait_for(lambda: all(file.name not in m.path for w in server.workers for m in w.memory_maps()))
    assert_problem(server.client.delete("/v1/tensors/gone"), 404, "tensor_not_found")


def test_a_file_that_was_damaged_on_disk_is_a_410(server):
    before = set((server.state_dir / "tensors").iterdir())
    server.put("hurt", np.ones(10_000))
    (file,) = set((server.state_dir / "tensors").iterdir()) - before
    file.write_bytes(file.read_bytes()[:5000])
    assert_problem(server.call("relu", b"", use="x:hurt"), 410, "tensor_lost", "cut short")
    assert_problem(server.client.get("/v1/tensors/hurt"), 410, "tensor_lost", "cut short")
    assert server.client.delete("/v1/tensors/hurt").status_code == 204


def test_patterns_name_groups(server):
    steps = [{"name": n, "op": "multiply", "inputs": {"a": f"w.{n}", "b": "x"}} for n in "ab"]
    program = {"inputs": ["x", "w.a", "w.b"], "steps": steps, "outputs": {"y.a": "a", "y.b": "b"}}
    assert server.client.put("/v1/programs/scale", json=program).is_success
    server.send("POST", "/v1/tensors", {"p.a": [1.0], "p.b": [2.0], "q": [5.0]})
    assert server.run("scale", npy([3.0]), use="w.*:p.*", keep="y.*:p.*").status_code == 204
    assert (server.fetch("p.a"), server.fetch("p.b")) == (3, 6)
    body = {"x": [2.0], "grad_y.a": 1.0, "grad_y.b": 10.0}
    reply = server.run("scale", body, use="w.b:q,w.*:p.*", outputs="y.*", keep="grad_w.*:g.*")
    assert tensors_of(reply) == {"y.a": 6, "y.b": 10}
    assert (server.fetch("g.a"), server.fetch("g.b")) == (2, 20)


def test_the_body_may_continue_the_query(server):
    server.put("table", np.float32([10, 20, 30]))
    query, index = b"use=x:table\r\nformat=npy\n", np.arange(400_000) % 3
    whole, headers = query + npy(index), {"gradwire-query-length": str(len(query))}
    for body in (whole, iter([whole[:5], whole[5:]])):
        assert np.load(io.BytesIO(server.call("gather", body, headers).content)).sum() == 7_999_990
    job = server.submit("gather", query + npy([2]), headers)
    assert server.ended(job)["state"] == "done"
    assert np.load(io.BytesIO(server.client.get(f"{job}/result").content)) == 30
    assert_problem(
        server.call("gather", whole, headers, use="x:t"), 422, "invalid_parameter", "twice"
    )
    assert_problem(server.call("gather", query[:4], headers), 400, "damaged_body", "only 4 bytes")
    for length in ("-1", "many", "9" * 30):
        refused = server.call("gather", whole, {"gradwire-query-length": length})
        assert_problem(refused, 422, "invalid_parameter", "Gradwire-Query-Length")


@pytest.mark.parametrize(
    ("query", "status", "code", "word"),
    [
        ({"use": "x:absent"}, 404, "tensor_not_found", "absent"),
        ({"use": "y:there"}, 422, "unknown_tensor", "takes x"),
        ({"use": "x:there"}, 422, "duplicate_tensor", "once"),
        ({"use": "x:a,x:b"}, 422, "invalid_parameter", "once"),
        ({"keep": "grad_x:g"}, 422, "invalid_parameter", "needs grad_out"),
        ({"keep": "out:a/b"}, 422, "invalid_name", "a/b"),
        ({"keep": "out:a,x:a"}, 422, "invalid_parameter", "two"),
        ({"use": "w.*"}, 422, "invalid_parameter", "matches none of x"),
        ({"keep": "o*:a"}, 422, "invalid_parameter", "both sides"),
        ({"keep": "o*:a/*"}, 422, "invalid_name", "a/ut"),
        ({"ttl": 5}, 422, "invalid_parameter", "keep"),
        ({"keep": "out:a", "ttl": "nan"}, 422, "invalid_parameter", "ttl"),
    ],
)
def test_a_wrong_use_or_keep(server, query, status, code, word):
    server.put("there", X)
    assert_problem(server.call("softmax", {"x": X}, **query), status, code, word)


def test_a_wrong_put(server):
    for name in ("a" * 129, "a%20b", "a/b", "%C3%A9", "a%0A"):
        assert server.put(name, X).status_code in (404, 422), name
    assert_problem(server.send("PUT", "/v1/tensors/a", {"x": X, "y": X}), 422, "invalid_value")
    assert_problem(server.send("PUT", "/v1/tensors/a"), 422, "missing_tensor")
    assert_problem(server.send("PUT", "/v1/tensors/a", npy(X)[:-1]), 400, "damaged_body")
    assert_problem(server.put("a", X, shared=True), 422, "unknown_parameter", "share")
