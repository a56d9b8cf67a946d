"""A program as its author writes it."""

from typing import Any

from pydantic import Field

from app.schemas.query import Strict


class StepSource(Strict):
    name: str = Field(description="Stands for the step's `out`; `name.out_ids` is another result.")
    op: str = Field(
        description="An op, or `grad`: the gradient of the step `of` with respect to the input or "
        "step `wrt`, for an optional `grad_out`. It can be differentiated again."
    )
    inputs: dict[str, Any] = Field(description="For each of the op's: a name, a number or `$name`.")
    params: dict[str, Any] = Field({}, description="`$name` takes a query parameter of the call.")
    at: str | None = Field(
        None, max_length=4096, description="Where it was written, as `model.py:12`, for errors."
    )


class ProgramSource(Strict):
    inputs: list[str]
    steps: list[StepSource] = Field(description="In any order.")
    outputs: dict[str, str] = Field(min_length=1, description="Each result, and what it is.")
    description: str | None = None
    defaults: dict[str, Any] = Field(
        {},
        description="For an input that a call leaves out: a tensor as in a JSON body, or "
        '`{"tensor": name}` for a resident one. For `$name`: the value of that variable.',
    )
    python: dict[str, Any] | None = Field(
        None, description="How the Python client nests inputs and results. It is only stored."
    )
