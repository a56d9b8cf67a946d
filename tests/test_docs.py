"""The manual: every page's examples run against a real server, and its links resolve.

- `python` and `sh` blocks must succeed. A `text` block right after one is what it must print.
- In a `console` block, each `$ ` command must print the lines below it.
- In any output, `...` stands for any text.
- A block that cannot run here follows a comment such as `<!-- not run: needs Docker -->`.
"""

import multiprocessing
import select
import socket
from contextlib import ExitStack

import pytest

from tests.support import ROOT, examples, pages
from tests.support.server import PATIENT, Server


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def empty_server(tmp_path_factory):
    """Gives a server that holds nothing. It is a new one only after a page has made a key."""
    server = None

    def get():
        nonlocal server
        if server is None or server.client.get("/v1/limits").status_code == 401:
            stack.close()
            folder = tmp_path_factory.mktemp("server")
            server = stack.enter_context(Server(folder, "--workers", 1, command=PATIENT))
        server.clear()
        return server

    with ExitStack() as stack:
        yield get


@pytest.fixture(scope="module")
def follow(empty_server, tmp_path_factory):
    """Runs a page. All pages share one process, so PyTorch and JAX are imported once."""

    def follow(page):
        found, server = list(pages.examples(page)), empty_server()
        home, address = tmp_path_factory.mktemp("home"), f"127.0.0.1:{server.port}"
        reader.apply_async(examples.run, (page, found, home, address, server.state_dir)).get(600)
        assert "Traceback" not in server.log

    with multiprocessing.get_context("spawn").Pool(1, examples.confine) as reader:
        yield follow


@pytest.fixture
def page_of(tmp_path):
    def write(text):
        (page := tmp_path / "page.md").write_text(text)
        return page

    return write


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nprint(1)\n```\n\n```text\n2\n```\n", "page.md:2 printed"),
        ("```console\n$ echo 1\n1\n$ echo 2\n3\n```\n", "page.md:4 printed"),
        ("```sh\ncurl localhost:8000/v1/ops/nothing\ntrue\n```\n", "unknown_op"),
        ("```sh\nmake --version\n```\n", "command not found"),
        ("```sh\ngradwire-server --help\n```\n", "may not start a server"),
        ("```bash\ntrue\n```\n", "label it"),
    ],
)
def test_a_wrong_example_fails(follow, page_of, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(page_of(text))


def test_examples_reach_no_other_address(follow, page_of):
    with socket.create_server(("127.0.0.1", 0)) as other:
        host, port = other.getsockname()
        follow(page_of(f"```sh\ncurl --max-time 60 {host}:{port}/healthz\n```\n"))
        with pytest.raises(PermissionError, match="only the test's server"):
            follow(page_of(f"```python\nimport socket\nsocket.socket().connect({host, port})\n```"))
        with pytest.raises(AssertionError, match="only the test's server"):
            follow(page_of(f"```sh\ngradwire status --url {host}:{port}\n```\n"))
        assert select.select([other], [], [], 0)[0] == []


def test_a_broken_link_is_found(page_of):
    page = page_of("# A `b`, c\n\n[1](#a-b-c) [2](page.md#a) ![3](gone.png)\n")
    assert pages.broken_links(page) == ["page.md#a", "gone.png"]


@pytest.mark.parametrize("page", pages.PAGES, ids=name_of)
def test_links(page):
    assert pages.broken_links(page) == []


# A page that makes a key costs the next one a new server, so those go last.
@pytest.mark.parametrize(
    "page", sorted(pages.PAGES, key=lambda page: "keys create" in page.read_text()), ids=name_of
)
def test_examples(follow, page):
    follow(page)
