"""What all readers and writers share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from app.errors import Code, Problem, excerpt, in_units
from app.tensors import MAX_RANK, Array, DType, Shape, span_of

# A reply is a list of these. Tensors stay where they are, as views.
Piece = bytes | memoryview


def damaged(detail: str, field: str | None = None) -> Problem:
    return Problem(Code.DAMAGED_BODY, detail, field)


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def check_unpacked(nbytes: int, limit: int) -> None:
    if nbytes > limit:
        detail = f"the body unpacks to {in_units(nbytes)}, but the limit is {in_units(limit)}"
        raise Problem(Code.UNPACKED_TOO_LARGE, detail)


def check_shape(name: str, shape: Shape, dtype: DType) -> None:
    """Refuse a claimed shape that NumPy could not make, even for an empty tensor."""
    if len(shape) > MAX_RANK:
        detail = f"{name} has {len(shape)} dimensions, but the limit is {MAX_RANK}"
        raise Problem(Code.INVALID_SHAPE, detail, name)
    if min(shape, default=0) < 0 or span_of(shape) * max(dtype.itemsize, 8) >= 1 << 63:
        raise damaged(f"{name} claims the impossible shape {excerpt(shape)}", name)


class Selection(NamedTuple):
    """Which tensors a call takes from a body."""

    # The names that unnamed tensors get, in order.
    positional: tuple[str, ...]
    known: tuple[str, ...]
    # Where a format has no dtypes, these are integers.
    integral: frozenset[str]
    # If given, tensor -> member, and all other members are ignored.
    columns: Mapping[str, str] | None = None

    def choose(self, members: Sequence[str]) -> dict[str, int]:
        """For each tensor, its place among the body's members."""
        counts = Counter(members)
        chosen: dict[str, int] = {}
        for name, member in self._pairs(members):
            if member not in counts:
                listed = ", ".join(map(excerpt, members[:20])) or "nothing"
                detail = f"columns asks for {excerpt(member)}, but the body holds {listed}"
                raise Problem(Code.MISSING_TENSOR, detail, name)
            if name not in self.known:
                raise Problem(
                    Code.UNKNOWN_TENSOR,
                    f"this op takes no tensor {excerpt(name)}; it takes {', '.join(self.known)} "
                    "(columns=input:name,... picks and renames)",
                    name[:80],
                )
            if name in chosen or counts[member] > 1:
                raise Problem(Code.DUPLICATE_TENSOR, f"the body holds {name} twice", name)
            chosen[name] = members.index(member)
        return chosen

    def _pairs(self, members: Sequence[str]) -> list[tuple[str, str]]:
        if self.columns is not None:
            return list(self.columns.items())
        by_place = {f"arr_{place}": name for place, name in enumerate(self.positional)}
        return [(by_place.get(member, member), member) for member in members]
