"""Element-wise formulas with broadcasting. One kernel serves all of them."""

from collections.abc import Sequence

import numpy as np

from app.kernels.cpu.copying import in_blocks
from app.kernels.cpu.lang import (
    LANES,
    Bytes,
    Indices,
    Local,
    Values,
    Vec,
    Work,
    claims,
    exp_anywhere,
    expm1_near_zero,
    inline,
    kernel,
    lane_numbers,
    like,
    load,
    log,
    select,
    sqrt,
    stream,
    widen,
)
from app.kernels.cpu.team import CHUNK, Team, worth_streaming
from app.kernels.formulas import (
    DRAW_BITS,
    DRAW_MIXERS,
    DRAW_STEP,
    MOST_OPERANDS,
    Formula,
    Function,
    joined_axes,
    signed,
)
from app.kernels.numpy.elementwise import on_integers
from app.tensors import Array, is_float, pieces

_STEP, _FIRST_MIXER, _SECOND_MIXER = map(signed, (DRAW_STEP, *DRAW_MIXERS))
# An axis is a row of its size and the operands' steps.
_FIELDS = 1 + MOST_OPERANDS
# From here down, exp(x) - 1 loses less than two bits.
_NEAR_ZERO = -0.35


def evaluate(team: Team, formula: Formula, operands: Sequence[Array], out: Array) -> None:
    if out.size == 0:
        return
    if not is_float(out.dtype):
        in_blocks(team, lambda into, *parts: on_integers(formula, parts, into), out, *operands)
        return
    axes = joined_axes(out.shape, *(operand.shape for operand in operands))
    a, b, c = (*operands, None, None)[:MOST_OPERANDS]
    c, condition = (None, c) if formula.function is Function.WHERE else (c, None)
    whole_lines = len(axes) == 1 or axes[0][0] % (2 * LANES) == 0
    team.launch(
        _evaluate, pieces(out.size, CHUNK), int(formula.function), formula.factor, formula.key,
        formula.whole_number, out, a, b, c, condition, out.size, np.array(axes, np.int64),
        len(axes), Local(len(axes) + 2 * LANES), whole_lines and worth_streaming(out),
    )  # fmt: skip


@inline
def _shifted(bits: Vec, places: int) -> Vec:
    """To the right, as an unsigned integer is."""
    return bits >> places & (1 << 64 - places) - 1


@inline
def _draws(key: int, position: int) -> Vec:
    bits = lane_numbers() * _STEP + (position * _STEP + key)
    bits = (bits ^ _shifted(bits, 30)) * _FIRST_MIXER
    bits = (bits ^ _shifted(bits, 27)) * _SECOND_MIXER
    return _shifted(bits ^ _shifted(bits, 31), 64 - DRAW_BITS)


@inline
def _exponential(function: int, a: Vec, b: Vec) -> Vec:
    """The functions that are built on one exponential, in forms where nothing cancels."""
    power = a
    if function >= Function.TANH:
        power = select(a > 0, 0 - a, a) * (1 if function >= Function.SIGMOID else 2)
    decay = exp_anywhere(power)
    if function == Function.EXP:
        return decay
    if function == Function.ELU_GRADIENT:
        return select(a > 0, b, b * decay)
    if function == Function.SIGMOID:
        return select(a < 0, decay, 1) / (decay + 1)
    if function == Function.SIGMOID_GRADIENT:
        return b * (decay / ((decay + 1) * (decay + 1)))
    if function == Function.TANH_GRADIENT:
        return b * (decay * 4 / ((decay + 1) * (decay + 1)))
    less_one = select(power > _NEAR_ZERO, expm1_near_zero(power), decay - 1)
    if function == Function.ELU:
        return select(a > 0, a, less_one)
    return select(a > 0, 0 - less_one, less_one) / (less_one + 2)


@inline
def _formula(function: int, factor: float, a: Vec, b: Vec, c: Vec) -> Vec:
    if function == Function.ADD:
        return like(a, widen(a) + widen(b) * factor)
    if function == Function.RELU:
        return select(a <= 0, 0, a)
    if function == Function.RELU_GRADIENT:
        return select(a <= 0, 0, b)
    if function == Function.DIVIDE:
        return a / b
    if function == Function.DIVISOR_GRADIENT:
        return b * -1 * (a / c / c)
    if function == Function.SCALE:
        return like(a, widen(a) * factor)
    if function == Function.LEAKY_RELU:
        return select(a > 0, a, a * factor)
    if function == Function.LEAKY_RELU_GRADIENT:
        return select(a > 0, b, b * factor)
    if function == Function.LOG:
        return like(a, log(widen(a)))
    if function == Function.SQRT:
        return sqrt(a)
    if function == Function.SQRT_GRADIENT:
        return b / (a + a)
    return _exponential(function, a, b)


@kernel
def _evaluate(
    work: Work, function: int, factor: float, key: int, threshold: int,
    out: Values, a: Values, b: Values, c: Values, condition: Bytes,
    total: int, axes: Indices, rank: int, coordinates: Indices, streaming: bool,
) -> None:  # fmt: skip
    """A thread owns runs of the flat result, and goes along the fastest axis in each."""
    length, a_moves, b_moves, c_moves = axes[0], axes[1] != 0, axes[2] != 0, axes[3] != 0
    # The commonest formulas are so short that the switch would cost more than they do.
    plain = function == Function.MULTIPLY or (function == Function.ADD and factor == 1)
    for chunk in claims(work):
        at, stop = chunk * CHUNK, min((chunk + 1) * CHUNK, total)
        first, rest = at % length, at // length
        at_a = at_b = at_c = 0
        for number in range(1, rank):
            axis = axes + number * _FIELDS
            coordinates[number], rest = rest % axis[0], rest // axis[0]
            at_a += coordinates[number] * axis[1]
            at_b += coordinates[number] * axis[2]
            at_c += coordinates[number] * axis[3]

        while at < stop:
            row, end = at - first, min(length, first + stop - at)
            x = y = z = load(a, 0, a[at_a])
            if b:
                y = like(x, b[at_b])
            if c:
                z = like(x, c[at_c])
            # A row's last vector runs on into the next row: a masked store is far slower.
            if plain:
                for j in range(first, end, LANES):
                    x = load(a + (at_a + j), end - j, 0) if a_moves else x
                    y = load(b + (at_b + j), end - j, 0) if b_moves else y
                    result = select(function == Function.ADD, x + y, x * y)
                    stream(out + (row + j), stop - row - j, result, streaming)
            else:
                for j in range(first, end, LANES):
                    x = load(a + (at_a + j), end - j, 0) if a_moves else x
                    y = load(b + (at_b + j), end - j, 0) if b_moves else y
                    if condition and c_moves:
                        result = select(load(condition + (at_c + j), end - j, 0) != 0, x, y)
                    elif condition:
                        result = x if condition[at_c] else y
                    elif function == Function.DROPOUT:
                        result = select(_draws(key, row + j) < threshold, 0, x * factor)
                    else:
                        z = load(c + (at_c + j), end - j, 0) if c_moves else z
                        result = _formula(function, factor, x, y, z)
                    stream(out + (row + j), stop - row - j, result, streaming)

            at, first = row + end, 0
            for number in range(1, rank):
                axis = axes + number * _FIELDS
                wraps = coordinates[number] + 1 == axis[0]
                move = -coordinates[number] if wraps else 1
                coordinates[number] += move
                at_a += move * axis[1]
                at_b += move * axis[2]
                at_c += move * axis[3]
                if not wraps:
                    break
