"""The query parameters of a call: those of every op, and each op's own."""

from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    create_model,
)

from app.errors import Code, Problem, excerpt
from app.formats.reply import Format
from app.ops import find_op
from app.ops.record import Op, Parameter
from app.tensors import MAX_RANK

MAX_TIMEOUT = 86400


def _split(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    return [item.strip() for item in text.split(",")] if text.strip() else []


def _column_pairs(text: str) -> dict[str, str]:
    pairs = [item.partition(":") for item in _split(text) or [""]]
    columns = {name: column if colon else name for name, colon, column in pairs}
    if len(columns) < len(pairs) or "" in columns:
        raise ValueError("it must name each input once, as in x:vector,segment_ids:user")
    return columns


_Names = Annotated[tuple[str, ...], BeforeValidator(_split), Field(min_length=1)]
_Columns = Annotated[
    dict[str, str], BeforeValidator(_column_pairs), WithJsonSchema({"type": "string"})
]


class CallQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    outputs: _Names | None = Field(None, description="Compute and return only these results.")
    format: Format | None = Field(
        None, description="The reply's format. By default that of `Accept`, else the request's."
    )
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|numpy|cuda(:[0-9]+)?)$",
        description="`cpu` is the tuned CPU back end, `numpy` the reference, and `cuda` or "
        "`cuda:N` a GPU. `auto` takes a GPU where that is faster. There is no fallback.",
    )
    timeout: Annotated[float, Field(gt=0, le=MAX_TIMEOUT)] | None = Field(
        None, description="The deadline in seconds, upload and queueing included."
    )
    dry_run: bool = Field(
        False, description="Only check the call, and give each result's dtype and shape as JSON."
    )
    columns: _Columns | None = Field(
        None,
        description="Take inputs from these columns or members and ignore the rest, as in "
        "`x:vector,segment_ids:user`.",
    )


def _annotation(parameter: Parameter) -> Any:
    integer = Annotated[int, Field(ge=parameter.minimum, le=(1 << 63) - 1)]
    if parameter.kind == "integer":
        return integer
    if parameter.kind == "number":
        least, most = parameter.bounds or (None, None)
        return Annotated[float, Field(ge=least, le=most, allow_inf_nan=False)]
    if parameter.kind == "boolean":
        return bool
    if parameter.kind == "list":
        return Annotated[tuple[integer, ...], Field(max_length=MAX_RANK), BeforeValidator(_split)]
    aliases = dict(parameter.aliases)
    spellings: Any = Literal.__getitem__((*parameter.choices, *aliases))
    return Annotated[spellings, AfterValidator(lambda word: aliases.get(word, word))]


@cache
def query_model(op_name: str) -> type[CallQuery]:
    fields: dict[str, Any] = {
        each.name: (
            _annotation(each),
            Field(... if each.required else each.default, description=each.doc),
        )
        for each in find_op(op_name).parameters
    }
    return create_model(f"{op_name}_query", __base__=CallQuery, **fields)


def parse_query(op: Op, pairs: Iterable[tuple[str, str]]) -> CallQuery:
    given: dict[str, str] = {}
    for name, value in pairs:
        if name in given:
            detail = f"{excerpt(name)} is given twice; a list is written with commas"
            raise Problem(Code.INVALID_PARAMETER, detail, name[:80])
        given[name] = value
    try:
        return query_model(op.name).model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
    name = str(fault["loc"][0])
    if fault["type"] == "extra_forbidden":
        known = ", ".join([*op.defaults, *CallQuery.model_fields])
        detail = f"{op.name} has no parameter {excerpt(name)}; it has {known}"
        raise Problem(Code.UNKNOWN_PARAMETER, detail, name[:80])
    if fault["type"] == "missing":
        raise Problem(Code.INVALID_PARAMETER, f"{op.name} needs the parameter {name}", name)
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise Problem(
        Code.INVALID_PARAMETER,
        f"{name} is {excerpt(given[name])}, but {reason[0].lower()}{reason[1:]}",
        name,
    )
