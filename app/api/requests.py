"""What the routes read from a request."""

import re
from functools import lru_cache
from urllib.parse import parse_qsl, quote, urlsplit

from starlette.requests import Request
from starlette.types import Scope

from app.api.context import Headers, context_of
from app.calls.query import Model, as_mapping, parse_query
from app.errors import Code, Problem
from app.formats.reply import MEDIA_TYPES, Format
from app.service.service import Service
from app.store.keys import User

SERVICE_KEY = "gradwire.service"
# Several lines of these make one list. Of any other, the first counts.
_LISTS = ("accept", "prefer", "x-forwarded-prefix")
_BY_MEDIA_TYPE = {media: chosen for chosen, media in reversed(MEDIA_TYPES.items())}


def read_headers(scope: Scope) -> Headers:
    headers: Headers = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        if name not in headers:
            headers[name] = value
        elif name in _LISTS:
            headers[name] += f",{value}"
    return headers


def outside_path(url: str, headers: Headers) -> str:
    """One of our URLs as the client must ask for it, with the prefix that proxies took off.

    The prefix is rebuilt from its segments, so that no header can make it name another host.
    """
    segments = re.findall(r"[^/,\s]+", headers.get("x-forwarded-prefix", ""))
    prefix = "".join(f"/{quote(each, safe='%', encoding='latin-1')}" for each in segments)
    return prefix + urlsplit(url)._replace(scheme="", netloc="").geturl()


@lru_cache(maxsize=64)
def _best(header: str) -> Format | None:
    """The format that `Accept` likes best. None if any will do, or it names none of ours."""
    best, best_quality = None, 0.0
    for entry in header.lower().replace(" ", "").split(","):
        media, *options = entry.split(";")
        try:
            quality = next((float(option[2:]) for option in options if option[:2] == "q="), 1.0)
        except ValueError:
            continue
        named = _BY_MEDIA_TYPE.get(media)
        beats = quality > best_quality or (quality == best_quality > 0 and best is None)
        if beats and (named or media in ("*/*", "application/*")):
            best, best_quality = named, quality
    return best


def accepted(scope: Scope) -> Format | None:
    return _best(context_of(scope).headers.get("accept", ""))


def service_of(request: Request) -> Service:
    service: Service = request.scope[SERVICE_KEY]
    return service


def user_of(request: Request) -> User:
    user = context_of(request.scope).user
    assert user is not None
    return user


def require_admin(request: Request, what: str) -> None:
    if not user_of(request).admin:
        raise Problem(Code.FORBIDDEN, f"only an admin may {what}")


def raw_query(scope: Scope) -> dict[str, str]:
    return dict(_parsed(scope["query_string"]))


def continued_query(scope: Scope, rest: bytes) -> dict[str, str]:
    """`rest` may come from a file, with a line for each parameter."""
    return _mapping_of(b"&".join([scope["query_string"], *rest.splitlines()]))


def _mapping_of(query: bytes) -> dict[str, str]:
    return as_mapping(parse_qsl(query.decode("latin-1"), keep_blank_values=True))


_parsed = lru_cache(maxsize=64)(_mapping_of)


def query_of(request: Request, model: type[Model]) -> Model:
    return parse_query(model, raw_query(request.scope), "this route")
