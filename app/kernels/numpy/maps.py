"""Maps, one term after another, and conversion between dtypes."""

import math
from collections.abc import Sequence

import numpy as np

from app.kernels.functions import FUNCTIONS
from app.kernels.maps import CONSTANT, CONVERT, LOAD, POSITION, Map, Term, constant_of
from app.tensors import Array, Shape, dtype_named, is_float


def evaluate(
    kernel: Map, sizes: Shape, constants: Sequence[int],
    inputs: Sequence[Array], outputs: Sequence[Array],
) -> None:  # fmt: skip
    words, arrays = iter(constants), iter(inputs)
    last_use = {each: n for n, term in enumerate(kernel.terms) for each in term.operands}
    values: dict[int, Array] = {}
    for number, term in enumerate(kernel.terms):
        shape = [size if varies else 1 for size, varies in zip(sizes, term.varies, strict=False)]
        if term.function == LOAD:
            value = next(arrays).reshape(shape)
        elif term.function == CONSTANT:
            value = constant_of(next(words), term.dtype)
        elif term.function == POSITION:
            value = np.arange(math.prod(shape), dtype=term.dtype).reshape(shape)
        else:
            value = applied(term, [values[each] for each in term.operands])
        for output, wanted in zip(outputs, kernel.outputs, strict=True):
            if wanted == number:
                output.reshape(sizes)[...] = value
        values[number] = value
        for each in term.operands:
            if last_use[each] == number:
                values.pop(each, None)


def applied(term: Term, operands: Sequence[Array]) -> Array:
    """Computed in float64, and rounded once."""
    value = operands[0]
    if term.function != CONVERT:
        wide = [each.astype(np.float64) if is_float(each.dtype) else each for each in operands]
        value = np.asarray(FUNCTIONS[term.function].numpy(*wide))
    result = np.empty(value.shape, dtype_named(term.dtype))
    convert(value, result)
    return result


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
