"""gzip, zstd or deflate around a whole body."""

import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pyarrow as pa
from zlib_ng import gzip_ng, zlib_ng

from app.errors import Code, Problem, in_units, shortage
from app.formats.common import Piece, damaged, reserve
from app.memory import Memory

_GZIP_MAGIC, _ZSTD_MAGIC = MAGICS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")

# pzstd begins with a skippable frame.
_ZSTD_START = re.compile(re.escape(_ZSTD_MAGIC) + rb"|[\x50-\x5f]\x2a\x4d\x18")
START = re.compile(re.escape(_GZIP_MAGIC) + b"|" + _ZSTD_START.pattern)
_STEP = 1 << 20

# What a reply can be packed in, and zlib's number for each.
Encoding = Literal["gzip", "deflate"]
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
# Numbers hardly pack better at a slower one.
_LEVEL = 2


def codec_of(body: memoryview) -> str | None:
    start = bytes(body[:4])
    return "gzip" if start.startswith(_GZIP_MAGIC) else "zstd" if _ZSTD_START.match(start) else None


def decompressed(body: memoryview, max_unpacked: int, memory: Memory) -> memoryview:
    """Counted as it comes, since a declared size may be absent, false, or of one frame only."""
    codec, source = codec_of(body), pa.BufferReader(pa.py_buffer(body))
    content = bytearray()
    try:
        with (
            gzip_ng.GzipNGFile(fileobj=source, mode="rb")  # type: ignore[no-untyped-call]
            if codec == "gzip"
            else pa.CompressedInputStream(source, codec)
        ) as stream:
            while part := stream.read(_STEP):
                _extend(content, part, max_unpacked, memory, str(codec))
    except (OSError, EOFError, zlib_ng.error, pa.ArrowException) as error:  # type: ignore[misc]
        if shortage(error):
            raise
        raise damaged(f"the {codec} body is cut short or damaged: {str(error)[:200]}") from None
    return memoryview(content)


def _extend(content: bytearray, part: bytes, max_unpacked: int, memory: Memory, codec: str) -> None:
    if len(content) + len(part) > max_unpacked:
        detail = f"the {codec} body unpacks to over the limit of {in_units(max_unpacked)}"
        raise Problem(Code.UNPACKED_TOO_LARGE, detail)
    reserve(memory, len(part))
    content += part


def is_deflated(body: memoryview) -> bool:
    """zlib's mark is too weak for `codec_of`, but no JSON begins with it."""
    return len(body) > 1 and body[0] & 0x8F == 8 and int.from_bytes(body[:2], "big") % 31 == 0


def inflated(body: memoryview, max_unpacked: int, memory: Memory) -> memoryview:
    inflater, content, read = zlib_ng.decompressobj(), bytearray(), 0
    while not inflater.eof:
        source: Piece = inflater.unconsumed_tail
        if not source:
            source, read = body[read : read + _STEP], read + _STEP
        try:
            part = inflater.decompress(source, _STEP)
        except zlib_ng.error as error:  # type: ignore[misc]
            raise damaged(f"the deflate body is damaged: {str(error)[:200]}") from None
        if not (part or source):
            raise damaged("the deflate body is cut short")
        _extend(content, part, max_unpacked, memory, "deflate")
    if inflater.unused_data or read < len(body):
        raise damaged("the deflate body has bytes after its end")
    return memoryview(content)


def compressed(pieces: Iterable[Piece], encoding: Encoding, memory: Memory) -> list[Piece]:
    deflater = zlib_ng.compressobj(_LEVEL, wbits=_WINDOW_BITS[encoding])
    packed: list[Piece] = []
    for piece in pieces:
        for start in range(0, len(piece), _STEP):
            packed.append(deflater.compress(piece[start : start + _STEP]))
            memory.charge((len(packed[-1]),), np.dtype(np.uint8), "the compressed reply")
    return [*packed, deflater.flush()]
