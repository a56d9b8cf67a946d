"""HEAD, and the server behind a proxy that takes a prefix off each path."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest

from app.ops import OPS
from tests.support.browser import browser_tab
from tests.support.server import ASYNC, wait_for

PREFIX = "/team/gw"


@pytest.fixture(scope="module")
def proxy(server):
    """Gives its URL. It sends no X-Forwarded-Prefix of its own."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path, headers = self.path.removeprefix(PREFIX), self.headers.items()
            reply = server.client.request(self.command, path, content=body, headers=headers)
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{running.server_port}{PREFIX}"
        running.shutdown()


def test_head_answers_as_get_does(server):
    server.put("small", np.arange(3))
    server.put("large", np.zeros(1 << 19))
    server.ended(job := server.submit("relu", {"x": np.ones(1 << 18)}))
    paths = ["/", "/docs", "/docs-assets/swagger-ui.css", "/openapi.json", "/healthz", "/readyz"]
    paths += ["/v1/ops", "/v1/tensors/small?format=json", "/v1/tensors/large", "/v1/tensors/none"]
    paths += [job, f"{job}/result", "/v2/health/ready", "/v2/models/relu", "/nowhere"]
    # All share a connection, so a body sent after a head would spoil the next reply.
    for path in paths:
        head, get = server.client.head(path), server.client.get(path)
        assert head.status_code == get.status_code, path
        for name in ("content-type", "content-length"):
            assert head.headers[name] == get.headers[name], path
    assert server.client.head("/metrics").status_code == 200
    assert server.client.head("/v2/models/relu/infer").status_code == 405
    assert server.client.post("/metrics").headers["allow"] == "GET, HEAD"
    wait_for(lambda: "HEAD" in server.log)


def test_a_location_leads_back_through_the_proxy(proxy):
    with httpx.Client(headers={"x-forwarded-prefix": PREFIX}, trust_env=False) as client:
        accepted = client.post(f"{proxy}/v1/ops/relu", json={"x": [1]}, headers=ASYNC)
        job = client.get(accepted.url.join(accepted.headers["location"]))
        assert job.json()["id"] == accepted.json()["id"]
        listed = client.get(f"{proxy}/v1/jobs/?owner=*", follow_redirects=True)
        assert (listed.status_code, listed.url) == (200, f"{proxy}/v1/jobs?owner=*")


@pytest.mark.parametrize(
    ("header", "prefix"),
    [("", ""), ("/", ""), ("gw/", "/gw"), ("/a, /b", "/a/b"), ("//a", "/a"), ("/\\a", "/%5Ca")],
)
def test_a_prefix_is_always_a_path(server, header, prefix):
    job = server.submit("relu", {"x": np.ones(1)}, {"x-forwarded-prefix": header})
    assert job.startswith(f"{prefix}/v1/jobs/")


def one_op_for_each_kind_of_field():
    """The page treats all fields of a kind alike, and each op takes it a second."""
    chosen = {}
    for op in OPS.values():
        chosen.setdefault(bool(op.example.body), op)
        for each in op.parameters:
            example = op.example.params.get(each.name)
            if example is not None or each.required:
                chosen.setdefault((each.kind, each.is_element, type(example)), op)
    return dict.fromkeys(chosen.values())


def test_execute_in_the_docs_runs_the_examples(server, proxy, pytestconfig):
    ops = OPS.values() if pytestconfig.getoption("--all-ops") else one_op_for_each_kind_of_field()
    with browser_tab() as page:
        page.goto(f"{proxy}/docs")
        for op in ops:
            block = page.locator(f"#operations-ops-{op.name}")
            block.locator(".opblock-summary-control").dispatch_event("click")
            block.locator(".try-out__btn").dispatch_event("click")
            with page.expect_response(f"{proxy}/v1/ops/{op.name}?*") as sent:
                block.locator(".execute").dispatch_event("click")
            expected = server.send(
                "POST", f"/v1/ops/{op.name}", json.dumps(op.example.body), **op.example.params
            )
            assert (sent.value.status, sent.value.json()) == (200, expected.json()), op.name
            assert (
                block.locator(".live-responses-table .response .response-col_status").inner_text()
                == "200"
            )
            block.locator(".opblock-summary-control").dispatch_event("click")
