"""Checks a query against its model, with errors that name the parameter."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from pydantic import (
    BaseModel,
    ValidationError,
)

from app.errors import Code, Problem, excerpt
from app.schemas.query import CallQuery

Model = TypeVar("Model", bound=BaseModel)


def as_mapping(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    given: dict[str, str] = {}
    for name, value in pairs:
        if name in given:
            detail = f"{excerpt(name)} is given twice; a list is written with commas"
            raise Problem(Code.INVALID_PARAMETER, detail, name[:80])
        given[name] = value
    return given


def parse_query(
    model: type[Model], given: Mapping[str, str], taker: str, others: Iterable[str] = ()
) -> Model:
    """`taker` is what has these parameters, and `others` are its further ones, for messages."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
    name = str(fault["loc"][0])
    if fault["type"] == "extra_forbidden":
        own_first = sorted(model.model_fields, key=CallQuery.model_fields.__contains__)
        known = ", ".join([*others, *own_first]) or "none"
        detail = f"{taker} has no parameter {excerpt(name)}; it has {known}"
        raise Problem(Code.UNKNOWN_PARAMETER, detail, name[:80])
    if fault["type"] == "missing":
        raise Problem(Code.INVALID_PARAMETER, f"{taker} needs the parameter {name}", name)
    detail = f"{name} is {excerpt(given[name])}, but {reason_of(fault['msg'])}"
    raise Problem(Code.INVALID_PARAMETER, detail, name)


def reason_of(message: str) -> str:
    """pydantic's message, as the end of a sentence of ours."""
    reason = message.removeprefix("Value error, ").replace("Input should", "it should")
    return reason[0].lower() + reason[1:]
