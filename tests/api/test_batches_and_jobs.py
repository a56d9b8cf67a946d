"""Batches and jobs, on a server that keeps running."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest

from tests.support.server import ASYNC, assert_problem, npz, tensors_of

TABLE = np.float32([10, 20, 30])
BAD_SHAPE, BAD_VALUE = np.zeros((1, 1), np.int64), [3]


def many(count):
    return {f"{item}/index": np.arange(item % 7) % 3 for item in range(count)}


def check_many(found, count):
    assert list(found) == [f"{item}/out" for item in range(count)]
    for name, index in many(count).items():
        assert np.array_equal(found[name.replace("index", "out")], TABLE[index])


@pytest.mark.parametrize(
    "pack", [npz, lambda **t: npz(np.savez_compressed, **t), lambda **t: gzip.compress(npz(**t))]
)
def test_a_batch_of_any_shapes_with_a_shared_tensor(server, pack):
    check_many(tensors_of(server.call("gather", pack(x=TABLE, **many(700)))), 700)


def test_a_batch_in_json_with_a_resident_gradients_and_an_items_own_value(server):
    server.put("table", TABLE)
    body = b'{"10/index": [2], "9/index": [0, 0], "grad_out": 1, "9/grad_out": [1, 2]}'
    assert list(server.call("gather", body, use="x:table").json().items()) == [
        ("9/out", [10, 10]), ("9/grad_x", [3, 0, 0]), ("10/out", [30]), ("10/grad_x", [0, 0, 1]),
    ]  # fmt: skip
    dry = server.call("gather", body, use="x:table", outputs="out", dry_run=True).json()
    assert [each["shape"] for each in dry.values()] == [[2], [1]]
    arrow = server.call(
        "gather", body, {"accept": "application/vnd.apache.arrow.stream"}, use="x:table"
    )
    assert pa.ipc.open_stream(arrow.content).read_all().shape == (1, 4)


@pytest.mark.parametrize(
    ("bad", "code"), [(BAD_SHAPE, "invalid_shape"), (BAD_VALUE, "index_out_of_range")]
)
def test_one_bad_item_fails_a_batch_and_is_named(server, bad, code):
    refused = server.call("gather", {"x": TABLE} | many(100) | {"57/index": bad})
    assert_problem(refused, 422, code, "item 57", field="57/index")


def test_keep_is_refused_in_a_batch_and_in_a_job(server):
    for body, headers in (({"0/x": TABLE}, None), ({"x": TABLE}, ASYNC)):
        refused = server.call("relu", body, headers, keep="out:a")
        assert_problem(refused, 422, "invalid_parameter", field="keep")


def test_a_batch_past_the_limit(server):
    limit = server.client.get("/v1/limits").json()["max_batch_items"]
    body = json.dumps({f"{item}/x": 1 for item in range(limit + 1)}).encode()
    assert_problem(server.call("relu", body), 413, "batch_too_large", str(limit))


def test_a_job_gives_what_the_call_gives(server):
    body = b'{"x": [0, 0], "grad_out": [1, 0]}'
    accepted = server.call("softmax", body, {"prefer": "wait=1, Respond-Async"})
    job = accepted.headers["location"]
    assert (accepted.status_code, job) == (202, f"/v1/jobs/{accepted.json()['id']}")
    ended = server.ended(job)
    assert [ended[key] for key in ("state", "items", "finished", "errors")] == ["done", 1, 1, {}]
    assert server.client.get(f"{job}/result").content == server.call("softmax", body).content
    assert list(tensors_of(server.send("GET", f"{job}/result", format="npz"))) == ["out", "grad_x"]
    assert ended in server.client.get("/v1/jobs").json()["jobs"]

    assert server.client.post(f"{job}/cancel").json()["state"] == "done"
    folder = server.state_dir / "jobs" / ended["id"]
    assert [path.name for path in folder.iterdir()] == ["results"]
    assert server.client.delete(job).status_code == 204 and not folder.exists()
    assert_problem(server.client.get(job), 404, "job_not_found")


def test_in_a_job_the_other_items_go_on(server):
    body = {"x": TABLE} | many(300) | {"300/index": BAD_VALUE, "301/index": np.zeros((99, 1), int)}
    ended = server.ended(job := server.submit("gather", body))
    assert (ended["state"], ended["items"], ended["finished"]) == ("done", 302, 302)
    codes = {item: problem["code"] for item, problem in ended["errors"].items()}
    assert codes == {"300": "index_out_of_range", "301": "invalid_shape"}
    check_many(tensors_of(server.client.get(f"{job}/result")), 300)


def test_a_job_that_is_no_batch_is_refused_at_once_or_fails_with_its_problem(server):
    assert_problem(server.call("gather", {"x": TABLE}, ASYNC), 422, "missing_tensor")
    ended = server.ended(job := server.submit("gather", {"x": TABLE, "index": BAD_VALUE}))
    assert ended["state"] == "failed" and ended["errors"]["0"]["status"] == 422
    assert_problem(server.client.get(f"{job}/result"), 422, "index_out_of_range")


def test_a_repeated_idempotency_key_gives_the_same_job(server, clients):
    def submit(key):
        return server.submit("relu", {"x": np.ones(100_000)}, {"idempotency-key": key})

    (job,) = set(clients.map(submit, ["once"] * 8))
    assert submit("once") == job != submit("other")
    folders = {path.name for path in (server.state_dir / "jobs").iterdir()}
    assert folders == {each["id"] for each in server.client.get("/v1/jobs").json()["jobs"]}
    server.ended(job)
    server.client.delete(job)
    assert submit("once") != job


def test_an_empty_result(server):
    server.ended(job := server.submit("relu", {"x": np.zeros((0, 2))}))
    assert tensors_of(server.client.get(f"{job}/result"))["out"].shape == (0, 2)


def test_a_repeated_key_finds_its_job_after_the_program_is_gone(server):
    server.client.put(
        "/v1/programs/once", json={"inputs": ["x"], "steps": [], "outputs": {"y": "x"}}
    )
    headers = ASYNC | {"idempotency-key": "gone"}
    job = server.run("once", {"x": 1}, headers).headers["location"]
    server.client.delete("/v1/programs/once")
    assert server.run("once", {"x": 1}, headers).headers["location"] == job


def test_a_job_lists_a_few_errors_and_describes_all(server):
    job = server.submit("gather", {"x": TABLE} | {f"{n}/index": BAD_VALUE for n in range(30)})
    ended = server.ended(job)
    assert (ended["state"], ended["failed"], len(ended["errors"])) == ("failed", 30, 30)
    (listed,) = [j for j in server.client.get("/v1/jobs").json()["jobs"] if j["id"] == ended["id"]]
    assert (listed["failed"], len(listed["errors"])) == (30, 10)


def test_items_that_the_front_does_not_check_are_checked_by_a_worker(server):
    body = {"x": TABLE} | many(500)
    shapes = server.call("gather", body, dry_run=True).json()
    assert [each["shape"] for each in shapes.values()] == [[item % 7] for item in range(500)]
    for dry_run in (True, False):
        refused = server.call("gather", body | {"499/index": BAD_SHAPE}, dry_run=dry_run)
        assert_problem(refused, 422, "invalid_shape", "item 499")
