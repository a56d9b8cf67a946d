"""The compilation units: a source file with its macros."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from app.kernels.interface import GRADIENT, LOG, SAVED, Reduce
from app.tensors import BOOL, FLOATS, INTEGERS, NUMBERS

WARP, BLOCK = 32, 256
# The values of a slice that one thread holds, and the most threads that share a slice.
HELD, LARGEST_TEAM = 16, 512
SUMMARY_BYTES = 32
SOFTMAX_FORMS = [log | way for log in (0, LOG) for way in (0, GRADIENT, GRADIENT | SAVED)]
ITEM_SIZES = (16, 8, 4, 2, 1)
# The leaders of a segment that one thread holds, and the size of each.
MOST_LEADERS, LEADER_BYTES = 8, 16
# The side of the square of a product that one block makes, and the most rows that it sums over.
TILE, PART_ROWS = 64, 1024


class Module(NamedTuple):
    source: str
    macros: tuple[str, ...]
    # Of a generated module, for which `source` is only a name.
    text: str | None = None


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _module(source: str, **macros: object) -> Module:
    return Module(source, tuple(f"-D{name}={value}" for name, value in macros.items()))


class Reduction(NamedTuple):
    """A struct of reducers.cuh, with upper bounds on its sizes that the compiler checks."""

    struct: str
    state_bytes: int
    memo_bytes: int


def reduction(reduce: Reduce, dtype: str) -> Reduction:
    real = 8 if dtype.endswith("64") else 4
    if dtype in INTEGERS and reduce in ("mean", "prod"):
        return Reduction("IntegerMean" if reduce == "mean" else "IntegerProduct", 24, 1)
    return {
        "assign": Reduction("Assign", 24, 16),
        "sum": Reduction("Sum", 8, real),
        "mean": Reduction("Mean", 16, real),
        "prod": Reduction("Product", 40, 40),
        "max": Reduction("Max", 16, 2 * real),
        "min": Reduction("Min", 16, 2 * real),
    }[reduce]


INDICES = _module("indices.cu")


def convert(source: str, target: str) -> Module:
    return _module("convert.cu", VALUE=source, TARGET=target)


def move(itemsize: int) -> Module:
    return _module("move.cu", VALUE=f"uint{8 * itemsize}")


def total(source: str, target: str) -> Module:
    return _module("total.cu", VALUE=source, TARGET=target)


def scatter(reduce: Reduce, dtype: str) -> Module:
    struct, state, memo = reduction(reduce, dtype)
    return _module("scatter.cu", VALUE=dtype, REDUCTION=struct, STATE_BYTES=state, MEMO_BYTES=memo)


def dense_softmax(dtype: str, across: bool, pack: int, form: int) -> Module:
    shape = {"HELD": HELD, "LARGEST_TEAM": LARGEST_TEAM, "ACROSS": int(across), "PACK": pack}
    return _module("dense_softmax.cu", VALUE=dtype, FORM=form, **shape)


def grouped_softmax(dtype: str, form: int) -> Module:
    return _module("grouped_softmax.cu", VALUE=dtype, FORM=form, STATE_BYTES=SUMMARY_BYTES)


def top_rows(dtype: str, held: int) -> Module:
    return _module("top_rows.cu", VALUE=dtype, HELD=held, STATE_BYTES=held * LEADER_BYTES)


def segment_matmul(dtype: str) -> Module:
    return _module("segment_matmul.cu", VALUE=dtype, TILE=TILE, PART_ROWS=PART_ROWS)


def for_dtype(dtype: str) -> Iterator[Module]:
    """All that calls on values of this dtype launch, conversions from unusual dtypes aside."""
    yield INDICES
    yield from map(move, ITEM_SIZES)
    yield from (convert(*pair) for pair in (("int32", "int64"), ("int64", "int32")))
    yield from (convert(source, dtype) for source in (dtype, "float64", "int64"))
    yield from (convert(dtype, "float64"), convert("int64", "int64"), convert("int64", BOOL))
    reduce: Reduce
    for reduce in ("assign", "sum", "mean", "prod", "max", "min"):
        yield scatter(reduce, dtype)
    if dtype in ("float32", "float64", "int64"):
        yield from (top_rows(dtype, held) for held in (1, MOST_LEADERS))
    if dtype in ("float32", "float64"):
        yield segment_matmul(dtype)
    if dtype in FLOATS:
        yield from (grouped_softmax(dtype, form) for form in SOFTMAX_FORMS)
        yield from (total(*pair) for pair in itertools.product((dtype, "float64"), repeat=2))
        for across, pack in ((True, 1), (False, 1), (False, 128 // int(dtype[-2:]))):
            yield from (dense_softmax(dtype, across, pack, form) for form in SOFTMAX_FORMS)


def everything() -> set[Module]:
    """For the check that all of it compiles."""
    conversions = {convert(source, target) for source in (*NUMBERS, BOOL) for target in FLOATS}
    conversions |= {convert(source, "int64") for source in INTEGERS}
    # One of each kind stands for the other casts.
    conversions |= {convert("float16", "int8"), convert("float32", "uint64")}
    conversions |= {convert("bfloat16", BOOL), convert(BOOL, BOOL)}
    return conversions.union(*map(for_dtype, NUMBERS))
