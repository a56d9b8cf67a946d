"""Files as bodies, and replies as files."""

import os
import secrets
from collections.abc import Iterable, Iterator
from http.client import HTTPResponse, IncompleteRead
from pathlib import Path

from gradwire._transport import Body

_BLOCK_BYTES = 1 << 20
_ARROW = "application/vnd.apache.arrow.stream"

# Asked for by `Accept`, under which the server chooses between Arrow's table and bundle.
MEDIA_TYPES = {
    ".npy": "application/x-npy",
    ".npz": "application/x-npz",
    ".safetensors": "application/x-safetensors",
    ".arrow": _ARROW,
    ".arrows": _ARROW,
    ".feather": "application/vnd.apache.arrow.file",
    ".parquet": "application/vnd.apache.parquet",
    ".json": "application/json",
}


def body_of(path: Path) -> Body:
    if not path.is_file():
        # A pipe has no size, and can be read only once.
        return Body.of(path.read_bytes())
    size = path.stat().st_size

    def pieces() -> Iterator[bytes]:
        with path.open("rb") as file:
            left = size
            while left and (block := file.read(min(left, _BLOCK_BYTES))):
                left -= len(block)
                yield block
            if left:
                raise ValueError(f"{path} changed while it was being sent")

    return Body(size, pieces)


def save(response: HTTPResponse, path: Path) -> None:
    """The file appears whole or not at all."""
    if path.exists() and not path.is_file():
        # Such as /dev/null, which a rename would replace.
        path.write_bytes(response.read())
        return
    path = path.resolve()
    partial = path.with_name(f".gradwire-{secrets.token_hex(8)}.part")
    try:
        with partial.open("xb") as file:
            while block := response.read(_BLOCK_BYTES):
                file.write(block)
            if response.length:
                raise IncompleteRead(b"", response.length)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of one file."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def refuse_to_overwrite(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    taken = set(map(identity, inputs)) - {None}
    for output in outputs:
        if identity(output) in taken:
            raise ValueError(f"{output} is an input, and is never overwritten; choose another -o")
