"""Renders a map for the CPU. A thread owns runs of the flat result, and goes along the last axis.

Its arguments are a flag for non-temporal stores, then the sizes, constants, inputs and outputs.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import compress

from app.kernels.functions import FUNCTIONS
from app.kernels.interface import SMALL
from app.kernels.llvm.access import Arguments, claims, load, offset, store, stream
from app.kernels.llvm.code import LANES, Code, Variable, Vec, lesser, select
from app.kernels.llvm.conversion import convert
from app.kernels.loops import RowTerm
from app.kernels.maps import CONSTANT, CONVERT, LOAD, POSITION, Map, Term

# Elements in one chunk of work.
CHUNK = SMALL


def applied(term: Term | RowTerm, operands: list[Vec]) -> Vec:
    if term.function == CONVERT:
        return convert(operands[0], term.dtype)
    return FUNCTIONS[term.function].cpu(*operands)


def source_of(kernel: Map) -> str:
    code = Code()
    arguments = Arguments(code)
    streaming = arguments.take("bool")
    sizes = [arguments.take() for _ in range(kernel.rank)]
    terms = list(enumerate(kernel.terms))
    given = {n: arguments.take(t.dtype).repeated(LANES) for n, t in terms if t.function == CONSTANT}
    inputs = {n: arguments.pointer() for n, term in terms if term.function == LOAD}
    outputs = [arguments.pointer() for _ in kernel.outputs]
    lane_numbers = code.constants(range(LANES), "int64")

    def evaluate(
        known: dict[int, Vec], start_of: Callable[[Term], Vec | None], mask: Vec | None
    ) -> None:
        """Adds the terms that can be had, so that each is computed in the outermost loop it can."""
        for number, term in terms:
            if number in known or not all(each in known for each in term.operands):
                continue
            if term.operands:
                known[number] = applied(term, [known[each] for each in term.operands])
            elif (start := start_of(term)) is None:
                continue
            elif term.function == POSITION:
                known[number] = (start + lane_numbers * term.varies[-1]).view(term.dtype)
            elif term.varies[-1]:
                pointer = offset(inputs[number], term.dtype, start)
                known[number] = load(pointer, term.dtype, LANES, mask)
            else:
                pointer = offset(inputs[number], term.dtype, start)
                known[number] = load(pointer, term.dtype).repeated(LANES)

    zero, length = code.constant(0), sizes[-1]
    evaluate(given, lambda term: None if any(term.varies) else zero, None)
    with claims(code) as chunk:
        at = code.variable(chunk * CHUNK)
        stop = lesser(at.get() + CHUNK, math.prod(sizes[1:], start=sizes[0]))
        rest, coordinates = at.get(), list[Variable]()
        for size in reversed(sizes):
            coordinates.insert(0, code.variable(rest % size))
            rest //= size

        with code.repeating(lambda: at.get() < stop):
            *leading, first = (each.get() for each in coordinates)
            row = at.get() - first
            end = lesser(length, stop - row)

            def row_start(varies: tuple[bool, ...]) -> Vec:
                axes = compress(zip(sizes, [*leading, zero], strict=True), varies)
                return reduce(lambda start, axis: start * axis[0] + axis[1], axes, zero)

            starts = {term.varies: row_start(term.varies) for _, term in terms if term.varies}
            of_row = dict(given)
            evaluate(of_row, lambda term: None if term.varies[-1] else starts[term.varies], None)

            def results(column: Vec, mask: Vec | None) -> list[tuple[Vec, Vec]]:
                known = dict(of_row)
                evaluate(known, lambda term: starts[term.varies] + column, mask)
                return [
                    (offset(pointer, known[number].dtype, row + column), known[number])
                    for pointer, number in zip(outputs, kernel.outputs, strict=True)
                ]

            tail = end - (end - first) % LANES
            with code.loop(first, tail, LANES) as column:
                made = results(column, None)
                for write, applies in ((stream, streaming), (store, ~streaming)):
                    with code.when(applies):
                        for pointer, value in made:
                            write(pointer, value)
            with code.when(tail < end):
                mask = convert(lane_numbers, "int32") < convert(end - tail, "int32")
                for pointer, value in results(tail, mask):
                    store(pointer, value, mask)

            at.set(row + end)
            coordinates[-1].set(zero)
            carry = code.constant(1)
            for axis in reversed(range(kernel.rank - 1)):
                wraps = (leading[axis] + carry).equals(sizes[axis])
                coordinates[axis].set(select(wraps, 0, leading[axis] + carry))
                carry = convert(wraps, "int64")
    return code.text()
