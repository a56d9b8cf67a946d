"""The OpenAPI document's entry for each op, made from its record and its pydantic model."""

from functools import cache
from typing import Any

from fastapi import FastAPI

from app.api import problems
from app.formats.reply import MEDIA_TYPES, Format
from app.ops import OPS
from app.ops.record import Input, Op
from app.schemas.descriptions import ProblemDescription
from app.schemas.query import CallQuery, query_model
from app.tensors import BOOL, NUMBERS

INTRODUCTION = (
    "Post named tensors to an op, and get named tensors back. Add `grad_out` to get gradients too. "
    "A body is npz, npy, Arrow IPC or JSON, and is told by its first bytes."
)

Json = dict[str, Any]


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


_PROBLEM = {
    "description": "A refusal or a failure",
    "content": {problems.MEDIA_TYPE: {"schema": _ref("Problem")}},
}
PROBLEM_RESPONSES: dict[int | str, Json] = {"4XX": _PROBLEM, "5XX": _PROBLEM}

_TENSOR = {
    "description": 'A number, nested lists, or typed data. "NaN" and "Infinity" are strings.',
    "anyOf": [
        {"type": ["number", "boolean", "string"]},
        {"type": "array", "items": {}},
        {
            "type": "object",
            "required": ["data"],
            "additionalProperties": False,
            "properties": {
                "dtype": {"enum": [*NUMBERS, BOOL]},
                "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
                "data": {},
            },
        },
    ],
}
_BINARY = {
    media: {"schema": {"type": "string", "format": "binary"}}
    for chosen, media in MEDIA_TYPES.items()
    if chosen is not Format.JSON
}
_REPLY_HEADERS = {
    name: {"description": meaning, "schema": {"type": "string"}}
    for name, meaning in {
        "X-Request-Id": "Names this request in the server's log.",
        "Gradwire-Device": "The back end that computed.",
        "Server-Timing": "`decode`, `queue`, `compute` and `encode`, in milliseconds.",
    }.items()
}


def _without_int64_bounds(schema: Json) -> Json:
    """JavaScript cannot hold them, and they tell a reader nothing."""
    return {
        key: _without_int64_bounds(value) if key == "items" else value
        for key, value in schema.items()
        if not (key in ("minimum", "maximum") and abs(value) > 1 << 53)
    }


def _parameters(op: Op) -> list[Json]:
    model = query_model(op.name).model_json_schema()
    parameters = []
    for name in (*op.defaults, *CallQuery.model_fields):
        field = model["properties"][name]
        schema = field.get("anyOf", [field])[0]
        if "$ref" in schema:
            schema = model["$defs"][schema["$ref"].rpartition("/")[2]]
        schema = {
            key: value
            for key, value in _without_int64_bounds(schema).items()
            if key not in ("title", "description") and value is not None
        }
        parameter = {
            "name": name,
            "in": "query",
            "description": field["description"],
            "schema": schema,
        }
        if schema["type"] == "array":
            parameter["explode"] = False
        if name in op.example.params:
            parameter["example"] = op.example.params[name]
        parameters.append(parameter)
    return parameters


def _described(tensor: Input) -> str:
    return f"{tensor.doc} ({', '.join(tensor.dtypes)})"


def _operation(op: Op) -> Json:
    body = {
        "type": "object",
        "required": [each.name for each in op.inputs],
        "properties": {
            n: _ref("Tensor") | {"description": _described(t)} for n, t in op.tensors.items()
        },
    }
    reply = {"type": "object", "additionalProperties": _ref("Tensor")}
    lines = [f"- `{name}`: {_described(tensor)}" for name, tensor in op.tensors.items()]
    lines += [f"\nAlso served as `{alias}`." for alias in op.aliases]
    return {
        "tags": ["ops"],
        "operationId": op.name,
        "summary": op.summary,
        "description": "\n".join(lines),
        "parameters": _parameters(op),
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": body, "example": op.example.body},
                **_BINARY,
            },
        },
        "responses": {
            "200": {
                "description": "The results, by name",
                "headers": _REPLY_HEADERS,
                "content": {
                    "application/json": {"schema": reply, "example": op.example.reply},
                    **_BINARY,
                },
            },
            **PROBLEM_RESPONSES,
        },
    }


def add_ops(api: FastAPI) -> None:
    generated = api.openapi

    @cache
    def document() -> Json:
        base = generated()
        problem = ProblemDescription.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas = base["components"]["schemas"] | problem.pop("$defs")
        return base | {
            "paths": {f"/v1/ops/{op.name}": {"post": _operation(op)} for op in OPS.values()}
            | base["paths"],
            "components": {
                "schemas": schemas | {"Problem": problem, "Tensor": _TENSOR},
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
            "security": [{"key": []}, {}],
        }

    api.openapi = document  # type: ignore[method-assign]
