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
# It runs in the page, as a round trip to the browser for each click would cost far more.
EXECUTE = """async ([op, description]) => {
    ui.specActions.updateJsonSpec(JSON.parse(description));
    const find = async (part) => {
        const selector = `#operations-ops-${op} ${part}`;
        for (const end = Date.now() + 60000; Date.now() < end; ) {
            if (document.querySelector(selector)) return document.querySelector(selector);
            await new Promise((resume) => setTimeout(resume, 5));
        }
        throw new Error(`${op} never showed ${selector}`);
    };
    (await find(".opblock-summary-control")).click();
    await find("textarea");
    (await find(".execute")).click();
    const reply = await find(".live-responses-table .response");
    const text = (selector) => reply.querySelector(selector).textContent;
    return { status: text(".response-col_status"), body: text("pre") };
}"""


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


def one_document_for_each_op(document):
    """Swagger UI's time goes by the size of its document, and by the fields that it draws."""
    operations = {name: document["paths"][f"/v1/ops/{name}"]["post"] for name in OPS}
    fields = [operation["parameters"] for operation in operations.values()]
    common = [each for each in fields[0] if all(each in others for others in fields)]
    (device,) = [each for each in common if each["name"] == "device"]
    # So that nothing is compiled.
    device["schema"]["default"] = "numpy"
    for name, operation in operations.items():
        # Only the first op keeps the fields and replies that all ops have alike.
        if operation["parameters"] is not fields[0]:
            own = [each for each in operation["parameters"] if each not in common]
            own = [each for each in own if each["name"] != "device"]
            operation.update(parameters=[*own, device], responses={"200": {"description": ""}})
        yield name, json.dumps(document | {"paths": {f"/v1/ops/{name}": {"post": operation}}})
        document["components"]["schemas"] = {"Tensor": document["components"]["schemas"]["Tensor"]}


def test_execute_in_the_docs_runs_every_example(server, proxy):
    with browser_tab() as page:
        page.goto(f"{proxy}/docs")
        page.wait_for_selector(".opblock")
        for name, document in one_document_for_each_op(server.client.get("/openapi.json").json()):
            op, shown = OPS[name], page.evaluate(EXECUTE, [name, document])
            body, query = json.dumps(op.example.body), op.example.params | {"device": "numpy"}
            expected = server.send("POST", f"/v1/ops/{op.name}", body, **query)
            assert (shown["status"], json.loads(shown["body"])) == ("200", expected.json()), op.name
        page.route(
            "**/v1/ops/*", lambda route: route.continue_(url=f"{route.request.url}&format=npz")
        )
        page.locator(".execute").click()
        with page.expect_download() as saved:
            page.get_by_text("Download file").click()
        assert np.load(saved.value.path())["out"].tolist() == expected.json()["out"]
        page.get_by_role("link", name="Status page").click()
        page.wait_for_selector("#devices tr")
        assert page.locator("#curl").text_content().startswith(f"curl '{proxy}/v1/ops/")
