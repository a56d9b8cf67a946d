"""The page in a real browser."""

import json
import os
import re
import subprocess
import sys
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
STATUS = re.compile(r"/v1/status\?")
BODY = npz(x=np.zeros(10))

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def tab():
    """One for all tests, as each takes seconds to open."""
    with browser_tab() as page:
        page.questions = []
        page.on("dialog", lambda asked: (page.questions.append(asked.message), asked.accept()))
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
        tab.set_viewport_size({"width": 1100, "height": 740})
        tab.goto(server.url)
        if key:
            enter(tab, key)
        yield tab
    finally:
        tab.evaluate("sessionStorage.clear()")
        tab.unroute_all(behavior="wait")
    assert [fault for fault in faults if "Failed to load resource" not in fault] == []


def enter(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Show status").click()


def button(place, name):
    return place.get_by_role("button", name=name)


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

        page.route(STATUS, lambda route: route.abort("connectionrefused"))
        page.evaluate(RETURN_TO_THE_TAB)
        expect(page.locator("#unreachable")).to_contain_text("cannot be reached")
        page.unroute(STATUS)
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
        assert "chief" not in page.content() and not button(page, "Stop").count()
        assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_the_first_call_can_be_copied_and_shows_at_once(tab, team):
    newcomer = team[0].as_user("newcomer")

    def run_copied(name, *interpreter):
        button(page, f"Copy the {name}").click()
        text = page.evaluate("navigator.clipboard.readText()")
        assert newcomer.key not in text
        env = os.environ | {"GRADWIRE_KEY": newcomer.key, "no_proxy": "*"}
        return subprocess.check_output([*interpreter, "-c", text], env=env, text=True)

    tab.context.grant_permissions(["clipboard-read"])
    with opened(tab, newcomer, newcomer.key) as page:
        expect(page.locator("header")).to_contain_text("A compute server for tensors")
        reply = json.loads(run_copied("shell command", "sh"))
        assert reply == {"out": [0.5, 0.5], "grad_x": [0.25, -0.25]}
        assert "-0.25" in run_copied("Python code", sys.executable)
        page.evaluate(RETURN_TO_THE_TAB)
        expect(page.locator("#calls b")).to_have_text(["2", "0"])
        expect(page.locator("#latency b").first).to_contain_text("s")


def test_forgetting_the_key_needs_no_server_and_a_late_reply_shows_nothing(tab, team):
    admin, member = team
    member.put("private-name", np.zeros(2))
    with opened(tab, admin, admin.key) as page:
        button(page, "Browse the storage of mmm").click()
        expect(page.locator("#stored")).to_contain_text("private-name")
        held = []
        page.route(STATUS, lambda route: held.append(route))
        wait_for(lambda: page.evaluate(RETURN_TO_THE_TAB) and held)
        button(page, "Forget key").click()
        expect(page.locator("#key")).to_be_visible()
        with page.expect_request_finished(lambda request: request == held[-1].request):
            for route in held:
                route.fulfill(body=admin.client.get("/v1/status").text)
        expect(page.locator("#board")).to_be_hidden()
        assert not re.search("@example.org|chief|private-name", page.content())
    member.clear()


def test_the_docs_share_the_key_and_link_back(tab, team):
    _, member = team
    with opened(tab, member, member.key) as page:
        page.locator("nav").get_by_role("link", name="API docs").click()
        page.get_by_placeholder("Find an op").fill("/v1/limits")
        expect(page.locator(".opblock")).to_have_count(1)
        page.locator("#operations-server-limits .opblock-summary-control").dispatch_event("click")
        # Swagger UI draws Execute a moment before it has resolved the route, and fails if pressed.
        page.wait_for_selector(".responses-table .response")
        with page.expect_response("**/v1/limits") as sent:
            page.locator(".execute").dispatch_event("click")
        assert sent.value.status == 200
        page.locator(".auth-wrapper .authorize").dispatch_event("click")
        page.locator(".modal-ux button", has_text="Logout").dispatch_event("click")
        assert page.evaluate("sessionStorage.length") == 0
        page.locator(".modal-ux input").fill(team[0].key)
        page.locator(".modal-ux .authorize").dispatch_event("click")
        page.locator("body > nav a").dispatch_event("click")
        expect(page.locator("#who")).to_have_text("chief")


def test_an_admin_cancels_a_job_and_stops_a_user(tab, team):
    admin, member = team
    worker = admin.hold_the_worker()
    try:
        spared = admin.submit("softmax", BODY)
        # Or another might reach the worker first, which its cancel would then kill.
        wait_for(lambda: admin.client.get(spared).json()["state"] == "running")
        first, second, _ = jobs = [member.submit("softmax", BODY) for _ in range(3)]
        with opened(tab, admin, admin.key) as page:
            rows = [page.locator("#jobs tr", has_text=job.split("/")[-1]) for job in jobs]
            # The first job's row moves down, and the second's takes its place.
            button(rows[1], "Cancel").focus()
            member.client.post(f"{first}/cancel")
            page.evaluate(RETURN_TO_THE_TAB)
            expect(rows[0]).to_contain_text("cancelled")
            page.keyboard.press("Enter")
            expect(rows[1]).to_contain_text("cancelled")
            assert re.search(rf"{second.split('/')[-1]} .* of m+@example.org", page.questions[-1])
            expect(rows[2]).to_contain_text("queued")
            button(page, "Stop all calls of mmm").click()
            expect(rows[2]).to_contain_text("cancelled")
    finally:
        worker.resume()
    assert [admin.ended(job)["state"] for job in (spared, second)] == ["done", "cancelled"]


def test_a_failed_job_looks_failed_and_every_job_can_be_reached(tab, team):
    admin, _ = team
    user = admin.as_user("batcher")
    items = {f"{i}/x": np.zeros(2, int if i else float) for i in range(30)}
    user.ended(user.submit("softmax", items, device="numpy"))
    for job in [user.submit("softmax", BODY, device="numpy") for _ in range(50)]:
        user.ended(job)
    with opened(tab, admin, admin.key) as page:
        expect(page.locator("#job-failures")).to_contain_text("with failed items")
        page.get_by_label("Whose jobs").select_option("batcher")
        for first in range(1, 51, 10):
            expect(page.locator("#job-pages span")).to_have_text(f"{first}\u2013{first + 9} of 51")
            button(page.locator("#job-pages"), "Next").dispatch_event("click")
        expect(page.locator("#jobs .badge")).to_have_text(["mostly failed"])
        page.get_by_label("Which jobs").select_option("With failed items")
        expect(page.locator("#job-pages")).to_be_hidden()
        expect(page.locator("#jobs .badge.bad")).to_have_text(["mostly failed"])
        expect(page.locator("#jobs")).to_contain_text("1 of 30 ok, 29 failed")
        button(page, "Errors of job").click()
        expect(page.locator("dialog li")).to_contain_text([re.compile("needs floats.*29 items")])
    user.clear()


def test_an_admin_sees_what_fills_the_storage_and_frees_it(tab, team):
    admin, _ = team
    user = admin.as_user("hoarder")
    for name, size in {"old.1": 128, "old.2": 128, "big": 1024, "spared": 1}.items():
        user.put(name, np.zeros(size))
    admin.put("big", np.zeros(1))
    user.call("relu", {"x": np.zeros(256)}, keep="out:h", device="numpy")
    user.ended(job := user.submit("relu", {"x": np.zeros(512)}, device="numpy"))
    step = {"name": "y", "op": "relu", "inputs": {"x": "x"}}
    program = {"inputs": ["x"], "steps": [step], "outputs": {"out": "y"}}
    user.client.put("/v1/programs/private", json=program)
    with opened(tab, admin, admin.key) as page:
        expect(page.locator("#memory")).to_contain_text(re.compile(r"Disk[\d.]+ .iB free of"))
        expect(page.locator("#users tr", has_text="hoarder")).to_contain_text("KiB of 100 GiB")
        button(page, "Browse the storage of hoarder").click()
        rows = page.locator("#stored tr")
        largest_first = ["float64 [1024]", job.split("/")[-1], "kept", "old.1", "old.2", "spared"]
        expect(rows).to_have_count(6)
        expect(rows).to_contain_text(largest_first)
        expect(page.locator("#storage-totals")).to_contain_text("in 1 program")
        for left in (5, 4):
            button(rows.first, "Delete").click()
            expect(rows).to_have_count(left)
        page.get_by_label("Name begins with").fill("old.")
        button(page, "Delete 2 tensors of hoarder").click()
        expect(rows).to_have_count(0)
    assert set(user.listed()) == {"h", "spared"} and "big" in admin.listed()
    assert user.client.get(job).status_code == 404


def test_an_error_is_in_view_and_goes_away(tab, server):
    server.put("w", np.zeros(2))
    with opened(tab, server) as page:
        button(page, "Browse").click()
        refusal = {"status": 507, "json": {"detail": "the disk is full"}}
        page.route("**/v1/tensors/*", lambda route: route.fulfill(**refusal))
        button(page, "Delete tensor w").click()
        expect(page.locator("#notice")).to_contain_text("failed: the disk is full")
        expect(page.locator("#notice")).to_be_in_viewport(ratio=1)
        button(page, "Dismiss").click()
        expect(page.locator("#notice")).to_be_hidden()

        # Every timer now fires a hundred times sooner.
        page.evaluate("{ const set = setTimeout; setTimeout = (f, ms) => set(f, ms / 100); 0 }")
        page.unroute("**/v1/tensors/*")
        button(page, "Delete tensor w").click()
        expect(page.locator("#stored tr")).to_have_count(0)
        expect(page.locator("#notice")).to_be_hidden()


def test_a_users_text_stays_text_and_fits_a_phone_in_light_and_dark(tab, team):
    admin, member = team
    member.ended(member.submit("softmax", {"0/x": np.zeros(2), "1/x": np.zeros(2, int)}))
    # The server takes few such names, but the page must not count on that.
    free_text = r'"(name|owner|user|model|detail)":"(?:[^"\\]|\\.)*"'
    status = re.sub(free_text, rf'"\1":"{MARKUP}"', admin.client.get("/v1/status").text)
    with opened(tab, admin) as page:
        page.route(STATUS, lambda route: route.fulfill(body=status))
        page.reload()
        for place in ("#who", "#devices", "#users", "#jobs td:nth-child(3) small"):
            expect(page.locator(place)).to_contain_text(MARKUP)
        assert page.locator("img").count() == 1, "the icon alone"
        for width in (900, 360):
            page.set_viewport_size({"width": width, "height": 740})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        controls = page.locator("button, select, summary, nav a").filter(visible=True)
        sizes = controls.evaluate_all("all => all.flatMap(e => [e.offsetWidth, e.offsetHeight])")
        assert min(sizes) >= 44
        names = page.locator("#jobs button").evaluate_all("all => all.map(e => e.ariaLabel)")
        assert len(set(names)) == len(names) > 1 and all(MARKUP in name for name in names)
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 25)")
