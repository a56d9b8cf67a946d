"""NumPy's file for one array. An npz file holds one for each tensor."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from app.errors import Code, Problem, excerpt
from app.formats.common import Piece, bytes_of, check_shape, damaged
from app.memory import ALIGNMENT, Memory
from app.tensors import Array, DType, Shape, TensorSpec, dtype_named, name_of

MAGIC = b"\x93NUMPY"
# NumPy's own reader stops at 10,000.
LONGEST_HEADER = 1 << 14
# The bytes that tell the length of the header.
SHORTEST = 12

# A Python dict in form, but Python's parser is slow for a batch's thousands of headers.
_FIELDS = re.compile(
    r"""\s*+\{ (?: \s*+ ['"] (?:
        descr ['"] \s*+:\s*+ ['"] (?P<descr> [^'"]*+ ) ['"]
        | fortran_order ['"] \s*+:\s*+ (?P<fortran> True|False )
        | shape ['"] \s*+:\s*+
            \( (?P<shape> (?: \s*+ \d{1,19} L? \s*+ (?:,|(?=\))) ){0,64} ) \s*+ \)
    ) \s*+,? ){3} \s*+\}\s*+""",
    re.VERBOSE | re.ASCII,
)
_STRUCTURED = re.compile(r"""descr['"]\s*:\s*[\[(]""")
_KNOWN_DTYPE = re.compile(
    r"[<>|=]?(\?|b1|[iu][1248]|f[248]|[SU][1-9][0-9]{0,6}|M8\[([YMWDhms]|[mun]s)\])"
)
_OTHER_KINDS = {
    "c": "complex",
    "M": "a time in an unusual unit",
    "m": "a duration",
    "f": "an extended float",
}


class Header(NamedTuple):
    # In native byte order.
    spec: TensorSpec
    swapped: bool
    fortran: bool
    # In bytes, from the magic to the data.
    length: int


def header_length(start: memoryview | bytes) -> int:
    """As the first bytes claim it."""
    prefix = _prefix_length(start)
    return prefix + int.from_bytes(start[8:prefix], "little")


def _prefix_length(start: memoryview | bytes) -> int:
    return 10 if start[6] == 1 else 12


def read_header(name: str, start: memoryview | bytes, file_size: int) -> Header:
    """`start` is the beginning of a file of `file_size` bytes."""
    if file_size >= len(MAGIC) and start[: len(MAGIC)] != MAGIC:
        raise damaged(f"{name} does not begin as an npy file does", name)
    if len(start) < SHORTEST:
        raise damaged(f"{name} ends inside its npy header", name)
    if start[6] not in (1, 2, 3):
        raise damaged(f"{name} claims npy version {start[6]}; versions 1 to 3 exist", name)
    length = header_length(start)
    if length > min(len(start), LONGEST_HEADER):
        raise damaged(
            f"{name} claims an npy header of {length} bytes, which it does not have", name
        )

    stored, fortran, shape = _parse(name, bytes(start[_prefix_length(start) : length]))
    spec = TensorSpec(stored if stored.isnative else stored.newbyteorder("="), shape)
    if length + spec.nbytes != file_size:
        raise damaged(
            f"the header of {name} says {name_of(spec.dtype)} {spec.shape}, which is {spec.nbytes} "
            f"bytes, but {file_size - length} follow it",
            name,
        )
    return Header(spec, not stored.isnative, fortran and len(shape) > 1, length)


@lru_cache(maxsize=256)
def _fields(text: bytes) -> tuple[str, bool, Shape] | None:
    found = _FIELDS.fullmatch(text.decode("latin-1"))
    if found is None or None in found.groups():
        return None
    shape = tuple(map(int, re.findall(r"\d+", found["shape"])))
    return found["descr"], found["fortran"] == "True", shape


def _parse(name: str, text: bytes) -> tuple[DType, bool, Shape]:
    fields = _fields(text)
    if fields is None:
        if _STRUCTURED.search(text.decode("latin-1")):
            detail = f"{name} is a structured array; save each field as a tensor of its own"
            raise Problem(Code.INVALID_DTYPE, detail, name)
        raise damaged(f"the npy header of {name} has no valid dtype, order and shape", name)
    description, fortran, shape = fields
    dtype = _dtype(name, description)
    check_shape(name, shape, dtype)
    return dtype, fortran, shape


def _dtype(name: str, description: str) -> DType:
    if description in ("<V2", "|V2", "V2"):
        return dtype_named("bfloat16")
    if description.lstrip("<>|=").startswith("O"):
        raise Problem(
            Code.UNSUPPORTED_FORMAT,
            f"{name} holds pickled Python objects, which are never loaded; give it a plain dtype "
            "before saving, as with array.astype(float) or array.astype(str)",
            name,
        )
    # NumPy's parser sees nothing else: some texts, such as M8[s/0], crash the process in it.
    if not _KNOWN_DTYPE.fullmatch(description):
        found = _OTHER_KINDS.get(description.lstrip("<>|=")[:1], "of an unknown dtype")
        detail = f"{name} is {found} ({excerpt(description)}), which no op takes"
        raise Problem(Code.INVALID_DTYPE, detail, name)
    return np.dtype(description)


def as_tensor(name: str, header: Header, data: memoryview, memory: Memory) -> Array:
    """The data in C order and native bytes: a view if it is so already."""
    dtype, shape, _ = header.spec
    stored = np.ndarray(
        shape,
        dtype.newbyteorder("S") if header.swapped else dtype,
        data,
        order="F" if header.fortran else "C",
    )
    if header.swapped or header.fortran or not stored.flags.aligned:
        tensor = memory.empty(shape, dtype, name)
        tensor[...] = stored
    else:
        tensor = stored
    if dtype.kind == "U" and tensor.size:
        points = tensor.reshape(-1).view(np.uint32)
        if points.max() > 0x10FFFF or (points >> 11 == 0xD800 >> 11).any():
            raise damaged(f"{name} holds text that is not valid Unicode", name)
    if dtype.kind == "M" and (missing := np.isnat(tensor)).any():
        detail = f"{name} has a NaT at position {missing.argmax()}; fill or drop it"
        raise Problem(Code.INVALID_VALUE, detail, name)
    return tensor


@lru_cache(maxsize=256)
def _header_for(description: str, shape: Shape) -> bytes:
    text = f"{{'descr': '{description}', 'fortran_order': False, 'shape': {shape}, }}"
    length = len(text) + 1 + -(len(text) + 11) % ALIGNMENT
    padded = text.ljust(length - 1).encode() + b"\n"
    return MAGIC + b"\x01\x00" + length.to_bytes(2, "little") + padded


def write(array: Array) -> list[Piece]:
    return [_header_for(array.dtype.str, array.shape), bytes_of(array)]
