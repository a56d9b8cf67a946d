"""Tables, columns and sparse matrices as they are, and parts of handles."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import gradwire
from gradwire._arrays import BFLOAT16, as_array
from tests.support.server import assert_problem

ORDERS = {"user": ["b", "a", "b"], "price: net": [1.0, 2.0, 4.0], "note": [None, "x", None]}
TABLES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ROWS, BIG = np.int64([[1, 2], [3, 4]]), np.int64([2**62 + 1, 1])
DENSE = np.float32([[0, 2, 0, 0], [0, 0, 0, 0], [3, 0, 4, 0]])
TIMES = np.array(["2024-01-01T12:00", "2024-06-01"], "M8[ms]")
TURNED = pa.ExtensionArray.from_storage(
    pa.fixed_shape_tensor(pa.float32(), (3, 4), permutation=[1, 0]),
    pa.FixedSizeListArray.from_arrays(GRID.ravel(), 12),
)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series(BIG, dtype="Int64"), BIG),
        (pd.Series(BIG, dtype="int64[pyarrow]"), BIG),
        (pd.Series(BIG, dtype=object), BIG),
        (pd.Series(BIG, dtype="category"), BIG),
        (pd.Series([1, None], dtype="Float32"), np.float32([1, np.nan])),
        (pd.Series([1, None], dtype="float32[pyarrow]"), np.float32([1, np.nan])),
        (pd.Series([True, False], dtype="boolean"), np.array([True, False])),
        (pd.Series(["a", "bc"], dtype="category"), np.array(["a", "bc"])),
        (pd.Index(["a", "bc"]), np.array(["a", "bc"])),
        (pd.Series(TIMES).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), TIMES),
        (pl.Series(TIMES).dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"), TIMES),
        (pa.array(TIMES, pa.timestamp("ms", "Asia/Tokyo")), TIMES),
        (pd.Series(ROWS.tolist()), ROWS),
        (pd.Series(list(GRID)), GRID),
        (pd.Series(GRID.tolist()), GRID.astype(float)),
        (pd.DataFrame(ROWS), ROWS),
        (pd.DataFrame(ROWS).astype({0: "Int64"}), ROWS),
        (pl.Series(BIG), BIG),
        (pl.Series(["a", "bc"], dtype=pl.Categorical), np.array(["a", "bc"])),
        (pl.Series(ROWS.tolist()), ROWS),
        (pl.Series([[], []], dtype=pl.List(pl.Int64)), ROWS[:, :0]),
        (pl.Series(GRID), GRID),
        (pl.DataFrame(ROWS, orient="row"), ROWS),
        (pa.chunked_array([BIG[:1], BIG[1:]]), BIG),
        (pa.array(["a", "bc"]).dictionary_encode(), np.array(["a", "bc"])),
        (pa.array([[9], *ROWS.tolist()])[1:], ROWS),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID)[1:], GRID[1:]),
        (TURNED, GRID.transpose(0, 2, 1)),
        (pa.array([b"\0\0", b"\x80\x3f"], pa.binary(2))[1:], np.ones(1, BFLOAT16)),
        (pa.table({"a": ROWS[:, 0], "b": ROWS[:, 1]}), ROWS),
    ],
)
def test_a_column_becomes_its_tensor(column, expected):
    np.testing.assert_array_equal(as_array("x", column), expected, strict=True)


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pd.Series([1, None], dtype="Int64"), "null in row 1"),
        (pd.Series(["a", None]), "null in row 1"),
        (pd.Series([1, None], dtype="category"), "null in row 1"),
        (pl.Series([1, None]), "null in row 1"),
        (pl.Series([[1, 2], [3, None]]), "null in row 1"),
        (pa.array([1.5, None]), "null in row 1"),
        (pa.array([[1, 2], None]), "null in row 1"),
        *((make([[1, 2], [3]]), "1 values in row 1") for make in (pd.Series, pl.Series, pa.array)),
        *((make({"a": [1], "b": ["x"]}), "'a' and 'b'") for make in TABLES),
        (pl.DataFrame({"a": [1, None]}), "column 'a' of x has a null"),
        (scipy.sparse.csr_array(DENSE), "gradwire.coo"),
    ],
)
def test_what_is_no_tensor_is_refused(column, words):
    with pytest.raises(gradwire.InvalidRequest, match=words):
        as_array("x", column)


@pytest.mark.parametrize("make", TABLES)
def test_a_table_gives_a_call_its_tensors(client, make):
    table, picked = make(ORDERS), {"x": "price: net", "segment_ids": "user"}
    results = client.call("segment_reduce", table, columns=picked, compact=True)
    assert (results["out_ids"].tolist(), results["out"].tolist()) == (["a", "b"], [2, 5])
    assert client.segment_reduce(table["price: net"], table["user"], compact=True).tolist() == [
        2,
        5,
    ]
    both = client.batch("negative", [table, table], columns="x:price: net")
    assert [item["out"].tolist() for item in both] == [[-1, -2, -4]] * 2
    assert client.submit("negative", table, columns={"x": "price: net"}).result()["out"][2] == -4
    with pytest.raises(gradwire.InvalidRequest, match="asks for 'cost', but the table has"):
        client.call("relu", table, columns={"x": "cost"})


@pytest.mark.parametrize("make", TABLES)
def test_a_table_is_stored_by_its_columns(client, make):
    stored = client.put_all(make({"user": ["b", "a"], "age": [30, 40]}), "people.")
    assert stored["user"][1:].tolist() == ["a"] and stored["age"].numpy().tolist() == [30, 40]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        scipy.sparse.csr_array,
        scipy.sparse.csc_matrix,
        scipy.sparse.dok_array,
        lambda dense: torch.tensor(dense).to_sparse_csr(),
        lambda dense: torch.tensor(dense / 2).to_sparse() + torch.tensor(dense / 2).to_sparse(),
    ],
)
def test_a_sparse_matrix_stands_for_three_inputs(client, make):
    matrix, x = make(DENSE), GRID[0].T
    resident = client.put_all(matrix, "a.")
    for product in (
        client.sparse_matmul(matrix, x),
        client.sparse_matmul(matrix, x=x),
        client.sparse_matmul(resident, x),
        client.sparse_matmul(**gradwire.coo(matrix), x=x),
        client.trace(lambda x: gradwire.ops.sparse_matmul(matrix, x))(x),
    ):
        np.testing.assert_array_equal(product, DENSE @ x, strict=True)
    for weights in (client.call("sparse_softmax", matrix)["out"], client.sparse_softmax(matrix)):
        np.testing.assert_allclose(sorted(weights), [1 / (1 + np.e), np.e / (1 + np.e), 1], 1e-6)
    assert set(client.sampled_matmul(matrix, np.ones((3, 2)), np.ones((2, 4)))) == {2}
    with pytest.raises(TypeError, match="stands for indices, values, shape"):
        client.sparse_matmul(matrix, x, x=x)


@pytest.mark.parametrize(
    "key",
    [np.s_[:1], np.s_[::-1], np.s_[5:], -1, np.s_[1, 1:, ::2], np.s_[..., None, 0], [1, 1, 0]],
    ids=str,
)
def test_a_part_of_a_handle(client, key):
    np.testing.assert_array_equal(client.put("grid", GRID)[key], GRID[key], strict=True)


def test_only_that_part_travels(client, monkeypatch):
    grid = client.put("grid", GRID)
    monkeypatch.delattr(gradwire.Tensor, "numpy")
    assert grid[:1].shape == (1, 3, 4) and grid[0, 0, 1] == 1
    assert client.trace(lambda x: x + grid[1, 2])(np.float32([1])).tolist() == [21, 22, 23, 24]
    with pytest.raises(gradwire.InvalidRequest):
        grid[2]


@pytest.mark.parametrize(
    ("name", "read"), [("feather", pd.read_feather), ("parquet", pd.read_parquet)]
)
def test_a_reply_that_pandas_opens(server, name, read):
    def opened(op, body, **params):
        reply = server.call(op, body, format=name, **params)
        assert reply.status_code == 200, reply.text
        return read(io.BytesIO(reply.content)), reply.content

    body = {"x": np.float32([1, 2, 4]), "segment_ids": np.array(ORDERS["user"])}
    table, _ = opened("segment_reduce", body, compact=True, outputs="out,out_ids")
    assert table.to_dict("list") == {"out": [2, 5], "out_ids": ["a", "b"]}
    table, file = opened("relu", {"x": GRID})
    assert np.stack(table["out"]).tolist() == GRID.reshape(2, 12).tolist()
    assert server.call("relu", file, columns="x:out", format="json").json() == {
        "out": GRID.tolist()
    }
    assert opened("sum", {"x": GRID})[0]["out"].tolist() == [276]
    assert opened("relu", {"x": np.ones(1, BFLOAT16)})[0]["out"].tolist() == [1]
    assert opened("relu", {"x": np.ones(0)})[0].shape == (0, 1)
    uneven = server.call("gather", {"x": [1.0, 2], "index": [0], "grad_out": 1}, format=name)
    assert_problem(uneven, 422, "invalid_parameter", "one first axis", field="format")


def test_a_column_with_a_colon_in_its_name(server):
    file = pd.DataFrame({"amount:": [1], "Unnamed: 0": [2], "a:b": [3]}).to_parquet()
    for number, column in enumerate(("amount:", "Unnamed: 0", "a:b"), 1):
        assert server.send("PUT", "/v1/tensors/c", file, columns=column).is_success
        assert server.fetch("c") == number
        assert server.call("negative", file, columns=f"x:{column}", format="json").json() == {
            "out": [-number]
        }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("x,y\n1,2\n3,4\n", "utf-8"),
        ("x;y\r\n1;2\r\n3;4\r\n", "utf-8-sig"),
        ("x\ty\n1\t2\n3\t4\n", "utf-16"),
        ("x\n1\n3\n", "utf-8"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 1\n2 2 3\n", "utf-8"),
        ("%%MatrixMarket matrix array real general\n2 1\n1\n3\n", "utf-8"),
    ],
)
def test_the_line_that_a_text_file_is_refused_with_converts_it(
    server, tmp_path, monkeypatch, text, encoding
):
    import scipy.io

    monkeypatch.chdir(tmp_path)
    kind, suffix = ("Matrix Market", "mtx") if text[0] == "%" else ("CSV", "csv")
    (original := tmp_path / f"in.{suffix}").write_bytes(text.encode(encoding))
    refused = server.call("sum", original.read_bytes())
    assert_problem(refused, 415, "unsupported_format", kind)
    line = refused.json()["detail"].partition("convert it with ")[2]
    exec(line, {"pandas": pd, "scipy": scipy, "numpy": np})
    (file,) = set(tmp_path.iterdir()) - {original}
    column = {".parquet": "x", ".npz": "values", ".npy": "arr_0"}[file.suffix]
    assert server.call("sum", file.read_bytes(), columns=f"x:{column}", format="json").json() == {
        "out": 4
    }
