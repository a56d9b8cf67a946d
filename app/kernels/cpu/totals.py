"""Sums and means along the middle axis, in float64."""

import numpy as np

from app.kernels.cpu.copying import copy
from app.kernels.cpu.lang import (
    LANES,
    Local,
    Values,
    Vec,
    Wides,
    Work,
    claims,
    inline,
    kernel,
    load,
    store,
    sum_across,
    widen,
)
from app.kernels.cpu.team import Team, rows_in_chunk
from app.tensors import FLOAT64, Array, pieces

_TILE = 512
# The most terms that one lane adds up, so that a float64 sum does not drift.
_PART_TERMS = 2048
_BAND_ROWS = 8


def total(team: Team, x: Array, out: Array, mean: bool, factors: Array | None) -> None:
    outer, length, inner = x.shape
    part_rows = min(length, _PART_TERMS * (LANES if inner == 1 else 1))
    parts, tile = pieces(length, part_rows), min(inner, _TILE)
    partials = team.empty((outer, inner, parts), FLOAT64) if parts > 1 else None
    units, per_chunk = outer * parts * pieces(inner, tile), rows_in_chunk(part_rows * tile)
    divisor = length if mean else 1
    team.launch(
        _total, pieces(units, per_chunk), x, factors, out, partials, units, per_chunk,
        length, inner, part_rows, divisor, Local(tile + LANES),
    )  # fmt: skip
    if partials is not None:
        copy(team, np.add.reduce(partials, axis=2) / divisor, out)


@inline
def _terms(x: Values, factors: Values, at: int, left: int) -> Vec:
    terms = widen(load(x + at, left, 0))
    return terms * widen(load(factors + at, left, 0)) if factors else terms


def compile_wide() -> None:
    """Calls in float32 also sum float64 terms, such as the squares of a variance."""
    if "float64" not in _total.compiled:
        _total.compile("float64")


@kernel
def _total(
    work: Work, x: Values, factors: Values, out: Values, partials: Wides, units: int,
    per_chunk: int, length: int, inner: int, part_rows: int, divisor: int, sums: Wides,
) -> None:  # fmt: skip
    """A thread owns units: a tile of columns in one part of one plane's rows."""
    parts, tiles = (length + part_rows - 1) // part_rows, (inner + _TILE - 1) // _TILE
    zero = load(sums, 0, 0)
    for chunk in claims(work):
        for unit in range(chunk * per_chunk, min((chunk + 1) * per_chunk, units)):
            plane, part, left = unit, 0, 0
            if parts * tiles > 1:
                plane, part = unit // tiles // parts, unit // tiles % parts
                left = unit % tiles * _TILE
            start = plane * length + part * part_rows
            end = min(start + part_rows, (plane + 1) * length)
            span = min(_TILE, inner - left)

            if inner == 1:
                value = zero
                for at in range(start, end, LANES):
                    value += _terms(x, factors, at, end - at)
                sums[0] = sum_across(value)
            else:
                for first in range(start, end, _BAND_ROWS):
                    for j in range(0, span, LANES):
                        value = load(sums + j, LANES, 0) if first > start else zero
                        for row in range(first, min(first + _BAND_ROWS, end)):
                            value += _terms(x, factors, row * inner + left + j, span - j)
                        store(sums + j, LANES, value)

            for j in range(span):
                at = plane * inner + left + j
                if partials:
                    partials[at * parts + part] = sums[j]
                else:
                    out[at] = sums[j] / divisor if divisor > 1 else sums[j]
