"""Several users on one worker: none can read, starve or crash another."""

import socket
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from app.store import database
from app.store.keys import Keys
from tests.support.image import is_healthy
from tests.support.server import ASYNC, PATIENT, Server, assert_problem, tensors_of, wait_for

SMALL = {"x": np.zeros(2, np.float32)}
SAME = {"inputs": ["x"], "steps": [], "outputs": {"out": "x"}}
SQUARE = {"a": np.ones((600, 600), np.float32)}
SQUARING = {"columns": "a:a,b:a", "axes": 1}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    flags = ("--workers", 1, "--threads", 1, "--max-queue", 6)
    with Server(tmp_path_factory.mktemp("team"), *flags, command=PATIENT) as server:
        server.put("early", [1]), server.client.put("/v1/programs/early", json=SAME)
        early_job = server.submit("relu", SMALL)
        ann, bob = server.as_user("ann"), server.as_user("bob")
        server.as_user("typo", admin=True)
        with closing(database.connect(server.state_dir)) as connection:
            Keys(connection).revoke("typo")
        boss = server.as_user("boss", admin=True)
        yield SimpleNamespace(server=server, ann=ann, bob=bob, boss=boss, early_job=early_job)
        assert "Traceback" not in server.log


def usage(team, name):
    users = team.boss.client.get("/v1/usage").json()["users"]
    return next(user for user in users if user["name"] == name)


@contextmanager
def limited(team, name, **limits):
    path = f"/v1/users/{name}/limits"
    assert limits.items() <= team.boss.client.put(path, json=limits).json().items()
    try:
        yield
    finally:
        assert team.boss.client.put(path, json=dict.fromkeys(limits)).is_success


@contextmanager
def worker_held(team, clients):
    """By a call of the admin's, which nothing cancels."""
    worker = team.boss.hold_the_worker()
    try:
        call = clients.submit(team.boss.call, "relu", SMALL)
        wait_for(lambda: usage(team, "boss")["running"])
        yield
    finally:
        worker.resume()
    assert call.result().is_success


def test_the_first_admin_inherits_what_was_stored_before_there_were_keys(team):
    assert tensors_of(team.boss.run("early", b"", use="x:early"))["out"].tolist() == [1]
    assert team.boss.ended(team.early_job)["owner"] == "boss"
    assert team.boss.client.get(f"{team.early_job}/result").is_success
    assert "early" not in team.ann.listed(owner="*")
    with closing(database.connect(team.server.state_dir)) as connection:
        for table in ("tensors", "programs", "jobs"):
            assert not connection.execute(f"SELECT 1 FROM {table} WHERE owner = ''").fetchall()


def test_what_is_anothers_is_not_found(team):
    ann, bob = team.ann, team.bob
    ann.put("secret", [1]), ann.client.put("/v1/programs/secret", json=SAME)
    ann.ended(job := ann.submit("relu", SMALL, {"idempotency-key": "k"}))
    for method, path in (
        ("GET", "/v1/tensors/secret"), ("GET", "/v1/tensors/ann/secret"),
        ("DELETE", "/v1/tensors/ann/secret"), ("POST", "/v1/tensors/ann/secret/persist?as=mine"),
        ("POST", "/v1/ops/relu?use=x:ann/secret"), ("GET", "/v1/programs/secret"),
        ("POST", "/v1/programs/secret"), ("DELETE", "/v1/programs/secret"),
        ("GET", job), ("GET", f"{job}/result"), ("POST", f"{job}/cancel"), ("DELETE", job),
    ):  # fmt: skip
        assert bob.client.request(method, path).status_code == 404, path
    assert "ann/secret" not in bob.listed(owner="ann")
    assert bob.submit("relu", SMALL, {"idempotency-key": "k"}) != job
    bob.put("secret", [2])
    assert ann.fetch("secret").tolist() == [1]

    boss = team.boss
    assert "ann/secret" in boss.listed(owner="*")
    assert job[9:] in [j["id"] for j in boss.send("GET", "/v1/jobs", owner="ann").json()["jobs"]]
    for path in ("/v1/tensors/ann/secret", f"{job}/result"):
        assert boss.client.get(path).status_code == 404
        assert boss.client.delete(path.removesuffix("/result")).status_code == 204


