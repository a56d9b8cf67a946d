"""The one exception that every layer raises to refuse or fail a call."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, auto


class Code(StrEnum):
    """Clients branch on these words, so a released one never changes."""

    DAMAGED_BODY = auto()
    UNAUTHORIZED = auto()
    FORBIDDEN = auto()
    NOT_FOUND = auto()
    UNKNOWN_OP = auto()
    TENSOR_NOT_FOUND = auto()
    PROGRAM_NOT_FOUND = auto()
    JOB_NOT_FOUND = auto()
    USER_NOT_FOUND = auto()
    STOPPED = auto()
    METHOD_NOT_ALLOWED = auto()
    JOB_NOT_READY = auto()
    PROGRAM_REPLACED = auto()
    TENSOR_LOST = auto()
    PROGRAM_TOO_LARGE = auto()
    BATCH_TOO_LARGE = auto()
    BODY_TOO_LARGE = auto()
    UNPACKED_TOO_LARGE = auto()
    RESULT_TOO_LARGE = auto()
    UNSUPPORTED_FORMAT = auto()
    UNKNOWN_TENSOR = auto()
    MISSING_TENSOR = auto()
    DUPLICATE_TENSOR = auto()
    UNKNOWN_PARAMETER = auto()
    INVALID_PARAMETER = auto()
    INVALID_DTYPE = auto()
    INVALID_SHAPE = auto()
    INVALID_VALUE = auto()
    INVALID_NAME = auto()
    INVALID_PROGRAM = auto()
    INDEX_OUT_OF_RANGE = auto()
    NOT_FINITE = auto()
    DEVICE_UNAVAILABLE = auto()
    QUEUE_FULL = auto()
    MEMORY_FULL = auto()
    DEVICE_MEMORY_FULL = auto()
    QUOTA_EXCEEDED = auto()
    DISK_FULL = auto()
    WORKER_DIED = auto()
    INTERNAL_ERROR = auto()
    STARTING = auto()
    DRAINING = auto()
    DEADLINE_EXCEEDED = auto()


class Problem(Exception):
    """`detail` says what was found and what is needed; `field` names what is at fault."""

    def __init__(self, code: Code, detail: str, field: str | None = None) -> None:
        super().__init__(code, detail, field)
        self.code = code
        self.detail = detail
        self.field = field

    def __str__(self) -> str:
        return self.detail


class Shortage(Problem):
    """The system has refused the front process something that other calls will give back."""

    @classmethod
    def of(cls, lacking: str) -> "Shortage":
        return cls(Code.MEMORY_FULL, f"the server has run out of {lacking}; try again shortly")


class SetupError(Exception):
    """A fault that the operator must mend: printed as one line, with no traceback."""


def shortage(error: BaseException) -> str | None:
    """What the process has run out of, if that is the cause of the error."""
    number = error.errno if isinstance(error, OSError) else None
    if number in (errno.EMFILE, errno.ENFILE):
        return "file descriptors"
    if number == errno.ENOMEM or isinstance(error, MemoryError):
        return "memory or address space"
    return None


@contextmanager
def reporting_a_shortage() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        if (lacking := shortage(error)) is None:
            raise
        raise Shortage.of(lacking) from None


def excerpt(value: object) -> str:
    """A caller's value, quoted and cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def in_units(count: int) -> str:
    """A number of bytes as people read it."""
    if count >= 1 << 70:
        return "more than 1024 EiB"
    power = max(count.bit_length() - 1, 0) // 10
    if power == 0:
        return f"{count} bytes"
    return f"{count / 1024**power:.4g} {'KMGTPE'[power - 1]}iB"
