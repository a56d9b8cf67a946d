"""NumPy's zip of npy files. Members that are not compressed are used where they lie."""

import io
import struct
import zipfile
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from app.errors import Code, Problem, excerpt, in_units, shortage
from app.formats import npy
from app.formats.common import Piece, bytes_of, check_unpacked, damaged
from app.memory import ALIGNMENT, Memory
from app.tensors import Array

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
LARGEST_DIRECTORY = 1 << 22
PICKLE_ADVICE = (
    "pickles are never loaded; save the tensors with numpy.savez('in.npz', x=tensor.numpy())"
)

_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_END = struct.Struct("<4s4H2LH")
_END_64 = struct.Struct("<4sQ2H2L4Q")
_LOCATOR_64 = struct.Struct("<4sLQL")
# Some readers take the 32-bit fields as signed.
_ZIP64_FROM = 1 << 31
_SEE_ZIP64 = 0xFFFFFFFF
_ENCRYPTED = 1
_FIRST_DAY = 0x21
_PADDING_FIELD = 0xD935
_MOST_SHORT_COUNT = 0xFFFF
_STEP = 1 << 18
_USUAL_HEADER = 128
# Enough of a deflated member, packed and unpacked, for any usual npy header.
_PEEK_PACKED, _PEEK = 1024, 256


class Member(NamedTuple):
    """A tensor's place in the body: its data, or its whole npy file if that is deflated."""

    header: npy.Header
    offset: int
    size: int
    # Only for a deflated member, which is checked as it is unpacked.
    crc: int | None = None


class _File(io.RawIOBase):
    """The body for `zipfile`, with no copy. Its largest read is the directory."""

    def __init__(self, body: memoryview) -> None:
        self._body, self._position = body, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._position, len(self._body))[whence]
        if target < 0:
            raise OSError("seek before the start")
        self._position = target
        return target

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = self._body[self._position :][: None if size < 0 else size]
        if len(part) > LARGEST_DIRECTORY:
            detail = f"the zip's list of members is over the limit of {in_units(LARGEST_DIRECTORY)}"
            raise Problem(Code.UNPACKED_TOO_LARGE, detail)
        self._position += len(part)
        return bytes(part)


class _Headers:
    """A batch's members mostly repeat a few npy headers. Shared, they are also quick to pickle."""

    def __init__(self) -> None:
        self._seen: dict[tuple[bytes, int], npy.Header] = {}

    def read(self, name: str, start: Piece, file_size: int) -> npy.Header:
        key = (bytes(start[:_USUAL_HEADER]), file_size)
        header = self._seen.get(key)
        if header is None:
            header = npy.read_header(name, start, file_size)
            if header.length == _USUAL_HEADER:
                self._seen[key] = header
        return header


def directory(body: memoryview) -> tuple[list[str], list[zipfile.ZipInfo]]:
    """The members' names as NumPy shows them, and their entries."""
    try:
        listing = zipfile.ZipFile(_File(body)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error) as error:
        if shortage(error):
            raise
        raise damaged(
            "the npz file is cut short or damaged: its list of members is unreadable"
        ) from None
    # Folders, and what macOS adds to a zip.
    entries = [
        entry
        for entry in listing
        if not entry.filename.endswith("/") and not entry.filename.startswith("__MACOSX/")
    ]
    _refuse_other_zips([entry.filename for entry in entries])
    return [entry.filename.removesuffix(".npy") for entry in entries], entries


def find_members(
    body: memoryview, chosen: Mapping[str, zipfile.ZipInfo], max_unpacked: int
) -> dict[str, Member]:
    """Plain members are verified, and moved in place to a cache-line border. So call this once."""
    # `columns` may take one member for two tensors.
    distinct = {entry: name for name, entry in chosen.items()}
    check_unpacked(sum(entry.file_size for entry in distinct), max_unpacked)

    starts = {entry: _data_start(name, body, entry) for entry, name in distinct.items()}
    for entry, following in pairwise(sorted(starts, key=starts.__getitem__)):
        if starts[entry] + entry.compress_size > following.header_offset:
            raise damaged(f"the members {distinct[entry]} and {distinct[following]} overlap")
    headers = _Headers()
    members = {
        entry: _member(name, body, entry, starts[entry], headers)
        for entry, name in distinct.items()
    }
    return {name: members[entry] for name, entry in chosen.items()}


def _refuse_other_zips(names: list[str]) -> None:
    if any(name.endswith("data.pkl") for name in names):
        raise Problem(
            Code.UNSUPPORTED_FORMAT, f"the body is a torch.save file, and {PICKLE_ADVICE}"
        )
    if names and not any(name.endswith(".npy") for name in names):
        detail = (
            f"the body is a zip of {excerpt(names[0])} and the like, but an npz holds .npy files"
        )
        raise Problem(Code.UNSUPPORTED_FORMAT, detail)


def _data_start(name: str, body: memoryview, entry: zipfile.ZipInfo) -> int:
    if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (
        zipfile.ZIP_STORED,
        zipfile.ZIP_DEFLATED,
    ):
        detail = f"{name} is encrypted or oddly compressed; use numpy.savez or savez_compressed"
        raise Problem(Code.UNSUPPORTED_FORMAT, detail, name)
    if 0 <= entry.header_offset <= len(body) - _LOCAL.size:
        magic, *_, name_length, extra_length = _LOCAL.unpack_from(body, entry.header_offset)
        start: int = entry.header_offset + _LOCAL.size + name_length + extra_length
        if magic == MAGICS[0] and start + entry.compress_size <= len(body):
            return start
    raise damaged(f"{name} is not where the zip's list of members says it is", name)