def test_a_shared_tensor_can_be_read_but_not_changed(team):
    ann, bob = team.ann, team.bob
    ann.put("graph", [1.0], share=True)
    ann.call("add", {"b": 1}, use="a:graph", keep="out:graph")
    assert tensors_of(bob.call("relu", b"", use="x:ann/graph"))["out"].tolist() == [2]
    assert bob.fetch("ann/graph").tolist() == [2] and "ann/graph" in bob.listed(owner="*")
    assert not bob.send("POST", "/v1/tensors/ann/graph/persist", **{"as": "copy"}).json()["shared"]
    assert_problem(bob.client.delete("/v1/tensors/ann/graph"), 403, "forbidden")
    assert_problem(bob.client.post("/v1/tensors/ann/graph/persist"), 403, "forbidden")
    assert_problem(bob.put("ann/graph", [5]), 422, "invalid_name")
    ann.put("graph", [3.0])
    assert bob.client.get("/v1/tensors/ann/graph").status_code == 404


def test_only_an_admin_has_the_admins_routes(team):
    for method, path in (
        ("GET", "/v1/usage"), ("DELETE", "/v1/users/bob/calls"), ("PUT", "/v1/users/ann/limits"),
        ("GET", "/v1/users/bob/limits"), ("GET", "/v1/jobs?owner=*"),
    ):  # fmt: skip
        assert_problem(team.ann.client.request(method, path), 403, "forbidden")
    put = team.boss.client.put
    assert_problem(put("/v1/users/nobody/limits", json={}), 404, "user_not_found")
    assert_problem(put("/v1/users/ann/limits", json={"max_calls": -1}), 422, "invalid_parameter")
    assert_problem(put("/v1/users/ann/limits", json={"calls": 1}), 422, "unknown_parameter")
    assert_problem(put("/v1/users/ann/limits", content=b"\xff"), 400, "damaged_body")


@pytest.mark.parametrize("chosen", ["npz", "arrow-bundle", "safetensors"])
def test_no_reply_holds_bytes_that_another_call_left_in_a_buffer(team, chosen):
    mark = np.full(50_000, 0x5A5A5A5A, np.int32)
    odd = {"x": np.ones(3, np.float32), "segment_ids": [0, 0, 4000], "grad_out": 1}
    batch = {f"{item}/{name}": value for item in range(3) for name, value in odd.items()}

    def job_result():
        team.bob.ended(job := team.bob.submit("segment_reduce", batch, format=chosen))
        return team.bob.client.get(f"{job}/result")

    def kept():
        team.bob.call("segment_reduce", odd, keep="out:odd")
        return team.bob.send("GET", "/v1/tensors/odd", format=chosen)

    for ask in (
        lambda: team.bob.call("segment_reduce", odd, format=chosen),
        lambda: team.bob.call("segment_reduce", batch, format=chosen),
        job_result,
        kept,
    ):
        for size in (4001, len(mark)):
            team.ann.call("relu", {"x": mark[:size]}, keep="x:mark")
        team.ann.client.delete("/v1/tensors/mark")
        response = ask()
        assert response.is_success and b"ZZZZ" not in response.content


def test_a_small_call_passes_a_queue_that_another_user_has_filled(team, clients):
    def queue_seconds(call):
        assert call.result().is_success
        return float(call.result().headers["server-timing"].split("queue;dur=")[1].split(",")[0])

    with worker_held(team, clients):
        flood = [clients.submit(team.ann.call, "tensordot", SQUARE, **SQUARING) for _ in range(6)]
        wait_for(lambda: usage(team, "ann")["queued"] == 6)
        refused = team.ann.call("relu", SMALL)
        assert_problem(refused, 429, "queue_full")
        assert refused.headers["retry-after"]
        small = clients.submit(team.bob.call, "relu", SMALL, keep="out:order")
        wait_for(lambda: usage(team, "bob")["queued"] == 1)
    # All of the flood came earlier, so whichever of them ran later waited longer.
    assert sum(queue_seconds(call) > queue_seconds(small) for call in flood) >= 5


