"""A worker reads and plans a long program. To its caller, it is like any other."""

import numpy as np
import pytest

from app.calls.programs import LONG_PROGRAM_BYTES
from tests.support.server import ASYNC, assert_problem, tensors_of

SHORT = {
    "inputs": ["x", "index", "offset"],
    "steps": [
        {"name": "rows", "op": "take", "inputs": {"x": "x", "index": "index"}},
        {"name": "sum", "op": "add", "inputs": {"a": "rows", "b": "$shift"}, "at": "model.py:7"},
        {"name": "more", "op": "add", "inputs": {"a": "sum", "b": "offset"}},
    ],
    "outputs": {"out": "more"},
    "defaults": {"$shift": 10, "offset": {"dtype": "int64", "data": [100]}},
}
LONG = SHORT | {"description": " " * LONG_PROGRAM_BYTES}
BODY = {"x": np.arange(4), "index": np.array([3, 0])}


@pytest.fixture(scope="module", autouse=True)
def stored(server):
    for name, program in (("short", SHORT), ("long", LONG)):
        assert server.client.put(f"/v1/programs/{name}", json=program).json() == {
            "name": name,
            "inputs": SHORT["inputs"],
            "outputs": ["out"],
            "variables": ["shift"],
            "shared": False,
        }


def test_it_runs_as_a_call_and_as_a_job(server):
    assert tensors_of(server.run("long", BODY))["out"].tolist() == [113, 110]
    job = server.run("long", BODY | {"index": [1, 1, 2]}, ASYNC, shift=20).headers["location"]
    assert server.ended(job)["state"] == "done"
    assert tensors_of(server.client.get(f"{job}/result"))["out"].tolist() == [121, 121, 122]


@pytest.mark.parametrize(
    ("body", "query", "status"),
    [
        (BODY, {}, 200),
        (BODY, {"outputs": "rows"}, 200),
        (BODY, {"shift": 0.5}, 422),
        (BODY, {"shift": "much"}, 422),
        ({"x": BODY["x"]}, {}, 422),
        (BODY | {"offset": np.arange(3)}, {}, 422),
    ],
)
def test_its_plans_and_errors_are_those_of_a_short_one(server, body, query, status):
    short, long = (server.run(name, body, dry_run=True, **query) for name in ("short", "long"))
    assert long.status_code == status and long.json() == short.json()


def test_it_is_described_and_checked_as_a_short_one(server):
    short, long = (server.client.get(f"/v2/models/{name}").json() for name in ("short", "long"))
    assert long == short | {"name": "long"}
    refused = server.client.put("/v1/programs/bad", json=LONG | {"outputs": {"out": "nothing"}})
    assert_problem(refused, 422, "invalid_program", "nothing")
