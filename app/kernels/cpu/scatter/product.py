"""Products of floats, lane by lane.

A partial product is a float64 with an exponent of its own, so it never overflows or underflows.
The gradient of a factor is the product of those before it times the product of those after it.
"""

import math

from app.kernels.cpu.indices import resolve
from app.kernels.cpu.lang import Bytes, Indices, Values, Wides, Work, claims, inline, kernel
from app.kernels.cpu.scatter.reducer import INCLUDE_SELF

# The exponent counts steps of 2^500, so that two mantissas always multiply within range.
_STEP = 2.0**500
_HIGH, _LOW = _STEP, 1 / _STEP
_STEPS_OUT_OF_RANGE = 5


@inline
def _in_range(mantissa: float, steps: int) -> tuple[float, int]:
    while abs(mantissa) > _HIGH and abs(mantissa) < math.inf:
        mantissa, steps = mantissa * _LOW, steps + 1
    while abs(mantissa) < _LOW and mantissa != 0:
        mantissa, steps = mantissa * _HIGH, steps - 1
    return mantissa, steps


@inline
def _times(mantissa: float, steps: int, factor: float) -> tuple[float, int]:
    product = mantissa * factor
    if _LOW <= abs(product) <= _HIGH:
        return product, steps
    factor, steps = _in_range(factor * 1.0, steps)
    return _in_range(mantissa * factor, steps)


@inline
def _joined(mantissa: float, steps: int) -> float:
    for _ in range(min(abs(steps), _STEPS_OUT_OF_RANGE)):
        mantissa *= _HIGH if steps > 0 else _LOW
    return mantissa


@kernel
def multiply_lanes(
    work: Work, lanes: int, per_chunk: int, size: int, count: int,
    index: Indices, index_step: int, padded: bool, rule: int,
    src: Values, base: Values, out: Values, grad_out: Values, grad_base: Values, grad_src: Values,
    mantissas: Wides, steps: Indices, touched: Bytes, before: Wides, steps_before: Indices,
) -> None:  # fmt: skip
    """A thread owns whole lanes."""
    include_self = rule & INCLUDE_SELF != 0
    for chunk in claims(work):
        for lane in range(chunk * per_chunk, min((chunk + 1) * per_chunk, lanes)):
            picks, source, at = index + lane * index_step, src + lane * count, lane * size
            for position in range(size + 1):
                own = base[at + position] if include_self and position < size else 1.0
                mantissas[position], steps[position] = _times(1.0, 0, own)
                touched[position] = include_self
            for i in range(count):
                position = resolve(work, picks[i], size, padded)
                mantissa, step = mantissas[position], steps[position]
                if grad_src:
                    before[i], steps_before[i] = mantissa, step
                mantissas[position], steps[position] = _times(mantissa, step, source[i])
                touched[position] = 1
            if out:
                for position in range(size):
                    product = _joined(mantissas[position], steps[position])
                    out[at + position] = product if touched[position] else base[at + position]
            if not grad_out:
                continue

            for position in range(size):
                mantissas[position], steps[position] = _times(1.0, 0, grad_out[at + position])
            for i in range(count - 1, -1, -1):
                position = resolve(work, picks[i], size, padded)
                mantissa, step = mantissas[position], steps[position]
                if grad_src:
                    grad_src[lane * count + i] = _joined(
                        mantissa * before[i], step + steps_before[i]
                    )
                mantissas[position], steps[position] = _times(mantissa, step, source[i])
            if grad_base:
                for position in range(size):
                    counted = include_self or not touched[position]
                    others = _joined(mantissas[position], steps[position])
                    grad_base[at + position] = others if counted else 0.0
