"""The query parameters of a call: those of every op, and each op's own."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    create_model,
)

from app.formats.reply import Format
from app.ops import find_op
from app.ops.parameters import element
from app.ops.record import Parameter
from app.tensors import MAX_RANK

MAX_TIMEOUT = 86400


def _split(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    return [item.strip() for item in text.split(",")] if text.strip() else []


def _pairs(example: str) -> Any:
    def parse(text: str) -> dict[str, str]:
        pairs = [item.partition(":") for item in _split(text) or [""]]
        mapping = {name: other if colon else name for name, colon, other in pairs}
        if len(mapping) < len(pairs) or "" in mapping:
            raise ValueError(f"it must name each tensor once, as in {example}")
        return mapping

    return BeforeValidator(parse)


_TEXT = WithJsonSchema({"type": "string"})
_Names = Annotated[tuple[str, ...], BeforeValidator(_split), Field(min_length=1)]
Columns = Annotated[dict[str, str], _pairs("x:vector,segment_ids:user"), _TEXT]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class CallQuery(Strict):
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
    debug: Literal["nan", "profile"] | None = Field(
        None,
        description="`nan` fails the call with `not_finite`, naming the first step to make a NaN. "
        "`profile` adds the results `profile:kernel`, `profile:steps`, `profile:seconds` and "
        "`profile:bytes`, with a row for each kernel that ran.",
    )
    use: Annotated[dict[str, str], _pairs("x:features,index:ada/edges"), _TEXT] | None = Field(
        None, description="Take inputs from resident tensors, as in `x:features,w.*:model.*`."
    )
    keep: Annotated[dict[str, str], _pairs("out:hidden,grad_x:g"), _TEXT] | None = Field(
        None,
        description="Keep results or inputs on the server under these names, and do not return "
        "them, as in `out:hidden,w.*:model.*`.",
    )
    ttl: Seconds | None = Field(
        None, description="Remove what `keep` makes once it has been unused for this many seconds."
    )
    columns: Columns | None = Field(
        None,
        description="Take inputs from these columns or members and ignore the rest, as in "
        "`x:vector,segment_ids:user`.",
    )


def annotation_of(parameter: Parameter) -> Any:
    integer = Annotated[int, Field(ge=parameter.minimum, le=(1 << 63) - 1)]
    if parameter.kind == "integer":
        return integer
    if parameter.kind == "text":
        return str
    if parameter.is_element:
        return Annotated[Any, AfterValidator(element), WithJsonSchema({"type": "number"})]
    if parameter.kind == "number":
        least, most = parameter.bounds or (None, None)
        # -0.0 becomes 0.0, as the cache of plans cannot tell them apart.
        unsigned_zero = AfterValidator(lambda number: number + 0.0)
        return Annotated[float, Field(ge=least, le=most, allow_inf_nan=False), unsigned_zero]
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
            annotation_of(each),
            Field(... if each.required else each.default, description=each.doc),
        )
        for each in find_op(op_name).parameters
    }
    return create_model(f"{op_name}_query", __base__=CallQuery, **fields)
