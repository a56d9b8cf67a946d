"""Writing an Arrow stream around tensors, which stay where they are."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from app.errors import Code, Problem
from app.formats.arrow.columns import BFLOAT16, DAYS
from app.formats.common import Piece, bytes_of
from app.tensors import FLOAT32, Array, DType, Shape, name_of, span_of

_INT32_END = 1 << 31
_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)
_TEXTS_AT_ONCE = 1 << 14


class _Sink:
    closed = False

    def __init__(self) -> None:
        self.pieces: list[Piece] = []

    def write(self, data: Any) -> None:
        self.pieces.append(memoryview(data).cast("B") if len(data) else b"")


def _texts(array: Array) -> Any:
    """A few at a time, since the event loop needs the GIL meanwhile."""
    blocks, lengths = [], [np.zeros(1, np.int64)]
    for start in range(0, array.size, _TEXTS_AT_ONCE):
        items = array[start : start + _TEXTS_AT_ONCE].tolist()
        texts = [text if isinstance(text, bytes) else text.encode() for text in items]
        blocks.append(b"".join(texts))
        lengths.append(np.array([*map(len, texts)]))
    buffers = [None, pa.py_buffer(np.concatenate(lengths).cumsum()), pa.py_buffer(b"".join(blocks))]
    return pa.Array.from_buffers(_kind(array.dtype), array.size, buffers)


@lru_cache(maxsize=64)
def _kind(dtype: DType) -> Any:
    if dtype.kind in "SU":
        return pa.large_string() if dtype.kind == "U" else pa.large_binary()
    if dtype.kind == "M":
        return pa.date32() if dtype == DAYS else pa.timestamp(np.datetime_data(_stored(dtype))[0])
    return BFLOAT16 if name_of(dtype) == "bfloat16" else pa.from_numpy_dtype(dtype)


def _stored(times: DType) -> DType:
    """Arrow has days, but no other unit longer than a second."""
    return times if times == DAYS else np.promote_types(times, "M8[s]")


def _times(array: Array) -> Array:
    stored = array.astype(np.int32 if array.dtype == DAYS else _stored(array.dtype))
    if (stored.astype(array.dtype) != array).any():
        detail = "a time in the reply is too far off for Arrow; use format=npz"
        raise Problem(Code.INVALID_PARAMETER, detail, "format")
    return stored


def _flat(array: Array) -> Any:
    """By `from_buffers`, since `pyarrow.array` would import pandas."""
    if array.dtype.kind in "SU":
        return _texts(array.ravel())
    data = np.packbits(array, bitorder="little") if array.dtype.kind == "b" else array
    data = _times(array) if array.dtype.kind == "M" else data
    return pa.Array.from_buffers(
        _kind(array.dtype), array.size, [None, pa.py_buffer(bytes_of(data))]
    )


def _table_column(name: str, array: Array) -> Any:
    values, row = _flat(array), array.shape[1:]
    if not row:
        return values
    if span_of(row) >= _INT32_END:
        detail = f"a row of {name} is too long for an Arrow table; use format=arrow-bundle"
        raise Problem(Code.INVALID_PARAMETER, detail, "format")
    rows = pa.list_(values.type, math.prod(row))
    storage = pa.Array.from_buffers(rows, len(array), [None], children=[values])
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, row), storage)


def _list_layout(dtype: DType, size: int) -> tuple[Any, list[Any]]:
    """The type and the buffers of one list of this many values."""
    new_kind, width = (pa.large_list, np.int64) if size >= _INT32_END else (pa.list_, np.int32)
    return new_kind(_kind(dtype)), [None, pa.py_buffer(np.array([0, size], width))]


@lru_cache(maxsize=1024)
def _bundle_layout(dtype: DType, shape: Shape) -> tuple[Any, Any, list[Any], Any]:
    """All of a column but its values, which the items of a batch mostly share."""
    sizes = np.array(shape, np.int32 if max(shape, default=0) < _INT32_END else np.int64)
    sizes_kind, sizes_buffers = _list_layout(sizes.dtype, len(sizes))
    sizes_list = pa.Array.from_buffers(sizes_kind, 1, sizes_buffers, children=[_flat(sizes)])
    data_kind, data_buffers = _list_layout(dtype, math.prod(shape))
    kind = pa.struct([("data", data_kind), ("shape", sizes_kind)])
    return kind, data_kind, data_buffers, sizes_list


def _bundle_column(array: Array) -> Any:
    kind, data_kind, data_buffers, sizes = _bundle_layout(array.dtype, array.shape)
    data = pa.Array.from_buffers(data_kind, 1, data_buffers, children=[_flat(array)])
    return pa.Array.from_buffers(kind, 1, [None], children=[data, sizes])


def write(tensors: Mapping[str, Array], bundled: bool) -> list[Piece]:
    columns = [
        _bundle_column(a) if bundled else _table_column(name, a) for name, a in tensors.items()
    ]
    return _pieces(pa.ipc.new_stream, pa.RecordBatch.from_arrays(columns, names=list(tensors)))


def table_for_a_file(tensors: Mapping[str, Array]) -> Any:
    """Numbers alone make one row. bfloat16 is widened, as pandas would show it as bytes."""
    columns = [
        _table_column(name, np.atleast_1d(a.astype(FLOAT32) if _kind(a.dtype) == BFLOAT16 else a))
        for name, a in tensors.items()
    ]
    return pa.RecordBatch.from_arrays(columns, names=list(tensors))


def write_file(tensors: Mapping[str, Array]) -> list[Piece]:
    """Feather 2, which is a stream with a footer."""
    return _pieces(pa.ipc.new_file, table_for_a_file(tensors))


def _pieces(new_writer: Any, batch: Any) -> list[Piece]:
    sink = _Sink()
    with new_writer(pa.PythonFile(sink, mode="w"), batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch)
    return sink.pieces
