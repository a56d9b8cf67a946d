"""The checks of a call. The front process runs them on headers, and a worker on what it unpacks."""

from functools import lru_cache

from app.calls.options import CallOptions
from app.engine import Outline, Plan, plan
from app.engine.differentiate import Stop
from app.errors import Code, Problem
from app.formats.common import listed
from app.formats.reply import Format
from app.memory import Memory
from app.ops import find_op
from app.ops.record import Specs
from app.settings import Limits
from app.tensors import TensorSpec, name_of

_Pairs = tuple[tuple[str, TensorSpec], ...]


def _check_inputs(op_name: str, pairs: _Pairs) -> None:
    specs = dict(pairs)
    op = find_op(op_name).for_inputs(specs)
    if missing := op.missing_from(specs):
        detail = f"{missing} is missing: {op.name} needs {op.needs}, and got {listed(specs)}"
        raise Problem(Code.MISSING_TENSOR, detail, missing)
    for name, each in op.tensors.items():
        if name in specs and (dtype := name_of(specs[name].dtype)) not in each.dtypes:
            detail = f"{name} is {dtype}, but must be one of {', '.join(each.dtypes)}"
            raise Problem(Code.INVALID_DTYPE, detail, name)


def checked_plan(
    options: CallOptions, specs: Specs, limits: Limits, stop: Stop, made: Outline | None = None
) -> Plan:
    """For one item. `stop` may raise, to end the planning of a long program."""
    if options.is_of_an_op:
        return _plan_of_an_op(options, tuple(specs.items()), limits.max_call_bytes)
    return _within(limits.max_call_bytes, options, plan(options.call, specs, stop, made))


@lru_cache(maxsize=1024)
def _plan_of_an_op(options: CallOptions, specs: _Pairs, max_bytes: int) -> Plan:
    assert isinstance(options.call.target, str)
    _check_inputs(options.call.target, specs)
    return _within(max_bytes, options, plan(options.call, dict(specs)))


def _within(max_bytes: int, options: CallOptions, planned: Plan) -> Plan:
    if not options.dry_run and planned.span > max_bytes:
        budget = Memory(max_bytes)
        for name, spec in planned.results.items():
            budget.charge(spec.shape, spec.dtype, name)
    return planned


def reply_format(options: CallOptions, request: Format, planned: Plan) -> Format | None:
    """None if all is kept, and nothing is left to return."""
    if not planned.returned:
        return None
    return options.preference.choose(request, planned.returned, planned.shares_rows)
