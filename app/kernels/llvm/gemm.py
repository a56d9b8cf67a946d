"""One block of a matrix product, as BLIS lays it out: packed panels, and a tile in registers.

An element's terms are added in order, in runs of `_DEPTH`. So its bits depend neither on the shape
of a tile nor on how the result was cut into blocks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from app.kernels.llvm import jit
from app.kernels.llvm.access import CACHE_LINE, load, offset, prefetch, store
from app.kernels.llvm.code import Vec, bits_of, greater, lesser, multiply_add
from app.kernels.llvm.conversion import convert

# The rows of a tile, and the most columns of a block.
TILE_ROWS, BAND = 6, 256
# With this many terms, a packed band stays in the second-level cache.
_DEPTH = 128
# The rows of a transposed left operand that are packed at once.
_STRIP = 8 * TILE_ROWS
# Rows are prefetched this long before they are packed.
_AHEAD = 32


class Matrix(NamedTuple):
    """Its stored rows are `pitch` elements apart."""

    start: Vec
    pitch: Vec
    transposed: bool = False
    # Gives the stored row for a number, if they differ. It must take numbers past the end.
    pick: Callable[[Vec], Vec] | None = None


class Span(NamedTuple):
    start: Vec
    stop: Vec


class Gemm:
    """Emits `out = a @ b`. A vector is a cache line, which LLVM splits for narrower registers."""

    def __init__(self, dtype: str, a: Matrix, b: Matrix, out: Matrix) -> None:
        self._code, self._dtype, itemsize = a.start.code, dtype, bits_of(dtype) // 8
        self._a, self._b, self._out = a, b, out
        self._lanes = CACHE_LINE // itemsize
        # The tile's sums take all the registers that its operands leave.
        self._panel_width = self._lanes * (4 if jit.has_feature("avx512f") else 1)
        self._strip = self._code.stack(_DEPTH * _STRIP * itemsize * a.transposed)
        self._panels = self._code.stack(_DEPTH * BAND * itemsize)

    def block(self, rows: Span, columns: Span, terms: Span) -> None:
        """With no terms it writes zeros."""
        code, a, b = self._code, self._a, self._b
        with code.loop(terms.start, greater(terms.stop, terms.start + 1), _DEPTH) as first:
            run = Span(first, lesser(first + _DEPTH, terms.stop))
            if b.transposed:
                self._pack_transposed(run, columns)
            else:
                self._pack(b, run, columns, self._panels, self._panel_width)
            with code.loop(rows.start, rows.stop, _STRIP) as top:
                strip = Span(top, lesser(top + _STRIP, rows.stop))
                if a.transposed:
                    self._pack(a, run, strip, self._strip, _STRIP)
                with code.loop(top, strip.stop, TILE_ROWS) as row:
                    self._row_of_tiles(row, strip, columns, run, first > terms.start)

    def _at(self, pointer: Vec, elements: Vec | int) -> Vec:
        return offset(pointer, self._dtype, elements)

    def _element(self, matrix: Matrix, row: Vec, column: Vec | int = 0) -> Vec:
        """As it is stored."""
        stored = matrix.pick(row) if matrix.pick else row
        return self._at(matrix.start, stored * matrix.pitch + column)

    def _mask(self, count: Vec) -> Vec:
        """Of the first `count` lanes."""
        lanes = self._code.constants(range(self._lanes), "int32")
        return lanes < convert(lesser(count, self._lanes), "int32")

    def _pack(self, matrix: Matrix, run: Span, columns: Span, buffer: Vec, width: int) -> None:
        """Copies a part of its stored rows into panels of this width, which follow one another."""
        code, count, starts = self._code, columns.stop - columns.start, range(0, width, self._lanes)
        whole = count - count % width
        masks = [self._mask(count - whole - start) for start in starts]
        with code.loop(run.start, run.stop) as term:
            source = self._element(matrix, term, columns.start)
            target = self._at(buffer, (term - run.start) * width)
            coming = self._element(matrix, term + _AHEAD, columns.start)
            for start in starts:
                prefetch(self._at(coming, start))
                if matrix.transposed:
                    # For the next strip.
                    prefetch(self._at(source, width + start + self._lanes - 1), cache_level=2)

            def copy(column: Vec, masks: Sequence[Vec | None]) -> None:
                for start, mask in zip(starts, masks, strict=True):
                    vector = load(self._at(source, column + start), self._dtype, self._lanes, mask)
                    store(self._at(target, column * _DEPTH + start), vector)

            with code.loop(code.constant(0), whole, width) as column:
                copy(column, [None] * len(starts))
            with code.when(whole < count):
                copy(whole, masks)

    def _pack_transposed(self, run: Span, columns: Span) -> None:
        """Of the right operand, in squares. Columns past the last repeat it."""
        code, lanes, width = self._code, self._lanes, self._panel_width
        half = lanes // 2
        interleaved = [n // 2 + n % 2 * lanes for n in range(lanes)]
        with code.loop(columns.start, columns.stop, lanes) as column:
            place = column - columns.start
            panel = self._at(self._panels, place // width * (width * _DEPTH) + place % width)
            with code.loop(run.start, run.stop, lanes) as term:
                mask, last = self._mask(run.stop - term), columns.stop - 1
                rows = (
                    self._element(self._b, lesser(column + n, last), term) for n in range(lanes)
                )
                square = [load(row, self._dtype, lanes, mask) for row in rows]
                # Each round moves one bit of a row's number into the number of a lane.
                for _ in range(half.bit_length()):
                    square = [
                        square[n].shuffled([lane + shift for lane in interleaved], square[n + half])
                        for n in range(half)
                        for shift in (0, half)
                    ]
                for n, vector in enumerate(square):
                    store(self._at(panel, (term - run.start + n) * width), vector)

    def _row_of_tiles(self, row: Vec, strip: Span, columns: Span, run: Span, adds: Vec) -> None:
        """Rows past the last have its target."""
        code, a, lanes = self._code, self._a, self._lanes
        numbers = [lesser(row + n, strip.stop - 1) for n in range(TILE_ROWS)]
        if a.transposed:
            lefts = [self._at(self._strip, row - strip.start + n) for n in range(TILE_ROWS)]
        else:
            lefts = [self._element(a, number, run.start) for number in numbers]
            coming = [self._element(a, row + 2 * TILE_ROWS + n) for n in range(TILE_ROWS)]
            with code.loop(run.start, run.stop, lanes) as term:
                for each in coming:
                    prefetch(self._at(each, term))
        targets = [self._element(self._out, number) for number in numbers]
        with code.loop(columns.start, columns.stop, self._panel_width) as column:
            panel = self._at(self._panels, (column - columns.start) * _DEPTH)
            last = (lesser(columns.stop - column, self._panel_width) - 1) // lanes
            for n in range(self._panel_width // lanes):
                with code.when(last.equals(n)):
                    masks = [*[None] * n, self._mask(columns.stop - column - n * lanes)]
                    starts = [self._at(target, column) for target in targets]
                    self._tile(lefts, panel, run.stop - run.start, starts, masks, adds)

    def _tile(
        self, lefts: list[Vec], panel: Vec, depth: Vec,
        targets: list[Vec], masks: Sequence[Vec | None], adds: Vec,
    ) -> None:  # fmt: skip
        """There is a mask for each vector of a row. Of equal targets, the first counts."""
        code, dtype, lanes = self._code, self._dtype, self._lanes
        cells = [
            (self._at(target, n * lanes), mask, code.variable(code.constant(0, dtype, lanes)))
            for target in targets
            for n, mask in enumerate(masks)
        ]
        for place, _, _ in cells:
            prefetch(place)
        with code.loop(code.constant(0), depth) as term:
            start = self._at(panel, term * self._panel_width)
            vectors = [load(self._at(start, n * lanes), dtype, lanes) for n in range(len(masks))]
            at = term * (_STRIP if self._a.transposed else 1)
            factors = (load(self._at(left, at), dtype) for left in lefts)
            pairs = ((vector, factor) for factor in factors for vector in vectors)
            for (vector, factor), (_, _, total) in zip(pairs, cells, strict=True):
                total.set(multiply_add(vector, factor, total.get()))
        with code.when(adds):
            for place, mask, total in cells:
                total.set(total.get() + load(place, dtype, lanes, mask))
        for place, mask, total in reversed(cells):
            store(place, total.get(), mask)
