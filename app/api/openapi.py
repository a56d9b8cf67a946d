"""The parts of the OpenAPI document that FastAPI cannot make, as we read requests ourselves."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from app.api import problems
from app.formats.reply import MEDIA_TYPES, Format
from app.ops import OPS
from app.ops.record import Input, Op
from app.schemas.descriptions import ProblemDescription
from app.schemas.query import CallQuery, query_model
from app.tensors import BOOL, NUMBERS

INTRODUCTION = (
    "Post named tensors to an op, and get named tensors back. Add `grad_out` to get gradients too, "
    "and `tangent_<input>` to get `tangent_<result>`: forward mode, or with `grad_out` also the "
    "Hessian-vector product `tangent_grad_<input>`. "
    "A body is npz, npy, Arrow, Parquet, safetensors, SciPy or JSON, told by its first bytes."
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


_NAMED_TENSORS = {"type": "object", "additionalProperties": _ref("Tensor")}
TENSORS_BODY = {"application/json": {"schema": _NAMED_TENSORS}, **_BINARY}
TENSORS_REPLY: dict[int | str, Json] = {200: {"description": "Tensors", "content": TENSORS_BODY}}
_CALL_HEADERS = [
    {"name": name, "in": "header", "description": meaning, "schema": {"type": "string"}}
    for name, meaning in {
        "Prefer": "`respond-async` makes the call a job.",
        "Idempotency-Key": "With `respond-async`: a repeated key gives the same job.",
        "Gradwire-Query-Length": "So many bytes at the start of the body continue the query.",
    }.items()
]
_OTHER_REPLIES = {
    "202": {
        "description": "A job, which is on disk",
        "content": {"application/json": {"schema": _ref("JobDescription")}},
    },
    "204": {"description": "All results were kept"},
    **PROBLEM_RESPONSES,
}


def taking(query: type[BaseModel], body: Json | None = None) -> Json:
    """For a route's `openapi_extra`."""
    extra: Json = {"parameters": _parameters(query, {})} if query.model_fields else {}
    return extra | ({"requestBody": {"required": True, "content": body}} if body else {})


def json_body(model: type[BaseModel], example: Json) -> Json:
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    schema.pop("$defs", None)
    return {"application/json": {"schema": schema, "example": example}}


def _typed(example: Any, schema: Json) -> Any:
    """An op's example spells a list as a query does, which Swagger UI cannot take for an array."""
    if schema["type"] == "array" and isinstance(example, str):
        return [int(item) for item in example.split(",")]
    return example


def _parameters(query: type[BaseModel], examples: Json) -> list[Json]:
    """An op's own come first."""
    model = query.model_json_schema()
    parameters = []
    for name in sorted(model["properties"], key=CallQuery.model_fields.__contains__):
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
        if name in model.get("required", ()):
            parameter["required"] = True
        if name in examples:
            parameter["example"] = _typed(examples[name], schema)
        parameters.append(parameter)
    return parameters


def _described(tensor: Input) -> str:
    return f"{tensor.doc} ({', '.join(tensor.dtypes)})"


def _operation(op: Op) -> Json:
    body = {
        "type": "object",
        "properties": {
            n: _ref("Tensor") | {"description": _described(t)} for n, t in op.tensors.items()
        },
    }
    lines = [f"- `{name}`: {_described(tensor)}" for name, tensor in op.tensors.items()]
    lines += [f"\nAlso served as `{alias}`." for alias in op.aliases]
    return {
        "tags": ["ops"],
        "operationId": op.name,
        "summary": op.summary,
        "description": "\n".join(lines),
        "parameters": [*_parameters(query_model(op.name), op.example.params), *_CALL_HEADERS],
        "requestBody": {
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
                    "application/json": {"schema": _NAMED_TENSORS, "example": op.example.reply},
                    **_BINARY,
                },
            },
            **_OTHER_REPLIES,
        },
    }


def _program_call() -> Json:
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    variables = {
        "name": "variables",
        "in": "query",
        "description": "A value for each `$variable` of the program.",
        "schema": {"type": "object", "additionalProperties": {"type": "string"}},
        "example": {},
    }
    steps = {
        "name": "Gradwire-Steps",
        "in": "header",
        "description": "Refuse the call with a 409 unless the program's steps have this digest.",
        "schema": {"type": "string"},
    }
    return {
        "tags": ["programs"],
        "operationId": "call_program",
        "summary": "Call a program, as an op is called.",
        "description": "`grad_<output>` in the body asks for `grad_<input>` in the reply, and "
        "`tangent_<input>` for `tangent_<output>`. With both, the reply adds the Hessian-vector "
        "product `tangent_grad_<input>`.",
        "parameters": [name, variables, *_parameters(CallQuery, {}), *_CALL_HEADERS, steps],
        "requestBody": {"content": TENSORS_BODY},
        "responses": {"200": TENSORS_REPLY[200] | {"headers": _REPLY_HEADERS}, **_OTHER_REPLIES},
    }


def _shared_program_call() -> Json:
    call = _program_call()
    return call | {
        "operationId": "call_shared_program",
        "summary": "Call a program that another user shares.",
        "parameters": [call["parameters"][0] | {"name": "owner"}, *call["parameters"]],
    }


def add_calls(api: FastAPI) -> None:
    generated = api.openapi

    @cache
    def document() -> Json:
        base = generated()
        base["paths"]["/v1/programs/{name}"]["post"] = _program_call()
        base["paths"]["/v1/programs/{owner}/{name}"]["post"] = _shared_program_call()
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
            # The folder of this document, which a proxy may have put under a prefix.
            "servers": [{"url": "."}],
        }

    api.openapi = document  # type: ignore[method-assign]
