"""Keeps a worker's freed memory for its next call, where the C library is glibc.

By default each large array is mapped anew, and its page faults cost more than the kernel that
fills it.
"""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KEPT_BYTES = 1 << 30
_GAP_BYTES = 1 << 19

_fences: list[bytes] = []


def keep_freed_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def leave_a_gap() -> None:
    """For small objects. One that settles in a freed array makes it too short for the next."""
    gap = bytes(_GAP_BYTES)
    # Or the gap would join the end of the heap, where the next array goes.
    _fences.append(bytes(len(gap)))


def return_freed_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
