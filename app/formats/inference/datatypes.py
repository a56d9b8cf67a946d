"""The protocol's names for dtypes, and its layout for strings."""

import struct

import numpy as np

from app.formats.common import check_unpacked, damaged, ends_in_a_zero_byte
from app.memory import Memory
from app.tensors import BOOL, INTEGERS, STRING, Array, Shape

BYTES = "BYTES"
DATATYPES = {
    BOOL: "BOOL",
    **{name: name.upper() for name in INTEGERS},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    STRING: BYTES,
}

_LENGTH = struct.Struct("<I")
# What a Python object costs, beside its text.
_BYTES_A_STRING = 100
_WIDEST_DTYPE = (1 << 31) - 1


def split_strings(name: str, data: memoryview, count: int, memory: Memory) -> list[bytes]:
    """Each is its length, and then its bytes."""
    mismatch = damaged(
        f"the {len(data)} bytes of {name} are not the {count} strings that its shape says, "
        "each after a 4-byte length",
        name,
    )
    if count * _LENGTH.size > len(data):
        raise mismatch
    memory.require(len(data) + count * _BYTES_A_STRING, name)
    strings, end = [], 0
    for _ in range(count):
        start = end + _LENGTH.size
        if start > len(data):
            raise mismatch
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(bytes(data[start:end]))
    if end != len(data):
        raise mismatch
    return strings


def string_tensor(
    name: str, strings: list[bytes], shape: Shape, max_unpacked: int, memory: Memory
) -> Array:
    """All are padded to the longest, so a small body can make a huge tensor."""
    if any(string.endswith(b"\0") for string in strings):
        raise ends_in_a_zero_byte(name)
    width = max(map(len, strings), default=1) or 1
    check_unpacked(width, _WIDEST_DTYPE)
    check_unpacked(width * len(strings), max_unpacked)
    tensor = memory.empty(shape, np.dtype((bytes, width)), name)
    tensor.reshape(-1)[:] = strings
    return tensor


def joined_strings(name: str, tensor: Array, memory: Memory) -> bytes:
    memory.require(3 * tensor.nbytes + 2 * tensor.size * _BYTES_A_STRING, name)
    strings = tensor.reshape(-1).tolist()
    encoded = map(str.encode, strings) if tensor.dtype.kind == "U" else strings
    return b"".join(_LENGTH.pack(len(string)) + string for string in encoded)
