"""A body with a few wrong bytes is read or refused. It never raises anything else."""

import os
import random

import numpy as np
import pyarrow as pa
import pytest

from app.errors import Problem
from tests.support.bodies import arrow, read
from tests.support.server import npy, npz

ROUNDS = int(os.environ.get("MUTATION_ROUNDS", 1500))
X = np.arange(12.0).reshape(3, 4)
TABLE = {
    "x": pa.FixedShapeTensorArray.from_numpy_ndarray(X),
    "index": pa.array(["a", "b", "a"]).dictionary_encode(),
    "grad_out": X.tolist(),
}
BODIES = {
    "npy": npy(X),
    "npz": npz(x=X, index=["a"]),
    "deflated": npz(np.savez_compressed, x=X, index=[1]),
    "json": b'{"x": {"dtype": "int8", "shape": [1, 2], "data": [1, 2]}, "index": [[0], [10]]}',
    "stream": arrow(TABLE),
    "file": arrow(TABLE, pa.ipc.new_file, "lz4"),
    "bundle": arrow({"x": [{"data": [True, False], "shape": [2, 1]}]}),
}


@pytest.mark.parametrize("name", BODIES)
def test_mutated_bodies(name):
    rng, refused = random.Random(name), 0
    for _ in range(ROUNDS):
        body = bytearray(BODIES[name])
        for _ in range(rng.randint(1, 3)):
            byte = rng.choice(
                [0, 255, 127, rng.randrange(256), rng.randrange(20), rng.choice(body)]
            )
            body[rng.randrange(len(body))] = byte
        try:
            read(body)
        except Problem:
            refused += 1
    assert 0 < refused < ROUNDS
