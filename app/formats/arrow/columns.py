"""From Arrow columns to tensors."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from app.errors import Code, Problem
from app.formats.common import check_shape, damaged, ends_in_a_zero_byte
from app.memory import Memory
from app.tensors import BOOL, INT64, NUMBERS, Array, DType, Shape, TensorSpec, dtype_named, is_float

BFLOAT16 = pa.binary(2)
# Arrow keeps these in 32 bits.
DAYS = np.dtype("M8[D]")

_TEXT = np.dtype("U1")
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_PLAIN_TYPES = {
    pa.from_numpy_dtype(np.dtype(name)).id: np.dtype(name)
    for name in (BOOL, *NUMBERS)
    if name != "bfloat16"
}
# What a Python string costs beyond its characters.
_BYTES_A_STRING = 80


def _is_list(kind: Any) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType
    ) and not isinstance(kind, pa.MapType)


def _storage(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _dtype_of(name: str, kind: Any) -> DType:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if kind.id in _PLAIN_TYPES:
        return _PLAIN_TYPES[kind.id]
    if kind == BFLOAT16:
        return dtype_named("bfloat16")
    if kind in _TEXT_TYPES:
        return _TEXT
    if pa.types.is_timestamp(kind):
        # One with a time zone holds UTC.
        return np.dtype(f"M8[{kind.unit}]")
    if pa.types.is_date(kind):
        return DAYS if kind == pa.date32() else np.dtype("M8[ms]")
    detail = f"{name} holds Arrow values of type {str(kind)[:80]}, which no op takes"
    raise Problem(Code.INVALID_DTYPE, detail, name)


def is_bundled(kind: Any) -> bool:
    kind = _storage(kind)
    return isinstance(kind, pa.StructType) and sorted(f.name for f in kind) == ["data", "shape"]


def spec_from_schema(name: str, kind: Any, rows: int) -> TensorSpec | None:
    """None if a size lies in the data."""
    if is_bundled(kind):
        return None
    shape: list[int | None] = [rows]
    if isinstance(kind, pa.FixedShapeTensorType):
        shape += [
            kind.shape[axis] for axis in _permutation(name, kind.permutation, len(kind.shape))
        ]
        kind = kind.value_type
    else:
        while _is_list(kind):
            shape.append(getattr(kind, "list_size", None))
            kind = kind.value_type
    dtype, sizes = _dtype_of(name, kind), tuple(size or 0 for size in shape)
    check_shape(name, sizes, dtype)
    return None if None in shape else TensorSpec(dtype, sizes)


def values_in_a_row(name: str, kind: Any) -> int:
    """At least this many, even in a null row. Refuses a type that is no tensor."""
    kind = _storage(kind)
    parts = [field.type for field in kind] if is_bundled(kind) else [kind]
    most = 1
    for part in parts:
        count = 1
        while _is_list(part):
            count, part = count * max(getattr(part, "list_size", 1), 1), part.value_type
        _dtype_of(name, part)
        most = max(most, count)
    return most


def _permutation(name: str, given: Any, rank: int) -> list[int]:
    if not given:
        return list(range(rank))
    if not all(type(axis) is int for axis in given) or sorted(given) != list(range(rank)):
        raise damaged(f"the permutation of {name} does not fit its {rank} axes", name)
    return list(given)


class Column(NamedTuple):
    # The tensor's name, and the column's.
    name: str
    label: str
    chunks: Any
    # pandas writes NaN as null.
    null_is_nan: bool
    memory: Memory

    def of_table(self) -> Array:
        kind, rows = self.chunks.type, len(self.chunks)
        spec_from_schema(self.name, kind, rows)
        level = self._stored()
        shape: Shape = (rows,)
        while _is_list(level.type):
            size = self._common_length(level, shape)
            level, shape = _flatten(level), (*shape, size)
        values = self._values(level, shape)
        if not isinstance(kind, pa.FixedShapeTensorType):
            return values
        order = _permutation(self.name, kind.permutation, len(kind.shape))
        return self._permuted(values.reshape(rows, *kind.shape), [0, *(axis + 1 for axis in order)])

    def of_bundle(self, field: Any) -> Array:
        if len(self.chunks) != 1:
            detail = f"a bundle has one row, but column {self.label} has {len(self.chunks)}"
            raise Problem(Code.INVALID_SHAPE, detail, self.name)
        record = self._stored()
        self._refuse_nulls(record, (1,))
        parts = dict(zip((f.name for f in record.type), record.flatten(), strict=True))
        data, sizes = (self._replace(chunks=parts[part]).of_table() for part in ("data", "shape"))
        if data.ndim != 2 or sizes.ndim != 2 or sizes.dtype.kind not in "iu":
            detail = (
                f"column {self.label} needs a flat list as data and a list of integers as shape"
            )
            raise Problem(Code.INVALID_DTYPE, detail, self.name)
        shape = tuple(sizes[0, :64].tolist())
        check_shape(self.name, shape, data.dtype)
        if math.prod(shape) != data.size:
            detail = f"column {self.label} has the shape {shape}, but holds {data.size} values"
            raise Problem(Code.INVALID_SHAPE, detail, self.name)
        order = _permutation(self.name, _bundle_permutation(field), len(shape))
        return self._permuted(data.reshape(shape), order)

    def _stored(self) -> Any:
        kind = self.chunks.type
        if kind == _storage(kind):
            return self.chunks
        return pa.chunked_array([chunk.storage for chunk in self.chunks.chunks], kind.storage_type)

    def _permuted(self, values: Array, order: list[int]) -> Array:
        if order == sorted(order):
            return values
        tensor = self.memory.empty(values.transpose(order).shape, values.dtype, self.name)
        tensor[...] = values.transpose(order)
        return tensor

    def _row(self, position: int, shape: Shape) -> int:
        return position // max(math.prod(shape[1:]), 1)

    def _refuse_nulls(self, level: Any, shape: Shape) -> None:
        if level.null_count:
            row = self._row(pc.index(level.is_null(), True).as_py(), shape)
            detail = f"column {self.label} has a null in row {row}; fill or drop it"
            raise Problem(Code.INVALID_VALUE, detail, self.name)

    def _common_length(self, level: Any, shape: Shape) -> int:
        self._refuse_nulls(level, shape)
        if isinstance(level.type, pa.FixedSizeListType):
            return int(level.type.list_size)
        if len(level) <= 1:
            return len(level[0]) if len(level) else 0
        lengths = pc.list_value_length(level)
        first = lengths[0]
        odd = pc.index(pc.not_equal(lengths, first), True).as_py()
        if odd >= 0:
            raise Problem(
                Code.INVALID_SHAPE,
                f"column {self.label} has a list of {lengths[odd]} values in row "
                f"{self._row(odd, shape)}, but one of {first} in row 0: all must be equal",
                self.name,
            )
        return int(first.as_py())

    def _values(self, level: Any, shape: Shape) -> Array:
        dtype = _dtype_of(self.name, level.type)
        check_shape(self.name, shape, dtype)
        if not (self.null_is_nan and is_float(dtype)):
            self._refuse_nulls(level, shape)
        if pa.types.is_dictionary(level.type):
            return self._decoded(level, shape)
        if dtype == _TEXT:
            dtype = np.dtype((str, max([1, *map(_longest_text, level.chunks)])))
        elif level.num_chunks == 1 and not level.null_count:
            only = self._chunk(level.chunk(0), dtype)
            if only.flags.aligned:
                return only.reshape(shape)
        tensor = self.memory.empty(shape, dtype, self.name)
        flat, start = tensor.reshape(-1), 0
        for chunk in level.chunks:
            flat[start : start + len(chunk)] = self._chunk(chunk, dtype)
            start += len(chunk)
        return tensor

    def _decoded(self, level: Any, shape: Shape) -> Array:
        """Batches mostly share their dictionary, so each distinct one is converted once."""
        self._refuse_nulls(level, shape)
        starts: dict[object, int] = {}
        dictionaries, codes, entries = [], self.memory.empty((len(level),), INT64, self.name), 0
        rest = codes
        for chunk in filter(len, level.chunks):
            words = chunk.dictionary
            identity = (
                words.offset,
                len(words),
                *(part and part.address for part in words.buffers()),
            )
            if identity not in starts:
                starts[identity], entries = entries, entries + len(words)
                dictionaries.append(words)
            rest[: len(chunk)] = _view(chunk.indices, _dtype_of(self.name, chunk.indices.type))
            rest[: len(chunk)] += starts[identity]
            rest = rest[len(chunk) :]
        values = self._values(pa.chunked_array(dictionaries, level.type.value_type), (entries,))
        tensor = self.memory.empty(shape, values.dtype, self.name)
        np.take(values, codes, out=tensor.reshape(-1), mode="clip")
        return tensor

    def _chunk(self, chunk: Any, dtype: DType) -> Array:
        if len(chunk) == chunk.null_count:
            return np.full(len(chunk), np.nan if len(chunk) else 0).astype(dtype)
        if dtype.kind == "U":
            self.memory.require(len(chunk) * (2 * dtype.itemsize + _BYTES_A_STRING), self.name)
            texts = chunk.to_pylist()
            if any(text and text[-1] == "\0" for text in texts):
                raise ends_in_a_zero_byte(self.name)
            values = np.array(texts, dtype)
        elif dtype.kind == "b":
            self.memory.require(len(chunk), self.name)
            values = _bits(chunk, 1)
        elif dtype == DAYS:
            self.memory.require(len(chunk) * dtype.itemsize, self.name)
            values = _view(chunk, np.dtype(np.int32)).astype(dtype)
        else:
            values = _view(chunk, dtype)
        return (
            np.where(_bits(chunk, 0), values, np.nan).astype(dtype) if chunk.null_count else values
        )


def _flatten(level: Any) -> Any:
    return pa.chunked_array([chunk.flatten() for chunk in level.chunks], level.type.value_type)


def _view(chunk: Any, dtype: DType) -> Array:
    return np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)


def _bits(chunk: Any, buffer: int) -> Array:
    packed = np.frombuffer(chunk.buffers()[buffer], np.uint8)
    bits = np.unpackbits(packed, count=chunk.offset + len(chunk), bitorder="little")
    return bits[chunk.offset :].view(bool)


def _longest_text(texts: Any) -> int:
    if len(texts) == 0:
        return 0
    if texts.type == pa.string_view():
        # A view is four words, and the first is its length in bytes.
        return int(_view(texts, np.dtype("4i4"))[:, 0].max())
    return int(pc.max(pc.utf8_length(texts)).as_py() or 0)


def _bundle_permutation(field: Any) -> Any:
    """PyArrow shows the permutation of a `variable_shape_tensor` only in the type's name."""
    if isinstance(field.type, pa.BaseExtensionType):
        found = re.search(r"permutation=(\[[\d, ]*\])", str(field.type))
    else:
        metadata = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
        found = re.search(r'"permutation"\s*:\s*(\[[\d,\s]*\])', metadata.decode("latin-1"))
    return [int(axis) for axis in re.findall(r"\d{1,9}", found[1])] if found else None
