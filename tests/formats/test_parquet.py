import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from app.formats.parquet import framing, reading
from app.formats.reply import Format
from app.tensors import BOOL, NUMBERS, dtype_named
from tests.formats.files import ANY_NAMES, assert_same, parquet, refused, unpack, written

X = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
IDS = np.array([f"user é{n % 3}" for n in range(10)])


@pytest.mark.parametrize(
    "options",
    [
        *({"compression": codec} for codec in ("none", "snappy", "gzip", "brotli", "lz4", "zstd")),
        {"row_group_size": 3},
        {"data_page_version": "2.0", "write_page_checksum": True, "write_page_index": True},
        {"data_page_size": 1, "write_batch_size": 2, "dictionary_pagesize_limit": 1},
        {"use_dictionary": False, "use_compliant_nested_type": False},
    ],
    ids=str,
)
def test_from_pyarrow(options):
    table = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(X),
        "lists": pa.array(X.tolist(), pa.list_(pa.large_list(pa.float32()))),
        "lists.fixed": pa.array(X.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
        "ids": IDS,
    }
    unpacked = unpack(parquet(table, **options))
    assert unpacked.format is Format.ARROW
    assert_same(unpacked.tensors, {"tensor": X, "lists": X, "lists.fixed": X, "ids": IDS})


@pytest.mark.parametrize("rows", [0, 3])
def test_every_dtype(rows):
    tensors = {name: np.arange(rows).astype(dtype_named(name)) for name in (*NUMBERS, BOOL)}
    halves = pa.array([value.tobytes() for value in tensors["bfloat16"].view("u2")], pa.binary(2))
    assert_same(unpack(parquet(tensors | {"bfloat16": halves})).tensors, tensors)


def test_from_pandas():
    x = np.where(np.arange(10) == 4, np.nan, 1.5)
    columns = {"x": x, "rows": list(X[:, 0]), "ids": IDS, "kinds": pd.Categorical(IDS)}
    frame = pd.DataFrame(columns, index=np.arange(10) ** 2)
    found = unpack(written(frame.to_parquet, row_group_size=4)).tensors
    assert_same(found, {"x": x, "rows": X[:, 0], "ids": IDS, "kinds": IDS})


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(sorted(set(IDS.tolist())))])
def test_from_polars(kind):
    frame = pl.DataFrame({"x": X, "rows": X[:, 0].tolist(), "ids": pl.Series(IDS, dtype=kind)})
    found = unpack(written(frame.write_parquet, row_group_size=4)).tensors
    assert_same(found, {"x": X, "rows": X[:, 0].astype(float), "ids": IDS})


def test_a_bundle():
    unpacked = unpack(parquet({"x": [{"data": X.ravel(), "shape": X.shape}]}))
    assert unpacked.format is Format.ARROW_BUNDLE
    assert_same(unpacked.tensors, {"x": X})


def test_columns_that_are_not_taken_are_not_unpacked():
    rows = 10**6
    wide = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), ["x" * 1000])
    table = {"when": np.zeros(rows, "M8[ms]"), "wide": wide, "flag": np.ones(rows, bool)}
    selection = ANY_NAMES._replace(columns={"a": "flag", "b": "flag"})
    found = unpack(parquet(table), selection, memory=14 * rows).tensors
    assert_same(found, {"a": table["flag"], "b": table["flag"]})


@pytest.mark.parametrize(
    ("column", "code", "words"),
    [
        ([1.0, 2, 3, None], "invalid_value", "column x has a null in row 3"),
        ([[1.0], [2.0], [3, 4]], "invalid_shape", "list of 2 values in row 2"),
        (np.zeros(1, "m8[ms]"), "invalid_dtype", "duration"),
        ([{"a": 1}], "invalid_dtype", "struct"),
    ],
)
def test_refusals(column, code, words):
    refused(parquet({"x": column}, row_group_size=2), code, words)


def test_a_file_cut_anywhere():
    body = parquet({"x": [1.0]})
    for length in range(1, len(body)):
        refused(body[:length], "damaged_body")


def test_a_flipped_bit_fails_a_page_checksum():
    x = X.ravel()
    body = bytearray(parquet({"x": x}, compression="none", write_page_checksum=True))
    body[body.index(x.tobytes()) + 9] ^= 1
    refused(body, "damaged_body", "CRC")


@pytest.fixture
def never_decoded(monkeypatch):
    monkeypatch.setattr(reading, "_column", lambda *_: pytest.fail("a column was decoded"))


def test_runs_that_would_swell(never_decoded):
    zeros = np.zeros(7 * 10**6)
    for column in (zeros, pa.ListArray.from_arrays([0, len(zeros)], zeros)):
        body = parquet({"x": column})
        assert len(body) < 10**5
        refused(body, "unpacked_too_large")
    refused(parquet({"x": zeros[: 10**6]}), "result_too_large", memory=10**7)


def test_a_page_that_claims_more_than_the_footer(never_decoded):
    body = parquet({"x": np.zeros(1)}, use_dictionary=False, write_statistics=False)
    # The first page's type, and its unpacked size in one byte, which becomes 2**31 - 1.
    assert body[4] == body[6] == 0x15 and body[7] < 0x80
    refused(body[:7] + b"\xfe\xff\xff\xff\x0f" + body[8:], "result_too_large")


def test_too_many_pages(never_decoded, monkeypatch):
    monkeypatch.setattr(framing, "MOST_PAGES", 5)
    refused(parquet({"x": X.ravel()}, row_group_size=10), "unpacked_too_large", "5 pages")


def test_a_dictionary_of_text_that_would_swell():
    ids = pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int8), ["x" * 10**5])
    refused(parquet({"ids": ids}, store_schema=False), "result_too_large", "ids")


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_whose_size_no_header_bounds_matters_only_if_it_is_taken(encoding):
    tensors = {"x": X[:, 0, 0], "index": np.arange(10)}
    encodings = {"x": "BYTE_STREAM_SPLIT", "index": "DELTA_BINARY_PACKED", "ids": encoding}
    body = parquet(tensors | {"ids": IDS}, use_dictionary=False, column_encoding=encodings)
    refused(body, "unsupported_format", "column ids", encoding, "with a dictionary")
    selection = ANY_NAMES._replace(columns={"x": "x", "index": "index"})
    assert_same(unpack(body, selection).tensors, tensors)


@pytest.mark.parametrize("writer", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_what_polars_can_hold_and_a_tensor_cannot_is_named(writer):
    wide = pl.DataFrame({"x": pl.Series([1], dtype=pl.Int128)})
    refused(written(getattr(wide, writer)), "invalid_dtype", "128-bit", "cast it")
    for kind in (pl.String, pl.Categorical):
        ids = pl.DataFrame({"ids": pl.Series(["a", "", "a\0"], dtype=kind)})
        refused(written(getattr(ids, writer)), "invalid_value", "ids", "zero byte")
