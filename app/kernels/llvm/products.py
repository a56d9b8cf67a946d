"""Renders matrix products for the CPU: of stacks, and with a matrix for each group of rows."""

from typing import NamedTuple

from app.kernels.llvm.access import Arguments, claims, load, offset
from app.kernels.llvm.code import Code, Vec, lesser, select
from app.kernels.llvm.gemm import BAND, Gemm, Matrix, Span
from app.kernels.llvm.loops import fields_of_chunk, places_of


class Product(NamedTuple):
    """Of two stacks. A chunk is some matrices, or else a block of one and a part of its terms.

    Its arguments are `a`, `b` and `out`; the matrices, rows, columns and terms; and as many of each
    as a chunk has. Each part of the terms has a stack of results of its own.
    """

    dtype: str
    flip_a: bool
    flip_b: bool

    @property
    def key(self) -> tuple[object, ...]:
        return "product", *self


def source_of_product(kernel: Product) -> str:
    code, dtype = Code(), kernel.dtype
    arguments = Arguments(code)
    a, b, out = (arguments.pointer() for _ in range(3))
    sizes, steps = ([arguments.take() for _ in range(4)] for _ in range(2))
    count, height, width, depth = sizes
    with claims(code) as chunk:
        spans = []
        for size, step in zip(sizes, steps, strict=True):
            parts = (size + step - 1) // step
            start, chunk = chunk % parts * step, chunk // parts
            spans.append(Span(start, lesser(start + step, size)))
        matrices, rows, columns, terms = spans
        with code.loop(*matrices) as number, code.loop(*columns, BAND) as band:
            layer = terms.start // steps[-1] * count + number
            left = offset(a, dtype, number * height * depth)
            right = offset(b, dtype, number * depth * width)
            Gemm(
                dtype,
                Matrix(left, height if kernel.flip_a else depth, kernel.flip_a),
                Matrix(right, depth if kernel.flip_b else width, kernel.flip_b),
                Matrix(offset(out, dtype, layer * height * width), width),
            ).block(rows, Span(band, lesser(band + BAND, columns.stop)), terms)
    return code.text()


class SegmentProduct(NamedTuple):
    """A thread owns a band of columns, for one chunk of a schedule of groups.

    It multiplies each group's rows of `a` by its matrix of `b`. An `outer` one sums the outer
    products of its rows of `a` and `b` instead. Its arguments are the chunks, the offsets, the
    order and whether there is one, the widths of `a` and of `out`, and then `a`, `b`, `out` and the
    results of parts.
    """

    dtype: str
    outer: bool

    @property
    def key(self) -> tuple[object, ...]:
        return "segment product", *self


def source_of_segment_product(kernel: SegmentProduct) -> str:
    code, dtype = Code(), kernel.dtype
    arguments = Arguments(code)
    chunks, offsets, order = (arguments.pointer() for _ in range(3))
    is_ordered, height, width = arguments.take("bool"), arguments.take(), arguments.take()
    a, b, out, partials = (arguments.pointer() for _ in range(4))
    bands, features = (width + BAND - 1) // BAND, Span(code.constant(0), height)
    with claims(code) as number:
        first_group, end_group, first_place, end_place, part = fields_of_chunk(
            chunks, number // bands
        )

        def pick(place: Vec) -> Vec:
            # With no order, this reads the first entry of whatever stands in for it.
            safe = select(is_ordered & (place < end_place), place, 0)
            return select(is_ordered, load(offset(order, "int64", safe), "int64"), place)

        left = number % bands * BAND
        columns = Span(left, lesser(left + BAND, width))
        with code.loop(first_group, end_group) as group:
            places = Span(*places_of(offsets, group, first_place, end_place))
            rows = Matrix(a, height, kernel.outer, pick)
            if kernel.outer:
                own, at = select(part < 0, out, partials), select(part < 0, group, part)
                result = Matrix(offset(own, dtype, at * height * width), width)
                gemm = Gemm(dtype, rows, Matrix(b, width, pick=pick), result)
                gemm.block(features, columns, places)
            else:
                weight = Matrix(offset(b, dtype, group * height * width), width)
                with code.when(places.start < places.stop):
                    gemm = Gemm(dtype, rows, weight, Matrix(out, width, pick=pick))
                    gemm.block(places, columns, features)
    return code.text()
