"""The client of gradwire: tensor ops and their gradients over HTTP."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from gradwire import ops
from gradwire._calls import Spec
from gradwire._client import Client
from gradwire._errors import (
    AccessDenied,
    Busy,
    ConnectionFailed,
    DeadlineExceeded,
    Error,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    ServerError,
    TraceError,
)
from gradwire._jobs import Job, JobStatus
from gradwire._local import local
from gradwire._pages import Page
from gradwire._programs import Program
from gradwire._sparse import coo
from gradwire._tensors import Tensor, TensorInfo
from gradwire._traced import Traced

__version__ = "0.1.0"

__all__ = [
    "AccessDenied",
    "Busy",
    "Client",
    "ConnectionFailed",
    "DeadlineExceeded",
    "Error",
    "InvalidRequest",
    "Job",
    "JobStatus",
    "LimitExceeded",
    "NotFound",
    "Page",
    "Program",
    "ServerError",
    "Spec",
    "Tensor",
    "TensorInfo",
    "TraceError",
    "Traced",
    "coo",
    "local",
    "ops",
]

if TYPE_CHECKING:
    from gradwire import jax as jax
    from gradwire import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        """These load at their first use, as each needs an extra."""
        if name in ("jax", "torch"):
            return import_module(f"gradwire.{name}")
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
