"""The npz file of `scipy.sparse.save_npz`, as the COO tensor that SciPy's `tocoo` would give."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from app.errors import Code, Problem, excerpt
from app.formats import npz
from app.formats.common import damaged, listed
from app.memory import Memory
from app.tensors import HALVES, INT64, MAX_RANK, STRING, Array, Shape, TensorSpec, name_of

TENSORS = ("indices", "values", "shape")
# The members that SciPy may write.
PARTS = frozenset(
    ("format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets", "_is_array")
)

_RESULTS = ("out", "out_indices")


def is_sparse_file(members: Collection[str]) -> bool:
    return all(part in members for part in ("format", "shape", "data"))


def _damaged(fault: str) -> Problem:
    return damaged(f"the SciPy file is damaged: {fault}")


class _File(NamedTuple):
    parts: Mapping[str, Array]
    memory: Memory

    def part(self, name: str, rank: int) -> Array:
        if name not in self.parts:
            raise _damaged(f"it has no member {name}")
        array = self.parts[name]
        if array.ndim != rank:
            raise _damaged(f"{name} has the shape {array.shape}, but must be {rank}-D")
        return array

    def integers(self, name: str, rank: int = 1) -> Array:
        array = self.part(name, rank)
        if array.dtype.kind not in "iu":
            raise _damaged(f"{name} is {name_of(array.dtype)}, but must hold integers")
        return array

    def new_indices(self, rank: int, entries: int) -> Array:
        return self.memory.empty((rank, entries), INT64, "indices")


def read(parts: Mapping[str, Array], memory: Memory) -> dict[str, Array]:
    """Time and memory follow the members' sizes, never `shape`."""
    file = _File(parts, memory)
    label = file.part("format", 0).item()
    layout = label.decode("latin-1") if isinstance(label, bytes) else label
    if layout not in _LAYOUTS:
        detail = (
            f"the SciPy file has the format {excerpt(layout)}, not one of {', '.join(_LAYOUTS)}"
        )
        raise Problem(Code.UNSUPPORTED_FORMAT, detail)
    shape = tuple(file.integers("shape")[: MAX_RANK + 1].tolist())
    ranks, expand = _LAYOUTS[layout]
    if len(shape) not in ranks or not all(0 <= size < 1 << 63 for size in shape):
        raise _damaged(f"{layout} cannot have the shape {excerpt(shape)}")
    indices, values = expand(file, shape)
    return {"indices": indices, "values": values, "shape": np.array(shape, INT64)}


def _first_outside(positions: Array, size: int) -> int | None:
    if positions.size:
        for place in (positions.argmin(), positions.argmax()):
            if not 0 <= int(positions[place]) < size:
                return int(place)
    return None


def _check_positions(name: str, positions: Array, entries: int, size: int) -> None:
    if len(positions) != entries:
        raise _damaged(f"{name} has {len(positions)} entries, but data has {entries}")
    if (place := _first_outside(positions, size)) is not None:
        raise _damaged(f"{name}[{place}] is {positions[place]}, but its axis has size {size}")


def _coo(file: _File, shape: Shape) -> tuple[Array, Array]:
    values = file.part("data", 1)
    if "coords" in file.parts:
        coords = file.integers("coords", 2)
        # An empty array may claim any number of rows.
        count, axes = len(coords), {f"coords[{i}]": c for i, c in enumerate(coords[:MAX_RANK])}
    else:
        count, axes = 2, {name: file.integers(name) for name in ("row", "col")}
    if count != len(shape):
        raise _damaged(f"it has coordinates for {count} axes, but the shape {shape}")
    indices = file.new_indices(count, len(values))
    for (name, positions), size, row in zip(axes.items(), shape, indices, strict=True):
        _check_positions(name, positions, len(values), size)
        row[:] = positions
    return indices, values


def _lines(file: _File, data: Array, lines: int, width: int) -> tuple[Array, Array]:
    """From `indptr` and `indices`: each entry's line and its place in that line, and its data."""
    starts, places = file.integers("indptr"), file.integers("indices")
    if len(starts) != lines + 1:
        raise _damaged(f"indptr has {len(starts)} entries, but the shape needs {lines + 1}")
    file.memory.require(len(starts), "indptr")
    if starts[0] != 0:
        raise _damaged(f"indptr begins with {starts[0]}, not 0")
    if (falls := starts[1:] < starts[:-1]).any():
        at = int(falls.argmax()) + 1
        raise _damaged(f"indptr falls from {starts[at - 1]} to {starts[at]} at indptr[{at}]")
    # SciPy allows spare room after the last entry.
    entries = int(starts[-1])
    if entries > len(data):
        raise _damaged(f"indptr ends at {entries}, but data has {len(data)} entries")
    _check_positions("indices", places[:entries], entries, width)
    pairs = file.new_indices(2, entries)
    file.memory.require((3 * lines + entries) * INT64.itemsize, "indices")
    pairs[0] = np.repeat(np.arange(lines), np.diff(starts).astype(INT64, copy=False))
    pairs[1] = places[:entries]
    return pairs, data[:entries]


def _csr(file: _File, shape: Shape) -> tuple[Array, Array]:
    pairs, values = _lines(file, file.part("data", 1), *(1, *shape)[-2:])
    return pairs[-len(shape) :], values


