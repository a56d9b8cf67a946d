"""The status page and the API docs. Their links are relative, so they work behind any proxy."""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from app.api.auth import PAGE_ASSETS

router = APIRouter(include_in_schema=False)

_PAGE = Path(__file__).parent.parent / "page"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
)
_HEADERS = {
    "Content-Security-Policy": _POLICY + "img-src 'self'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@cache
def _page_files() -> dict[str, tuple[bytes, str]]:
    return {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _PAGE.iterdir()
        if path.suffix in _MEDIA_TYPES
    }


@router.get(PAGE_ASSETS + "/{name}")
async def page_file(name: str) -> Response:
    if name not in _page_files():
        raise HTTPException(404)
    content, media_type = _page_files()[name]
    return Response(content, headers=_HEADERS, media_type=media_type)


@router.get("/")
async def page() -> Response:
    return await page_file("index.html")


@router.get("/docs")
async def docs() -> Response:
    response = await page_file("docs.html")
    # Swagger UI has its icons inline, and renders Markdown as HTML.
    response.headers["Content-Security-Policy"] = _POLICY + "img-src 'self' data:"
    return response
