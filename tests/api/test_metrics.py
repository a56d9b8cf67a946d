import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from app.api.context import RequestContext
from app.api.history import STEP_SECONDS, STEPS, History
from app.store.keys import User
from tests.support import ROOT
from tests.support.server import Server, clean_environment, npy, npz, wait_for

BODY = npz(x=np.zeros(1000, np.float32))


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Of the three, `quiet` does nothing but look."""
    flags, env = ("--workers", 1, "--log-format", "text"), {"GRADWIRE_LOG_REQUESTS": "off"}
    with Server(tmp_path_factory.mktemp("team"), *flags, env=env) as server:
        admin, busy, quiet = (server.as_user(n, n == "chief") for n in ("chief", "busy", "quiet"))
        for axis in (0, 0, 9):
            busy.call("softmax", BODY, axis=axis)
        busy.call("softmax", BODY, keep="out:kept")
        busy.send("PUT", "/v1/tensors/stored", npy(np.zeros(1000)))
        busy.ended(busy.submit("log_softmax", BODY))
        yield admin, busy, quiet


def samples(user):
    families = text_string_to_metric_families(user.client.get("/metrics").text)
    return {
        (sample.name.removeprefix("gradwire_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_an_admin_sees_what_each_user_did(team):
    team[0].wait_until_idle()
    seen = samples(team[0])
    expected = {
        ("requests_total", "POST", "/v1/ops/{name}", "200"): 2,
        ("requests_total", "POST", "/v1/ops/{name}", "422"): 1,
        ("requests_total", "PUT", "/v1/tensors/{name}", "200"): 1,
        ("request_seconds_count", "POST", "/v1/ops/{name}"): 5,
        ("queue_seconds_count",): 3,
        ("calls_total", "softmax", "ok"): 3,
        ("user_calls_total", "ok", "busy"): 4,
        ("user_calls_total", "failed", "busy"): 1,
        ("user_kept_bytes", "busy"): 4000,
        ("kept_bytes",): 4000,
        ("user_compute_seconds_total", "quiet"): 0,
        ("device_workers_live", "cpu"): 2 if Server.cluster else 1,
        ("jobs", "done"): 1,
        ("jobs", "running"): 0,
        ("log_lines_dropped_total",): 0,
    }
    assert {key: seen.get(key) for key in expected} == expected
    assert seen["user_compute_seconds_total", "busy"] > 0
    assert seen["stored_bytes",] == seen["user_stored_bytes", "busy"] >= 12_000
    assert seen["received_bytes_total",] > 4 * len(BODY) and seen["sent_bytes_total",] > 8000


def test_another_user_sees_only_the_workers_and_zeros(team):
    _, busy, quiet = team

    def calls(user):
        return sum(
            step["calls"] for step in user.client.get("/v1/status").json()["history"]["steps"]
        )

    wait_for(lambda: calls(busy) == 5)
    assert calls(quiet) == 0
    assert {key for key, value in samples(quiet).items() if value} == {
        ("workers_live",),
        ("device_workers", "cpu"),
        ("device_workers_live", "cpu"),
        ("user_stored_bytes_limit", "quiet"),
    }
    status = quiet.client.get("/v1/status").json()
    assert [user["name"] for user in status["users"]] == ["quiet"] and status["jobs"] == []
    assert not any(status["job_counts"].values()) and status["disk"] is None
    assert status["history"]["total"]["calls"] == 0
    assert quiet.client.get("/v1/status?owner=busy").json()["jobs_matching"] == 0
    assert quiet.client.get("/v1/status/storage?owner=busy").status_code == 403
    assert not any(fill["used"] for fill in status["memory"].values())
    for text in (quiet.client.get(path).text for path in ("/metrics", "/v1/status")):
        assert '"busy",' not in text and '="busy"' not in text and "chief" not in text
    assert samples(busy)["user_calls_total", "ok", "busy"] == 4


def test_no_request_can_add_a_label_value(team):
    admin = team[0]

    def series_after(word, method):
        for path in (f"/{word}", f"/v1/jobs/{word}", f"/page/{word}", f"/docs-assets/{word}"):
            admin.client.get(path)
            admin.client.request(method, path)
            admin.with_key(word).client.get(path)
        samples(admin)
        return set(samples(admin))

    assert series_after("one", "PATCH") == series_after("two", "PURGE")


def test_requests_are_counted_though_their_lines_are_off(team):
    admin = team[0]
    assert admin.client.get("/v1/limits").is_success
    assert samples(admin)["requests_total", "GET", "/v1/limits", "200"] == 1
    wait_for(lambda: re.search(r"(?m)^\S+Z INFO +ready", admin.log))
    assert "route=" not in admin.log


def test_the_manual_lists_every_metric(team):
    manual = (ROOT / "docs/monitoring.md").read_text()
    for family in text_string_to_metric_families(team[0].client.get("/metrics").text):
        name = family.name.removeprefix("gradwire_") + "_total" * (family.type == "counter")
        assert name.startswith("process_") or name.endswith("_created") or f"`{name}`" in manual


def test_history_gives_quantiles_and_forgets():
    now = 1000 * STEP_SECONDS
    history = History(lambda: now)
    call = RequestContext("POST", {}, op="add", status=200, bytes_in=10, bytes_out=20)
    call, other = (replace(call, user=User(name, admin=False)) for name in ("one", "two"))
    for milliseconds in range(1, 101):
        history.add(replace(call, seconds=milliseconds / 1000))
    history.add(replace(other, status=429, seconds=50))
    history.add(replace(other, op=None))
    assert not any(step.calls for step in history.of(None).steps), "the step is not over"
    assert history.of(None).total.calls == history.of(None).recent.calls == 101

    now += STEP_SECONDS
    everyone, two = history.of(None).steps[-1], history.of("two").steps[-1]
    assert (everyone.calls, everyone.failed, everyone.bytes_in) == (101, 1, 1020)
    assert everyone.median_seconds == pytest.approx(0.050, rel=0.05)
    assert everyone.p95_seconds == pytest.approx(0.095, rel=0.05)
    assert (two.calls, two.bytes_out, two.median_seconds) == (1, 40, None)

    for _ in range(3 * STEPS):
        history.add(call)
        now += STEP_SECONDS
    assert [step.calls for step in history.of(None).steps] == [1] * STEPS
    assert len(history._steps[None]) <= STEPS + 1
    assert history.of(None).total.calls == 101 + 3 * STEPS
    assert history.of(None).recent.calls == STEPS
    assert (history.of("two").total.failed, history.of("two").recent.failed) == (1, 0)


def test_a_gpu_is_named_by_its_driver(tmp_path):
    driver = """
    #include <stdio.h>
    int cuDeviceGet(int* handle, int number) { *handle = number + 10; return number > 1; }
    int cuDeviceGetName(char* name, int room, int handle) {
        snprintf(name, room, "Card %d", handle);
        return 0;
    }
    """
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=driver, text=True, check=True)
    script = "from app.api.hardware import model_of as m; print(m('cuda:1'), m('cuda:2'))"
    env = clean_environment(LD_LIBRARY_PATH=str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=ROOT, text=True)
    assert printed == "Card 11 None\n"
