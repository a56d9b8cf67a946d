"""The FastAPI application."""

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

import app as package
from app.api import openapi
from app.api.auth import DOCS_ASSETS, Authenticator
from app.api.metrics import Metrics
from app.api.middleware import RequestMiddleware
from app.api.problems import response_for
from app.api.routes import calls, inference, jobs, programs, server, status, tensors, users
from app.errors import Code, Problem, excerpt
from app.ops import OPS
from app.schemas.query import query_model
from app.service.service import Service


def create_app(service: Service | None) -> FastAPI:
    """With no service the application serves only to describe itself."""
    api: FastAPI = FastAPIOffline(
        title="gradwire",
        version=package.__version__,
        description=openapi.INTRODUCTION,
        static_url=DOCS_ASSETS,
        docs_url=None,
        redoc_url=None,
        responses=openapi.PROBLEM_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
    if service is not None:
        api.state.service, api.state.metrics = service, Metrics(service)
        api.add_middleware(
            RequestMiddleware, Authenticator(service.keys), service, api.state.metrics
        )
    for name in OPS:
        query_model(name)
    calls.add_routes(api)
    for family in (tensors, programs, jobs, inference, users, server, status):
        api.include_router(family.router)
    api.exception_handler(HTTPException)(_no_route)
    openapi.add_calls(api)
    return api


def serving(service: Service) -> ASGIApp:
    """The application, with a short way for calls: FastAPI's layers would add a tenth to one."""
    api = create_app(service)
    for_calls = RequestMiddleware(
        calls.Calls(api), Authenticator(service.keys), service, api.state.metrics
    )

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = api
        await (for_calls if calls.is_a_call(scope) else api)(scope, receive, send)

    return serve


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    if error.status_code != 405:
        detail = f"there is no route {excerpt(path)}; see /docs"
        return response_for(Problem(Code.NOT_FOUND, detail), path)
    response = response_for(
        Problem(Code.METHOD_NOT_ALLOWED, f"{excerpt(path)} does not take {request.method}"), path
    )
    response.headers["allow"] = (
        (error.headers or {}).get("Allow", "GET").replace("GET", "GET, HEAD")
    )
    return response
