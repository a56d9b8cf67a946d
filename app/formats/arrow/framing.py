"""Walks the messages of an Arrow IPC stream or file, without unpacking any.

PyArrow sets no limit on decompression, and takes a stream that was cut between two batches for a
whole one. So both are checked here first, from the metadata's flatbuffers.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from app.errors import Code, Problem
from app.formats.common import damaged

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
MOST_BATCHES = 1 << 20

# Field numbers and union tags in Arrow's Message.fbs and File.fbs.
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_DICTIONARY_DATA = 1
_LENGTH, _BUFFERS, _COMPRESSION = 0, 2, 3
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_MESSAGE_VERSION, _MESSAGE_METADATA, _V5 = 0, 4, 4


class Extent(NamedTuple):
    rows: int
    unpacked_bytes: int


def _number(data: memoryview, code: str, position: int) -> int:
    if position < 0:
        raise struct.error("negative offset")
    value: int = struct.unpack_from(code, data, position)[0]
    return value


class _Table(NamedTuple):
    """A flatbuffer table. Reading outside the buffer raises `struct.error`."""

    data: memoryview
    position: int

    @classmethod
    def root(cls, data: memoryview) -> "_Table":
        return cls(data, _number(data, "<I", 0))

    def _field(self, number: int) -> int | None:
        vtable = self.position - _number(self.data, "<i", self.position)
        if 4 + 2 * number >= _number(self.data, "<H", vtable):
            return None
        offset = _number(self.data, "<H", vtable + 4 + 2 * number)
        return self.position + offset if offset else None

    def scalar(self, number: int, code: str) -> int:
        at = self._field(number)
        return 0 if at is None else _number(self.data, code, at)

    def table(self, number: int) -> "_Table | None":
        at = self._field(number)
        return None if at is None else _Table(self.data, at + _number(self.data, "<I", at))

    def structs(self, number: int, code: str) -> Iterator[tuple[int, ...]]:
        vector = self.table(number)
        if vector is None:
            return iter(())
        size = _number(self.data, "<I", vector.position) * struct.calcsize(code)
        return struct.iter_unpack(code, self.data[vector.position + 4 :][:size])


def is_file(body: memoryview) -> bool:
    return body[: len(FILE_MAGIC)] == FILE_MAGIC


def measure(body: memoryview, most_messages: int | None = None) -> Extent | None:
    """None if there are more messages than the caller has time for."""
    rows = unpacked = 0
    try:
        for count, (message, data) in enumerate(_file(body) if is_file(body) else _stream(body)):
            if count == most_messages:
                return None
            if count > MOST_BATCHES:
                detail = f"the Arrow body has more than {MOST_BATCHES} batches; write larger ones"
                raise Problem(Code.UNPACKED_TOO_LARGE, detail)
            kind, batch = message.scalar(_HEADER_TYPE, "<B"), message.table(_HEADER)
            if batch is None or kind not in (_RECORD_BATCH, _DICTIONARY_BATCH):
                continue
            if kind == _RECORD_BATCH:
                rows += _number_of_rows(batch)
            elif (batch := batch.table(_DICTIONARY_DATA)) is None:
                raise struct.error("a dictionary with no data")
            unpacked += _unpacked_size(message, batch, data)
    except struct.error:
        raise damaged("the Arrow body is cut short or damaged: its framing is unreadable") from None
    return Extent(rows, unpacked)


def _number_of_rows(batch: _Table) -> int:
    rows = batch.scalar(_LENGTH, "<q")
    if rows < 0:
        raise struct.error("a negative length")
    return rows


def _unpacked_size(message: _Table, batch: _Table, data: memoryview) -> int:
    if batch.table(_COMPRESSION) is None:
        # Before version 5 this is where compression was declared.
        if message.scalar(_MESSAGE_VERSION, "<h") < _V5 and message.table(_MESSAGE_METADATA):
            detail = "the Arrow body has the layout of Arrow 0.17; save it with a newer version"
            raise Problem(Code.UNSUPPORTED_FORMAT, detail)
        return len(data)
    # A compressed buffer begins with its unpacked size, or with -1 if it was left as it is.
    buffers = batch.structs(_BUFFERS, "<qq")
    return sum(max(_number(data, "<q", offset), size) for offset, size in buffers if size > 0)


def _message(body: memoryview, position: int) -> tuple[_Table, memoryview, int] | None:
    """A message's metadata and data, and where the next begins. None at the end marker."""
    if _number(body, "<i", position) == -1:
        position += 4
    length = _number(body, "<i", position)
    if length == 0:
        return None
    start = position + 4 + length
    message = _Table.root(body[position + 4 : start])
    end = start + message.scalar(_BODY_LENGTH, "<q")
    if length < 0 or not start <= end <= len(body):
        raise struct.error("a message passes the end")
    return message, body[start:end], end


def _stream(body: memoryview) -> Iterator[tuple[_Table, memoryview]]:
    position = 0
    while position < len(body):
        found = _message(body, position)
        if found is None:
            if len(body) > position + 8:
                raise damaged("more bytes follow the end of the Arrow stream; send one stream")
            return
        message, data, position = found
        yield message, data
    raise damaged("the Arrow stream has no end marker: it was cut short, or its writer not closed")


def _file(body: memoryview) -> Iterator[tuple[_Table, memoryview]]:
    """By the footer, as a reader goes: it may list a message twice, or one that is hidden."""
    if body[-len(FILE_MAGIC) :] != FILE_MAGIC:
        raise struct.error("no closing magic")
    end = len(body) - len(FILE_MAGIC) - 4
    length = _number(body, "<i", end)
    if not 0 < length <= end:
        raise struct.error("no footer")
    footer = _Table.root(body[end - length : end])
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset, metadata_length, _ in footer.structs(field, "<qi4xq"):
            found = _message(body, offset)
            if found is None or found[2] - len(found[1]) != offset + metadata_length:
                raise struct.error("a block that is no message")
            yield found[:2]
