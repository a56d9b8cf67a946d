"""A slow request does not undo what was acknowledged while it was under way."""

import time
from contextlib import contextmanager

import pytest

from tests.support.server import assert_problem, npy, npz


@contextmanager
def slowly(server, request, body):
    """The request is let in before the block, and its body comes after it."""
    head = f"{request} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
    with server.connect() as connection, connection.makefile("rb") as reply:
        connection.sendall(f"{head}expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in reply.readline() and reply.readline() == b"\r\n"
        yield
        connection.sendall(body)
        assert int(reply.readline().split()[1]) in (200, 204)


SLOW = {
    "keep": ("POST /v1/ops/add?use=a:w&keep=out:w", npz(b=10.0)),
    "put": ("PUT /v1/tensors/w", npy([11.0])),
    "post": ("POST /v1/tensors", npz(w=[11.0])),
}


@pytest.fixture(autouse=True)
def weights(server):
    assert server.put("w", [1.0]).is_success


@pytest.mark.parametrize("slow", SLOW)
def test_a_newer_put_stays(server, slow):
    with slowly(server, *SLOW[slow]):
        assert server.put("w", [2.0]).is_success
    assert server.fetch("w").tolist() == [2] and server.listed()["w"]["durable"]


@pytest.mark.parametrize("slow", SLOW)
def test_a_newer_delete_stays(server, slow):
    with slowly(server, *SLOW[slow]):
        assert server.client.delete("/v1/tensors/w").is_success
    assert_problem(server.client.get("/v1/tensors/w"), 404, "tensor_not_found")


def test_a_newer_keep_stays_past_a_sweep_and_the_other_names_are_kept(server):
    with slowly(server, "POST /v1/ops/add?use=a:w&keep=out:w,b:step", npz(b=10.0)):
        assert server.call("add", {"b": 2.0}, use="a:w", keep="out:w").is_success
        time.sleep(1.2)
    assert (server.fetch("w").tolist(), server.fetch("step").tolist()) == ([3], 10)


def test_a_checkpoint_that_is_restored_stays(server):
    server.put("best", [5.0])
    with slowly(server, *SLOW["keep"]):
        assert server.send("POST", "/v1/tensors/best/persist", **{"as": "w"}).is_success
    assert server.fetch("w").tolist() == [5]


def test_a_put_is_not_lost_to_an_update_of_the_value_that_it_replaces(server):
    with slowly(server, *SLOW["put"]):
        assert server.call("add", {"b": 2.0}, use="a:w", keep="out:w").is_success
    assert server.fetch("w").tolist() == [11]


def test_persisting_a_name_does_not_undo_its_update(server):
    server.call("add", {"b": 2.0}, use="a:w", keep="out:w")
    with slowly(server, *SLOW["keep"]):
        assert server.client.post("/v1/tensors/w/persist").is_success
    assert server.fetch("w").tolist() == [13]