def _csc(file: _File, shape: Shape) -> tuple[Array, Array]:
    pairs, values = _lines(file, file.part("data", 1), shape[1], shape[0])
    indices = file.new_indices(2, len(values))
    indices[:] = pairs[::-1]
    return indices, values


def _bsr(file: _File, shape: Shape) -> tuple[Array, Array]:
    data = file.part("data", 3)
    _, height, width = data.shape
    if not height or not width or shape[0] % height or shape[1] % width:
        raise _damaged(f"blocks of {height} by {width} do not tile the shape {shape}")
    corners, blocks = _lines(file, data, shape[0] // height, shape[1] // width)
    indices = file.new_indices(2, blocks.size)
    if blocks.size:
        file.memory.require(max(height, width) * INT64.itemsize, "indices")
        rows, columns = indices.reshape(2, *blocks.shape)
        corners *= [[height], [width]]
        np.add(corners[0, :, None, None], np.arange(height)[:, None], out=rows)
        np.add(corners[1, :, None, None], np.arange(width), out=columns)
    return indices, blocks.reshape(-1)


def _dia(file: _File, shape: Shape) -> tuple[Array, Array]:
    """Zeros are no entries here: they are how the format fills the gaps in a diagonal."""
    data, offsets = file.part("data", 2)[:, : shape[1]], file.integers("offsets")
    if len(offsets) != len(data):
        raise _damaged(f"it has {len(offsets)} offsets for {len(data)} diagonals")
    # About this many arrays of an index for each entry are alive at once.
    file.memory.require(8 * int(np.count_nonzero(data)) * INT64.itemsize, "indices")
    diagonals, columns = np.nonzero(data)
    rows = columns - offsets[diagonals].astype(INT64, copy=False)
    inside = np.flatnonzero((rows >= 0) & (rows < shape[0]))
    order = inside[np.lexsort((columns[inside], rows[inside]))]
    indices = file.new_indices(2, len(order))
    indices[0], indices[1] = rows[order], columns[order]
    values = file.memory.empty(order.shape, data.dtype, "values")
    values[:] = data[diagonals[order], indices[1]]
    return indices, values


# The ranks that each may have, and what gives its indices and values.
_LAYOUTS: dict[str, tuple[Collection[int], Callable[[_File, Shape], tuple[Array, Array]]]] = {
    "csr": ((1, 2), _csr),
    "csc": ((2,), _csc),
    "coo": (range(1, MAX_RANK + 1), _coo),
    "bsr": ((2,), _bsr),
    "dia": ((2,), _dia),
}


def _unfit(reason: str, remedy: str = "use format=npz") -> Problem:
    return Problem(Code.INVALID_PARAMETER, f"format=scipy {reason}: {remedy}", "format")


def check_fit(results: Mapping[str, TensorSpec]) -> None:
    if results.keys() != set(_RESULTS):
        reason = f"holds just out and out_indices, but the results are {listed(results)}"
        if results.keys() > set(_RESULTS):
            raise _unfit(reason, "add outputs=out,out_indices, or use format=npz")
        raise _unfit(reason)
    values, indices = (results[name] for name in _RESULTS)
    if values.rank != 1:
        raise _unfit(f"has no dense dimensions, but out has the shape {values.sizes}")
    if name_of(values.dtype) in (*HALVES, STRING):
        reason = f"cannot hold out, as SciPy has no {name_of(values.dtype)}"
        raise _unfit(reason, "ask for dtype=float32, or use format=npz")
    if indices.rank != 2 or indices.dtype.kind not in "iu":
        raise _unfit("needs out_indices to be integers of the shape (dimensions, entries)")


def write(results: Mapping[str, Array], shape: Array | None, memory: Memory) -> bytes:
    """A `coo_array`, which keeps the order of the entries."""
    check_fit({name: TensorSpec.of(array) for name, array in results.items()})
    values, indices = (results[name] for name in _RESULTS)
    if shape is None or shape.ndim != 1 or shape.dtype.kind not in "iu":
        raise _unfit("needs an input named shape, a 1-D tensor of integers")
    if not 0 < len(shape) <= MAX_RANK or _first_outside(shape, 1 << 63) is not None:
        raise _unfit(f"cannot hold the shape {excerpt(shape[: MAX_RANK + 1].tolist())}")
    if indices.shape != (len(shape), len(values)):
        needed = (len(shape), len(values))
        raise _unfit(f"needs out_indices to have the shape {needed}, not {indices.shape}")
    for axis, (positions, size) in enumerate(zip(indices, shape.tolist(), strict=True)):
        if (place := _first_outside(positions, size)) is not None:
            found = f"out_indices[{axis}, {place}] is {positions[place]}"
            raise _unfit(f"needs indices inside the shape, but {found} and the size is {size}")

    memory.require(2 * indices.size * INT64.itemsize + values.nbytes, what="the SciPy reply")
    coords = indices.astype(INT64, copy=False)
    parts = {"row": coords[0], "col": coords[1]} if len(shape) == 2 else {"coords": coords}
    parts |= {"format": np.array(b"coo"), "shape": shape.astype(INT64), "data": values}
    return b"".join(npz.write(parts | {"_is_array": np.array(True)}))
