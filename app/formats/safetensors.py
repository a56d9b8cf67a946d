"""safetensors: a length, a JSON header, and the tensors' bytes back to back."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from app.errors import Code, Problem, excerpt, in_units
from app.formats.common import Piece, Selection, bytes_of, check_shape, damaged
from app.memory import ALIGNMENT
from app.tensors import Array, TensorSpec, dtype_named, name_of

# The format has no magic, but a header is short and is an object.
START = re.compile(rb"(?s).{4}\0{4}\{")
# The safetensors package's own limit.
LONGEST_HEADER = 100_000_000

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype_named(name) for name, code in _CODES.items()}


class _Entry(NamedTuple):
    # Counted from the end of the header.
    begin: int
    end: int
    label: str
    dtype: str
    shape: list[int]


def header_length(body: memoryview) -> int:
    length = int.from_bytes(body[:_LENGTH_BYTES], "little")
    if _LENGTH_BYTES + length > len(body):
        raise damaged(
            f"the safetensors file is cut short: it claims a header of {length} bytes, "
            f"but {len(body) - _LENGTH_BYTES} follow"
        )
    if length > LONGEST_HEADER:
        detail = f"the safetensors header is over the limit of {in_units(LONGEST_HEADER)}"
        raise Problem(Code.UNPACKED_TOO_LARGE, detail)
    return length


def locate(body: memoryview, selection: Selection) -> dict[str, tuple[TensorSpec, int]]:
    """Each tensor's spec, and its offset in the body."""
    start = _LENGTH_BYTES + header_length(body)
    try:
        # Objects come as tuples of pairs, so that a repeated name shows.
        header = json.loads(str(body[_LENGTH_BYTES:start], "utf-8"), object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise damaged(f"the safetensors header is not valid JSON: {error}") from None
    entries = [_entry(label, fields) for label, fields in header if label != _METADATA]
    places = selection.choose([entry.label for entry in entries])
    specs = {name: _spec(name, entries[place]) for name, place in places.items()}
    _check_back_to_back(entries, len(body) - start)
    return {name: (specs[name], start + entries[place].begin) for name, place in places.items()}


def _entry(label: str, pairs: Any) -> _Entry:
    fields = dict(pairs) if type(pairs) is tuple else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if type(dtype) is str and type(shape) is list and type(offsets) is list and len(offsets) == 2:
        sizes, (begin, end) = shape + offsets, offsets
        are_sizes = {*map(type, sizes)} == {int} and min(sizes) >= 0 and max(sizes) < 1 << 63
        if are_sizes and begin <= end:
            return _Entry(begin, end, label, dtype, shape)
    detail = (
        f"the safetensors header has no valid dtype, shape and data_offsets for {excerpt(label)}"
    )
    raise damaged(detail, label[:80])


def _spec(name: str, entry: _Entry) -> TensorSpec:
    if entry.dtype not in _DTYPES:
        detail = (
            f"{name} has the safetensors dtype {excerpt(entry.dtype)}, which no op takes; "
            f"convert it to one of {', '.join(_DTYPES)}"
        )
        raise Problem(Code.INVALID_DTYPE, detail, name)
    spec = TensorSpec(_DTYPES[entry.dtype], tuple(entry.shape))
    check_shape(name, spec.shape, spec.dtype)
    if spec.nbytes != entry.end - entry.begin:
        raise damaged(
            f"the header says that {name} is {entry.dtype} {spec.shape}, which is {spec.nbytes} "
            f"bytes, but its data_offsets span {entry.end - entry.begin}",
            name,
        )
    return spec


def _check_back_to_back(entries: list[_Entry], size: int) -> None:
    position, previous = 0, ""
    for begin, end, label, _, _ in sorted(entries):
        if begin < position:
            raise damaged(f"the tensors {excerpt(previous)} and {excerpt(label)} overlap")
        if begin > position:
            raise damaged(f"{begin - position} bytes before {excerpt(label)} belong to no tensor")
        position, previous = end, label
    if position != size:
        fault = "is cut short" if size < position else "has bytes after its last tensor"
        raise damaged(
            f"the safetensors file {fault}: its header describes {position} bytes of data, "
            f"but {size} follow it"
        )


def check_fit(results: Mapping[str, TensorSpec]) -> None:
    for name, spec in results.items():
        if name == _METADATA or name_of(spec.dtype) not in _CODES:
            reason = "reserves that name" if name == _METADATA else "has no strings or times"
            detail = f"safetensors cannot hold {name}, as it {reason}: use format=npz"
            raise Problem(Code.INVALID_PARAMETER, detail, "format")


def write(tensors: Mapping[str, Array]) -> list[Piece]:
    entries: dict[str, Any] = dict.fromkeys(tensors)
    pieces: list[Piece] = []
    position = 0
    # Gaps are forbidden, so only the widest first keeps every tensor aligned.
    for name, array in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):
        entries[name] = {
            "dtype": _CODES[name_of(array.dtype)],
            "shape": array.shape,
            "data_offsets": (position, position + array.nbytes),
        }
        pieces.append(bytes_of(array))
        position += array.nbytes
    header = orjson.dumps(entries)
    header += b" " * (-(_LENGTH_BYTES + len(header)) % ALIGNMENT)
    return [len(header).to_bytes(_LENGTH_BYTES, "little") + header, *pieces]
