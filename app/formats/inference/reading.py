"""From a request to tensors: in place in the front process if it can be, else in a worker."""

import math
from typing import NamedTuple

import numpy as np

from app.errors import Code, Problem
from app.formats import compression, json
from app.formats.common import Layout, Selection, check_unpacked
from app.formats.inference.datatypes import split_strings, string_tensor
from app.formats.inference.header import Entry, Envelope, read_header
from app.memory import Memory, aligned
from app.settings import Limits
from app.tensors import Array, TensorSpec

_SMALL_HEADER = 1 << 14
# Enough for any header of that size.
_SMALL_HEADER_MEMORY = 1 << 21
# Between two steps of a move, other threads get their turn.
_STEP = 1 << 18


class Glance(NamedTuple):
    """None stands for what only `unpack` can tell."""

    envelope: Envelope | None = None
    layout: Layout | None = None


def glance(body: memoryview, header_length: int | None, selection: Selection) -> Glance:
    """If it gives a layout it has rearranged the body, which cannot then be read again."""
    length = len(body) if header_length is None else header_length
    compressed = compression.codec_of(body) or compression.is_deflated(body)
    if compressed or _SMALL_HEADER < length <= len(body):
        return Glance()
    envelope, inputs = read_header(body, length, selection, Memory(_SMALL_HEADER_MEMORY))
    plain = {
        name: (TensorSpec(dtype, shape), place.start)
        for name, (dtype, shape, place, _) in inputs.items()
        if dtype is not None and place is not None
    }
    return Glance(envelope, _aligned(body, plain) if len(plain) == len(inputs) else None)


def _aligned(body: memoryview, layout: Layout) -> Layout:
    """Moves the tensors toward the start, over the JSON, each to a cache-line border.

    The JSON spends more bytes on a tensor than its padding can take, so none overtakes the next.
    """
    moved, target = {}, 0
    for name, (spec, source) in layout.items():
        for done in range(0, spec.nbytes, _STEP):
            end = min(done + _STEP, spec.nbytes)
            body[target + done : target + end] = body[source + done : source + end]
        moved[name] = (spec, target)
        target += aligned(spec.nbytes)
    return moved


def unpack(
    body: memoryview,
    header_length: int | None,
    selection: Selection,
    limits: Limits,
    memory: Memory,
) -> tuple[Envelope, dict[str, Array]]:
    """The tensors may be views that are not aligned. `header_length` counts unpacked bytes."""
    if compression.is_deflated(body):
        body = compression.inflated(body, limits.max_body_bytes, memory)
    elif compression.codec_of(body):
        body = compression.decompressed(body, limits.max_body_bytes, memory)
    length = len(body) if header_length is None else header_length
    envelope, inputs = read_header(body, length, selection, memory)
    tensors, string_bytes = {}, 0
    for name, entry in inputs.items():
        if entry.dtype is None:
            strings = _strings(name, entry, body, memory)
            tensors[name] = string_tensor(name, strings, entry.shape, limits.max_body_bytes, memory)
            string_bytes += tensors[name].nbytes
            check_unpacked(string_bytes, limits.max_body_bytes)
        elif entry.place is None:
            tensors[name] = json.tensor_of(name, entry.data, entry.dtype, entry.shape, memory)
        else:
            tensors[name] = np.ndarray(entry.shape, entry.dtype, body[entry.place])
    return envelope, tensors


def _strings(name: str, entry: Entry, body: memoryview, memory: Memory) -> list[bytes]:
    if entry.place is not None:
        return split_strings(name, body[entry.place], math.prod(entry.shape), memory)
    _, items = json.items_of(name, entry.data, entry.shape)
    try:
        return list(map(str.encode, items))
    except (TypeError, UnicodeEncodeError):
        detail = f"{name} is BYTES, so its data must be strings of valid Unicode"
        raise Problem(Code.INVALID_VALUE, detail, name) from None
