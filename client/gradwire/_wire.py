"""Tensors as bytes: safetensors, or npz where there are strings or times."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from http.client import HTTPResponse, IncompleteRead
from typing import IO, Any, cast

import numpy as np

from gradwire._arrays import BFLOAT16, Array, as_array
from gradwire._connection import Piece
from gradwire._errors import InvalidRequest, ServerError
from gradwire._transport import Body, Request, Transport

_BLOCK_BYTES = 1 << 22
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def encoded(arrays: Mapping[str, Array]) -> Body:
    if any(array.dtype.kind in "SUM" for array in arrays.values()):
        return _npz(arrays)
    return _safetensors(arrays)


def outlined(arrays: Mapping[str, Array]) -> Body:
    """For a dry run: the same dtypes and shapes, in few bytes."""
    zeros = {name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for name, a in arrays.items()}
    body = encoded(zeros)
    if body.size < 1 << 16:
        return body
    gzip = zlib.compressobj(1, wbits=31)
    return Body.of(*map(gzip.compress, body.pieces()), gzip.flush())


def fetch_tensors(transport: Transport, request: Request) -> dict[str, Array]:
    def in_format(name: str) -> dict[str, Array]:
        return transport.send(replace(request, query={**request.query, "format": name}), _read)

    try:
        return in_format("safetensors")
    except InvalidRequest as refusal:
        # A result holds strings or times. The server says so before it computes or keeps anything.
        if refusal.field != "format":
            raise
    return in_format("npz")


def _little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype == BFLOAT16 else dtype.newbyteorder("<")


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _row_major(array: Array) -> Iterator[Piece]:
    """One view if the array lies as the wire needs it, and else a converted block at a time."""
    dtype = _little_endian(array.dtype)
    if array.nbytes <= _BLOCK_BYTES or (array.flags.c_contiguous and array.dtype == dtype):
        yield _bytes_of(np.ascontiguousarray(array, dtype))
    elif len(array) == 1:
        yield from _row_major(array[0, ...])
    else:
        rows = max(_BLOCK_BYTES * len(array) // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield from _row_major(array[start : start + rows])


def _safetensors(arrays: Mapping[str, Array]) -> Body:
    # The widest first: each is then aligned, and the server computes from it where it lies.
    ordered = sorted(arrays.items(), key=lambda pair: -pair[1].itemsize)
    entries: dict[str, Any] = dict.fromkeys(arrays)
    size = 0
    for name, array in ordered:
        entries[name] = {
            "dtype": _CODES[_little_endian(array.dtype)],
            "shape": array.shape,
            "data_offsets": (size, size + array.nbytes),
        }
        size += array.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)

    def pieces() -> Iterator[Piece]:
        yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
        for _, array in ordered:
            yield from _row_major(array)

    return Body(_LENGTH_BYTES + len(header) + size, pieces)


class _Collector:
    """A file that holds on to what is written to it, without copying."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []

    def write(self, piece: Piece) -> int:
        self.pieces.append(piece)
        return len(piece)

    def flush(self) -> None:
        """`zipfile` calls it."""


def _npz(arrays: Mapping[str, Array]) -> Body:
    collector = _Collector()
    with zipfile.ZipFile(cast(IO[bytes], collector), "w") as archive:
        for name, array in arrays.items():
            dtype = _little_endian(array.dtype).str
            header = {"descr": dtype, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for piece in _row_major(array):
                    member.write(piece)
    return Body.of(*collector.pieces)


def _read(response: HTTPResponse) -> dict[str, Array]:
    media_type = response.getheader("Content-Type")
    if response.status == 204:
        return {}
    if media_type == "application/x-safetensors":
        return _read_safetensors(response)
    if media_type == "application/x-npz":
        with np.load(io.BytesIO(response.read())) as members:
            return {name: as_array(name, array) for name, array in members.items()}
    detail = f"the reply is {media_type}, and not the tensors that were asked for; check the URL"
    raise ServerError(detail, "invalid_reply", response.status)


def _read_safetensors(response: HTTPResponse) -> dict[str, Array]:
    def filled(view: memoryview) -> memoryview:
        rest = view
        while rest:
            if not (count := response.readinto(rest)):
                raise IncompleteRead(b"", len(rest))
            rest = rest[count:]
        return view

    length = int.from_bytes(filled(memoryview(bytearray(_LENGTH_BYTES))), "little")
    entries = json.loads(bytes(filled(memoryview(bytearray(length)))))
    # A buffer for each, so that holding one result does not hold the others.
    arrays = {name: np.empty(e["shape"], _DTYPES[e["dtype"]]) for name, e in entries.items()}
    for name in sorted(entries, key=lambda name: entries[name]["data_offsets"]):
        filled(_bytes_of(arrays[name]))
    return arrays
