"""Reading and writing through pointers: `p[i]`, `p + i`, `if p`, and vector loads and stores.

Nothing here checks bounds. A vector access takes the number of elements that are left, and touches
no more than that, so one loop serves the body and the tail of a row.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from app.kernels.cpu.lang.storage import decoded, encoded
from app.kernels.cpu.lang.types import (
    I32,
    I64,
    LANES,
    WIDE_LANES,
    PointerType,
    bits_of,
    builtin,
    call_llvm,
    converted,
    shuffle,
    splat,
    suffix,
)

CACHE_LINE = 64
# The processor's own prefetcher stops at each page, so `read_ahead` keeps a page ahead of it.
_PAGE_BYTES = 4096


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    return lambda pointer, at: pointer.scalar if isinstance(pointer, PointerType) else None


@type_callable(operator.setitem)
def _type_write(context: Any) -> Any:
    return lambda pointer, at, value: types.none if isinstance(pointer, PointerType) else None


@type_callable(operator.add)
def _type_advance(context: Any) -> Any:
    return lambda pointer, by: pointer if isinstance(pointer, PointerType) else None


@type_callable(bool)
def _type_is_given(context: Any) -> Any:
    return lambda pointer: types.boolean if isinstance(pointer, PointerType) else None


def _element_at(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


lower_builtin(operator.add, PointerType, types.Integer)(_element_at)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    stored = builder.load(_element_at(context, builder, signature, args), align=1)
    return decoded(builder, signature.args[0].element, stored)


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer, _, value = signature.args
    stored = encoded(
        builder, pointer.element, context.cast(builder, args[2], value, pointer.scalar)
    )
    builder.store(stored, _element_at(context, builder, signature, args), align=1)
    return context.get_dummy_value()


@lower_builtin(bool, PointerType)
def _is_given(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return cgutils.is_not_null(builder, args[0])


def _as_vectors(builder: Any, pointer: Any, lanes: int) -> Any:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, I32), lanes))


def _is_whole(builder: Any, count: Any, lanes: int) -> Any:
    return builder.icmp_signed(">=", count, I64(lanes))


def _has_masked_access(kind: ir.VectorType) -> bool:
    """For 16-bit elements LLVM would unroll a branch for each lane, which is slow to compile."""
    return bool(kind.element != ir.IntType(16))


def _load_part(builder: Any, address: Any, count: Any, mask: Any) -> Any:
    kind = address.type.pointee
    if _has_masked_access(kind):
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        return call_llvm(builder, name, kind, address, I32(1), mask, kind(None))
    staged = cgutils.alloca_once(builder, kind)
    cgutils.raw_memcpy(builder, staged, address, count, 2)
    return builder.load(staged)


@builtin
def load(typing: Any, pointer: Any, count: Any, filler: Any) -> Any:
    """The next vector. Lanes past `count`, which is not negative, hold `filler`."""
    result, lanes = pointer.vector, pointer.lanes

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _as_vectors(builder, args[0], lanes)
        slot = cgutils.alloca_once(builder, context.get_value_type(result))
        with builder.if_else(_is_whole(builder, args[1], lanes), likely=True) as (whole, partial):
            with whole:
                stored = builder.load(address, align=1)
                builder.store(decoded(builder, pointer.element, stored), slot)
            with partial:
                mask = _first_lanes(builder, args[1], lanes)
                real = decoded(
                    builder, pointer.element, _load_part(builder, address, args[1], mask)
                )
                fill = converted(context, builder, args[2], filler, result)
                builder.store(builder.select(mask, real, fill), slot)
        return builder.load(slot)

    return result(pointer, types.int64, filler), lower


def _store(builder: Any, pointer: Any, count: Any, stored: Any) -> None:
    kind = stored.type
    address = _as_vectors(builder, pointer, kind.count)
    with builder.if_else(_is_whole(builder, count, kind.count), likely=True) as (whole, partial):
        with whole:
            builder.store(stored, address, align=1)
        with partial:
            if _has_masked_access(kind):
                name = f"llvm.masked.store.{suffix(kind)}.p0"
                mask = _first_lanes(builder, count, kind.count)
                call_llvm(builder, name, ir.VoidType(), stored, address, I32(1), mask)
            else:
                staged = cgutils.alloca_once(builder, kind)
                builder.store(stored, staged)
                cgutils.raw_memcpy(builder, address, staged, count, 2)


def _alignment(pointer: PointerType) -> int:
    """In bytes: what a vector needs to go round the cache."""
    return min(pointer.lanes * bits_of(pointer.element) // 8, CACHE_LINE)


def _to_store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer, _, value = signature.args[:3]
    real = converted(context, builder, args[2], value, pointer.vector)
    return encoded(builder, pointer.element, real)


@builtin
def store(typing: Any, pointer: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes, or all."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _store(builder, args[0], args[1], _to_store(context, builder, signature, args))
        return context.get_dummy_value()

    return types.none(pointer, types.int64, value), lower


@builtin
def stream(typing: Any, pointer: Any, count: Any, value: Any, bypass: Any) -> Any:
    """As `store`. With `bypass` an aligned vector goes round the cache, which saves reading it."""
    size, lanes = _alignment(pointer), pointer.lanes

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = _to_store(context, builder, signature, args)
        misalignment = builder.and_(builder.ptrtoint(args[0], I64), I64(size - 1))
        is_aligned = cgutils.is_null(builder, misalignment)
        possible = builder.and_(is_aligned, _is_whole(builder, args[1], lanes))
        with builder.if_else(builder.and_(args[3], possible)) as (around, through):
            with around:
                write = builder.store(stored, _as_vectors(builder, args[0], lanes), align=size)
                write.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                # Or LLVM merges the two stores into one plain store.
                nothing = ir.FunctionType(ir.VoidType(), [])
                builder.asm(nothing, "", "", [], side_effect=True)
            with through:
                _store(builder, args[0], args[1], stored)
        return context.get_dummy_value()

    return types.none(pointer, types.int64, value, types.boolean), lower


@builtin
def to_border(typing: Any, pointer: Any) -> Any:
    """The number of elements, at most one vector of them, after which `stream` can bypass."""
    itemsize = bits_of(pointer.element) // 8

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = builder.udiv(builder.ptrtoint(args[0], I64), I64(itemsize))
        return builder.sub(I64(pointer.lanes), builder.and_(element, I64(pointer.lanes - 1)))

    return types.int64(pointer), lower


def _prefetch(builder: Any, pointer: Any, nbytes: Any) -> None:
    start = builder.bitcast(pointer, cgutils.voidptr_t)
    with cgutils.for_range_slice(builder, I64(0), nbytes, I64(CACHE_LINE)) as (offset, _):
        line = builder.gep(start, [offset])
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


@builtin
def prefetch(typing: Any, pointer: Any, count: Any) -> Any:
    """Ask for the cache lines of `count` elements. Any address is safe."""
    itemsize = bits_of(pointer.element) // 8

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _prefetch(builder, args[0], builder.mul(args[1], I64(itemsize)))
        return context.get_dummy_value()

    return types.none(pointer, types.int64), lower


@builtin
def read_ahead(typing: Any, pointer: Any, count: Any) -> Any:
    """Before `count` elements of an array that is read in order, `prefetch` as many later ones."""
    itemsize = bits_of(pointer.element) // 8

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        later = builder.gep(args[0], [I64(_PAGE_BYTES // itemsize)])
        _prefetch(builder, later, builder.mul(args[1], I64(itemsize)))
        return context.get_dummy_value()

    return types.none(pointer, types.int64), lower


@builtin
def copy_bytes(typing: Any, source: Any, target: Any, count: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.raw_memcpy(builder, args[1], args[0], args[2], 1)
        return context.get_dummy_value()

    return types.none(source, target, types.int64), lower


@builtin
def transpose_block(typing: Any, source: Any, source_step: Any, target: Any, step: Any) -> Any:
    """Transpose `LANES` rows of `LANES` items, in registers."""
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def row(pointer: Any, stride: Any, number: int) -> Any:
            return _as_vectors(
                builder, builder.gep(pointer, [builder.mul(stride, I64(number))]), LANES
            )

        rows = [builder.load(row(args[0], args[1], number), align=1) for number in range(LANES)]
        for _ in range(half.bit_length()):
            rows = [
                shuffle(builder, rows[number], rows[number + half], lanes)
                for number in range(half)
                for lanes in zips
            ]
        for number, value in enumerate(rows):
            builder.store(value, row(args[2], args[3], number), align=1)
        return context.get_dummy_value()

    return types.none(source, types.int64, target, types.int64), lower


def _known(kind: Any, value: float, pointer: PointerType) -> Any:
    return kind(pointer), lambda context, *_: context.get_constant(kind, value)


@builtin
def lowest(typing: Any, pointer: Any) -> Any:
    """The value that none of the pointer's elements is below."""
    return _known(pointer.scalar, -math.inf if "float" in pointer.element else -(1 << 63), pointer)


@builtin
def in_wide_vectors(typing: Any, pointer: Any) -> Any:
    """The same address, for loads and stores of `WIDE_LANES`."""
    wide = PointerType(pointer.element, WIDE_LANES)
    return wide(pointer), lambda context, builder, signature, args: args[0]


@builtin
def lanes_of(typing: Any, pointer: Any) -> Any:
    return _known(types.int64, pointer.lanes, pointer)


@builtin
def is_double(typing: Any, pointer: Any) -> Any:
    return _known(types.boolean, pointer.element == "float64", pointer)
