"""All workloads in one variant of dtypes and groups, each forward and with gradients."""

from typing import NamedTuple

import numpy as np

from app.tensors import dtype_named
from bench.measure import measure
from bench.report import Timing
from bench.workloads import Maker, Workload, build
from tests.support.server import Server


class Variant(NamedTuple):
    dtype: str = "float32"
    index_dtype: str = "int64"
    groups: str = "skewed"


VARIANTS = {
    "standard": Variant(),
    "bfloat16": Variant(dtype="bfloat16"),
    "float16": Variant(dtype="float16"),
    "float64": Variant(dtype="float64"),
    "int32": Variant(index_dtype="int32"),
    "one-group": Variant(groups="one"),
    "single-rows": Variant(groups="single"),
}


def prepared(
    server: Server, name: str, variant: Variant, scale: float, skew: float
) -> tuple[Workload, np.ndarray]:
    """With a `grad_out`."""
    make = Maker(scale, skew, np.random.default_rng(0), variant.groups)
    workload = build(name, make, variant.dtype, variant.index_dtype)
    plan = server.call(workload.op, workload.tensors, dry_run=True, **workload.params).json()
    shape = [size or len(workload.tensors["values"]) for size in plan["out"]["shape"]]
    return workload, make.normal(*shape).astype(dtype_named(variant.dtype))


def both_ways(
    server: Server, workload: Workload, grad_out: np.ndarray, dtype: str, rounds: int
) -> list[Timing | None]:
    return [measure(server, workload, grad, dtype, rounds) for grad in (None, grad_out)]
