"""Renders a loop for the CPU. A thread owns chunks: runs of rows, whole groups, or a part of one.

A place is a row's position in the order of the groups. Indices come as int32, by place.
"""

from collections.abc import Callable
from functools import cache

from app.kernels.llvm.access import CACHE_LINE, Arguments, claims, load, offset, prefetch
from app.kernels.llvm.code import Code, Vec, bits_of, greater, lesser, select
from app.kernels.llvm.conversion import convert
from app.kernels.llvm.rows import Row
from app.kernels.llvm.sinks import WRITERS, Store
from app.kernels.loops import BY_GROUP, OWN, PRODUCT, SHARED, Loop
from app.kernels.maps import CONSTANT, LOAD, POSITION

# Rows are fetched at most this many places before they are needed. Indices have as many spare
# entries. Wide rows are fetched later, so that those on their way fit the first-level cache.
AHEAD = 64
_BYTES_ON_THEIR_WAY = 1 << 14
# What is read in order is fetched this far ahead, as the processor's prefetcher stops at each page.
_STREAM_BYTES = 2048
# The processor follows a longer row by itself.
_PREFETCHED_BYTES = 1024
# The fields of a chunk, as `cpu/schedule.py` has them.
_FIELDS = 5
# How often a term's value changes.
_ONCE, _BY_GROUP, _BY_ROW = range(3)


def source_of(kernel: Loop) -> str:
    return _Renderer(kernel).text()


def fields_of_chunk(chunks: Vec, number: Vec) -> list[Vec]:
    return [load(offset(chunks, "int64", number * _FIELDS + n), "int64") for n in range(_FIELDS)]


def places_of(offsets: Vec, group: Vec, first_place: Vec, end_place: Vec) -> tuple[Vec, Vec]:
    """Those of a group that lie in a chunk."""
    start, end = (load(offset(offsets, "int64", group + n), "int64") for n in (0, 1))
    return greater(start, first_place), lesser(end, end_place)


