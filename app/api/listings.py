"""Lists of any length as JSON: in pages if the caller asks, and never in one long step."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable

from fastapi import Request, Response
from pydantic import BaseModel

from app.api.requests import service_of, user_of

_STEP_SECONDS = 0.002

# Gives each entry with its cursor: the `after` that asks for the entries behind it.
Entries = Callable[[], Iterable[tuple[str, BaseModel]]]


async def listing(request: Request, field: str, entries: Entries, limit: int | None) -> Response:
    """`entries` is read across turns of the event loop, so it must take a snapshot first."""
    texts, last, more = list[str](), "", ""
    # One at a time, which bounds the memory of those that are half written.
    async with service_of(request).accounts[user_of(request).name].listing:
        step_ends = time.perf_counter() + _STEP_SECONDS
        for cursor, entry in entries():
            if len(texts) == limit:
                more = f',"next":{json.dumps(last)}'
                break
            texts.append(entry.model_dump_json())
            last = cursor
            if time.perf_counter() > step_ends:
                await asyncio.sleep(0)
                step_ends = time.perf_counter() + _STEP_SECONDS
    return Response(f'{{"{field}":[{",".join(texts)}]{more}}}', media_type="application/json")
