"""What all readers and writers share."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from app.errors import Code, Problem, excerpt, in_units
from app.memory import Memory
from app.tensors import MAX_RANK, Array, DType, Shape, TensorSpec, span_of, stem_of

# A reply is a list of these. Tensors stay where they are, as views.
Piece = bytes | memoryview
# Each tensor's spec, and its offset in a buffer.
Layout = Mapping[str, tuple[TensorSpec, int]]

_MOST_LISTED = 20


def damaged(detail: str, field: str | None = None) -> Problem:
    return Problem(Code.DAMAGED_BODY, detail, field)


def listed(names: Collection[str]) -> str:
    """For a message: a batch may have thousands."""
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return (", ".join(islice(names, _MOST_LISTED)) or "nothing") + rest


def bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


def check_unpacked(nbytes: int, limit: int) -> None:
    if nbytes > limit:
        detail = f"the body unpacks to {in_units(nbytes)}, but the limit is {in_units(limit)}"
        raise Problem(Code.UNPACKED_TOO_LARGE, detail)


def reserve(memory: Memory, nbytes: int) -> None:
    """Count unpacked bytes that a library holds, for the rest of the call."""
    memory.require(nbytes, what="the unpacked body")
    memory.charge((nbytes,), np.dtype(np.uint8))


def check_shape(name: str, shape: Shape, dtype: DType) -> None:
    """Refuse a claimed shape that NumPy could not make, even for an empty tensor."""
    if len(shape) > MAX_RANK:
        detail = f"{name} has {len(shape)} dimensions, but the limit is {MAX_RANK}"
        raise Problem(Code.INVALID_SHAPE, detail, name)
    if min(shape, default=0) < 0 or span_of(shape) * max(dtype.itemsize, 8) >= 1 << 63:
        raise damaged(f"{name} claims the impossible shape {excerpt(shape)}", name)


def ends_in_a_zero_byte(name: str) -> Problem:
    """Two ids that differ only in that would become one."""
    detail = f"{name} has a string that ends in a zero byte, which would be lost as padding"
    return Problem(Code.INVALID_VALUE, detail, name)


def item_of(name: str) -> tuple[str, str]:
    """`3/x` is the tensor `x` of a batch's item `3`. A name with no such prefix has the item ""."""
    item, slash, rest = name.partition("/")
    return (item, rest) if slash and item.isascii() and item.isdecimal() else ("", name)


def in_item(item: str, name: str) -> str:
    return f"{item}/{name}" if item else name


class Selection(NamedTuple):
    """Which tensors a call takes from a body."""

    # The names that unnamed tensors get, in order.
    positional: tuple[str, ...]
    # None admits any name, and no batch.
    known: tuple[str, ...] | None
    # Where a format has no dtypes, these are integers.
    integral: frozenset[str] = frozenset()
    # If given, tensor -> member, and all other members are ignored.
    columns: Mapping[str, str] | None = None
    # The input that comes as `x.0`, `x.1` and so on. `known` lists its first names.
    numbered: str | None = None

    def takes(self, name: str) -> bool:
        if self.known is None or (own := item_of(name)[1]) in self.known:
            return True
        return self.numbered is not None and f"{stem_of(own)}.0" in self.known

    def is_integral(self, name: str) -> bool:
        own = item_of(name)[1]
        stem = own.partition(".")[0]
        return (stem if stem == self.numbered else own) in self.integral

    def choose(self, members: Sequence[str]) -> dict[str, int]:
        """For each tensor, named with its item's prefix, its place among the body's members."""
        counts = Counter(members)
        places = {member: place for place, member in enumerate(members)}
        chosen: dict[str, int] = {}
        # A program may have thousands of inputs.
        known = set(self.known or ()) if len(members) > _MOST_LISTED else ()
        for name, member in self._pairs(members):
            if self.known is not None and name not in known and not self.takes(name):
                raise Problem(
                    Code.UNKNOWN_TENSOR,
                    f"this call takes no tensor {excerpt(name)}; it takes {listed(self.known)} "
                    "(columns=input:name,... picks and renames)",
                    name[:80],
                )
            if name in chosen or counts[member] > 1:
                raise Problem(Code.DUPLICATE_TENSOR, f"the body holds {name} twice", name)
            chosen[name] = places[member]
        return chosen

    def _pairs(self, members: Sequence[str]) -> list[tuple[str, str]]:
        split = [(*item_of(member), member) for member in members]
        if self.columns is None:
            by_place = {f"arr_{place}": name for place, name in enumerate(self.positional)}
            if self.numbered and not self.positional:
                by_place = {f"arr_{n}": f"{self.numbered}.{n}" for n in range(len(members))}
            return [(in_item(item, by_place.get(own, own)), whole) for item, own, whole in split]
        pairs = []
        for name, column in self.columns.items():
            if column not in members and f"{name}:{column}" in members:
                # The colon is a part of the column's name.
                name = column = f"{name}:{column}"
            found = [(in_item(item, name), whole) for item, own, whole in split if own == column]
            if not found and column not in members:
                held = listed([*map(excerpt, members)])
                detail = f"columns asks for {excerpt(column)}, but the body holds {held}"
                raise Problem(Code.MISSING_TENSOR, detail, name)
            pairs += found or [(name, column)]
        return pairs
