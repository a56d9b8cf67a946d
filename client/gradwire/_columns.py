"""Tables and columns of pandas, Polars and Arrow, as NumPy arrays. It imports none of them."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gradwire._errors import InvalidRequest


def _is(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def is_table(value: Any) -> bool:
    return (
        _is(value, "pandas", "DataFrame")
        or _is(value, "polars", "DataFrame")
        or _is(value, "pyarrow", "Table", "RecordBatch")
    )


def columns_of(table: Any, picked: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """By name. `picked` has the column for each name, and may name a level of pandas' index."""
    if _is(table, "pandas", "DataFrame"):
        pairs = list(table.items())
        levels = [n for n in table.index.names if picked and n is not None and n not in table]
        pairs += [(level, table.index.get_level_values(level)) for level in levels]
    elif _is(table, "polars", "DataFrame"):
        pairs = [(column.name, column) for column in table.get_columns()]
    else:
        pairs = list(zip(table.column_names, table.columns, strict=True))
    columns, counts = {str(n): column for n, column in pairs}, Counter(str(n) for n, _ in pairs)
    labels = {n: str(label) for n, label in picked.items()} if picked else {n: n for n in columns}
    for name, label in labels.items():
        if counts[label] > 1:
            detail = f"the table has {counts[label]} columns named {label!r}; rename one"
            raise InvalidRequest(detail, "duplicate_tensor", None, name)
        if label not in columns:
            detail = f"columns asks for {label!r}, but the table has {list(columns)[:20]}"
            raise InvalidRequest(detail, "missing_tensor", None, name)
    return {name: columns[label] for name, label in labels.items()}


def converted(name: str, value: Any) -> Any:
    """An array for a table or a column. Anything else is given back as it is."""
    if _is(value, "pandas", "Series", "Index") or (
        _is(value, "pandas.api.extensions", "ExtensionArray")
    ):
        return _of_pandas(name, value)
    if _is(value, "polars", "Series"):
        return _of_polars(name, value)
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return _of_arrow(name, value)
    return _matrix(name, value) if is_table(value) else value


def _matrix(name: str, table: Any) -> NDArray[Any]:
    """A table as one tensor, with its columns side by side."""
    if _is(table, "pandas", "DataFrame"):
        types = set(table.dtypes)
        if len(types) == 1 and isinstance(dtype := types.pop(), np.dtype) and dtype.kind in "biuf":
            return np.asarray(table)
        pairs = list(table.items())
    else:
        pairs = list(columns_of(table).items())
    columns = {n: (c, converted(f"column {c!r} of {name}", v)) for n, (c, v) in enumerate(pairs)}
    arrays = [array for _, array in columns.values()]
    kinds = [
        "number" if a.dtype.kind in "biufV" else a.dtype.kind.replace("O", "U") for a in arrays
    ]
    for (label, array), kind in zip(columns.values(), kinds, strict=True):
        if kind != kinds[0] or array.shape != arrays[0].shape:
            detail = f"{name} is a table whose columns {pairs[0][0]!r} and {label!r} hold different"
            detail += " things, so it is not one tensor; give the columns that you need"
            raise InvalidRequest(detail, "invalid_dtype", None, name)
    return np.stack(arrays, axis=1) if arrays else np.empty((len(table), 0))


def _refuse_nulls(name: str, nulls: Any, per_row: int = 1) -> None:
    if (found := np.flatnonzero(nulls)).size:
        detail = f"{name} has a null in row {found[0] // per_row}; fill or drop it"
        raise InvalidRequest(detail, "invalid_value", None, name)


def _common_length(name: str, lengths: Any, per_row: int = 1) -> int:
    lengths = np.asarray(lengths)
    if lengths.size and (odd := np.flatnonzero(lengths != lengths[0])).size:
        detail = f"{name} has a list of {lengths[odd[0]]} values in row {odd[0] // per_row}, "
        detail += f"but one of {lengths[0]} in row 0: all must be equal"
        raise InvalidRequest(detail, "invalid_shape", None, name)
    return int(lengths[0]) if lengths.size else 0


def _of_pandas(name: str, column: Any) -> NDArray[Any]:
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, pandas.ArrowDtype) and dtype.kind != "f":
        return _of_arrow(name, sys.modules["pyarrow"].array(column))
    if dtype.kind == "f":
        # To pandas a missing float and NaN are the same.
        plain = isinstance(dtype, np.dtype)
        wanted = getattr(dtype, "numpy_dtype", None)
        return np.asarray(column if plain else column.to_numpy(wanted, na_value=np.nan))
    _refuse_nulls(name, pandas.isna(column))
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return np.asarray(pandas.DatetimeIndex(column).tz_convert(None))
    values = np.asarray(
        column, getattr(dtype, "numpy_dtype", None) if dtype.kind in "biu" else None
    )
    if values.dtype.kind != "O" or not values.size:
        return values
    if all(isinstance(item, list | tuple | np.ndarray) for item in values):
        _common_length(name, [len(item) for item in values])
        return np.stack(
            [
                _of_pandas(name, pandas.Series(item))
                if np.asarray(item).dtype.kind == "O"
                else item
                for item in values
            ]
        )
    inferred = np.asarray(pandas.Series(values, dtype=object).infer_objects())
    return values if inferred.dtype.kind == "O" else inferred


def _of_polars(name: str, column: Any) -> NDArray[Any]:
    polars, shape = sys.modules["polars"], [len(column)]
    while True:
        per_row = max(int(np.prod(shape[1:])), 1)
        if column.null_count():
            _refuse_nulls(name, column.is_null().to_numpy(), per_row)
        if isinstance(column.dtype, polars.Array):
            column = column.arr.to_list()
        if not isinstance(column.dtype, polars.List):
            break
        shape.append(_common_length(name, column.list.len().to_numpy(), per_row))
        # An empty list would give a null.
        column = column.filter(column.list.len() > 0).explode()
    if isinstance(column.dtype, polars.Struct):
        return _matrix(name, column.struct.unnest()).reshape(*shape, len(column.dtype.fields))
    return np.asarray(column.to_numpy()).reshape(shape)


def _of_arrow(name: str, column: Any) -> NDArray[Any]:
    arrow, kind, shape = sys.modules["pyarrow"], column.type, [len(column)]
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    lists = arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray
    while True:
        per_row = max(int(np.prod(shape[1:])), 1)
        if isinstance(column, arrow.ExtensionArray):
            column = column.storage
        if isinstance(column, arrow.DictionaryArray):
            column = column.dictionary_decode()
        if column.null_count:
            _refuse_nulls(name, column.is_null().to_numpy(zero_copy_only=False), per_row)
        if not isinstance(column, lists) or isinstance(column, arrow.MapArray):
            break
        size = getattr(column.type, "list_size", None)
        shape.append(size or _common_length(name, column.value_lengths(), per_row))
        column = column.flatten()
    if column.type == arrow.binary(2):
        # As the server writes bfloat16.
        start, data = 2 * column.offset, column.buffers()[1] or b""
        values = np.frombuffer(data, ml_dtypes.bfloat16, len(column), start)
    else:
        values = np.asarray(column.to_numpy(zero_copy_only=False))
    if not isinstance(kind, arrow.FixedShapeTensorType):
        return values.reshape(shape)
    order = kind.permutation or range(len(kind.shape))
    return values.reshape(shape[0], *kind.shape).transpose(0, *(axis + 1 for axis in order))
