"""The variants of the single ops: other dtypes, and other groups."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from app.tensors import dtype_named
from bench.workloads import Maker, Workload, in_dtypes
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
    server: Server,
    workload_of: Callable[[Maker], Workload],
    variant: Variant,
    scale: float,
    skew: float,
) -> tuple[Workload, np.ndarray]:
    """With a `grad_out`."""
    make = Maker(scale, skew, np.random.default_rng(0), variant.groups)
    workload = in_dtypes(workload_of(make), variant.dtype, variant.index_dtype)
    plan = server.call(workload.op, workload.tensors, dry_run=True, **workload.params).json()
    shape = [size or len(workload.tensors["values"]) for size in plan["out"]["shape"]]
    return workload, make.normal(*shape).astype(dtype_named(variant.dtype))
