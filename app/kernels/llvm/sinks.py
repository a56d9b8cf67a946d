"""What a loop does with its rows: the stores, and the reductions with their accumulators."""

import math
from collections.abc import Sequence

from app.kernels.llvm.access import CACHE_LINE, load, offset, store, stream
from app.kernels.llvm.code import Code, Variable, Vec, bits_of, greater, multiply_add, select
from app.kernels.llvm.conversion import convert
from app.kernels.llvm.rows import Row, spans, spill
from app.kernels.loops import RowTerm, Sink

# The rows that wait for an outer product, and the rows of its result that are held in registers.
_WAITING_ROWS, _TILE_ROWS = 64, 4


def _write(array: Vec, row: Vec, pieces: Sequence[Vec], dtype: str) -> None:
    start = offset(array, dtype, row * sum(piece.lanes for piece in pieces))
    for piece in pieces:
        store(start, convert(piece, dtype))
        start = offset(start, dtype, piece.lanes)


class Writer:
    """`outputs` are the sink's own, and `partials` is where its partial results go."""

    def __init__(
        self, code: Code, sink: Sink, terms: Sequence[RowTerm], outputs: list[Vec], partials: Vec
    ) -> None:
        self._code, self._sink, self._outputs, self._partials = code, sink, outputs, partials
        self._terms = [terms[each] for each in sink.terms]
        self._spans = spans(self._terms[0].width)

    def start(self) -> None:
        """Before a group, or for a reduction over all rows, before a chunk."""

    def add(self, row: Row, edge: Vec) -> None:
        raise NotImplementedError

    def finish(self, group: Vec, count: Vec) -> None:
        """After a whole group."""

    def finish_part(self, part: Vec) -> None:
        """After a part of a group, or after a chunk."""

    def _variables(self, start: float, dtype: str) -> list[Variable]:
        code = self._code
        return [code.variable(code.constant(start, dtype, len(span))) for span in self._spans]


class Store(Writer):
    streaming: Vec

    def add(self, row: Row, edge: Vec) -> None:
        (term,), pieces = self._terms, row.whole(self._sink.terms[0])
        if term.width * bits_of(term.dtype) // 8 % CACHE_LINE or term.width % pieces[0].lanes:
            _write(self._outputs[0], edge, pieces, term.dtype)
            return
        with self._code.when(self.streaming):
            for span, piece in zip(self._spans, pieces, strict=True):
                stream(offset(self._outputs[0], term.dtype, edge * term.width + span.start), piece)
        with self._code.when(~self.streaming):
            _write(self._outputs[0], edge, pieces, term.dtype)


class Sum(Writer):
    def start(self) -> None:
        self._sums = self._variables(0, "float64")

    def add(self, row: Row, edge: Vec) -> None:
        for n, total in enumerate(self._sums):
            total.set(total.get() + convert(row.piece(self._sink.terms[0], n), "float64"))

    def finish(self, group: Vec, count: Vec) -> None:
        sums = [total.get() for total in self._sums]
        if self._sink.kind == "mean":
            divisor = convert(greater(count, 1), "float64")
            sums = [total / divisor for total in sums]
        _write(self._outputs[0], group, sums, self._sink.dtype)

    def finish_part(self, part: Vec) -> None:
        _write(self._partials, part, [total.get() for total in self._sums], "float64")


class Extreme(Writer):
    def start(self) -> None:
        dtype = self._terms[0].dtype
        self._best = self._variables(-math.inf if self._sink.kind == "max" else math.inf, dtype)
        self._ties = self._variables(0, dtype)

    def add(self, row: Row, edge: Vec) -> None:
        for n, (best, ties) in enumerate(zip(self._best, self._ties, strict=True)):
            value, held = row.piece(self._sink.terms[0], n), best.get()
            is_nan = value.compare("!=", value)
            beats = value > held if self._sink.kind == "max" else value < held
            best.set(select(beats | is_nan, value, held))
            if self._sink.counts_ties:
                earlier = select(beats | (is_nan & held.equals(held)), 0, ties.get())
                ties.set(select(beats | is_nan | value.equals(held), earlier + 1, earlier))

    def finish(self, group: Vec, count: Vec) -> None:
        best = [select(count > 0, each.get(), 0) for each in self._best]
        _write(self._outputs[0], group, best, self._sink.dtype)
        if self._sink.counts_ties:
            _write(self._outputs[1], group, [t.get() for t in self._ties], self._terms[0].dtype)

    def finish_part(self, part: Vec) -> None:
        held = (*self._best, *self._ties) if self._sink.counts_ties else self._best
        _write(self._partials, part, [each.get() for each in held], "float64")


