"""The product and the exact mean of integers, lane by lane."""

import numpy as np

from app.kernels.cpu.indices import resolve
from app.kernels.cpu.lang import Indices, Work, claims, inline, kernel
from app.kernels.cpu.scatter.reducer import INCLUDE_SELF, MEAN

_LOW_BITS = (1 << 32) - 1
# A mean sums the two halves of its values apart, which is exact for fewer values than this.
MOST_IN_A_MEAN = _LOW_BITS


@inline
def _floor_mean(high: int, low: int, count: int) -> int:
    """(high * 2^32 + low) // count, where `low` is unsigned."""
    high += low >> 32 & _LOW_BITS
    rest = np.uint64(high % count << 32 | low & _LOW_BITS)
    return (high // count << 32) + int(np.int64(rest // np.uint64(count)))


@inline
def _take(mean: bool, value: int, position: int, highs: Indices, lows: Indices) -> None:
    if mean:
        highs[position] += value >> 32
        lows[position] += value & _LOW_BITS
    else:
        lows[position] *= value


@kernel
def integer_lanes(
    work: Work, lanes: int, per_chunk: int, size: int, count: int,
    index: Indices, index_step: int, padded: bool, rule: int,
    src: Indices, base: Indices, out: Indices, highs: Indices, lows: Indices, counts: Indices,
) -> None:  # fmt: skip
    """A thread owns whole lanes."""
    mean, include_self = rule & MEAN != 0, rule & INCLUDE_SELF != 0
    for chunk in claims(work):
        for lane in range(chunk * per_chunk, min((chunk + 1) * per_chunk, lanes)):
            picks, source, at = index + lane * index_step, src + lane * count, lane * size
            for position in range(size):
                highs[position], lows[position], counts[position] = 0, not mean, include_self
                if include_self:
                    _take(mean, base[at + position], position, highs, lows)
            for i in range(count):
                position = resolve(work, picks[i], size, padded)
                _take(mean, source[i], position, highs, lows)
                counts[position] += 1
            for position in range(size):
                if counts[position] == 0:
                    out[at + position] = base[at + position] if base else 0
                elif mean:
                    out[at + position] = _floor_mean(
                        highs[position], lows[position], counts[position]
                    )
                else:
                    out[at + position] = lows[position]
