"""The dtypes and shapes of one op's results, also where the data decides a size of its inputs."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from app.errors import Code, Problem
from app.ops.record import Op, Params, Role, Specs, gradient_of
from app.tensors import FLOAT64, MAX_RANK, DType, TensorSpec, is_float, name_of

_PRIMES = (1009, 1013)
_MOST_TRIALS = 200


class Rule(NamedTuple):
    value_dtype: DType
    forward: dict[str, TensorSpec]
    gradients: dict[str, TensorSpec]
    rows_of_out: tuple[str, ...]


def rule_of(op: Op, params: Params, specs: Specs, numbers: Collection[str] = ()) -> Rule:
    """`numbers` names the inputs that are constants, which have no dtype of their own."""
    values = [name for name in op.tensors if name in specs and op.tensors[name].role is Role.VALUE]
    dtype = _shared_dtype(op, specs, [name for name in values if name not in numbers])
    unified = {**specs, **{name: specs[name]._replace(dtype=dtype) for name in values}}
    _check_inputs(op, unified)
    if any(spec.open_axes for spec in specs.values()):
        forward, rows_of_out = _by_trial(op, params, unified), ()
    else:
        forward, rows_of_out = op.infer(unified, params)  # type: ignore[assignment]
    floating = [name for name in values if is_float(specs[name].dtype) and is_float(dtype)]
    gradients = {gradient_of(name): specs[name] for name in floating} if op.differentiable else {}
    return Rule(dtype, forward, gradients, rows_of_out)


def _shared_dtype(op: Op, specs: Specs, values: list[str]) -> DType:
    """That of the tensors with axes. A single number takes it."""
    with_axes = [name for name in values if specs[name].rank]
    if not with_axes:
        leading = [name for name in values if op.tensors[name].leads]
        floats = [name for name in values if is_float(specs[name].dtype)]
        return next((specs[name].dtype for name in (*leading, *floats, *values)), FLOAT64)
    leader, *others = with_axes
    for name in others:
        if specs[name].dtype != specs[leader].dtype:
            raise Problem(
                Code.INVALID_DTYPE,
                f"{name} is {name_of(specs[name].dtype)} and {leader} is "
                f"{name_of(specs[leader].dtype)}, but they must have one dtype",
                name,
            )
    return specs[leader].dtype


def _check_inputs(op: Op, specs: Specs) -> None:
    for name, spec in specs.items():
        if name_of(spec.dtype) not in (allowed := op.tensors[name].dtypes):
            detail = f"{name} is {name_of(spec.dtype)}, but must be one of {', '.join(allowed)}"
            raise Problem(Code.INVALID_DTYPE, detail, name)
        if spec.rank > MAX_RANK:
            detail = f"{name} has {spec.rank} dimensions, but the limit is {MAX_RANK}"
            raise Problem(Code.INVALID_SHAPE, detail, name)


def _by_trial(op: Op, params: Params, specs: Specs) -> dict[str, TensorSpec]:
    """Runs the shape rule with stand-ins for the open sizes. What varies with them is open too.

    So no op needs a second, symbolic rule. The step is checked again once the sizes are known.
    """
    places = [(name, axis) for name, spec in specs.items() for axis in spec.open_axes]
    known = _sizes_in_sight(params, specs)
    generic = [(math.lcm(*known) * prime,) * len(places) for prime in _PRIMES]
    particular = itertools.chain(
        ((size,) * len(places) for size in known), itertools.product(known, repeat=len(places))
    )
    for trials in (generic, itertools.islice(particular, _MOST_TRIALS)):
        passed, faults = [], []
        for sizes in trials:
            try:
                closed = _closed(specs, dict(zip(places, sizes, strict=True)))
                passed.append(op.infer(closed, params).results)
            except Problem as fault:
                faults.append(fault)
        if passed:
            return {name: _agreed([each[name] for each in passed]) for name in passed[0]}
    code, detail, field = faults[0].args
    if code is Code.INVALID_SHAPE:
        detail += f" ({known[0]} stands for a size that the data decides; no other fits either)"
    raise Problem(code, detail, field)


def _sizes_in_sight(params: Params, specs: Specs) -> list[int]:
    """Those that an open size might have to equal, the largest first."""
    fixed = [[size for size in spec.sizes if size is not None] for spec in specs.values()]
    lists = [[abs(n) for n in value] for value in params.values() if isinstance(value, tuple)]
    quotients = (math.prod(given) // (math.prod(own) or 1) for given in lists for own in fixed)
    return sorted({1, *itertools.chain(*fixed, *lists, quotients)} - {0}, reverse=True)


def _closed(specs: Specs, sizes: dict[tuple[str, int], int]) -> Specs:
    def shape(name: str) -> Iterator[int]:
        return (sizes.get((name, axis), size) for axis, size in enumerate(specs[name].shape))

    return {name: TensorSpec(spec.dtype, tuple(shape(name))) for name, spec in specs.items()}


def _agreed(specs: list[TensorSpec]) -> TensorSpec:
    columns = zip(*(spec.sizes for spec in specs), strict=True)
    sizes = [column[0] if len(set(column)) == 1 else None for column in columns]
    open_axes = tuple(axis for axis, size in enumerate(sizes) if size is None)
    return TensorSpec(specs[0].dtype, tuple(size or 0 for size in sizes), open_axes)
