"""What the element-wise primitive can compute, and how its operands stretch."""

import math
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from app.tensors import Shape

MOST_OPERANDS = 3

# Dropout draws from SplitMix64, whose n-th value needs no earlier one.
DRAW_STEP = 0x9E3779B97F4A7C15
DRAW_MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
DRAW_BITS = 53


class Function(IntEnum):
    """Of the operands a, b and c. In a gradient, b is the gradient of the function's result.

    All take floats. The first four take integers too, which wrap.
    """

    ADD = 0  # a + number * b
    MULTIPLY = 1
    RELU = 2
    WHERE = 3  # a if c else b, for a bool c
    DIVIDE = 4
    DIVISOR_GRADIENT = 5  # of a / c, for c
    SCALE = 6  # number * a
    DROPOUT = 7  # with the probability `number`
    RELU_GRADIENT = 8  # a is the argument or the result
    LEAKY_RELU = 9  # with the slope `number`
    LEAKY_RELU_GRADIENT = 10
    LOG = 11
    SQRT = 12
    SQRT_GRADIENT = 13  # a is the result
    EXP = 14
    ELU = 15
    ELU_GRADIENT = 16
    TANH = 17
    TANH_GRADIENT = 18
    SIGMOID = 19
    SIGMOID_GRADIENT = 20


class Formula(NamedTuple):
    function: Function
    number: float = 1.0
    # Where dropout's draws begin, as a signed 64-bit integer.
    key: int = 0

    @property
    def factor(self) -> float:
        """`number`, or for dropout what the survivors are multiplied by."""
        if self.function is not Function.DROPOUT:
            return self.number
        return 1 / (1 - self.number) if self.number < 1 else 0.0

    @property
    def whole_number(self) -> int:
        """`number` for wrapping arithmetic, or for dropout the least draw that survives."""
        if self.function is Function.DROPOUT:
            return math.ceil(self.number * (1 << DRAW_BITS))
        return signed(int(self.number)) if self.function is Function.ADD else 0


def signed(integer: int) -> int:
    """The int64 with the same last 64 bits."""
    return (integer + (1 << 63)) % (1 << 64) - (1 << 63)


@lru_cache(maxsize=1024)
def joined_axes(shape: Shape, *operands: Shape) -> tuple[tuple[int, ...], ...]:
    """The axes of a result that is not empty, fastest first, with neighbours joined if they can be.

    Each is its size and the step of a, b and c along it. There is at least one.
    """
    padded = [(1,) * (len(shape) - len(each)) + each for each in operands]
    padded += [(1,) * len(shape)] * (MOST_OPERANDS - len(operands))
    axes: list[tuple[int, ...]] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            continue
        steps = [math.prod(each[axis + 1 :]) * (each[axis] > 1) for each in padded]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1] = (axes[-1][0] * shape[axis], *axes[-1][1:])
        else:
            axes.append((shape[axis], *steps))
    return tuple(axes) or ((1, 0, 0, 0),)
