import json
import logging
import os
import pty
import re
import subprocess
import sys
from contextlib import closing, suppress
from datetime import datetime
from itertools import islice

import httpx
import numpy as np
import pytest

from app.logs import REQUESTS, BackgroundHandler, JsonFormatter
from app.store import database
from app.store.keys import Keys
from tests.support import ROOT
from tests.support.server import COMMAND, clean_environment, npz, wait_for

FORGERY = 'x\n{"level":"error","message":"forged"}\r\x1b[2K\x85\u2028"'


@pytest.fixture(scope="module")
def piped(tmp_path_factory):
    """A server whose stderr is a pipe, a client with a key, and that key."""
    folder = tmp_path_factory.mktemp("piped")
    with closing(database.connect(folder)) as connection:
        key = Keys(connection).create("tester", admin=False)
    command = [*COMMAND, "--workers", "1", "--port", "0", "--state-dir", folder]
    options = {"stderr": subprocess.PIPE, "env": clean_environment(), "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            found = (re.search(r"listening on (http://\S+:\d+)", line) for line in process.stderr)
            url, headers = next(filter(None, found))[1], {"authorization": f"Bearer {key}"}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                yield process, client, key
        finally:
            process.kill()


def events(server):
    *whole, _ = server.log.split("\n")
    return [json.loads(line) for line in whole if line.startswith("{")]


def line_of(server, response):
    wanted = response.headers["x-request-id"]
    (line,) = wait_for(lambda: [each for each in events(server) if each.get("id") == wanted])
    return line


def test_a_call_has_one_line_that_agrees_with_its_reply(server):
    body = npz(x=np.zeros(300_000))
    response = server.call("softmax", body, timeout="77.125")
    line = line_of(server, response)
    assert datetime.fromisoformat(line.pop("time")).utcoffset().total_seconds() == 0
    phases = re.findall(r"(\w+);dur=([\d.]+)", response.headers["server-timing"])
    assert line.pop("total_ms") >= line["compute_ms"] > 0
    assert line == {
        "level": "info",
        "message": "request",
        "id": response.headers["x-request-id"],
        "user": "",
        "client": "127.0.0.1",
        "method": "POST",
        "route": "/v1/ops/{name}",
        "name": "softmax",
        "status": 200,
        "code": None,
        **{f"{phase}_ms": float(milliseconds) for phase, milliseconds in phases},
        "bytes_in": len(body),
        "bytes_out": len(response.content),
    }


def test_refusals_give_their_code_and_not_what_was_sent(server):
    refused = server.call("take", b'{"x": [1], "index": [918273645]}')
    assert "918273645" in refused.text
    for response in (refused, server.client.get("/nowhere"), server.client.put("/v1/limits")):
        line = line_of(server, response)
        assert (line["level"], line["code"]) == ("warning", response.json()["code"])
    assert "918273645" not in server.log


def test_a_client_that_leaves_is_logged(server):
    with server.connect() as connection:
        connection.sendall(b"PUT /v1/tensors/left-early HTTP/1.1\r\ncontent-length: 99\r\n\r\n{")
    (line,) = wait_for(lambda: [e for e in events(server) if e.get("name") == "left-early"])
    assert line["status"] == 499


def test_probes_and_polling_are_left_out(server):
    polls = [server.client.get(path) for path in ("/healthz", "/readyz", "/v1/status")]
    line_of(server, server.client.get("/v1/limits"))
    assert not any(poll.headers["x-request-id"] in server.log for poll in polls)


def test_no_key_and_no_forged_line_reaches_the_log(piped):
    process, client, key = piped
    forging = "".join(f"%{byte:02x}" for byte in FORGERY.encode())
    assert client.get("/v1/status", headers={"authorization": f"Bearer {key}x"}).is_error
    client.get(f"/v1/jobs/{key}", params={"wait": "unheard-of"})
    client.get(f"/v1/jobs/{forging}")
    lines = list(islice((line for line in process.stderr if '"logger":' not in line), 3))
    assert not any(key in line or "unheard-of" in line for line in lines)
    assert [(each["user"], each["name"], each["code"]) for each in map(json.loads, lines)] == [
        (None, None, "unauthorized"),
        ("tester", "[a key]", "job_not_found"),
        ("tester", FORGERY, "job_not_found"),
    ]


def test_a_server_whose_stderr_nobody_reads_serves_and_stops(piped):
    process, client, _ = piped
    # Twice what a pipe holds.
    for _ in range(250):
        assert client.get(f"/v1/jobs/{'a' * 300}").status_code == 404
    process.terminate()
    assert process.wait(60) == 0


# An exit waits only a second for the log, which a busy machine may use up.
_PATIENTLY = "logs._FLUSH_SECONDS *= 60"
_WORKER = f"""
import logging, os, warnings
from app import logs
{_PATIENTLY}
logs.set_up_worker()
warnings.warn("a warning")
try:
    raise ValueError({FORGERY!r})
except ValueError:
    logging.exception("%s failed", {FORGERY!r})
os._exit(0)
"""


def on_a_terminal(script, **variables):
    ours, theirs = pty.openpty()
    command, output = [sys.executable, "-c", script], b""
    with subprocess.Popen(command, stderr=theirs, cwd=ROOT, env=clean_environment(**variables)):
        os.close(theirs)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                output += more
    os.close(ours)
    return output.decode().splitlines()


def test_a_terminal_gets_text_in_which_only_events_start_a_line():
    lines = on_a_terminal(_WORKER)
    assert [line.split()[1] for line in lines if line[0] != " "] == ["WARNING", "ERROR"]
    assert "    | ValueError: x" in lines and all(map(str.isprintable, lines))


def test_a_traceback_is_one_json_line_even_if_the_worker_exits_at_once():
    warning, error = map(json.loads, on_a_terminal(_WORKER, GRADWIRE_LOG_FORMAT="json"))
    assert "a warning" in warning["message"] and error["worker"] > 0
    assert error["traceback"].startswith("Traceback") and error["traceback"].endswith(FORGERY)


def test_an_uncaught_exception_is_logged_before_the_exit():
    script = "logs.set_up_server(logs.LogSettings('json')); 1 / 0"
    (line,) = on_a_terminal(f"from app import logs; {_PATIENTLY}; {script}")
    assert "ZeroDivisionError" in json.loads(line)["traceback"]


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_is_either_written_or_counted_as_dropped(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    log, total = BackgroundHandler(writing, JsonFormatter()), 15_000
    for _ in range(total):
        log.handle(logging.makeLogRecord({"name": REQUESTS.name, "msg": "filler"}))
    log.handle(logging.makeLogRecord({"name": "app", "msg": "urgent"}))
    assert log.dropped > 0
    with open(reading) as pipe:
        lines = [json.loads(pipe.readline()) for _ in range(total - log.dropped + 2)]
    os.close(writing)
    told = [line["lines"] for line in lines if line["message"] == "log lines were dropped"]
    assert told == [log.dropped] and "urgent" in [line["message"] for line in lines]
