"""Who may make a request."""

import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit

from app.api.context import Headers
from app.errors import Code, Problem, excerpt
from app.store.keys import LOCAL_USER, Keys, User

DOCS_ASSETS = "/docs-assets"
PAGE_ASSETS = "/page"
HEALTH_PATHS = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")
_PUBLIC_PATHS = ("/", "/healthz", "/readyz", "/docs", "/openapi.json")
_PUBLIC_PREFIXES = (f"{DOCS_ASSETS}/", f"{PAGE_ASSETS}/", "/v2/health/")


def is_open_with_no_calls(path: str, user: User) -> bool:
    """A user whose `max_calls` is 0 can still see that, and an admin can lift it."""
    return path == "/v1/limits" or (user.admin and path.startswith("/v1/users/"))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=16)
def _loopback_port(url: str) -> int | None:
    """None unless the URL names this machine."""
    try:
        parts = urlsplit(url)
        return parts.port or 80 if is_loopback(parts.hostname) else None
    except ValueError:
        return None


def _refuse_other_sites(headers: Headers) -> None:
    """With no keys, a web page must not reach the server through its visitor's browser."""
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    port = _loopback_port(f"//{host}")
    if port is None:
        foreign = f"Host {excerpt(host)}"
    elif origin is not None and _loopback_port(origin) != port:
        foreign = f"Origin {excerpt(origin)}"
    else:
        return
    raise Problem(
        Code.FORBIDDEN,
        f"a server with no keys serves only its own machine, not {foreign}; "
        "make a key with `gradwire-server keys create NAME`",
    )


class Authenticator:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._locked = keys.any_ever_made()

    def admit(self, path: str, headers: Headers) -> User | None:
        """The caller, or None on a route that is open to all."""
        self._locked = self._locked or self._keys.any_ever_made()
        if not self._locked:
            _refuse_other_sites(headers)
            return LOCAL_USER
        if path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES):
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Problem(
                Code.UNAUTHORIZED, "this server needs the header Authorization: Bearer KEY"
            )
        user = self._keys.user_of(key.strip())
        if user is None:
            raise Problem(Code.UNAUTHORIZED, "the key is not known here, or has been revoked")
        return user
