"""All that is known of one request."""

import random
from dataclasses import dataclass, field

from starlette.types import Scope

from app.errors import Code
from app.service.tensor_io import Timing
from app.store.keys import User

SCOPE_KEY = "gradwire.context"
# No reply could be given, or not all of it. The number is the one that nginx uses.
HUNG_UP = 499
# Stands for the route of a request that was refused before routing, or that matched none.
NO_ROUTE = "none"

# By lower-case name. A lookup in Starlette's costs as much as making one of these.
Headers = dict[str, str]


@dataclass(slots=True)
class RequestContext:
    """The middleware makes it, the route adds to it, and the log and the metrics read it."""

    # HEAD stays HEAD here, though the router sees GET.
    method: str
    headers: Headers
    client: str | None = None
    id: str = field(default_factory=lambda: random.randbytes(12).hex())
    # None if no valid key was given, or none was needed.
    user: User | None = None
    # For a call, or the making of a job: the op's name, or "program".
    op: str | None = None
    # Of a call that was answered.
    timing: Timing | None = None
    # The template, such as /v1/jobs/{job_id}, and what stood for its variables.
    route: str = NO_ROUTE
    name: str = ""
    status: int = HUNG_UP
    code: Code | None = None
    seconds: float = 0
    bytes_in: int = 0
    bytes_out: int = 0

    @property
    def owner(self) -> str | None:
        return self.user.name if self.user else None

    @property
    def is_call(self) -> bool:
        return self.op is not None


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope[SCOPE_KEY]
    return context
