"""Bad input gets a status and a message that names the cause. The fixture checks that all go on."""

import io
import json
import pickle
import urllib.error
import urllib.request
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from app.api.problems import STATUS
from app.errors import Code
from tests.support.server import PATIENT, Server, assert_problem, npy, npz, tensors_of, wait_for

X = np.zeros((4, 5), np.float32)


def test_every_code_has_a_status():
    assert set(STATUS) == set(Code)


@pytest.mark.parametrize(
    ("op", "body", "params", "code", "field", "words"),
    [
        ("softmax", {"y": X}, {}, "unknown_tensor", "y", "x, grad_out"),
        ("gather", {"x": X}, {}, "missing_tensor", "index", "needs x, index"),
        ("softmax", b"", {}, "missing_tensor", "x", "got nothing"),
        ("softmax", {"x": X, "arr_0": X}, {}, "duplicate_tensor", "x", "twice"),
        ("softmax", {"x": X}, {"columns": "x:y"}, "missing_tensor", "x", "holds 'x'"),
        ("softmax", {"x": X}, {"dim": 1}, "unknown_parameter", "dim", "axis, dtype, masked"),
        ("softmax", {"x": X}, {"axis": "one"}, "invalid_parameter", "axis", "integer"),
        ("softmax", {"x": X}, {"axis": 10**30}, "invalid_parameter", "axis", "less than"),
        ("softmax", {"x": X}, {"axis": [0, 1]}, "invalid_parameter", "axis", "twice"),
        ("softmax", {"x": X}, {"masked": "one"}, "invalid_parameter", "masked", "'nan' or 'zero'"),
        ("softmax", {"x": X}, {"timeout": "nan"}, "invalid_parameter", "timeout", "nan"),
        ("softmax", {"x": X}, {"timeout": 0}, "invalid_parameter", "timeout", "greater than 0"),
        ("softmax", {"x": X}, {"format": "csv"}, "invalid_parameter", "format", "'npz'"),
        ("softmax", {"x": X}, {"device": "cuda:99"}, "device_unavailable", "device", "cuda:99"),
        ("softmax", {"x": X.astype(complex)}, {}, "invalid_dtype", "x", "complex"),
        ("gather", {"x": X, "index": [0.5]}, {}, "invalid_dtype", "index", "is float64"),
        (
            "segment_reduce",
            {"x": X, "segment_ids": [0]},
            {},
            "invalid_shape",
            "segment_ids",
            "4 rows",
        ),
        (
            "gather",
            {"x": X, "index": [[0, 0], [0, 0], [0, 0], [0, 7]]},
            {"axis": 1},
            "index_out_of_range",
            "index",
            "index[3, 1] is 7, but axis 1 of x has size 5",
        ),
    ],
)
def test_a_wrong_call(server, op, body, params, code, field, words):
    assert_problem(server.call(op, body, **params), 422, code, words, field=field)


def test_unknown_routes(server):
    assert_problem(server.call("sofmax", {"x": X}), 404, "unknown_op", "softmax, log_softmax")
    assert_problem(server.client.get("/v1/ops/sofmax"), 404, "unknown_op")
    assert_problem(server.client.get("/v3"), 404, "not_found")
    assert_problem(server.client.delete("/v1/limits"), 405, "method_not_allowed")


def _torch_file():
    file = io.BytesIO()
    torch.save({"x": torch.zeros(2)}, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (pickle.dumps(X), "numpy.savez"),
        (_torch_file(), "torch.save"),
        (npz(x=np.array([{}], object)), "astype"),
        (b"x,y\n1,2\n", "the body is CSV"),
        (b"--boundary\r\nContent-Disposition: form-data", "--data-binary"),
    ],
    ids=["pickle", "torch", "objects", "csv", "form"],
)
def test_a_format_that_is_not_read(server, body, words):
    assert_problem(server.call("softmax", body), 415, "unsupported_format", words)


@pytest.mark.parametrize(
    "body",
    [npz(x=X)[:-30], npy(X)[:-1], b'{"x": [1, 2', b'{"x": ' + b"[" * 200_000, b'{"x": "\xff"}'],
    ids=["npz", "npy", "json", "deep", "not-utf8"],
)
def test_a_damaged_body(server, body):
    assert_problem(server.call("softmax", body), 400, "damaged_body")


@pytest.mark.parametrize(
    ("op", "body", "params"),
    [
        ("tensordot", {"a": np.zeros(10**6, "f2"), "b": np.zeros(10**6, "f2")}, {"axes": 0}),
        ("tensordot", {"a": np.zeros((10**9, 0)), "b": np.zeros((0, 10**9))}, {"axes": 1}),
        ("segment_reduce", {"x": X, "segment_ids": [0] * 4}, {"num_segments": 2**62}),
        (
            "segment_reduce",
            {"x": [1.0], "segment_ids": [10**15], "grad_out": 1},
            {"outputs": "grad_x"},
        ),
        ("take", {"x": np.zeros((1, 10**6), "u1"), "index": np.zeros(10**6, "u1")}, {}),
        ("softmax", {"x": np.zeros((10**12, 0))}, {"format": "json"}),
    ],
)
def test_a_small_request_for_a_huge_result(server, op, body, params):
    assert_problem(server.call(op, body, **params), 413, "result_too_large")


