"""A part of a resident tensor, which the server cuts out."""

from typing import Any

from gradwire._calls import Callee
from gradwire._errors import InvalidRequest, TraceError
from gradwire._recording import ACTIVE
from gradwire._subscripts import subscript
from gradwire._tensors import Tensor
from gradwire._traced import item_of


def part_of(handle: Tensor, key: Any) -> Any:
    if ACTIVE.get() is not None:
        return item_of(handle, key)
    try:
        indices, params = subscript(key, lambda each: isinstance(each, Tensor))
    except TraceError as error:
        raise IndexError(str(error)) from None
    op = "getitem"
    if isinstance(key, slice) and not indices:
        op, params = "slice", {"start": key.start, "stop": key.stop, "step": key.step}
    try:
        return Callee(handle._transport, "ops", op).call({"x": handle, **indices}, params)["out"]
    except InvalidRequest as refusal:
        if (refusal.code, refusal.field) != ("invalid_dtype", "x"):
            raise
    # No op cuts strings or times.
    return handle.numpy()[key]
