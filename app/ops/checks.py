"""Checks that several ops share."""

from collections.abc import Mapping, Sequence

from app.errors import Code, Problem
from app.graph.core import Value
from app.graph.sizes import Dim, Dims, differ, is_open, stretches
from app.ops.record import GRAD_OUT
from app.tensors import DType


def axis_of(axis: int, rank: int, tensor: str, parameter: str = "axis") -> int:
    """The axis counted from the front. A 0-d tensor counts as one element on one axis."""
    count = max(rank, 1)
    if not -count <= axis < count:
        raise Problem(
            Code.INVALID_PARAMETER,
            f"{parameter} is {axis}, but {tensor} has {rank} dimensions: "
            f"it must be from {-count} to {count - 1}",
            parameter,
        )
    return axis % count


def distinct_axes(
    axes: Sequence[int], rank: int, tensor: str, parameter: str = "axes"
) -> tuple[int, ...]:
    """Counted from the front."""
    counted = tuple(axis_of(axis, rank, tensor, parameter) for axis in axes)
    for axis in counted:
        if counted.count(axis) > 1:
            detail = f"{parameter} is {tuple(axes)}, which names axis {axis} of {tensor}"
            raise Problem(Code.INVALID_PARAMETER, f"{detail} more than once", parameter)
    return counted


def wrong_shape(name: str, shape: Dims, needed: str) -> Problem:
    return Problem(Code.INVALID_SHAPE, f"{name} has shape {shape}, but {needed}", name)


def check_broadcast(values: Mapping[str, Value]) -> None:
    rank = max(each.rank for each in values.values())
    sizes: list[Dim] = [1] * rank
    owners = [""] * rank
    for name, value in values.items():
        for axis, size in enumerate(value.shape, rank - value.rank):
            if sizes[axis] == 1 or is_open(sizes[axis]):
                sizes[axis], owners[axis] = size, name
            elif not stretches(size, sizes[axis]):
                other = owners[axis]
                needed = (
                    f"it must broadcast with {other}, of shape {values[other].shape}: "
                    f"on axis {axis - rank} the sizes are {size} and {sizes[axis]}"
                )
                raise wrong_shape(name, value.shape, needed)


def check_like(given: Value, shape: Dims, name: str = GRAD_OUT, like: str = "out") -> None:
    """A gradient or a tangent has the shape of its tensor, or is one number."""
    if given.rank and differ(given.shape, shape):
        raise wrong_shape(name, given.shape, f"it must be one number, or {shape} like {like}")


def stretched_like(
    given: Value, shape: Dims, dtype: DType, name: str = GRAD_OUT, like: str = "out"
) -> Value:
    """The same, in its tensor's shape and dtype. One number is not yet rounded to a half type."""
    check_like(given, shape, name, like)
    return (
        given.astype(dtype) if given.rank else given.widened().broadcast_to(shape).narrowed(dtype)
    )