def test_a_huge_empty_tensor_costs_nothing(server):
    results = tensors_of(server.call("softmax", {"x": np.zeros((10**15, 0)), "grad_out": 1}))
    assert results["grad_x"].shape == (10**15, 0)


def test_a_length_past_the_limit_is_refused_before_the_body_comes(server):
    limit = server.client.get("/v1/limits").json()["max_body_bytes"]
    assert limit > 2 << 30
    with server.connect() as connection:
        head = f"POST /v1/ops/softmax HTTP/1.1\r\nHost: localhost\r\nContent-Length: {limit + 1}"
        connection.sendall(head.encode() + b"\r\nExpect: 100-continue\r\n\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 413")


def test_headers_are_bounded(server):
    with server.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: ".ljust(65537, b"a"))
        assert b"headers pass 65536 bytes" in connection.makefile("rb").read()


def test_a_stalled_upload_or_head_is_dropped(tmp_path):
    """They stall side by side, so the timeout can be longer than a busy machine's pauses."""
    post = b"POST /v1/ops/softmax HTTP/1.1\r\n"
    with Server(tmp_path, "--workers", 1, "--stall-timeout", 5) as server, ExitStack() as stack:

        def stalled_after(start):
            connection = stack.enter_context(server.connect())
            connection.sendall(start)
            return connection

        upload = stalled_after(post + b"Content-Length: 99\r\n\r\nPK")
        heads = [stalled_after(start) for start in (b"", post + b"Host", b"GET /")]
        assert upload.makefile("rb").read().startswith(b"HTTP/1.1 400")
        assert server.metric("buffer_bytes_in_use") == 0
        assert [connection.recv(1) for connection in heads] == [b""] * 3


class TestSmallLimits:
    """Stalled uploads hold memory here for as long as a test needs, however slow the machine."""

    @pytest.fixture(scope="class")
    @staticmethod
    def strict(tmp_path_factory):
        limits = {"GRADWIRE_MAX_BODY_BYTES": "1000000", "GRADWIRE_MAX_CALL_BYTES": "2000000"}
        flags = ("--workers", 1, "--stall-timeout", 600, "--max-buffer-bytes", 1)
        folder = tmp_path_factory.mktemp("strict")
        with Server(folder, *flags, command=PATIENT, env=limits) as running:
            yield running

    def test_a_client_that_sends_all_before_it_reads_gets_the_refusal(self, strict):
        request = urllib.request.Request(f"{strict.url}/v1/ops/softmax", bytes(50_000_000))
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        assert json.load(refusal.value)["code"] == "body_too_large"

    def test_a_body_of_unknown_length_is_held_to_the_limit(self, strict):
        chunks = (bytes(100_000) for _ in range(30))
        assert_problem(strict.call("softmax", chunks), 413, "body_too_large", "1000000")

    def test_a_zip_bomb(self, strict):
        body = npz(np.savez_compressed, x=np.zeros(10**7))
        assert_problem(strict.call("softmax", body), 413, "unpacked_too_large")

    def test_uploads_share_a_bounded_memory(self, strict):
        head = b"POST /v1/ops/softmax HTTP/1.1\r\nContent-Length: 999999\r\n\r\n"
        stalled = [strict.connect() for _ in range(3)]
        for connection in stalled:
            connection.sendall(head + bytes(900_000))
        wait_for(lambda: strict.metric("buffer_bytes_in_use") == 2_700_000)
        refused = strict.call("softmax", {"x": np.zeros(100_000)})
        assert_problem(refused, 429, "memory_full")
        assert refused.headers["retry-after"]
        for connection in stalled:
            connection.close()
        wait_for(lambda: strict.metric("buffer_bytes_in_use") == 0)
        assert strict.call("softmax", {"x": np.zeros(100_000)}).status_code == 200

    def test_a_reply_whose_size_the_data_decides_is_held_to_that_bound_too(self, strict):
        head = b"POST /v1/ops/softmax HTTP/1.1\r\nContent-Length: 999999\r\n\r\n"
        body = {"x": np.ones((1, 100)), "segment_ids": [2000]}
        with strict.connect() as first, strict.connect() as second:
            for connection in (first, second):
                connection.sendall(head + bytes(900_000))
            wait_for(lambda: strict.metric("buffer_bytes_in_use") == 1_800_000)
            assert_problem(strict.call("segment_reduce", body), 429, "memory_full")
        wait_for(lambda: strict.metric("buffer_bytes_in_use") == 0)
        assert strict.call("segment_reduce", body).status_code == 200
