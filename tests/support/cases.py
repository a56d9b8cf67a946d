"""How the files of tests/cases write a call with its known answer."""

from typing import NamedTuple

import numpy as np

from app.errors import Code
from app.tensors import dtype_named

f16, f32, f64 = np.float16, np.float32, np.float64
i8, i32, i64, u8, u64 = np.int8, np.int32, np.int64, np.uint8, np.uint64


def bf16(values):
    return np.asarray(values, dtype_named("bfloat16"))


class Case(NamedTuple):
    op: str
    params: dict
    body: dict
    # Results by name, or the code of the refusal. An expected array also fixes the dtype.
    expected: dict | Code


def call(op, **params):
    def with_body(**body):
        return lambda code=None, **results: Case(op, params, body, code or results)

    return with_body
