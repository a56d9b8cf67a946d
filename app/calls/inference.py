"""What a request of the Open Inference Protocol asks for, as the options of a call."""

from app.calls.options import Callee, CallOptions
from app.errors import Code, Problem, excerpt
from app.formats.common import item_of
from app.formats.inference.header import Envelope
from app.ops.record import Op
from app.schemas.query import MAX_TIMEOUT

_OF_EVERY_CALL = ("device", "use", "keep", "ttl", "debug")
# The protocol's own, and MLServer's. The last five are hints for parts that we do not have.
_RESERVED = (
    "timeout",
    "binary_data_output",
    "content_type",
    "priority",
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "headers",
)
_RESERVED_PREFIX = "triton_"
_MICROSECONDS = 1_000_000


def options_of(callee: Callee, envelope: Envelope) -> CallOptions:
    own = callee.defaults if isinstance(callee, Op) else callee.variables
    query = {}
    for name, value in envelope.parameters.items():
        if name in own or name in _OF_EVERY_CALL:
            query[name] = value
        elif name not in _RESERVED and not name.startswith(_RESERVED_PREFIX):
            known = ", ".join([*own, *_OF_EVERY_CALL, "timeout"])
            detail = f"{callee.name} has no parameter {excerpt(name)}; it has {known}"
            raise Problem(Code.UNKNOWN_PARAMETER, detail, name[:80])
    if envelope.outputs:
        query["outputs"] = ",".join(dict.fromkeys(item_of(name)[1] for name in envelope.outputs))
    timeout = _seconds(envelope.parameters.get("timeout", "0"))
    return CallOptions.of(callee, query | ({"timeout": str(timeout)} if timeout else {}), None)


def _seconds(microseconds: str) -> float:
    most = MAX_TIMEOUT * _MICROSECONDS
    if microseconds.isdecimal() and len(microseconds) < 20 and int(microseconds) <= most:
        return int(microseconds) / _MICROSECONDS
    detail = f"timeout is {excerpt(microseconds)}, but must be whole microseconds, {most} at most"
    raise Problem(Code.INVALID_PARAMETER, detail, "timeout")
