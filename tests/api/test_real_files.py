"""Files from the real libraries get the same answer as a clean npz, in a reply that they open."""

import gzip
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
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


@pytest.mark.parametrize("kind", [pa.date32(), pa.date64(), pa.timestamp("us", "Asia/Tokyo")])
def test_a_group_by_on_times(server, kind):
    days = np.array(["2024-03-01", "1969-12-31", "2024-03-01"], "M8[D]")
    table = pa.table(
        {"x": [1.0, 2, 4], "segment_ids": pa.array(days).cast(pa.timestamp("s")).cast(kind)}
    )
    body = written(lambda file: pyarrow.feather.write_feather(table, file))
    reply = pa.ipc.open_stream(server.call("segment_reduce", body, compact=True).content).read_all()
    assert reply["out"].to_pylist() == [2, 5]
    np.testing.assert_array_equal(reply["out_ids"].to_numpy(), days[1:])
    text = server.call("segment_reduce", body, compact=True, format="json").json()["out_ids"]
    assert [each[:10] for each in text] == ["1969-12-31", "2024-03-01"]


def test_times_in_units_that_arrow_lacks_and_a_missing_time(server):
    body = {"x": np.ones(2), "segment_ids": np.array(["2024-03", "2024-02"], "M8[M]")}
    reply = server.call("segment_reduce", body, compact=True, format="arrow")
    found = pa.ipc.open_stream(reply.content).read_all()["out_ids"].to_numpy()
    np.testing.assert_array_equal(found, body["segment_ids"][::-1])
    body["segment_ids"][1] = "NaT"
    assert_problem(server.call("segment_softmax", body), 422, "invalid_value", "NaT at position 1")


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
