"""The replies of the Open Inference Protocol that describe the server and its models."""

from typing import Literal

from pydantic import BaseModel, Field

from app.formats.inference.writing import VERSION

PLATFORM = "gradwire"
_ANY_SHAPE = [-1]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class IndexEntry(BaseModel):
    name: str
    version: str = VERSION
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


class TensorMetadata(BaseModel):
    name: str
    datatype: str = Field(description="The usual one. `/v1/ops` lists all that an op takes.")
    shape: list[int] = Field(default=_ANY_SHAPE, description="`[-1]` stands for any rank.")


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = [VERSION]
    platform: str = PLATFORM
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class OutputConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int] = _ANY_SHAPE


class InputConfig(OutputConfig):
    optional: bool


class ParameterConfig(BaseModel):
    string_value: str = Field(description="The default. Empty if there is none.")


class ModelConfiguration(BaseModel):
    name: str
    platform: str = PLATFORM
    backend: str = PLATFORM
    max_batch_size: int = Field(default=0, description="No axis is taken for a batch's.")
    input: list[InputConfig]
    output: list[OutputConfig]
    parameters: dict[str, ParameterConfig]


class Duration(BaseModel):
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += round(seconds * 1e9)


class Durations(BaseModel):
    success: Duration = Duration()
    fail: Duration = Duration()
    queue: Duration = Duration()
    compute_input: Duration = Duration()
    compute_infer: Duration = Duration()
    compute_output: Duration = Duration()
    # Replies are never cached, but Triton's perf_analyzer reads these unchecked.
    cache_hit: Duration = Duration()
    cache_miss: Duration = Duration()


class ModelStatistics(BaseModel):
    name: str
    version: str = VERSION
    last_inference: int = Field(default=0, description="In milliseconds since 1970.")
    inference_count: int = 0
    execution_count: int = 0
    inference_stats: Durations = Durations()
    batch_stats: list[None] = Field(default=[], description="Empty, as requests are never merged.")


class StatisticsList(BaseModel):
    model_stats: list[ModelStatistics]
