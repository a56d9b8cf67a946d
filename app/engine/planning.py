"""All that can be known of a call before its data is read."""

from typing import NamedTuple

from app.errors import Code, Problem, excerpt
from app.ops import find_op
from app.ops.checks import check_grad_out
from app.ops.record import GRAD_OUT, Op, Params, Role, Specs, gradient_of
from app.tensors import DType, TensorSpec, is_float, name_of


class Call(NamedTuple):
    """An op, its parameters, and the results that are wanted (None: all)."""

    op: str
    params: Params
    outputs: tuple[str, ...] | None = None


class Plan(NamedTuple):
    op: Op
    params: Params
    value_dtype: DType
    # The dtype that `grad_out` is converted to first. A backward op has no `out` of its own.
    out_dtype: DType | None
    # The wanted results, in the reply's order.
    results: dict[str, TensorSpec]
    wants_gradients: bool
    # Whether the op's rule gives all those results one first axis.
    shares_rows: bool


def plan(call: Call, specs: Specs) -> Plan:
    """For tensors whose names and dtypes the op accepts, each taken alone."""
    op = find_op(call.op)
    params = {**op.defaults, **call.params}
    values = [name for name in op.tensors if name in specs and op.tensors[name].role is Role.VALUE]
    dtype = _shared_dtype(specs, values)
    unified = {name: TensorSpec(dtype, specs[name].shape) for name in values}
    forward, rows_of_out = op.infer({**specs, **unified}, params)

    gradients = {}
    if op.differentiable and is_float(dtype):
        gradients = {
            gradient_of(name): specs[name] for name in values if is_float(specs[name].dtype)
        }
    has_own_pattern = any(extra.name in specs for extra in op.extras)
    if op.differentiable and GRAD_OUT in specs and not has_own_pattern:
        check_grad_out(specs[GRAD_OUT].shape, forward["out"])
    available = forward | gradients if GRAD_OUT in specs else forward
    for name in call.outputs or ():
        if name not in available:
            raise _no_such_result(name, list(available), name in gradients)
    results = (
        available if call.outputs is None else {name: available[name] for name in call.outputs}
    )

    same_rows = {"out", *rows_of_out, *map(gradient_of, rows_of_out)}
    return Plan(
        op,
        params,
        dtype,
        forward["out"].dtype if "out" in forward else None,
        results,
        wants_gradients=not op.differentiable or any(name in gradients for name in results),
        shares_rows=all(spec.rank for spec in results.values())
        and (len(results) == 1 or same_rows.issuperset(results)),
    )


def _shared_dtype(specs: Specs, values: list[str]) -> DType:
    """That of the tensors with axes. A single number takes it."""
    leader, *others = [name for name in values if specs[name].rank] or values[:1]
    for name in others:
        if specs[name].dtype != specs[leader].dtype:
            raise Problem(
                Code.INVALID_DTYPE,
                f"{name} is {name_of(specs[name].dtype)} and {leader} is "
                f"{name_of(specs[leader].dtype)}, but they must have one dtype",
                name,
            )
    return specs[leader].dtype


def _no_such_result(name: str, available: list[str], needs_grad_out: bool) -> Problem:
    reason = "needs grad_out in the body" if needs_grad_out else "is not a result of this call"
    detail = (
        f"outputs names {excerpt(name)}, which {reason}; its results are {', '.join(available)}"
    )
    return Problem(Code.INVALID_PARAMETER, detail, "outputs")