def test_calls_and_other_jobs_pass_a_long_job(team):
    batch = {"b": SQUARE["a"], "a": SQUARE["a"]} | {f"{n}/grad_out": 1 for n in range(3000)}
    long = team.ann.submit("tensordot", batch, axes=1, outputs="grad_a")
    wait_for(lambda: team.ann.client.get(long).json()["finished"])
    before = usage(team, "ann")["compute_seconds"]
    for user in (team.ann, team.bob):
        assert user.call("relu", SMALL).is_success
        assert user.ended(user.submit("relu", SMALL))["state"] == "done"
    assert team.ann.client.get(long).json()["state"] == "running"
    assert usage(team, "ann")["compute_seconds"] > before
    assert team.ann.client.delete(long).status_code == 204


def test_an_admin_stops_a_user(team, clients):
    with worker_held(team, clients):
        calls = [clients.submit(user.call, "relu", SMALL) for user in (team.ann, team.bob)]
        job = team.ann.submit("relu", SMALL)
        wait_for(lambda: (usage(team, "ann")["queued"], usage(team, "bob")["queued"]) == (2, 1))
        assert team.boss.client.delete("/v1/users/ann/calls").json() == {"calls": 1, "jobs": 1}
        assert_problem(calls[0].result(), 403, "stopped")
        assert team.ann.ended(job)["state"] == "cancelled" and usage(team, "ann")["queued"] == 0
    assert calls[1].result().is_success and team.ann.call("relu", SMALL).is_success


def test_revoking_a_key_stops_its_work_and_a_new_key_finds_the_data(team, clients):
    eve = team.server.as_user("eve")
    eve.put("data", [1])
    with worker_held(team, clients):
        call, job = clients.submit(eve.call, "relu", SMALL), eve.submit("relu", SMALL)
        wait_for(lambda: usage(team, "eve")["queued"] == 2)
        with closing(database.connect(team.server.state_dir)) as connection:
            Keys(connection).revoke("eve")
        assert_problem(call.result(), 401, "unauthorized", "revoked")
        assert team.boss.ended(job)["state"] == "cancelled"
    assert team.server.as_user("eve").fetch("data").tolist() == [1]


def test_limits_on_calls_and_jobs(team, clients):
    with limited(team, "ann", max_calls=1, max_jobs=1), worker_held(team, clients):
        job = team.ann.submit("relu", SMALL)
        assert_problem(team.ann.call("relu", SMALL, ASYNC), 429, "queue_full", "unfinished jobs")
        call = clients.submit(team.ann.call, "relu", SMALL)
        wait_for(lambda: usage(team, "ann")["queued"] == 2)
        assert_problem(team.ann.call("relu", SMALL), 429, "queue_full", "your limit is 1")
        assert team.ann.client.get("/v1/limits").json()["user"]["max_calls"] == 1
    assert call.result().is_success and team.ann.ended(job)["state"] == "done"


def test_a_limit_of_no_calls_keeps_a_user_out(team):
    team.ann.put("mine", [1])
    with limited(team, "ann", max_calls=0):
        for method, path in (
            ("POST", "/v1/ops/relu"), ("GET", "/v1/tensors"), ("DELETE", "/v1/tensors/mine"),
            ("GET", "/v1/programs"), ("GET", "/v1/jobs"), ("GET", "/v1/status"),
        ):  # fmt: skip
            assert_problem(team.ann.client.request(method, path), 429, "queue_full", "an admin")
        assert team.ann.client.get("/v2/models/relu").status_code == 429
        assert team.ann.client.get("/v1/limits").json()["user"]["max_calls"] == 0
    with limited(team, "boss", max_calls=0):
        assert team.boss.client.get("/v1/usage").status_code == 429
    assert team.ann.fetch("mine").tolist() == [1]


