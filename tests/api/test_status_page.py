"""The page in a real browser."""

import re
import tomllib
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import ROOT
from tests.support.browser import browser_tab
from tests.support.server import Server, npz, wait_for

MARKUP = "<img src=x onerror=alert(1)>" + "w" * 100
# Which makes the page poll at once.
RETURN_TO_THE_TAB = "document.dispatchEvent(new Event('visibilitychange'))"
BODY = npz(x=np.zeros(10))

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def tab():
    """One for all tests, as each takes seconds to open."""
    with browser_tab() as page:
        page.on("dialog", lambda asked: asked.accept())
        yield page


@pytest.fixture(scope="module")
def team(tab, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("team"), "--workers", 1) as server:
        yield server.as_user("chief", admin=True), server.as_user("m" * 60 + "@example.org")


@contextmanager
def opened(tab, server, key=None):
    """Fails if the page throws or breaks its own policy, as by turning to another address."""
    faults = []
    for event in ("pageerror", "console"):
        tab.on(event, lambda fault: faults.append(str(fault)))
    try:
        tab.goto(server.url)
        if key:
            enter(tab, key)
        yield tab
    finally:
        tab.evaluate("sessionStorage.clear()")
        tab.unroute_all(behavior="wait")
    assert [fault for fault in faults if "Failed to load resource" not in fault] == []


def enter(page, key):
    page.get_by_label("Key").fill(key)
    page.get_by_role("button", name="Show status").click()


def test_the_files_are_public_strict_and_packaged(server):
    files = [path.name for path in (ROOT / "app/api/page").iterdir()]
    for path in ("/", *(f"/page/{name}" for name in files)):
        policy = server.client.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
    assert server.client.get("/page/..%2Faccess.py").status_code == 404
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["app.api"]
    packaged = [path.name for each in patterns for path in (ROOT / "app/api").glob(each)]
    assert sorted(packaged) == sorted(files)


def test_with_no_keys_it_opens_at_once_and_tells_of_a_lost_server(tab, server):
    server.call("softmax", BODY)
    with opened(tab, server) as page:
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#devices tr")).to_contain_text("of 2")
        for chart in ("calls", "latency", "traffic"):
            expect(page.locator(f"#{chart} .line.accent")).to_have_attribute("d", re.compile("^M"))

        page.route("**/v1/status", lambda route: route.abort("connectionrefused"))
        page.evaluate(RETURN_TO_THE_TAB)
        expect(page.locator("#unreachable")).to_contain_text("cannot be reached")
        page.unroute("**/v1/status")
        expect(page.locator("#unreachable")).to_be_hidden()


def test_a_key_is_asked_for_and_kept_for_the_tab(tab, team):
    _, member = team
    with opened(tab, member, "gw_wrong") as page:
        expect(page.locator("#refusal")).to_contain_text("not known")
        enter(page, "clé ☃")
        expect(page.locator("#refusal")).to_contain_text("not a key")
        enter(page, member.key)
        page.reload()
        expect(page.locator("#users tr")).to_contain_text(["@example.org"])
        assert "chief" not in page.content() and not page.locator("#users button").count()
        assert page.context.storage_state() == {"cookies": [], "origins": []}
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("Key")).to_be_visible()
        assert "@example.org" not in page.content()


def test_an_admin_cancels_a_job_and_stops_a_user(tab, team):
    admin, member = team
    worker = admin.hold_the_worker()
    try:
        spared = admin.submit("softmax", BODY)
        # Or another might reach the worker first, which its cancel would then kill.
        wait_for(lambda: admin.client.get(spared).json()["state"] == "running")
        first, second = (member.submit("softmax", BODY) for _ in range(2))
        with opened(tab, admin, admin.key) as page:
            rows = [
                page.locator("#jobs tr", has_text=job.split("/")[-1]) for job in (first, second)
            ]
            rows[0].get_by_role("button", name="Cancel").click()
            expect(rows[0]).to_contain_text("cancelled")
            expect(rows[1]).to_contain_text("queued")
            page.locator("#users tr", has_text="@example.org").get_by_role("button").click()
            expect(rows[1]).to_contain_text("cancelled")
    finally:
        worker.resume()
    assert [admin.ended(job)["state"] for job in (spared, second)] == ["done", "cancelled"]


def test_a_users_text_stays_text_and_fits_a_phone_in_light_and_dark(tab, team):
    admin, member = team
    member.ended(member.submit("softmax", {"0/x": np.zeros(2), "1/x": np.zeros(2, int)}))
    # The server takes few such names, but the page must not count on that.
    free_text = r'"(name|owner|user|model|detail)":"(?:[^"\\]|\\.)*"'
    status = re.sub(free_text, rf'"\1":"{MARKUP}"', admin.client.get("/v1/status").text)
    tab.set_viewport_size({"width": 360, "height": 740})
    with opened(tab, admin) as page:
        page.route("**/v1/status", lambda route: route.fulfill(body=status))
        page.reload()
        for place in ("#who", "#devices", "#users", "#jobs td:nth-child(3) small"):
            expect(page.locator(place)).to_contain_text(MARKUP)
        assert page.locator("img").count() == 1, "the icon alone"
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 25)")
