"""Refusals and broken connections, played by a proxy in front of the real server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

import gradwire
from gradwire import _transport

FULL, STARTING, DRAINING = (429, "queue_full"), (503, "starting"), (503, "draining")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        fault = proxy.faults.pop(0) if proxy.faults else None
        proxy.seen.append(SimpleNamespace(port=self.client_address[1], headers=self.headers))
        if isinstance(fault, tuple):
            problem = {"code": fault[1], "detail": "not now"}
            return self.reply(fault[0], json.dumps(problem).encode(), {"retry-after": "7"})
        if fault == "page":
            return self.reply(502, b"<h1>Bad\ngateway</h1>", {})
        if isinstance(fault, dict):
            return self.reply(200, json.dumps(fault).encode(), {})
        passed = {k: v for k, v in self.headers.items() if k in ("Prefer", "Idempotency-Key")}
        path = self.path.removeprefix("/prefix")
        real = proxy.upstream.request(self.command, path, content=body, headers=passed)
        if fault != "drop":
            media = {"content-type": real.headers.get("content-type", "")}
            self.reply(real.status_code, real.content, media, cut=fault == "cut")
        if fault:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            proxy.hung_up.set()
        return None

    do_GET = do_POST

    def reply(self, status, body, headers, cut=False):
        self.send_response_only(status)
        for header in (headers | {"content-length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:-1] if cut else body)


@pytest.fixture
def proxy(server, client, monkeypatch):
    """`faults` says what happens to the next requests. Pauses are noted, and take no time."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.upstream, proxy.hung_up = server.client, threading.Event()
        proxy.faults, proxy.seen, proxy.pauses = [], [], []
        clock = SimpleNamespace(sleep=proxy.pauses.append, monotonic=lambda: sum(proxy.pauses))
        monkeypatch.setattr(_transport, "time", clock)
        monkeypatch.setenv("GRADWIRE_URL", f"127.0.0.1:{proxy.server_port}/prefix/")
        monkeypatch.setenv("GRADWIRE_KEY", "secret")
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        with gradwire.Client() as proxy.client:
            yield proxy
        proxy.shutdown()


def test_one_connection_serves_until_the_server_closes_it(proxy):
    proxy.faults += [None, None, "close"]
    proxy.client.exp(0)
    with pytest.raises(gradwire.InvalidRequest):
        proxy.client.softmax([1], axis=3)
    proxy.client.exp(0)
    assert len({each.port for each in proxy.seen}) == 1
    assert proxy.seen[0].headers["authorization"] == "Bearer secret"
    assert proxy.hung_up.wait(60)
    assert proxy.client.exp(0, keep="one").numpy() == 1


def test_a_busy_server_is_asked_again_when_it_says(proxy):
    proxy.faults += [FULL, STARTING, DRAINING]
    assert proxy.client.exp(0) == 1
    assert len(proxy.pauses) == 3 and all(7 <= pause < 9 for pause in proxy.pauses)


@pytest.mark.parametrize(("timeout", "least", "most"), [(None, 50, 62), (10, 7, 10)])
def test_retrying_ends(proxy, timeout, least, most):
    proxy.faults += [FULL] * 20
    with pytest.raises(gradwire.Busy) as caught:
        proxy.client.exp(0, timeout=timeout)
    assert caught.value.code == "queue_full" and least <= sum(proxy.pauses) <= most


@pytest.mark.parametrize("fault", ["drop", "cut"])
def test_a_pure_call_is_repeated_after_a_break_but_not_for_ever(proxy, fault):
    proxy.faults += [fault] * 2
    assert proxy.client.exp(np.zeros(3)).tolist() == [1, 1, 1]
    proxy.faults += [fault] * 3
    with pytest.raises(gradwire.ConnectionFailed):
        proxy.client.exp(0)


@pytest.mark.parametrize(
    ("fault", "error", "updates"),
    [("drop", gradwire.ConnectionFailed, 1), (DRAINING, gradwire.Busy, 0)],
)
def test_an_update_is_repeated_only_if_it_was_surely_turned_away(
    proxy, client, fault, error, updates
):
    client.put("count", 0.0)
    count = proxy.client.tensor("count")
    proxy.faults += [FULL, STARTING, fault]
    with pytest.raises(error):
        proxy.client.add(count, 1, keep=count)
    assert len(proxy.seen) == 3 and count.numpy() == updates


def test_a_job_whose_receipt_was_lost_is_made_once(proxy, client):
    before = len(client.jobs())
    proxy.faults += [None, "drop"]
    assert proxy.client.submit("exp", {"x": 0}).result()["out"] == 1
    assert not proxy.faults and len(client.jobs()) == before + 1


def test_a_job_that_is_slow_and_then_cancelled(proxy, server, client):
    job = proxy.client.job(client.submit("exp", [{"x": 0}]).wait().id)
    described = server.client.get(f"/v1/jobs/{job.id}").json() | {"items": 2}
    proxy.faults += [described | {"state": state} for state in ("running", *["cancelled"] * 2)]
    with pytest.raises(gradwire.DeadlineExceeded, match="still running"):
        job.wait(timeout=0)
    with pytest.raises(gradwire.Error, match="cancelled after 1 of 2"):
        job.result()
    assert job.result(partial=True) == [{"out": 1}, None]


def test_a_wait_outlasts_a_restart(proxy, server, client, monkeypatch):
    job = proxy.client.job(client.submit("exp", {"x": 0}).wait().id)
    proxy.faults += [server.client.get(f"/v1/jobs/{job.id}").json() | {"state": "running"}]
    connect = _transport.Connection

    def refuse_twice(*address):
        if len(proxy.pauses) < 2:
            raise ConnectionRefusedError
        return connect(*address)

    def go_down(status):
        proxy.client.close()
        monkeypatch.setattr(_transport, "Connection", refuse_twice)

    assert job.wait(progress=go_down).state == "done" and len(proxy.pauses) == 2


def test_a_proxys_own_page_is_an_error_too(proxy):
    proxy.faults += ["page"]
    with pytest.raises(gradwire.ServerError, match=r"HTTP 502.*Bad gateway"):
        proxy.client.exp(0)


def test_a_server_that_is_not_there_fails_at_once(proxy):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(gradwire.ConnectionFailed, match="cannot reach") as caught:
            gradwire.Client(f"127.0.0.1:{unused.getsockname()[1]}").exp(0)
    assert (caught.value.status, caught.value.code, proxy.pauses) == (None, "unreachable", [])


def test_the_default_url(monkeypatch):
    monkeypatch.delenv("GRADWIRE_URL", raising=False)
    assert gradwire.Client().url == "http://localhost:8000"
    with pytest.raises(ValueError, match="URL"):
        gradwire.Client("ftp://localhost")
