"""What one user can do to keep a server busy.

A load prepares what it needs, and gives the actions that its clients then repeat side by side.
An action gives a response, whose status must be among the load's `statuses`.
"""

import gzip
import itertools
import json
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.support.server import ASYNC, npz

MOST_STEPS, MOST_TENSORS, MOST_ITEMS = 20_000, 10_000, 16_384
ONE = np.ones(1, np.float32)
ROWS = np.ones((3, 4), np.float32)


class Load(NamedTuple):
    prepare: Callable
    statuses: tuple[int, ...]


LOADS: dict[str, Load] = {}


def load(*statuses):
    def register(prepare):
        LOADS[prepare.__name__.replace("_", "-")] = Load(prepare, statuses)

    return register


def chain(ops):
    """A program in which each op takes the result of the one before."""
    names = ["x", *(f"s{number}" for number in range(len(ops)))]
    steps = [
        {"name": name, "op": op, "inputs": {"x": earlier}}
        for op, (earlier, name) in zip(ops, itertools.pairwise(names), strict=True)
    ]
    return json.dumps({"inputs": ["x"], "steps": steps, "outputs": {"out": names[-1]}}).encode()


def _store(user, name, program):
    return user.send("PUT", f"/v1/programs/{name}", program)


def _square(user, side, dtype=np.float32):
    assert user.put("square", np.ones((side, side), dtype)).is_success
    return {"use": "a:square,b:square", "axes": 1}


def _as_a_job(user, op, body, **params):
    job = user.submit(op, body, **params)
    user.ended(job)
    result = user.client.get(f"{job}/result")
    user.client.delete(job)
    return result


@load(200)
def long_job(user):
    body = npz(**{f"{item}/grad_out": ONE[0] for item in range(2)})
    return [partial(_as_a_job, user, "tensordot", body, outputs="out", **_square(user, 4000))]


@load(204)
def long_calls(user):
    return [partial(user.call, "tensordot", b"", keep="out:out", **_square(user, 3000))] * 4


@load(504)
def killed_workers(user):
    """The reference cannot stop inside a product, so each deadline costs a worker."""
    params = _square(user, 4500, np.float64)
    return [partial(user.call, "tensordot", b"", device="numpy", timeout=0.5, **params)] * 2


@load(200, 504)
def compiles(user):
    def first_call(name):
        ops = random.choices(("tanh", "sin", "erf", "softplus", "gelu", "silu"), k=60)
        assert _store(user, name, chain(ops)).is_success
        return user.run(name, {"x": ROWS, "grad_out": 1}, timeout=0.5)

    return [partial(first_call, name) for name in ("first", "second")]


@load(200)
def tensor_listings(user):
    names = [f"t{number}" for number in range(MOST_TENSORS)]
    program = {"inputs": ["x"], "steps": [], "outputs": dict.fromkeys(names, "x")}
    assert _store(user, "copies", json.dumps(program).encode()).is_success
    assert user.run("copies", {"x": ONE}, keep="t*:t*").is_success
    return [partial(user.client.get, "/v1/tensors")] * 32


@load(204, 507)
def kept_tensors(user):
    """Tiny ones, and then ones too large to be merged, until they take all descriptors they may."""
    numbers = itertools.count()

    def keep(size):
        name = f"out:k{next(numbers)}"
        return user.call("full", b"", shape=size, value=1, dtype="float64", keep=name)

    assert all(keep(1).is_success for _ in range(300))
    while (response := keep(132_000)).is_success:
        pass
    assert "buffers" in response.json()["detail"]
    return [partial(keep, 1)] * 2


@load(200, 204)
def stored_tensors(user):
    body = npz(**{f"t{number}": ONE for number in range(MOST_TENSORS)})

    def store_and_delete():
        assert user.send("POST", "/v1/tensors", body).is_success
        return user.send("DELETE", "/v1/tensors", prefix="t")

    return [store_and_delete]


@load(200)
def long_programs(user):
    program = chain(["relu"] * MOST_STEPS)
    stores = [partial(_store, user, f"long{number}", program) for number in range(4)]
    return [*stores, *[partial(user.client.get, "/v1/programs")] * 4]


@load(200)
def long_plans(user):
    assert _store(user, "deep", chain(["layer_norm"] * MOST_STEPS)).is_success
    ranks = itertools.count()

    def plan():
        # Each rank needs a plan of its own.
        return user.run("deep", {"x": ROWS[(None,) * (next(ranks) % 30)]}, dry_run=True)

    return [plan] * 2


@load(200, 422)
def big_json(user):
    numbers = json.dumps({"x": [0.5] * 2_000_000}).encode()
    # The most errors, and the most objects, that a program's JSON can hold.
    errors = json.dumps({"inputs": [0] * 2_000_000, "steps": [], "outputs": {}}).encode()
    objects = json.dumps({**json.loads(chain(["relu"])), "python": {"": [[]] * 2_000_000}}).encode()
    return [
        partial(user.call, "relu", numbers),
        partial(user.call, "relu", gzip.compress(numbers)),
        partial(_store, user, "errors", errors),
        partial(_store, user, "objects", objects),
    ]


@load(200)
def large_batches(user):
    body = npz(**{f"{item}/x": ONE for item in range(MOST_ITEMS)})
    return [partial(user.call, "relu", body)] * 3 + [partial(_as_a_job, user, "relu", body)]


@load(200, 202, 429)
def many_requests(user):
    body = json.dumps({"x": [[1]] * 3000}).encode()
    paths = ("/v1/ops", "/v1/status", "/metrics", "/v1/jobs", "/openapi.json")
    return [
        *[partial(user.call, "relu", body)] * 60,
        *[partial(user.call, "relu", {"x": ONE}, ASYNC)] * 5,
        *[partial(user.client.get, path) for path in paths] * 6,
    ]
