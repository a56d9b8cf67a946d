"""Errors as `application/problem+json`."""

import json

from starlette.responses import Response

from app.errors import Code, Problem
from app.schemas.descriptions import ProblemDescription

MEDIA_TYPE = "application/problem+json"

_CODES = {
    400: (Code.DAMAGED_BODY,),
    401: (Code.UNAUTHORIZED,),
    403: (Code.FORBIDDEN, Code.STOPPED),
    404: (
        Code.NOT_FOUND,
        Code.UNKNOWN_OP,
        Code.TENSOR_NOT_FOUND,
        Code.PROGRAM_NOT_FOUND,
        Code.JOB_NOT_FOUND,
        Code.USER_NOT_FOUND,
    ),
    405: (Code.METHOD_NOT_ALLOWED,),
    409: (Code.JOB_NOT_READY, Code.PROGRAM_REPLACED),
    410: (Code.TENSOR_LOST,),
    413: (
        Code.PROGRAM_TOO_LARGE,
        Code.BATCH_TOO_LARGE,
        Code.BODY_TOO_LARGE,
        Code.UNPACKED_TOO_LARGE,
        Code.RESULT_TOO_LARGE,
    ),
    415: (Code.UNSUPPORTED_FORMAT,),
    422: (
        Code.UNKNOWN_TENSOR,
        Code.MISSING_TENSOR,
        Code.DUPLICATE_TENSOR,
        Code.UNKNOWN_PARAMETER,
        Code.INVALID_PARAMETER,
        Code.INVALID_DTYPE,
        Code.INVALID_SHAPE,
        Code.INVALID_VALUE,
        Code.INVALID_NAME,
        Code.INVALID_PROGRAM,
        Code.INDEX_OUT_OF_RANGE,
        Code.NOT_FINITE,
        Code.DEVICE_UNAVAILABLE,
    ),
    429: (Code.QUEUE_FULL, Code.MEMORY_FULL),
    500: (Code.WORKER_DIED, Code.INTERNAL_ERROR),
    503: (Code.STARTING, Code.DRAINING),
    504: (Code.DEADLINE_EXCEEDED,),
    507: (Code.DEVICE_MEMORY_FULL, Code.QUOTA_EXCEEDED, Code.DISK_FULL),
}
STATUS = {code: status for status, codes in _CODES.items() for code in codes}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "2"},
}


def described(problem: Problem) -> ProblemDescription:
    return ProblemDescription(
        status=STATUS[problem.code], code=problem.code, detail=problem.detail, field=problem.field
    )


def response_for(problem: Problem, path: str = "") -> Response:
    body = described(problem)
    if f"{path}/".startswith("/v2/"):
        # The Open Inference Protocol has a shape of its own.
        text = json.dumps({"error": body.detail})
        return Response(text, body.status, _HEADERS.get(body.status), "application/json")
    # Escaped to ASCII: a quoted name may hold what UTF-8 cannot encode.
    text = json.dumps(body.model_dump()) + "\n"
    return Response(text, body.status, _HEADERS.get(body.status), MEDIA_TYPE)
