"""Mappings of files, and the pages behind them.

Huge pages, on Linux 6.1 or newer, spare a new buffer most of its page faults, and kernels that read
at random many TLB misses. Shared memory gets them only when asked, and only in a mapping that
begins on such a page's border.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path

HUGE_PAGE = 1 << 21

# A start and a length.
Span = tuple[int, int]

_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25
_RESERVING = mmap.MAP_PRIVATE | (_MAP_NORESERVE if sys.platform == "linux" else 0)
# FALLOC_FL_PUNCH_HOLE, which must go with FALLOC_FL_KEEP_SIZE.
_PUNCH_HOLE = 0x02 | 0x01
_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _welcome() -> bool:
    """The request would overrule an operator who has turned them off."""
    try:
        size, mode = ((_SETTINGS / name).read_text() for name in ("hpage_pmd_size", "enabled"))
    except OSError:
        return False
    return int(size) == HUGE_PAGE and "[never]" not in mode


_WELCOME = _welcome()


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def mapped(fd: int, length: int, writable: bool = True) -> memoryview:
    """Python's own mapping would hold a descriptor, and cannot be placed.

    So Python only reserves the addresses, and unmaps them in the end.
    """
    if writable and _WELCOME and length >= HUGE_PAGE:
        view = memoryview(mmap.mmap(-1, length + HUGE_PAGE, _RESERVING))
        view = view[-_address(view) % HUGE_PAGE :][:length]
    else:
        view = memoryview(mmap.mmap(-1, length, _RESERVING))
    access, flags = mmap.PROT_READ | writable * mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _LIBC.mmap(_address(view), length, access, flags, fd, 0) != _address(view):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return view if writable else view.toreadonly()


def punch(fd: int, holes: list[Span]) -> None:
    """Frees these pages of a memfd. Elsewhere than on Linux, a buffer is a file on disk anyway."""
    for start, length in holes if sys.platform == "linux" else ():
        _LIBC.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(length))


def make_huge(fd: int, view: memoryview, start: int, end: int) -> None:
    """Of a `mapped` file, between two borders. If the system has none to spare, nothing is lost."""
    if _WELCOME:
        # It joins only ranges that have a page already.
        for offset in range(start, end, HUGE_PAGE):
            os.posix_fallocate(fd, offset, 1)
        _LIBC.madvise(_address(view) + start, end - start, _MADV_COLLAPSE)