def test_a_listing_of_all_users_can_be_paged(team):
    for user in (team.ann, team.bob):
        for name in ("page.b", "page.a", "page.c"):
            user.put(name, [1], share=name != "page.b")
    query, pages = {"owner": "*", "prefix": "page.", "limit": 2}, []
    while page := team.bob.send("GET", "/v1/tensors", **query).json():
        pages.append([each["name"] for each in page["tensors"]])
        if "next" not in page:
            break
        query["after"] = page["next"]
    assert pages == [["ann/page.a", "ann/page.c"], ["page.a", "page.b"], ["page.c"]]
    for path, name in (("/v1/tensors", "limit"), ("/v1/jobs", "after")):
        assert_problem(
            team.bob.send("GET", path, **{name: 0}), 422, "invalid_parameter", field=name
        )


def test_a_jobs_deadline_fires_while_it_waits_behind_its_owners_others(team, clients):
    with worker_held(team, clients):
        earlier = [team.ann.submit("relu", SMALL) for _ in range(16)]
        late = team.ann.ended(team.ann.submit("relu", SMALL, timeout=0.1))
        assert (late["state"], late["errors"]["0"]["code"]) == ("failed", "deadline_exceeded")
    assert team.ann.ended(earlier[-1])["state"] == "done"


def test_limits_on_storage(team):
    user, value = team.server.as_user("hoarder"), np.zeros(1000)
    with limited(team, "hoarder", max_storage_bytes=10_000, max_kept_bytes=10_000):
        assert user.put("a", value).is_success and user.put("a", value + 1).is_success
        assert_problem(user.put("b", value), 507, "quota_exceeded", "9.766 KiB")
        assert_problem(user.call("relu", {"x": value}, ASYNC), 507, "quota_exceeded")
        job = user.submit(
            "segment_reduce", {"x": [1.0], "0/segment_ids": [0], "1/segment_ids": [999]}
        )
        assert {i: e["code"] for i, e in user.ended(job)["errors"].items()} == {
            "1": "quota_exceeded"
        }
        user.client.delete(job)

        for _ in range(2):
            assert user.call("relu", b"", use="x:a", keep="out:k").status_code == 204
        assert_problem(user.call("relu", b"", use="x:a", keep="out:a"), 507, "quota_exceeded")
        huge = {"x": [1.0], "segment_ids": [9999]}
        assert_problem(user.call("segment_reduce", huge, keep="out:k"), 507, "quota_exceeded")
        assert (user.fetch("a") == 1).all() and (user.fetch("k") == 1).all()
    found = usage(team, "hoarder")
    assert (found["storage_bytes"], found["kept_bytes"], found["buffer_bytes"]) == (8000, 8000, 0)


def test_stalled_uploads_use_up_only_their_owners_memory(team):
    head = "POST /v1/ops/relu HTTP/1.1\r\nContent-Length: 999999\r\nAuthorization: Bearer "
    large = {"x": np.zeros(50_000)}
    with limited(team, "ann", max_buffer_bytes=2_000_000), ExitStack() as stalled:
        for _ in range(2):
            connection = stalled.enter_context(team.server.connect())
            connection.sendall(f"{head}{team.ann.key}\r\n\r\n".encode() + bytes(900_000))
        wait_for(lambda: usage(team, "ann")["buffer_bytes"] == 1_800_000)
        assert_problem(team.ann.call("relu", large), 429, "memory_full", "your")
        assert team.bob.call("relu", large).is_success
        assert_problem(team.ann.call("relu", {"x": np.zeros(300_000)}), 413, "body_too_large")
    wait_for(lambda: usage(team, "ann")["buffer_bytes"] == 0)


