"""gzip or zstd around a whole body."""

import re

import pyarrow as pa
from zlib_ng import gzip_ng, zlib_ng

from app.errors import Code, Problem, in_units
from app.formats.common import damaged, reserve
from app.memory import Memory

_GZIP_MAGIC, _ZSTD_MAGIC = MAGICS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")

# pzstd begins with a skippable frame.
_ZSTD_START = re.compile(re.escape(_ZSTD_MAGIC) + rb"|[\x50-\x5f]\x2a\x4d\x18")
_STEP = 1 << 20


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
                if len(content) + len(part) > max_unpacked:
                    detail = (
                        f"the {codec} body unpacks to over the limit of {in_units(max_unpacked)}"
                    )
                    raise Problem(Code.UNPACKED_TOO_LARGE, detail)
                reserve(memory, len(part))
                content += part
    except (OSError, EOFError, zlib_ng.error, pa.ArrowException) as error:  # type: ignore[misc]
        raise damaged(f"the {codec} body is cut short or damaged: {str(error)[:200]}") from None
    return memoryview(content)