def _at(buffer: Vec, dtype: str, start: Vec, span: range) -> Vec:
    return load(offset(buffer, dtype, start + span.start), dtype, len(span))


class Outer(Writer):
    """Rows wait in two buffers, and are then multiplied in tiles that stay in registers.

    Only those few are summed in their own dtype.
    """

    def __init__(
        self, code: Code, sink: Sink, terms: Sequence[RowTerm], outputs: list[Vec], partials: Vec
    ) -> None:
        super().__init__(code, sink, terms, outputs, partials)
        self._dtype, (self._height, self._width) = sink.dtype, (t.width for t in self._terms)
        itemsize = bits_of(sink.dtype) // 8
        self._buffers = [code.stack(_WAITING_ROWS * t.width * itemsize) for t in self._terms]
        self._sums = code.stack(self._height * self._width * 8)

    def start(self) -> None:
        code = self._code
        self._waiting = code.variable(code.constant(0))
        zeros = [code.constant(0, "float64", len(span)) for span in spans(self._width)]
        with code.loop(code.constant(0), self._height) as row:
            _write(self._sums, row, zeros, "float64")

    def add(self, row: Row, edge: Vec) -> None:
        waiting = self._waiting.get()
        for number, term, buffer in zip(self._sink.terms, self._terms, self._buffers, strict=True):
            spill(self._code, row.whole(number), offset(buffer, self._dtype, waiting * term.width))
        self._waiting.set(waiting + 1)
        with self._code.when(waiting.equals(_WAITING_ROWS - 1)):
            self._multiply()

    def finish_part(self, part: Vec) -> None:
        self._multiply()
        with self._code.loop(self._code.constant(0), self._height) as row:
            sums = [_at(self._sums, "float64", row * self._width, s) for s in spans(self._width)]
            _write(self._partials, part * self._height + row, sums, "float64")

    def _multiply(self) -> None:
        code, block = self._code, 4 * 32 // bits_of(self._dtype)
        whole = self._height - self._height % _TILE_ROWS
        for first in range(0, len(spans(self._width)), block):
            columns = spans(self._width)[first : first + block]
            with code.loop(code.constant(0), whole, _TILE_ROWS) as top:
                self._tile(top, _TILE_ROWS, columns)
            if whole < self._height:
                self._tile(code.constant(whole), self._height - whole, columns)
        self._waiting.set(code.constant(0))

    def _tile(self, top: Vec, rows: int, columns: list[range]) -> None:
        code, dtype, (left, right) = self._code, self._dtype, self._buffers
        places = [(i, n, (top + i) * self._width) for i in range(rows) for n in range(len(columns))]
        sums = [code.variable(code.constant(0, dtype, len(columns[n]))) for _, n, _ in places]
        with code.loop(code.constant(0), self._waiting.get()) as waiting:
            first = offset(left, dtype, waiting * self._height + top)
            factors = [load(offset(first, dtype, i), dtype) for i in range(rows)]
            pieces = [_at(right, dtype, waiting * self._width, span) for span in columns]
            for (i, n, _), total in zip(places, sums, strict=True):
                total.set(multiply_add(pieces[n], factors[i], total.get()))
        for (_, n, start), total in zip(places, sums, strict=True):
            wide = _at(self._sums, "float64", start, columns[n]) + convert(total.get(), "float64")
            store(offset(self._sums, "float64", start + columns[n].start), wide)


WRITERS: dict[str, type[Writer]] = {
    "store": Store,
    "outer": Outer,
    **dict.fromkeys(("sum", "mean", "total", "average"), Sum),
    **dict.fromkeys(("max", "min"), Extreme),
}
