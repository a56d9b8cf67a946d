"""A body with a few wrong bytes is read, or refused as the caller's fault. Nothing else happens.

`make fuzz` runs many more rounds, from a new seed.
"""

import gzip
import os
import random

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import scipy.sparse

from app.api.problems import STATUS
from app.errors import Problem
from tests.formats.files import members_of, parquet, sparse_file, zstd
from tests.support.bodies import arrow, read
from tests.support.server import npy, npz

SEED = os.environ.get("MUTATION_SEED", "")
ROUNDS = int(os.environ.get("MUTATION_ROUNDS", 600))
X = np.arange(12.0).reshape(3, 4)
TABLE = {
    "x": pa.FixedShapeTensorArray.from_numpy_ndarray(X),
    "index": pa.array(["a", "b", "a"]).dictionary_encode(),
    "grad_out": X.tolist(),
}
BUNDLE = {"x": [{"data": [True, False], "shape": [2, 1]}]}
BODIES = {
    "npy": npy(X),
    "npz": npz(x=X, index=["a"]),
    "deflated": npz(np.savez_compressed, x=X, index=[1]),
    "json": b'{"x": {"dtype": "int8", "shape": [1, 2], "data": [1, 2]}, "index": [[0], [10]]}',
    "stream": arrow(TABLE),
    "file": arrow(TABLE, pa.ipc.new_file, "lz4"),
    "bundle": arrow(BUNDLE),
    "safetensors": safetensors.numpy.save({"x": X, "index": np.int8([1, 2])}, {"a": "b"}),
    "parquet": parquet(TABLE, compression="none", row_group_size=2),
    "parquet-bundle": parquet(BUNDLE, store_schema=False),
    "parquet-delta": parquet(
        {"x": [1, 2, 3], "index": ["ab", "ac", "b"]},
        use_dictionary=False,
        column_encoding={"x": "DELTA_BINARY_PACKED", "index": "PLAIN"},
        data_page_version="2.0",
        compression="none",
        store_schema=False,
    ),
    "gzip": gzip.compress(npy(X)[:70], mtime=0) + gzip.compress(npy(X)[70:], mtime=0),
    "zstd": zstd(npy(X)[:70]) + zstd(npy(X)[70:]),
}
MATRICES = {
    **{
        layout: scipy.sparse.coo_array(X).asformat(layout)
        for layout in ("csr", "csc", "coo", "dia")
    },
    "bsr": scipy.sparse.bsr_array(X, blocksize=(1, 2)),
    "coo-3d": scipy.sparse.coo_array(X.reshape(3, 2, 2)),
}
SPARSE_COLUMNS = {"x": "values", "index": "indices", "grad_out": "shape"}


def with_wrong_bytes(rng, original):
    body = bytearray(original)
    for _ in range(rng.randint(1, 3)):
        at, byte = rng.randrange(len(body)), rng.randrange(256)
        if rng.random() < 0.85:
            body[at] = rng.choice([0, 255, 127, byte, byte % 20, rng.choice(body)])
        else:
            run = rng.choice([b"", b"\xff" * 4, b"9" * 20, rng.randbytes(4)])
            body[at : at + rng.choice([0, 1, len(run)])] = run
    return body


def with_wrong_members(rng, original):
    """A checksum would stop wrong bytes before they reach the sparse layouts."""
    members = dict(original)
    for name in rng.sample(sorted(members), rng.randint(1, 2)):
        array, change = members.pop(name).copy(), rng.randrange(6)
        if change < 2 and array.dtype.kind == "i":
            array = array.astype(np.int64)
            array.flat[rng.randrange(array.size)] = rng.choice([0, 1, 5, -1, 2**63 - 1, -(2**63)])
        elif change == 2 and array.dtype.kind != "S":
            array = array.astype(rng.choice(["u8", "i1", "u1", ">i4", "f2", "?", "U2"]))
        elif change == 3:
            array = np.resize(array, [rng.randrange(5) for _ in range(rng.randrange(4))])
        elif change == 4:
            array = np.zeros(rng.choice([(0, 2**40), (2**40, 0), (0, 2**40, 1)]), array.dtype)
        elif name == "format":
            array = np.array(rng.choice(sorted(MATRICES)))
        if rng.random() < 0.95:
            members[name] = array
    return npz(**members)


def assert_read_or_refused(name, mutate, original, rounds, columns=None):
    rng, refused = random.Random(name + SEED), 0
    for _ in range(rounds):
        body = mutate(rng, original)
        try:
            read(body, columns)
        except Problem as problem:
            assert 400 <= STATUS[problem.code] < 500, body
            refused += 1
        except Exception as error:
            error.add_note(f"the body: {bytes(body)!r}")
            raise
    assert 0 < refused < rounds


@pytest.mark.parametrize("name", BODIES)
def test_mutated_bodies(name):
    assert_read_or_refused(name, with_wrong_bytes, BODIES[name], ROUNDS)


@pytest.mark.parametrize("name", MATRICES)
def test_mutated_sparse_files(name):
    members = members_of(sparse_file(MATRICES[name]))
    assert_read_or_refused(name, with_wrong_members, members, ROUNDS // 3, SPARSE_COLUMNS)
