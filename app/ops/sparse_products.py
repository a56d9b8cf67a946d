"""Products with a COO matrix, as gathers and scatters over its entries."""

from app.graph.core import Value
from app.graph.indexing import Along, Reducer, gather, scatter
from app.graph.indices import class_of, firsts
from app.graph.layout import take_slice, transpose
from app.graph.sizes import differ
from app.graph.totals import total
from app.kernels.interface import Reduce
from app.ops import coo
from app.ops.checks import wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Role
from app.ops.scatter import REDUCE_ALIASES
from app.tensors import FLOATS, INTEGERS, NUMBERS


def _check_indices(indices: Value) -> None:
    if indices.rank != 2 or differ(indices.shape[:1], (2,)):
        raise wrong_shape("indices", indices.shape, "it must be (2, entries): rows, then columns")


def _rows_and_columns(indices: Value) -> list[Value]:
    return [take_slice(indices, 0, axis, 1).reshape(indices.shape[1:]) for axis in (0, 1)]


def _sparse_matmul(indices: Value, values: Value, shape: Value, x: Value, reduce: Reduce) -> Value:
    _check_indices(indices)
    if values.rank and differ(values.shape, indices.shape[1:]):
        needed = f"indices has {indices.shape[1]} entries: it must be {indices.shape[1:]}"
        raise wrong_shape("values", values.shape, needed)
    if differ(shape.shape, (2,)):
        raise wrong_shape("shape", shape.shape, "it must list 2 sizes: rows and columns")
    if x.rank == 0:
        raise wrong_shape("x", x.shape, "it needs a row for each column of the sparse matrix")
    height = coo.count_rows(indices, shape, x)
    entries = values.widened().broadcast_to(indices.shape[1:])
    if reduce != "sum":
        # Only a sum is the same whether or not duplicates are added up first.
        count = coo.count_entries(indices, shape, entries)
        all_distinct = count == indices.shape[1]
        if not all_distinct:
            entries = scatter(entries, class_of(indices), count)
            indices = gather(indices, firsts(indices, count), Along(axis=1))
    rows, columns = _rows_and_columns(indices)
    terms = entries.reshape((*entries.shape, *[1] * (x.rank - 1))) * gather(x.widened(), columns)
    return scatter(terms, rows, height, reducer=Reducer(reduce)).narrowed(x.dtype)


def _sampled_matmul(indices: Value, a: Value, b: Value) -> Value:
    _check_indices(indices)
    if a.rank != 2:
        raise wrong_shape("a", a.shape, "it must be a matrix")
    if b.rank != 2 or differ(b.shape[:1], a.shape[1:]):
        needed = f"a, of shape {a.shape}, needs it to be a matrix with {a.shape[1]} rows"
        raise wrong_shape("b", b.shape, needed)
    rows, columns = _rows_and_columns(coo.within(indices, (a.shape[0], b.shape[1])))
    terms = gather(a.widened(), rows) * gather(transpose(b, (1, 0)).widened(), columns)
    return total(terms, [1]).reshape(indices.shape[1:]).narrowed(a.dtype)


_INDICES = Input("indices", "(2, entries): rows, then columns.", INTEGERS, Role.INDEX)

OPS = (
    Op(
        "sparse_matmul",
        "A sparse COO matrix times a dense one.",
        inputs=(
            _INDICES,
            Input("values", "One for each entry, or one number. Duplicates are summed.", NUMBERS),
            Input("shape", "The sparse matrix's rows and columns.", INTEGERS, Role.INDEX),
            Input("x", "The dense operand, with a row for each of those columns.", NUMBERS),
        ),
        parameters=(
            Parameter(
                "reduce",
                "How the products with the entries of a row combine. A row with none is 0.",
                "choice",
                "sum",
                choices=("sum", "mean", "max", "min"),
                aliases=REDUCE_ALIASES,
            ),
        ),
        define=_sparse_matmul,
        example=Example(
            {},
            {"indices": [[0, 0, 2], [0, 1, 1]], "values": [1, 2, 3], "shape": [3, 2], "x": [1, 10]},
            {"out": [21, 0, 30]},
        ),
    ),
    Op(
        "sampled_matmul",
        "The entries of `a @ b` at `indices`, without making the others.",
        inputs=(
            _INDICES,
            Input("a", "The left matrix.", FLOATS),
            Input("b", "The right matrix.", FLOATS),
        ),
        parameters=(),
        define=_sampled_matmul,
        example=Example(
            {},
            {"indices": [[0, 1], [1, 0]], "a": [[1, 2], [3, 4]], "b": [[1, 0], [0, 10]]},
            {"out": [20, 3]},
        ),
    ),
)
