"""The exceptions, and which one each status becomes."""

import json
from collections.abc import Mapping
from typing import Any


class Error(Exception):
    """`code` is a stable word, and `field` the tensor or parameter at fault.

    `status` is None where the error is not a reply of the server's.
    """

    def __init__(
        self, detail: str, code: str = "error", status: int | None = None, field: str | None = None
    ) -> None:
        super().__init__(detail)
        self.detail, self.code, self.status, self.field = detail, code, status, field


class InvalidRequest(Error):
    """400, 415, 422: a wrong name, shape, dtype, parameter, index or file."""


class AccessDenied(Error):
    """401, 403: no valid key, or not allowed."""


class NotFound(Error):
    """404, 410: no such op, tensor, program or job, or a kept tensor that was lost."""


class LimitExceeded(Error):
    """413, 507: too large for a limit, a quota or the device."""


class Busy(Error):
    """429, 503: the server is full, starting or draining, and retrying did not help."""


class DeadlineExceeded(Error):
    """504, or a wait that ran out."""


class ServerError(Error):
    """Any other 5xx, or a reply that is not gradwire's."""


class ConnectionFailed(Error):
    """The server could not be reached, or the connection broke."""


class TraceError(Error, TypeError):
    """A function did what a program cannot."""

    def __init__(
        self,
        detail: str,
        code: str = "untraceable",
        status: int | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(detail, code, status, field)


def replaced(program: str) -> TraceError:
    detail = f"{program} has been stored again with other steps than this call expects"
    return TraceError(f"{detail}; load it again", "program_replaced")


_BY_STATUS: dict[int, type[Error]] = {
    **dict.fromkeys((400, 405, 415, 422), InvalidRequest),
    **dict.fromkeys((401, 403), AccessDenied),
    **dict.fromkeys((404, 410), NotFound),
    **dict.fromkeys((413, 507), LimitExceeded),
    **dict.fromkeys((429, 503), Busy),
    504: DeadlineExceeded,
}


def from_problem(problem: Mapping[str, Any]) -> Error:
    status = problem["status"]
    kind = _BY_STATUS.get(status, ServerError if status >= 500 else Error)
    if problem["code"] == "program_replaced":
        kind = TraceError
    return kind(problem["detail"], problem["code"], status, problem.get("field"))


def from_reply(status: int, reason: str, body: bytes) -> Error:
    try:
        return from_problem({**json.loads(body), "status": status})
    except (ValueError, KeyError, TypeError):
        # Not gradwire's own: a proxy's page, perhaps.
        text = " ".join(body[:200].decode(errors="replace").split())
        detail = f"HTTP {status} {reason}: {text}".rstrip(": ")
        return from_problem({"status": status, "code": "http_error", "detail": detail})
