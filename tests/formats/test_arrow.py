import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from app.formats import arrow as arrow_format
from app.tensors import BOOL, NUMBERS, dtype_named
from tests.support.bodies import arrow, read, refusal

X = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
ROWS = X.reshape(10, 6)


@pytest.mark.parametrize("batch_rows", [None, 3])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize(
    "column",
    [
        pa.FixedShapeTensorArray.from_numpy_ndarray(X),
        pa.array(X.tolist(), pa.list_(pa.large_list(pa.float32()))),
        pa.array(X.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
    ],
    ids=["tensor", "lists", "fixed"],
)
def test_tables(column, new, compression, batch_rows):
    found = read(arrow({"x": column, "index": np.arange(10)}, new, compression, batch_rows))
    np.testing.assert_array_equal(found["x"], X, strict=True)
    assert found["index"].tolist() == list(range(10))


def test_a_tensor_column_with_a_permutation():
    stored = np.arange(48.0).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[2, 0, 1])
    rows = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    found = read(arrow({"x": pa.ExtensionArray.from_storage(kind, rows)}))["x"]
    np.testing.assert_array_equal(found, stored.transpose(0, 3, 1, 2))


def test_from_pandas():
    frame = pd.DataFrame({"x": [1.0, np.nan], "index": pd.Categorical(["b", "a"])}, index=[7, 3])
    file = io.BytesIO()
    frame.to_feather(file)
    found = read(file.getvalue())
    np.testing.assert_array_equal(found["x"], [1, np.nan])
    assert found["index"].tolist() == ["b", "a"]


@pytest.mark.parametrize("writer", ["write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
def test_from_polars(writer, kind):
    names = [f"a rather long name, no. {n}é" for n in range(10)]
    frame, file = pl.DataFrame({"x": X, "index": pl.Series(names, dtype=kind)}), io.BytesIO()
    getattr(frame, writer)(file, compression="zstd")
    found = read(file.getvalue())
    assert found["x"].tolist() == X.tolist() and found["index"].tolist() == names


@pytest.mark.parametrize("bundled", [False, True])
@pytest.mark.parametrize("dtype", [*NUMBERS, BOOL])
def test_what_is_written_is_valid_and_reads_back(dtype, bundled):
    for x in (X, X[:, 0, 0].copy(), X[:0], X[:, :0], *[X[0, 0, 1, ...]] * bundled):
        x = x.astype(dtype_named(dtype))
        body = b"".join(arrow_format.write({"x": x}, bundled))
        pa.ipc.open_stream(body).read_all().validate(full=True)
        np.testing.assert_array_equal(read(body)["x"], x, strict=True)


def test_a_bundle_as_the_variable_shape_tensor_extension():
    kind = pa.struct({"data": pa.list_(pa.float32()), "shape": pa.list_(pa.int32(), 2)})
    extension = {
        "ARROW:extension:name": "arrow.variable_shape_tensor",
        "ARROW:extension:metadata": '{"permutation": [1, 0]}',
    }
    schema = pa.schema([pa.field("x", kind, metadata=extension)])
    table = pa.table({"x": [{"data": ROWS.ravel(), "shape": [10, 6]}]}, schema)
    np.testing.assert_array_equal(read(arrow(table))["x"], ROWS.T)


@pytest.mark.parametrize(
    ("columns", "code", "words"),
    [
        ({"x": [1.0, None]}, "invalid_value", "column x has a null in row 1"),
        ({"x": [[1.0], None]}, "invalid_value", "null in row 1"),
        ({"x": [[1.0, 2], [3, 4], [None, 6]]}, "invalid_value", "null in row 2"),
        ({"x": [[1.0], [2.0], [3, 4]]}, "invalid_shape", "list of 2 values in row 2"),
        ({"x": pa.array([1], pa.duration("s"))}, "invalid_dtype", "duration"),
        ({"x": pa.nulls(3)}, "invalid_dtype", "null"),
        ({"x": [{"data": [1.0], "shape": [2]}]}, "invalid_shape", "holds 1 values"),
        ({"x": [{"data": [1.0], "shape": [1]}] * 2}, "invalid_shape", "one row"),
        ({"x": [{"data": [1.0], "shape": [1]}], "index": [0]}, "invalid_dtype", "plain column"),
    ],
)
def test_refusals(columns, code, words):
    refusal(arrow(columns), code, words)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_body_cut_anywhere_even_between_batches(new):
    body = arrow({"x": ROWS[:, 0].copy()}, new, batch_rows=4)
    for length in range(1, len(body)):
        refusal(body[:length], "damaged_body")


@pytest.mark.parametrize("batch_rows", [None, 20_000])
@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_bomb(new, batch_rows):
    refusal(arrow({"x": np.zeros(10**7)}, new, "zstd", batch_rows), "unpacked_too_large")


def test_a_dictionary_that_would_swell():
    ids = pa.DictionaryArray.from_arrays(np.zeros(10**6, np.int8), ["x" * 10**5])
    refusal(arrow({"index": ids}), "result_too_large")


def test_dictionaries_that_change_between_batches():
    batches = [pa.array(words).dictionary_encode() for words in (["a", "b", "a"], ["b", "ccc"])]
    found = read(arrow({"index": pa.chunked_array(batches)}, batch_rows=2))
    assert found["index"].tolist() == ["a", "b", "a", "b", "ccc"]


def test_a_pandas_index_that_is_named_like_an_input_is_read():
    frame = pd.DataFrame({"x": [1.0, 2, 3], "index": [7, 3, 4]}).set_index("index")
    assert read(arrow(frame))["index"].tolist() == [7, 3, 4]


def test_a_table_of_more_than_2_to_the_31_rows():
    body = b"".join(arrow_format.write({"x": np.zeros((2**40, 0))}, bundled=False))
    assert pa.ipc.open_stream(body).read_all().num_rows == 2**40
