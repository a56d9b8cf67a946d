"""Calls whose answers are easy to check."""

import numpy as np

from tests.support.server import tensors_of

SMALL = {"x": np.zeros(2)}
# Large enough to lie in the object store: Ray sends small objects inline.
LARGE = np.arange(300_000, dtype=np.float32)


def keep_doubled(server, name, **params):
    response = server.call("add", {"a": LARGE, "b": LARGE}, keep=f"out:{name}", **params)
    assert response.status_code == 204, response.text


def plus_one(server, name, **params):
    return server.call("add", {"b": np.float32(1)}, use=f"a:{name}", **params)


def items(count):
    return {f"{n}/a": LARGE + n for n in range(count)} | {"b": np.float32(1)}


def assert_all_added(response, count):
    results = tensors_of(response)
    assert len(results) == count
    for n in range(count):
        np.testing.assert_array_equal(results[f"{n}/out"], LARGE + n + 1)
