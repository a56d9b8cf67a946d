"""Element-wise formulas, and conversion between dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from app.kernels.formulas import DRAW_BITS, DRAW_MIXERS, DRAW_STEP, Formula, Function
from app.tensors import Array, is_float

_ON_FLOATS: dict[Function, Callable[..., Any]] = {
    Function.ADD: lambda factor, a, b: a + factor * b,
    Function.MULTIPLY: lambda _, a, b: a * b,
    Function.RELU: lambda _, a: np.where(a <= 0, 0, a),
    Function.WHERE: lambda _, a, b, c: np.where(c, a, b),
    Function.DIVIDE: lambda _, a, b: a / b,
    Function.DIVISOR_GRADIENT: lambda _, a, b, c: -b * (a / c / c),
    Function.SCALE: lambda factor, a: factor * a,
    Function.RELU_GRADIENT: lambda _, a, b: np.where(a <= 0, 0, b),
    Function.LEAKY_RELU: lambda slope, a: np.where(a > 0, a, slope * a),
    Function.LEAKY_RELU_GRADIENT: lambda slope, a, b: np.where(a > 0, b, slope * b),
    Function.LOG: lambda _, a: np.log(a),
    Function.SQRT: lambda _, a: np.sqrt(a),
    Function.SQRT_GRADIENT: lambda _, a, b: b / (2 * a),
    Function.EXP: lambda _, a: np.exp(a),
    Function.ELU: lambda _, a: np.where(a > 0, a, np.expm1(a)),
    Function.ELU_GRADIENT: lambda _, a, b: np.where(a > 0, b, b * np.exp(a)),
    Function.TANH: lambda _, a: np.tanh(a),
    Function.TANH_GRADIENT: lambda _, a, b: b * np.cosh(a) ** -2,
    Function.SIGMOID: lambda _, a: np.exp(np.minimum(a, 0)) / (1 + np.exp(-abs(a))),
    Function.SIGMOID_GRADIENT: lambda _, a, b: b * (2 * np.cosh(a / 2)) ** -2,
}


def evaluate(formula: Formula, operands: Sequence[Array], out: Array) -> None:
    if not is_float(out.dtype):
        on_integers(formula, operands, out)
        return
    wide = [operand.astype(np.float64) for operand in operands]
    if formula.function is Function.DROPOUT:
        survives = _draws(formula.key, out.size).reshape(out.shape) >= formula.whole_number
        out[...] = np.where(survives, formula.factor * wide[0], 0)
    else:
        out[...] = _ON_FLOATS[formula.function](formula.factor, *wide)


def on_integers(formula: Formula, operands: Sequence[Array], out: Array) -> None:
    if formula.function is Function.ADD:
        a, b = operands
        factor = np.array(formula.whole_number).astype(out.dtype)
        np.add(a, b if factor == 1 else factor * b, out=out)
    elif formula.function is Function.MULTIPLY:
        np.multiply(operands[0], operands[1], out=out)
    elif formula.function is Function.RELU:
        np.maximum(operands[0], 0, out=out)
    else:
        a, b, condition = operands
        out[...] = np.where(condition, a, b)


def _draws(key: int, count: int) -> Array:
    bits: Array = np.arange(count, dtype=np.uint64) * np.uint64(DRAW_STEP)
    bits += np.uint64(key % (1 << 64))
    bits = (bits ^ bits >> 30) * np.uint64(DRAW_MIXERS[0])
    bits = (bits ^ bits >> 27) * np.uint64(DRAW_MIXERS[1])
    return np.asarray((bits ^ bits >> 31) >> (64 - DRAW_BITS))


def convert(source: Array, target: Array) -> None:
    """NumPy leaves it to the processor what becomes of a float that an integer cannot hold."""
    if target.dtype.kind not in "iu" or not is_float(source.dtype):
        np.copyto(target, source, casting="unsafe")
        return
    limits, wide = np.iinfo(target.dtype), source.astype(np.float64)
    low, high = wide <= limits.min, wide >= limits.max
    np.copyto(target, np.where(low | high | np.isnan(wide), 0, wide), casting="unsafe")
    np.copyto(target, limits.min, where=low)
    np.copyto(target, limits.max, where=high)
