"""Calls to a real server over a real socket."""

import http.client
import io
import json
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from app.api.problems import STATUS
from app.errors import Code
from app.kernels import DEVICES
from app.ops import OPS
from tests.cases import CASES
from tests.support.bodies import arrow
from tests.support.compute import assert_results
from tests.support.server import assert_problem, npy, npz, tensors_of, wait_for

X = np.float32([[0, 0], [1, -np.inf]])
SOFTMAX_OF_X = [[0.5, 0.5], [1, 0]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_known_answer(server, name, device):
    op, params, body, expected = CASES[name]
    response = server.call(op, body, device=device, **params)
    if isinstance(expected, Code):
        assert_problem(response, STATUS[expected], expected)
    else:
        assert_results(tensors_of(response), expected)
        assert response.headers["gradwire-device"] == device


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_the_published_example(server, op):
    reply = server.call(op.name, json.dumps(op.example.body).encode(), **op.example.params).json()
    assert list(reply) == list(op.example.reply)
    for name, value in op.example.reply.items():
        np.testing.assert_allclose(reply[name], value, rtol=1e-14)


def test_curl_with_an_npz_file(server, tmp_path):
    x = np.random.default_rng(0).standard_normal((1500, 1000), np.float32)
    np.savez(tmp_path / "in.npz", x=x, grad_out=1)
    command = ["curl", "-sSf", "--noproxy", "*", "--data-binary", "@in.npz", "-o", "out.npz"]
    subprocess.run([*command, f"{server.url}/v1/ops/softmax?axis=-1"], cwd=tmp_path, check=True)
    results = np.load(tmp_path / "out.npz")
    np.testing.assert_allclose(results["out"], np.exp(x) / np.exp(x).sum(1, keepdims=True), 2e-6)
    assert not results["grad_x"].any()


def test_reply_headers(server):
    first, second = (server.call("softmax", {"x": X}).headers for _ in range(2))
    assert first["gradwire-device"] == "cpu"
    assert first["x-request-id"] != second["x-request-id"]
    phases = re.findall(r"(\w+);dur=[\d.]+", first["server-timing"])
    assert phases == ["decode", "queue", "compute", "encode"]
    assert server.client.get("/nowhere").headers["x-request-id"]


def test_outputs(server):
    body = {"x": X, "grad_out": 1}
    assert list(tensors_of(server.call("softmax", body))) == ["out", "grad_x"]
    assert list(tensors_of(server.call("softmax", body, outputs="grad_x"))) == ["grad_x"]
    for outputs, words in (("grad_x", "needs grad_out"), ("y", "its results are out")):
        response = server.call("softmax", {"x": X}, outputs=outputs)
        assert_problem(response, 422, "invalid_parameter", words, field="outputs")


@pytest.mark.parametrize(
    ("accept", "params", "media_type"),
    [
        ("*/*", {}, "application/x-npz"),
        ("text/html", {}, "application/x-npz"),
        ("application/json, */*", {}, "application/json"),
        ("application/json;q=0.1, */*", {}, "application/x-npz"),
        ("application/json;q=0.5, application/x-npy", {}, "application/x-npy"),
        ("application/vnd.apache.arrow.stream", {}, "application/vnd.apache.arrow.stream"),
        ("application/json", {"format": "npy"}, "application/x-npy"),
    ],
)
def test_the_format_of_the_reply(server, accept, params, media_type):
    response = server.call("softmax", npy(X), {"accept": accept}, **params)
    assert response.headers["content-type"] == media_type


def test_every_format_gives_the_same_answer(server):
    def reply(chosen):
        return server.call("softmax", {"x": X}, format=chosen).content

    assert np.load(io.BytesIO(reply("npy"))).tolist() == SOFTMAX_OF_X
    assert json.loads(reply("json")) == {"out": SOFTMAX_OF_X}
    column = pa.ipc.open_stream(reply("arrow")).read_all()["out"].chunk(0)
    assert column.to_numpy_ndarray().tolist() == SOFTMAX_OF_X
    bundle = pa.ipc.open_stream(reply("arrow-bundle")).read_all().to_pylist()
    assert bundle == [{"out": {"data": [0.5, 0.5, 1, 0], "shape": [2, 2]}}]
    for chosen in ("npz", "arrow", "arrow-bundle", "json"):
        again = server.call("softmax", reply(chosen), columns="x:out", format="json")
        assert again.json()["out"][0] == [0.5, 0.5]


def test_a_table_gets_a_table_only_by_the_rule_of_the_op(server):
    def is_table(response):
        return not pa.types.is_struct(pa.ipc.open_stream(response.content).schema[0].type)

    # As many segments as rows, so all first axes agree by chance.
    body = arrow({"x": [1.0, 2.0], "segment_ids": [0, 1], "grad_out": [1.0, 1.0]})
    assert is_table(server.call("segment_softmax", body))
    assert not is_table(server.call("segment_reduce", body))
    assert is_table(server.call("segment_reduce", body, outputs="out"))
    assert is_table(server.call("segment_reduce", body, format="arrow"))

    users = arrow({"vector": [1.0, 2.0, 4.0], "user": ["b", "a", "b"], "note": [None] * 3})
    pooled = server.call("segment_reduce", users, compact=True, columns="x:vector,segment_ids:user")
    found = pa.ipc.open_stream(pooled.content).read_all().to_pydict()
    assert found == {"out": [2, 5], "out_ids": ["a", "b"], "out_counts": [1, 2]}


def test_results_that_do_not_fit_the_format(server):
    pooling = {"x": X, "segment_ids": [0, 0], "grad_out": 1}
    for op, body, chosen, advice in (
        ("segment_reduce", pooling, "arrow", "arrow-bundle"),
        ("softmax", {"x": 1.0}, "arrow", "arrow-bundle"),
        ("segment_reduce", pooling, "npy", "outputs="),
    ):
        assert_problem(server.call(op, body, format=chosen), 422, "invalid_parameter", advice)


def test_dry_run(server):
    body = {"indices": [[0, 9]], "values": X, "shape": [3, 2], "grad_out": 1}
    assert server.call("sparse_softmax", body, dry_run=True).json() == {
        "out": {"dtype": "float32", "shape": [None, 2]},
        "out_indices": {"dtype": "int64", "shape": [1, None]},
        "grad_values": {"dtype": "float32", "shape": [2, 2]},
    }
    long_json = json.dumps({"x": [1.5] * 10_000}).encode()
    described = server.call("softmax", long_json, dry_run=True, dtype="bfloat16").json()
    assert described == {"out": {"dtype": "bfloat16", "shape": [10_000]}}
    assert server.call("softmax", {"x": X}, dry_run=True, axis=5).status_code == 422


def test_aliases_and_positional_names(server):
    file = io.BytesIO()
    np.savez(file, np.float32([2]), [0], np.float32([3]))
    assert tensors_of(server.call("scatter", file.getvalue(), reduce="mul"))["out"] == [6]


def test_a_body_of_unknown_length(server):
    x = np.arange(3_000_000, dtype=np.float32)
    body = npz(x=x, index=[-1])
    chunks = (body[start : start + 100_000] for start in range(0, len(body), 100_000))
    assert tensors_of(server.call("gather", chunks))["out"] == [x[-1]]


def test_calls_side_by_side_each_get_their_own_answer(server):
    def call(seed):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((rng.integers(1, 3000), rng.integers(1, 300)))
        index = rng.integers(0, len(x), rng.integers(1, 3000))
        return np.array_equal(
            tensors_of(server.call("gather", {"x": x, "index": index}))["out"], x[index]
        )

    with ThreadPoolExecutor(12) as clients:
        assert all(clients.map(call, range(150)))


def test_an_offer_to_upgrade_is_passed_over(server):
    head = b"POST /v1/ops/softmax HTTP/1.1\r\nConnection: Upgrade, close\r\nUpgrade: h2c\r\n"
    with server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for byte in head + b'Content-Length: 10\r\n\r\n{"x": [1]}':
            connection.sendall(bytes([byte]))
            time.sleep(0.001)
        assert connection.makefile("rb").read().endswith(b'{"out":[1.0]}\n')


@pytest.mark.parametrize("expect", ["", "Expect: 100-continue\r\n"])
def test_large_bodies_keep_their_connection_in_step(server, expect):
    """They bypass the HTTP parser, which must still find the request that follows at once."""
    x = np.arange(700_001.0)
    body = npz(x=x)
    head = f"POST /v1/ops/relu?format=npy HTTP/1.1\r\nContent-Length: {len(body)}\r\n{expect}\r\n"
    with server.connect() as connection, ThreadPoolExecutor(1) as sender:
        sender.submit(
            connection.sendall, (head.encode() + body) * 2 + b"GET /healthz HTTP/1.1\r\n\r\n"
        )
        replies, stream = [], connection.makefile("rb")
        while len(replies) < 3:
            status, headers = stream.readline(), http.client.parse_headers(stream)
            if b" 100 " not in status:
                replies.append(stream.read(int(headers["content-length"])))
    assert all((np.load(io.BytesIO(reply)) == x).all() for reply in replies[:2])
    assert b"ok" in replies[2]


def test_a_client_that_leaves_in_the_middle_of_a_large_body_or_reply_costs_nothing(server):
    body = npz(x=np.zeros(4_000_000))
    head = f"POST /v1/ops/relu HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    for sent in (body[:-1], body):
        with server.connect() as connection:
            connection.sendall(head + sent)
            wait_for(lambda: server.metric("buffer_bytes_in_use") >= len(body) - 1)
            if sent is body:
                assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: server.metric("buffer_bytes_in_use") == 0)
