"""What the server says of itself: its ops, its limits and its refusals."""

from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt

from app.errors import Code
from app.ops.record import Op
from app.tensors import TensorSpec, name_of


class TensorDescription(BaseModel):
    dtype: str
    shape: list[NonNegativeInt | None] = Field(description="null: a size that the data decides.")

    @classmethod
    def of(cls, spec: TensorSpec) -> "TensorDescription":
        return cls(dtype=name_of(spec.dtype), shape=list(spec.sizes))


class ProblemDescription(BaseModel):
    status: int
    code: Code = Field(description="A stable word for the kind of fault.")
    detail: str = Field(description="What was found, and what is needed.")
    field: str | None = Field(description="The tensor or parameter at fault.")


class InputDescription(BaseModel):
    name: str
    description: str
    dtypes: list[str]
    required: bool
    replaces: str | None = Field(description="The required input that it may stand in for.")


class ParameterDescription(BaseModel):
    name: str
    description: str
    type: str
    default: Any
    required: bool
    choices: list[str]
    aliases: dict[str, str]


class OpDescription(BaseModel):
    name: str
    summary: str
    aliases: list[str]
    differentiable: bool
    inputs: list[InputDescription]
    tangents: list[str] = Field(description="Further optional inputs, which ask for forward mode.")
    parameters: list[ParameterDescription]
    example: dict[str, Any]

    @classmethod
    def of(cls, op: Op) -> "OpDescription":
        return cls(
            name=op.name,
            summary=op.summary,
            aliases=list(op.aliases),
            differentiable=op.differentiable,
            inputs=[
                InputDescription(
                    name=i.name,
                    description=i.doc,
                    dtypes=list(i.dtypes),
                    required=i.required,
                    replaces=i.replaces,
                )
                for i in op.tensors.values()
                if i.name not in op.tangents
            ],
            tangents=list(op.tangents),
            parameters=[
                ParameterDescription(
                    name=p.name,
                    description=p.doc,
                    type=p.kind,
                    default=p.default,
                    required=p.required,
                    choices=list(p.choices),
                    aliases=dict(p.aliases),
                )
                for p in op.parameters
            ],
            example=op.example._asdict(),
        )


class OpList(BaseModel):
    ops: list[OpDescription]


class UserLimitsDescription(BaseModel):
    max_calls: int = Field(description="Requests in flight that move tensors.")
    max_jobs: int = Field(description="Unfinished jobs.")
    max_buffer_bytes: int = Field(description="Bodies and replies in flight.")
    max_kept_bytes: int = Field(description="What `keep` has made.")
    max_storage_bytes: int = Field(description="Durable tensors, programs and jobs.")


class LimitsDescription(BaseModel):
    max_body_bytes: int
    max_unpacked_bytes: int = Field(description="What a compressed body may unpack to.")
    max_call_bytes: int = Field(description="The results and working memory of one call.")
    max_work_bytes: int = Field(description="The same, of all calls that run together.")
    max_buffer_bytes: int = Field(description="The bodies and replies of all calls in flight.")
    max_queue: int = Field(description="Calls that may wait for a worker.")
    max_kept_bytes: int = Field(description="What `keep` has made, of all users.")
    max_connections: int
    max_batch_items: int
    max_batch_results: int
    max_program_steps: int = Field(description="And as many inputs, and outputs.")
    max_program_bytes: int
    max_programs: int = Field(description="Of each user, as are the next two.")
    max_tensors: int
    max_stored_jobs: int
    max_rank: int
    max_header_bytes: int
    max_arrow_batches: int
    max_zip_directory_bytes: int
    default_timeout: int = Field(description="In seconds, as are the next three.")
    max_timeout: int
    stall_timeout: int = Field(description="How long an upload or a download may stand still.")
    job_retention: int = Field(description="How long after its end a job and its results expire.")
    user: UserLimitsDescription = Field(description="Your own.")
    user_name: str = Field(description="Whose key you sent. Empty on a server with no keys.")
