"""GPU memory, from CuPy's pools.

A pool keeps what is freed, and cuts smaller arrays out of it. It cannot give a block back while
any piece is in use, so a tiny kept tensor could pin a huge block. Hence arrays that may outlast
their call have pools of their own, in which a large block is never cut.
"""

from collections import defaultdict
from typing import Any

from app.errors import in_units
from app.kernels.cuda.library import cupy

_NO_GPU_HAS = 1 << 48
# Lasting arrays up to this size share a pool. A larger one has that of its size, rounded up to
# this many leading bits, which wastes at most a sixteenth.
_SMALL_BYTES, _LEADING_BITS = 1 << 20, 5

_LASTING: defaultdict[int, Any] = defaultdict(cupy.cuda.MemoryPool)


def allocate(nbytes: int, lasting: bool = False) -> Any:
    if nbytes >= _NO_GPU_HAS:
        raise MemoryError(f"it needs {in_units(nbytes)}")
    if not lasting:
        pool = cupy.get_default_memory_pool()
    elif nbytes <= _SMALL_BYTES:
        pool = _LASTING[_SMALL_BYTES]
    else:
        nbytes += -nbytes % (1 << nbytes.bit_length() - _LEADING_BITS)
        pool = _LASTING[nbytes]
    try:
        return pool.malloc(nbytes)
    except MemoryError:
        # A pool that runs short frees only its own spare blocks.
        release()
    return pool.malloc(nbytes)


def release() -> None:
    """Give the blocks that are kept for reuse back to the GPU's other users."""
    for pool in (cupy.get_default_memory_pool(), *_LASTING.values()):
        pool.free_all_blocks()
