"""The speed of memory, which bounds every workload but tensordot."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BYTES = 256 << 20
# Several seconds, so that a busy moment of a shared machine does not set the limit.
_ROUNDS = 200


def copy_bandwidth(threads: int) -> float:
    """Bytes read plus bytes written, a second, by a copy between reused buffers."""
    sources = np.array_split(np.ones(_BYTES, np.uint8), threads)
    targets = np.array_split(np.ones(_BYTES, np.uint8), threads)
    best = float("inf")
    with ThreadPoolExecutor(threads) as team:
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            list(team.map(np.copyto, targets, sources))
            best = min(best, time.perf_counter() - started)
    return 2 * _BYTES / best
