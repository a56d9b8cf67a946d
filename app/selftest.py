"""Checks each family of kernels on a device against `numpy`, and measures its rate."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from app import machine
from app.engine import Call, Program, execute, plan
from app.kernels import Resources, gpu_number, open_backend, warm_up
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import Array, TensorSpec, dtype_named, is_float, name_of

_ROWS, _SHORT_ROWS, _WIDTH = 1 << 15, 300, 64
# A GPU's rates show only on more rows than `numpy` can check in the time.
_ROWS_TIMED_ON_A_GPU = 1 << 19
# On a GPU these are a plain run, a recorded one, a replay, and then CUDA graphs.
_RUNS, _TIMED_RUNS = 8, 8
_BYTES = 1 << 36
# Of the largest value of a result.
_TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


class Case(NamedTuple):
    family: str
    call: Call
    tensors: dict[str, Array]


def _attention() -> Program:
    def step(name: str, op: str, **inputs: str) -> dict[str, Any]:
        return {"name": name, "op": op, "inputs": inputs}

    steps = [
        step("sent", "gather", x="x", index="source"),
        step("products", "multiply", a="sent", b="key"),
        step("scores", "sum", x="products") | {"params": {"axes": [1], "keepdims": True}},
        step("weights", "segment_softmax", x="scores", segment_ids="target"),
        step("messages", "multiply", a="weights", b="sent"),
        step("pooled", "segment_reduce", x="messages", segment_ids="target"),
    ]
    inputs = ["x", "key", "source", "target"]
    return Program(json.dumps({"inputs": inputs, "steps": steps, "outputs": {"out": "pooled"}}))


def cases(rows: int) -> Iterator[Case]:
    """With gradients. The ids are skewed and out of order."""
    rng, groups = np.random.default_rng(0), rows // 16

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, np.float32)

    def case(family: str, op: str | Program, params: dict[str, Any], **tensors: Array) -> Case:
        return Case(family, Call(op, params), tensors)

    x, g, table = normal(rows, _WIDTH), normal(rows, _WIDTH), normal(groups, _WIDTH)
    ids = np.append((groups * rng.random(rows - 1) ** 8).astype(np.int64), groups - 1)
    column, square = normal(rows), normal(_WIDTH, _WIDTH) / _WIDTH
    stack, halves = x[: rows - rows % 32].reshape(-1, 32, _WIDTH), dtype_named("bfloat16")
    yield case("element-wise", "tanh", {}, x=x, grad_out=g)
    yield case("transpose", "transpose", {}, x=x)
    yield case("sum", "sum", {"axes": (0,)}, x=x, grad_out=g[0])
    yield case("softmax of rows", "softmax", {"axis": 1}, x=x, grad_out=g)
    yield case("softmax of columns", "log_softmax", {"axis": 0}, x=x, grad_out=g)
    yield case("segment softmax", "segment_softmax", {}, x=column, segment_ids=ids, grad_out=column)
    yield case("gather", "gather", {}, x=table, index=ids, grad_out=g)
    for reduce in ("mean", "max"):
        pooled = {"x": x, "segment_ids": ids, "grad_out": table}
        yield case(f"segment {reduce}", "segment_reduce", {"reduce": reduce}, **pooled)
    cells = {"x": table, "index": (ids[:, None] + np.arange(_WIDTH)) % groups, "src": x}
    yield case("scatter of elements", "scatter", {"reduce": "sum"}, **cells, grad_out=table)
    yield case("top rows", "segment_topk", {"k": 2}, x=column, segment_ids=ids)
    yield case("product", "matmul", {}, a=x, b=square, grad_out=g)
    yield case("product of halves", "matmul", {}, a=x.astype(halves), b=square.astype(halves))
    yield case("stack of products", "matmul", {}, a=stack, b=stack.transpose(0, 2, 1).copy())
    kinds = {"x": x, "segment_ids": ids % 3, "weight": normal(3, _WIDTH, 8)}
    yield case("product by segment", "segment_matmul", {}, **kinds, grad_out=g[:, :8].copy())
    edges = {"source": rng.integers(0, groups, rows), "target": ids}
    yield case("edge loops", _attention(), {}, x=table, key=square[0], **edges, grad_out=table)


def resident_call(
    case: Case, device: str, threads: int = 1, memo_bytes: int = _BYTES
) -> Callable[[], dict[str, Array]]:
    """As in a worker, for inputs that stay on the device. So do the results."""
    planned = plan(case.call, {name: TensorSpec.of(x) for name, x in case.tensors.items()})
    memos = Memos(memo_bytes)
    backend = open_backend(device, Resources(Memory(_BYTES), threads, memos=memos))
    with backend.session():
        tensors = {name: backend.upload(x) for name, x in case.tensors.items()}
    for name, tensor in tensors.items():
        if tensor.dtype.kind in "iu":
            memos.watch(name, tensor)
    empty = getattr(backend, "lasting", backend.empty)
    return lambda: execute(planned, tensors, backend, lambda _, spec: empty(spec.shape, spec.dtype))


def _mistake(found: Mapping[str, Array], expected: Mapping[str, Array]) -> str | None:
    for name, right in expected.items():
        tolerance = _TOLERANCE[name_of(right.dtype)] if is_float(right.dtype) else 0
        right, given = right.astype(np.float64), found[name].astype(np.float64)
        allowed = tolerance * np.abs(right[np.isfinite(right)]).max(initial=0)
        if not np.allclose(given, right, rtol=0, atol=allowed, equal_nan=True):
            return f"{name} differs from numpy's by {np.abs(given - right).max():.3g}"
    return None


def check(case: Case, device: str, runs: int = _RUNS, threads: int = 1) -> str | None:
    """What is wrong, if anything."""
    fetch = open_backend(device, Resources(Memory(_BYTES))).fetch
    call = resident_call(case, device, threads)
    first, *later = ({name: fetch(x) for name, x in call().items()} for _ in range(runs))
    if any(each[name].tobytes() != first[name].tobytes() for each in later for name in first):
        return "the same call gave other bits"
    return _mistake(first, resident_call(case, "numpy")())


def check_briefly(device: str) -> None:
    """For a worker that is about to serve."""
    for case in cases(_SHORT_ROWS):
        if mistake := check(case, device, _RUNS if case.family == "edge loops" else 1):
            raise RuntimeError(f"{device} fails its self-test of {case.family}: {mistake}")


def _bytes_a_second(case: Case, device: str, threads: int) -> float:
    call, best, results = resident_call(case, device, threads), math.inf, dict[str, Array]()
    for _ in range(_TIMED_RUNS):
        results.clear()
        started = time.perf_counter()
        results = call()
        best = min(best, time.perf_counter() - started)
    return sum(x.nbytes for x in (*case.tensors.values(), *results.values())) / best


def report(device: str) -> bool:
    """Prints a line for each family, and tells whether all are right."""
    on_gpu, threads, mistakes = gpu_number(device) is not None, machine.cores(), []
    if on_gpu:
        warm_up(device)
    timed = cases(_ROWS_TIMED_ON_A_GPU if on_gpu else _ROWS)
    for case, larger in zip(cases(_ROWS), timed, strict=True):
        mistakes.append(check(case, device, threads=threads))
        rate = _bytes_a_second(larger, device, threads) / 1e9
        verdict = f"WRONG: {mistakes[-1]}" if mistakes[-1] else "ok"
        print(f"{device:8}{case.family:22}{rate:8.1f} GB/s  {verdict}", flush=True)
    return not any(mistakes)
