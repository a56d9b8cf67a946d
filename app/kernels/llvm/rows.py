"""The terms of a loop for one row, as vectors in registers.

A term is cut into pieces of `LANES` elements, and a piece is computed when it is first asked for.
So a wide row goes through the whole expression piece by piece, and few registers are live at once.
"""

from collections.abc import Callable, Sequence
from functools import cache

from app.kernels.llvm.access import load, offset, store
from app.kernels.llvm.code import LANES, Code, Vec, bits_of, multiply_add
from app.kernels.llvm.maps import applied
from app.kernels.loops import PRODUCT, REARRANGE, SUM, ZERO, RowTerm

# Gives a row's piece by its number.
Pieces = Callable[[int], Vec]
# Independent sums in a matrix product: enough to hide the latency of two multipliers.
_ACCUMULATORS = 8


def spans(width: int) -> list[range]:
    """The elements of each piece."""
    return [range(start, min(start + LANES, width)) for start in range(0, width, LANES)]


def picked(like: Vec, elements: Sequence[tuple[Vec, int] | None]) -> Vec:
    """One vector of these lanes of other vectors. None is 0."""
    sources = list({each[0].name: each[0] for each in elements if each}.values())
    lanes = [each and each[1] for each in elements]
    if len(sources) == 1 and None not in elements:
        whole = lanes == list(range(sources[0].lanes))
        return sources[0] if whole else sources[0].shuffled([lane or 0 for lane in lanes])
    result = like.code.constant(0, like.dtype, LANES)
    for source in sources:
        full = source.shuffled([min(lane, source.lanes - 1) for lane in range(LANES)])
        picks = list(range(LANES))
        for place, each in enumerate(elements):
            if each and each[0].name == source.name:
                picks[place] = LANES + each[1]
        result = result.shuffled(picks, full)
    return result.shuffled(range(len(elements)))


def _summed(pieces: Pieces, picks: Sequence[int], width: int) -> list[Vec]:
    """A tree: each round adds the second half of every element's terms to the first."""
    length = len(picks) // width
    while True:
        half, added = (length + 1) // 2, []
        for span in spans(width * half):
            halves = []
            for start in (0, half):
                places = [(n // half * length, n % half + start) for n in span]
                found = [picks[first + k] if k < length else ZERO for first, k in places]
                lanes = [None if p == ZERO else (pieces(p // LANES), p % LANES) for p in found]
                halves.append(picked(pieces(0), lanes))
            added.append(halves[0] + halves[1])
        if half == 1:
            return added
        pieces, picks, length = added.__getitem__, range(width * half), half


def spill(code: Code, row: Sequence[Vec], buffer: Vec | None = None) -> Vec:
    """Puts a row in memory, from where a product reads it one element at a time."""
    buffer = buffer or code.stack(len(row) * LANES * bits_of(row[0].dtype) // 8)
    for number, piece in enumerate(row):
        store(offset(buffer, piece.dtype, number * LANES), piece)
    return buffer


def _product(row: Sequence[Vec], matrix: Vec, width: int) -> list[Vec]:
    """The matrix stays in the first-level cache, which feeds the multipliers at their full rate."""
    code, dtype, depth = matrix.code, row[0].dtype, sum(piece.lanes for piece in row)
    factors, results = spill(code, row), []
    block = 4 * 32 // bits_of(dtype)
    for first in range(0, len(spans(width)), block):
        columns = spans(width)[first : first + block]
        sets = min(max(_ACCUMULATORS * 32 // bits_of(dtype) // len(columns), 1), depth)
        sums = [
            [code.variable(code.constant(0, dtype, len(span))) for span in columns]
            for _ in range(sets)
        ]

        def add(start: Vec, count: int, columns: list[range] = columns, sums: list = sums) -> None:  # type: ignore[type-arg]
            left, right = offset(factors, dtype, start), offset(matrix, dtype, start * width)
            for k in range(count):
                factor = load(offset(left, dtype, k), dtype)
                for span, total in zip(columns, sums[k % len(sums)], strict=True):
                    entries = load(offset(right, dtype, k * width + span.start), dtype, len(span))
                    total.set(multiply_add(entries, factor, total.get()))

        step = 4 * sets
        with code.loop(code.constant(0), depth - depth % step, step) as start:
            add(start, step)
        add(code.constant(depth - depth % step), depth % step)
        results += [
            sum((s.get() for s in each[1:]), each[0].get()) for each in zip(*sums, strict=True)
        ]
    return results


class Row:
    """Evaluates terms. `leaf` gives a piece of a load, a constant or a position."""

    def __init__(
        self, terms: Sequence[RowTerm], inputs: dict[int, Vec],
        leaf: Callable[[int, range], Vec], outer: "Row | None" = None,
    ) -> None:  # fmt: skip
        """What the `outer` row has computed, outside this one's loop, is not computed again."""
        self._terms, self._inputs, self._leaf = terms, inputs, leaf
        self._known: dict[tuple[int, int], Vec] = dict(outer._known) if outer else {}

    def whole(self, number: int) -> list[Vec]:
        return [self.piece(number, n) for n in range(len(spans(self._terms[number].width)))]

    def piece(self, number: int, n: int) -> Vec:
        if (number, n) in self._known:
            return self._known[number, n]
        term = self._terms[number]
        span = range(n * LANES, min((n + 1) * LANES, term.width))
        if not term.operands:
            made = {n: self._leaf(number, span)}
        elif term.function == REARRANGE:
            lanes = [self._element(term.operands, term.picks[place]) for place in span]
            made = {n: picked(self.piece(term.operands[0], 0), lanes)}
        elif term.function == SUM:
            pieces = cache(lambda k: self.piece(term.operands[0], k))
            made = dict(enumerate(_summed(pieces, term.picks, term.width)))
        elif term.function == PRODUCT:
            row = self.whole(term.operands[0])
            made = dict(enumerate(_product(row, self._inputs[number], term.width)))
        else:
            made = {n: applied(term, [self.piece(each, n) for each in term.operands])}
        self._known.update(((number, k), piece) for k, piece in made.items())
        return made[n]

    def _element(self, operands: Sequence[int], place: int) -> tuple[Vec, int] | None:
        for operand in operands if place != ZERO else ():
            if place < self._terms[operand].width:
                return self.piece(operand, place // LANES), place % LANES
            place -= self._terms[operand].width
        return None
