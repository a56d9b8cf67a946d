"""Files from the real libraries get the same answer as a clean npz, in a reply that they open."""

import gzip
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import scipy.sparse
import torch

from tests.formats.files import assert_same, parquet, sparse_file, written, zstd
from tests.support.server import assert_problem, npy, npz, tensors_of

X = np.float32([[1, 0, 2], [0, 0, 0], [3, 4, 0], [0, 5, 6]])


def test_safetensors_in_bfloat16(server):
    x = torch.from_numpy(X).bfloat16()
    response = server.call("softmax", safetensors.torch.save({"x": x}, {"format": "pt"}))
    assert response.headers["content-type"] == "application/x-safetensors"
    torch.testing.assert_close(safetensors.torch.load(response.content), {"out": x.softmax(-1)})


def test_scipy(server):
    body, coo = sparse_file(scipy.sparse.csr_matrix(X)), scipy.sparse.coo_array(X)
    clean = {"indices": np.int64(coo.coords), "values": coo.data, "shape": X.shape}
    expected = tensors_of(server.call("sparse_softmax", clean))
    assert_same(tensors_of(server.call("sparse_softmax", body)), expected)

    response = server.call("sparse_softmax", body, format="scipy")
    out = scipy.sparse.load_npz(io.BytesIO(response.content))
    assert out.shape == X.shape
    assert_same({"out": out.data, "out_indices": np.int64(out.coords)}, expected)

    refusal = server.call("softmax", {"x": X}, format="scipy")
    assert_problem(refusal, 422, "invalid_parameter", "out and out_indices", field="format")


def test_a_group_by_on_parquet_from_pandas(server):
    frame = pd.DataFrame({"user": ["b", "a", "b"], "spent": [1.0, 2, 4], "day": pd.Timestamp(0)})
    response = server.call(
        "segment_reduce",
        written(frame.to_parquet),
        compact=True,
        columns="x:spent,segment_ids:user",
    )
    found = pa.ipc.open_stream(response.content).read_all().to_pydict()
    assert found == {"out": [2, 5], "out_ids": ["a", "b"], "out_counts": [1, 2]}


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
def test_a_compressed_body_is_answered_in_the_format_inside(server, pack):
    expected = tensors_of(server.call("softmax", {"x": X}))
    assert_same(tensors_of(server.call("softmax", pack(npy(X)))), expected)
    assert server.call("softmax", pack(b'{"x": [1, 1]}')).json() == {"out": [0.5, 0.5]}


@pytest.mark.parametrize(
    "body",
    [gzip.compress(npz(x=X)), zstd(npz(x=X)), parquet({"x": X[0]})],
    ids=["gzip", "zstd", "parquet"],
)
def test_a_file_that_was_cut(server, body):
    assert_problem(server.call("softmax", body[:-5]), 400, "damaged_body", "cut short")
