"""The memory that one call may use: every large array is counted before it is made."""

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from app.errors import Code, Problem, in_units
from app.tensors import Array, DType, Shape, span_of

ALIGNMENT = 64
_TINY = 256
_WORTH_SHARING = 1 << 20
_BYTE = np.dtype(np.uint8)
_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def aligned(offset: int) -> int:
    """The first cache-line border at or after it."""
    return offset + -offset % ALIGNMENT


def host_address(array: Array) -> int:
    """`array.ctypes.data`, several times as fast: in NumPy's ABI it follows the object's header."""
    return _word_at(id(array) + _HEADER_BYTES).value


class Ledger(NamedTuple):
    """What the calls in all workers use, in memory that they share. Each writes its own slot."""

    used: Array
    slot: int
    limit: int

    def grow(self, own: int) -> None:
        # Written first, so that of two calls that grow at once at least one sees the other.
        self.used[self.slot] = own
        others = int(self.used.sum()) - own
        if others and others + own > self.limit:
            # This call ends now, and must not take another with it.
            self.used[self.slot] = 0
            detail = f"the calls that are running use {in_units(others)} of the workers' "
            detail += f"{in_units(self.limit)}, and this one needs {in_units(own)}"
            raise Problem(Code.MEMORY_FULL, f"{detail}; try again shortly")


class Memory:
    def __init__(self, limit: int, ledger: Ledger | None = None) -> None:
        self.limit = limit
        self.used = 0
        self._ledger = ledger
        # It raises once the call is cancelled. Long work that has only this object calls it too.
        self.stop_if_cancelled: Callable[[], None] = lambda: None
        # By the id of a weak reference to each living array: that reference, and the array's size.
        self._living: dict[int, tuple[object, int]] = {}

    def require(self, nbytes: int, field: str | None = None, what: str = "working memory") -> None:
        """Refuse the call unless this much more fits, for the tensor `field` or else for `what`."""
        self.stop_if_cancelled()
        if self.used + nbytes > self.limit:
            raise Problem(
                Code.RESULT_TOO_LARGE,
                f"{field or what} would bring this call to "
                f"{in_units(self.used + nbytes)}, but a call may use {in_units(self.limit)}",
                field,
            )
        if self._ledger is not None and nbytes >= _WORTH_SHARING:
            self._ledger.grow(self.used + nbytes)

    def charge(self, shape: Shape, dtype: DType, field: str | None = None) -> int:
        """Count an array that the caller places itself, and return its size in bytes."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes >= _WORTH_SHARING or self.used + nbytes > self.limit:
            self.require(nbytes, field)
        if (nbytes or span_of(shape) * dtype.itemsize) >= 1 << 63:
            raise Problem(Code.RESULT_TOO_LARGE, f"no array can have the shape {shape}", field)
        self.used += nbytes
        return nbytes

    def empty(self, shape: Shape, dtype: DType, field: str | None = None) -> Array:
        """An uninitialised array on a cache-line border, counted for as long as it lives."""
        nbytes = math.prod(shape) * dtype.itemsize
        if 0 < nbytes < _TINY:
            return np.empty(shape, dtype)
        self.charge(shape, dtype, field)
        block = np.empty(nbytes + ALIGNMENT, _BYTE)
        reference = weakref.ref(block, self._freed)
        self._living[id(reference)] = reference, nbytes
        return np.ndarray(shape, dtype, block, -host_address(block) % ALIGNMENT)

    def _freed(self, reference: object) -> None:
        self.used -= self._living.pop(id(reference))[1]

    def refund(self, nbytes: int) -> None:
        self.used -= nbytes