def test_tls_and_the_bounds_on_connections(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1")
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True)
    flags = ("--tls-cert", cert, "--tls-key", key, "--workers", 1, "--job-retention", 1)
    with Server(tmp_path, *flags, "--max-connections", 4, command=PATIENT, ready=False) as server:
        trust = ssl.create_default_context(cafile=cert)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{server.port}/healthz", trust_env=False)
        options = {
            "base_url": f"https://127.0.0.1:{server.port}",
            "verify": trust,
            "trust_env": False,
        }
        server.client = httpx.Client(timeout=120, **options)
        server.wait_until_ready()
        assert is_healthy(server)
        x = np.arange(500_000.0)
        assert (tensors_of(server.call("relu", {"x": x}))["out"] == x).all()

        job = server.submit("relu", SMALL)
        wait_for(lambda: server.client.get(job).status_code == 404)
        wait_for(lambda: not list((server.state_dir / "jobs").iterdir()))

        def status_of_a_new_connection():
            with httpx.Client(**options) as client:
                return client.get("/healthz").status_code

        with ExitStack() as idle:
            for _ in range(4):
                plain = socket.create_connection(("127.0.0.1", server.port))
                idle.enter_context(trust.wrap_socket(plain, server_hostname="127.0.0.1"))
            wait_for(lambda: status_of_a_new_connection() == 429)
        wait_for(lambda: status_of_a_new_connection() == 200)


def test_a_user_with_most_of_the_connections_gives_up_an_idle_one(tmp_path):
    with Server(tmp_path, "--workers", 1, "--max-connections", 4, ready=False) as server:
        ann, bob = server.as_user("ann"), server.as_user("bob")
        hoard = [server.with_key(ann.key) for _ in range(4)]
        for user in (*hoard, bob):
            assert user.client.get("/v1/limits").status_code == 200


def test_a_value_counts_for_as_long_as_a_call_holds_it(team, clients):
    user, value = team.server.as_user("pinner"), np.zeros(1000)
    with limited(team, "pinner", max_storage_bytes=10_000), worker_held(team, clients):
        user.put("a", value)
        call = clients.submit(user.call, "relu", b"", use="x:a")
        wait_for(lambda: usage(team, "pinner")["queued"])
        user.client.delete("/v1/tensors/a")
        assert_problem(user.put("b", value), 507, "quota_exceeded")
    assert call.result().is_success
    wait_for(lambda: usage(team, "pinner")["storage_bytes"] == 0)


def test_a_name_that_was_shared_and_has_expired_is_private_again(team):
    team.ann.put("brief", [1.0], share=True, ttl=1e-6)
    team.ann.call("relu", SMALL, keep="out:brief")
    assert team.bob.client.get("/v1/tensors/ann/brief").status_code == 404


def test_a_wait_for_a_job_is_counted_and_can_be_stopped(team, clients):
    with worker_held(team, clients):
        wait = clients.submit(team.ann.send, "GET", team.ann.submit("relu", SMALL), wait=100)
        wait_for(lambda: usage(team, "ann")["calls"] == 1)
        wait_for(
            lambda: team.boss.send("DELETE", "/v1/users/ann/calls", jobs=False).json()["calls"]
        )
        assert_problem(wait.result(), 403, "stopped")


def test_a_group_shows_others_only_what_is_shared(team):
    team.ann.put("crew.open", [1], share=True), team.ann.put("crew.secret", [2])
    assert list(team.bob.listed(prefix="ann/crew.")) == ["ann/crew.open"]
    assert_problem(
        team.bob.send("GET", "/v1/tensors", name="ann/crew.secret"), 404, "tensor_not_found"
    )
    copied = team.bob.send("POST", "/v1/tensors/persist", prefix="ann/crew.", **{"as": "crew."})
    assert [(t["name"], t["shared"]) for t in copied.json()["tensors"]] == [("crew.open", False)]
    for method, path in (("POST", "/v1/tensors/persist"), ("DELETE", "/v1/tensors")):
        assert_problem(team.bob.send(method, path, prefix="ann/crew."), 403, "forbidden")
    assert team.bob.send("DELETE", "/v1/tensors", prefix="crew.").status_code == 204
    assert len(team.ann.listed(prefix="crew.")) == 2
    assert team.boss.send("DELETE", "/v1/tensors", prefix="ann/crew.").status_code == 204
    assert not team.ann.listed(prefix="crew.")
