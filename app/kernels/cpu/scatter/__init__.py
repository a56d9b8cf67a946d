"""Scatter: brings a job into a form that a kernel takes, and picks the kernel."""

from dataclasses import replace
from typing import Any

import numpy as np

from app.errors import Code, Problem
from app.kernels.cpu.copying import copy
from app.kernels.cpu.gather import gather
from app.kernels.cpu.lang import LANES, Local
from app.kernels.cpu.scatter.assign import assign_lanes, assign_rows
from app.kernels.cpu.scatter.integers import MOST_IN_A_MEAN, integer_lanes
from app.kernels.cpu.scatter.lanes import fold_lanes
from app.kernels.cpu.scatter.product import multiply_lanes
from app.kernels.cpu.scatter.reducer import rule_of, streaming
from app.kernels.cpu.scatter.rows import reduce_rows
from app.kernels.cpu.team import Team, rows_in_chunk
from app.kernels.interface import OutOfRange, Scatter
from app.tensors import FLOAT64, INT64, Array, is_float, pieces

_SIGN_BIT = np.int64(-(1 << 63))


def scatter(team: Team, job: Scatter) -> None:
    dtype, inner = job.src.dtype, job.src.shape[2]
    exact_integers = not is_float(dtype) and job.reduce in ("mean", "prod")
    native = is_float(dtype) or dtype == INT64 or (dtype == np.int32 and not exact_integers)
    whole_rows = inner > 1 and job.index.shape[2] == 1
    if job.is_a_gather and job.grad_out is not None and job.grad_src is not None:
        gather(team, job.grad_out, job.index, job.grad_src, job.padded)
    elif not native and job.reduce != "assign":
        _as_int64(team, job)
    elif whole_rows and job.reduce == "assign":
        assign_rows(team, job)
    elif whole_rows and job.reduce != "prod" and not exact_integers:
        reduce_rows(team, job)
    elif inner > 1:
        _as_lanes(team, job)
    else:
        _along_lanes(team, job, exact_integers)


def _as_int64(team: Team, job: Scatter) -> None:
    """Sums and products wrap the same in any width, and the other results always fit."""
    assert job.out is not None
    # uint64 is shifted down by 2^63 where the order of values matters.
    shifted = job.src.dtype == np.uint64 and job.reduce in ("mean", "max", "min")

    def widened(array: Array) -> Array:
        wide = team.empty(array.shape)
        copy(team, array, wide)
        if shifted:
            wide ^= _SIGN_BIT
        return wide

    out = team.empty(job.out.shape)
    base = job.base
    if base is None and shifted:
        base = np.broadcast_to(np.uint64(0), out.shape)
    scatter(
        team,
        replace(job, src=widened(job.src), base=base if base is None else widened(base), out=out),
    )
    if shifted:
        out ^= _SIGN_BIT
    copy(team, out, job.out)


def _as_lanes(team: Team, job: Scatter) -> None:
    """Turn the middle axis to the end and back, so that a lane's random accesses stay in cache."""
    results = ("out", "grad_base", "grad_src")
    turned: dict[str, Any] = {}
    for name, array in vars(job).items():
        if isinstance(array, np.ndarray):
            outer, length, inner = array.shape
            turned[name] = team.empty((outer, inner, length), array.dtype)
            if name not in results:
                copy(team, array.transpose(0, 2, 1), turned[name])
    lanes = {name: a.reshape(len(a) * a.shape[1], a.shape[2], 1) for name, a in turned.items()}
    scatter(team, replace(job, **lanes))
    for name in results:
        if name in turned:
            copy(team, turned[name].transpose(0, 2, 1), getattr(job, name))


def _along_lanes(team: Team, job: Scatter, exact_integers: bool) -> None:
    lanes, count, _ = job.src.shape
    per_chunk = rows_in_chunk(count + job.size)
    gradients = (job.grad_out, job.grad_base, job.grad_src)
    slots, unused = Local(job.size + 1 + LANES), Local(0)
    extra: tuple[Any, ...]
    if job.reduce == "assign":
        own_copy = job.grad_out is not None and job.grad_base is None
        chosen, extra = assign_lanes, (*gradients, slots if own_copy else unused)
    elif exact_integers:
        if job.reduce == "mean" and count >= MOST_IN_A_MEAN:
            detail = f"{count} integers lie along the axis; the limit is {MOST_IN_A_MEAN - 1}"
            raise Problem(Code.RESULT_TOO_LARGE, detail)
        chosen, extra = integer_lanes, (slots, slots, slots)
    elif job.reduce == "prod":
        factors = unused if job.grad_src is None else Local(count)
        chosen, extra = multiply_lanes, (*gradients, slots, slots, slots, factors, factors)
    else:
        lost = slots if job.src.dtype == FLOAT64 else unused
        chosen, extra = fold_lanes, (*gradients, slots, slots, lost)
    if team.launch(
        chosen, pieces(lanes, per_chunk), lanes, per_chunk, job.size, count,
        job.index, count if len(job.index) > 1 else 0, job.padded,
        rule_of(job) | streaming(job.out, job.size),
        job.src, job.base, job.out, *extra,
    ):  # fmt: skip
        raise OutOfRange