def _member(
    name: str, body: memoryview, entry: zipfile.ZipInfo, start: int, headers: _Headers
) -> Member:
    packed = body[start : start + entry.compress_size]
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        header = headers.read(name, _inflated_header(name, packed), entry.file_size)
        return Member(header, start, len(packed), entry.CRC)

    header = headers.read(name, packed, len(packed))
    crc = zlib_ng.crc32(packed[: header.length])
    data, size = start + header.length, len(packed) - header.length
    # The headers before the data are longer than this, and have been read.
    shift = data % ALIGNMENT
    for step in range(data, data + size, _STEP):
        part = body[step : min(step + _STEP, data + size)]
        crc = zlib_ng.crc32(part, crc)
        if shift:
            body[step - shift : step - shift + len(part)] = part
    if crc != entry.CRC:
        raise _checksum_failed(name)
    return Member(header, data - shift, size)


def _inflated_header(name: str, packed: memoryview) -> bytes:
    start = _inflate_step(name, zlib_ng.decompressobj(-15), packed[:_PEEK_PACKED], _PEEK)
    if len(start) >= 12 and npy.header_length(start) <= len(start):
        return start
    return _inflate_step(name, zlib_ng.decompressobj(-15), packed[:_STEP], npy.LONGEST_HEADER)


def _checksum_failed(name: str) -> Problem:
    return damaged(f"{name} fails its CRC-32 checksum: the file was damaged on its way", name)


def _inflate_step(name: str, inflater: "zlib_ng._Decompress", packed: Piece, most: int) -> bytes:
    try:
        return inflater.decompress(packed, most)
    except zlib_ng.error as error:  # type: ignore[misc]
        raise damaged(f"the compressed data of {name} is damaged ({error})", name) from None


def load(name: str, member: Member, body: memoryview, memory: Memory) -> Array:
    memory.stop_if_cancelled()
    data = body[member.offset : member.offset + member.size]
    if member.crc is not None:
        data = _inflated(name, member, data, memory)
    return npy.as_tensor(name, member.header, data, memory)


def _inflated(name: str, member: Member, packed: memoryview, memory: Memory) -> memoryview:
    header = member.header
    lead = -header.length % ALIGNMENT
    block = memory.empty((lead + header.length + header.spec.nbytes,), np.dtype(np.uint8), name)
    file = bytes_of(block)[lead:]
    inflater, read, written, crc = zlib_ng.decompressobj(-15), 0, 0, 0
    while not inflater.eof:
        memory.stop_if_cancelled()
        source: Piece = inflater.unconsumed_tail
        if not source:
            source, read = packed[read : read + _STEP], read + _STEP
        part = _inflate_step(name, inflater, source, 4 * _STEP)
        if written + len(part) > len(file):
            raise damaged(f"{name} unpacks to more than the {len(file)} bytes that it claims", name)
        if not part and not source:
            break
        file[written : written + len(part)] = part
        written, crc = written + len(part), zlib_ng.crc32(part, crc)
    if written < len(file):
        raise damaged(f"{name} unpacks to {written} bytes, but claims {len(file)}", name)
    if crc != member.crc:
        raise _checksum_failed(name)
    return file[header.length :]


def write(tensors: Mapping[str, Array]) -> list[Piece]:
    """Not by `zipfile`, whose checksum takes longer than most ops."""
    pieces: list[Piece] = []
    listing, offset = bytearray(), 0
    for name, array in tensors.items():
        header, data = npy.write(array)
        filename, size = f"{name}.npy".encode(), len(header) + len(data)
        large = max(size, offset) >= _ZIP64_FROM
        short_size, short_offset = (_SEE_ZIP64, _SEE_ZIP64) if large else (size, offset)
        crc = zlib_ng.crc32(data, zlib_ng.crc32(header))
        shared = (
            45 if large else 20,
            0,
            0,
            0,
            _FIRST_DAY,
            crc,
            short_size,
            short_size,
            len(filename),
        )

        extra = struct.pack("<2H2Q", 1, 16, size, size) if large else b""
        padding = -(offset + _LOCAL.size + len(filename) + len(extra) + 6) % ALIGNMENT
        extra += struct.pack("<3H", _PADDING_FIELD, padding + 2, ALIGNMENT) + bytes(padding)
        local = _LOCAL.pack(MAGICS[0], *shared, len(extra)) + filename + extra
        pieces += [local + header, data]

        extra = struct.pack("<2H3Q", 1, 24, size, size, offset) if large else b""
        listing += _CENTRAL.pack(b"PK\x01\x02", 45, *shared, len(extra), 0, 0, 0, 0, short_offset)
        listing += filename + extra
        offset += len(local) + size

    count, end = len(tensors), b""
    if offset >= _ZIP64_FROM or count >= _MOST_SHORT_COUNT:
        end = _END_64.pack(b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, len(listing), offset)
        end += _LOCATOR_64.pack(b"PK\x06\x07", 0, offset + len(listing), 1)
    count = min(count, _MOST_SHORT_COUNT)
    end += _END.pack(MAGICS[1], 0, 0, count, count, len(listing), min(offset, _SEE_ZIP64), 0)
    return [*pieces, bytes(listing + end)]
