"""What the routes read from a request."""

from functools import lru_cache

from starlette.datastructures import QueryParams
from starlette.requests import Request

from app.errors import Code, Problem
from app.formats.reply import MEDIA_TYPES, Format
from app.schemas.query import Model, as_mapping, parse_query
from app.service.service import Service
from app.store.keys import User

_BY_MEDIA_TYPE = {media: chosen for chosen, media in reversed(MEDIA_TYPES.items())}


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


def accepted(request: Request) -> Format | None:
    return _best(request.headers.get("accept", ""))


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def user_of(request: Request) -> User:
    user: User = request.user
    return user


def require_admin(request: Request, what: str) -> None:
    if not user_of(request).admin:
        raise Problem(Code.FORBIDDEN, f"only an admin may {what}")


def raw_query(request: Request) -> dict[str, str]:
    return dict(_parsed(request.scope["query_string"]))


@lru_cache(maxsize=64)
def _parsed(query: bytes) -> dict[str, str]:
    return as_mapping(QueryParams(query).multi_items())


def query_of(request: Request, model: type[Model]) -> Model:
    return parse_query(model, raw_query(request), "this route")
