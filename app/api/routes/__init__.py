"""The FastAPI application."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

import app as package
from app.api import openapi
from app.api.auth import DOCS_ASSETS
from app.api.routes import (
    calls,
    inference,
    jobs,
    pages,
    programs,
    server,
    status,
    storage,
    tensors,
    users,
)
from app.ops import OPS
from app.schemas.query import query_model


def create_app() -> FastAPI:
    """`RequestMiddleware` joins it to a service. Without one it can only describe itself."""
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
    # `server.py` has a route in place of FastAPI's own.
    api.routes.remove(next(each for each in api.routes if getattr(each, "name", "") == "openapi"))
    for name in OPS:
        query_model(name)
    calls.add_routes(api)
    for family in (tensors, programs, jobs, inference, users, server, status, storage, pages):
        api.include_router(family.router)
    openapi.add_calls(api)
    return api