class _Renderer:
    def __init__(self, kernel: Loop) -> None:
        self._kernel, self._code = kernel, (code := Code())
        arguments, terms = Arguments(code), list(enumerate(kernel.terms))
        streaming, self._is_ordered = arguments.take("bool"), arguments.take("bool")
        self._rows, self._chunk_rows = arguments.take(), arguments.take()
        self._chunks, self._offsets, self._order = (arguments.pointer() for _ in range(3))
        self._constants = {n: arguments.take(t.dtype) for n, t in terms if t.function == CONSTANT}
        self._indices = [(arguments.pointer(), arguments.take()) for _ in kernel.padded]
        self._inputs = {n: arguments.pointer() for n, t in terms if t.function in (LOAD, PRODUCT)}
        self._writers = []
        for sink in kernel.sinks:
            outputs = [arguments.pointer() for _ in range(1 + sink.counts_ties)]
            writer = WRITERS[sink.kind](code, sink, kernel.terms, outputs, arguments.pointer())
            if isinstance(writer, Store):
                writer.streaming = streaming
            self._writers.append((sink.kind in BY_GROUP, writer))
        self._changes: list[int] = []
        for term in kernel.terms:
            of_group = kernel.grouped and term.source == 0
            own = _ONCE if term.source == SHARED else _BY_GROUP if of_group else _BY_ROW
            self._changes.append(max([own, *(self._changes[each] for each in term.operands)]))

    def text(self) -> str:
        code = self._code
        shared = self._row(_ONCE, {SHARED: code.constant(0)}, None)
        with claims(code) as chunk:
            for by_group, writer in self._writers:
                if not by_group:
                    writer.start()
            if self._kernel.grouped:
                self._groups(chunk, shared)
            else:
                start = chunk * self._chunk_rows
                self._places(start, lesser(start + self._chunk_rows, self._rows), shared)
            for by_group, writer in self._writers:
                if not by_group:
                    writer.finish_part(chunk)
        return code.text()

    def _row(self, changes: int, rows: dict[int, Vec], outer: Row | None) -> Row:
        """`rows` has, for each source that is known here, the row that it picks."""
        terms = self._kernel.terms

        def leaf(number: int, span: range) -> Vec:
            term = terms[number]
            if term.function == CONSTANT:
                return self._constants[number].repeated(1)
            row, padded = rows[term.source], term.source >= 0 and self._kernel.padded[term.source]
            if term.function == POSITION:
                return (row * term.width + self._code.constants(span, "int64")).view(term.dtype)
            inside = row < self._indices[term.source][1] if padded else None
            start = self._start_of(number, row if inside is None else select(inside, row, 0))
            piece = load(offset(start, term.dtype, span.start), term.dtype, len(span))
            return piece if inside is None else select(inside, piece, 0)

        row = Row(terms, self._inputs, leaf, outer)
        for number in range(len(terms)) if changes != _BY_ROW else ():
            if self._changes[number] == changes:
                row.whole(number)
        return row

    def _start_of(self, number: int, row: Vec) -> Vec:
        term = self._kernel.terms[number]
        return offset(self._inputs[number], term.dtype, row * term.width)

    def _groups(self, chunk: Vec, shared: Row) -> None:
        code = self._code
        first_group, end_group, first_place, end_place, part = fields_of_chunk(self._chunks, chunk)
        writers = [writer for by_group, writer in self._writers if by_group]
        with code.loop(first_group, end_group) as group:
            start, end = places_of(self._offsets, group, first_place, end_place)
            for writer in writers:
                writer.start()
            with code.when(start < end):
                self._places(start, end, self._row(_BY_GROUP, {0: group}, shared))
            # The group past the last one holds the padding.
            with code.when((part < 0) & (group < self._indices[0][1])):
                for writer in writers:
                    writer.finish(group, end - start)
            with code.when(part >= 0):
                for writer in writers:
                    writer.finish_part(part)

    def _places(self, start: Vec, end: Vec, outer: Row) -> None:
        """Rows that are in order already get a loop of their own, as the test would slow it."""
        code, terms = self._code, self._kernel.terms
        needs_edge = any(term.source == OWN for term in terms) or any(
            isinstance(writer, Store) for _, writer in self._writers
        )
        if not (self._kernel.grouped and needs_edge):
            self._loop(start, end, outer, False)
        elif sum(term.width for term in terms) > 64:
            self._loop(start, end, outer, self._is_ordered)
        else:
            for through_order in (True, False):
                with code.when(self._is_ordered.equals(through_order)):
                    self._loop(start, end, outer, through_order)

    def _loop(self, start: Vec, end: Vec, outer: Row, through_order: Vec | bool) -> None:
        code, terms = self._code, self._kernel.terms
        with code.loop(start, end) as place:

            @cache
            def row_at(source: int, ahead: int) -> Vec:
                at = place + ahead
                if source != OWN:
                    index = offset(self._indices[source][0], "int32", at)
                    return convert(load(index, "uint32"), "int64")
                if through_order is False:
                    return at
                # With no order, this reads the first entry of whatever stands in for it.
                safe = at if through_order is True else select(through_order, at, 0)
                edge = convert(load(offset(self._order, "int32", safe), "uint32"), "int64")
                return edge if through_order is True else select(through_order, edge, at)

            by_row = [
                n for n, t in enumerate(terms) if not t.operands and self._changes[n] == _BY_ROW
            ]
            self._prefetch(
                [n for n in by_row if terms[n].function == LOAD], place, row_at, through_order
            )
            rows = {terms[number].source: row_at(terms[number].source, 0) for number in by_row}
            row = self._row(_BY_ROW, rows, outer)
            for _, writer in self._writers:
                writer.add(row, row_at(OWN, 0))

    def _prefetch(
        self, loads: list[int], place: Vec, row_at: Callable[[int, int], Vec],
        through_order: Vec | bool,
    ) -> None:  # fmt: skip
        terms, scattered = self._kernel.terms, {}
        streams = [self._indices[s][0] for s in sorted({terms[n].source for n in loads} - {OWN})]
        streams += [] if through_order is False else [self._order]
        starts = [offset(index, "int32", place) for index in streams]
        for number in loads:
            term = terms[number]
            nbytes = min(term.width * bits_of(term.dtype) // 8, _PREFETCHED_BYTES)
            if term.source == OWN and through_order is False:
                starts.append(self._start_of(number, place))
            elif term.source == OWN or nbytes >= 16:
                straddles = [nbytes - 1] if CACHE_LINE % nbytes and nbytes % CACHE_LINE else []
                scattered[number] = *range(0, nbytes, CACHE_LINE), *straddles
        for start in starts:
            prefetch(offset(start, "uint8", _STREAM_BYTES))
        lines = sum(map(len, scattered.values()))
        ahead = min(max(_BYTES_ON_THEIR_WAY // CACHE_LINE // max(lines, 1), 8), AHEAD)
        for number, offsets in scattered.items():
            coming = self._start_of(number, row_at(terms[number].source, ahead))
            for byte in offsets:
                prefetch(offset(coming, "uint8", byte))
