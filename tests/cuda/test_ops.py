"""Every op on the CUDA back end: emulated, or with --gpu on a real one."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest

from app.tensors import FLOATS, INTEGERS, dtype_named
from tests.cases import CASES
from tests.samples import SAMPLERS, samplers
from tests.support import exact
from tests.support.compute import check_case
from tests.support.derivatives import check_tangents_against_reference, has_derivatives
from tests.support.gpu import GPU
from tests.support.reference import compare_with_reference
from tests.support.sampling import Sample


@pytest.mark.parametrize("name", CASES)
def test_known_answer(name):
    check_case(CASES[name], GPU)


@pytest.mark.parametrize(("op", "dtype"), samplers(*FLOATS, *INTEGERS))
def test_random_calls(op, dtype, thorough):
    if not thorough and dtype not in ("float32", "int64"):
        pytest.skip("with --all-ops")
    for seed in range(100 if thorough else 1):
        compare_with_reference(SAMPLERS[op].sample(seed, dtype, wild=True), GPU)


@pytest.mark.parametrize("op", [op for op in SAMPLERS if has_derivatives(op)])
def test_tangents_and_second_derivatives(op, thorough):
    if not thorough and op not in ("softmax", "segment_softmax", "scatter", "gather", "matmul"):
        pytest.skip("with --all-ops")
    for seed in range(30 if thorough else 1):
        check_tangents_against_reference(SAMPLERS[op].sample(seed), seed, GPU)


def compare_twice(sample):
    """The second time, the emulator runs threads and streams in another order."""
    import cupy

    found = compare_with_reference(sample, GPU)
    with (
        patch.object(cupy.cuda.state, "eager", True) if hasattr(cupy, "EMULATED") else nullcontext()
    ):
        again = sample.run(GPU)
    for name, value in again.items():
        assert value.tobytes() == found[name].tobytes(), name


@pytest.mark.parametrize(("op", "dtype"), samplers("float32"))
def test_large_calls(op, dtype, thorough, emulated):
    if emulated and not thorough:
        pytest.skip("with --all-ops or --gpu")
    for seed in range(8 if thorough else 1):
        dtype = ("float32", "float32", "float64", "bfloat16")[seed % 4]
        compare_twice(SAMPLERS[op].sample(seed, dtype, wild=seed % 3 == 0, large=True))


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype_named(dtype))


SOFTMAX_VARIANTS = {
    "one thread a row": ((300, 1), 1),
    "part of a warp, unaligned": ((70, 13), 1),
    "part of a warp, 128 bits": ((70, 32), 1),
    "a warp": ((9, 512), 1),
    "several warps, unaligned": ((5, 1501), 1),
    "the largest team": ((3, 8192), 1),
    "parts, 128 bits": ((2, 20_000), 1),
    "more parts than a warp joins at once": ((270_001,), 0),
    "inner axis, one thread a column": ((3, 5, 101), 1),
    "inner axis, a team": ((2, 100, 37), 1),
    "inner axis, parts": ((700, 35), 0),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("variant", SOFTMAX_VARIANTS)
def test_softmax_variant(variant, op, dtype, thorough):
    if not thorough and dtype != "float32" and (op, dtype) != ("softmax", "bfloat16"):
        pytest.skip("with --all-ops")
    shape, axis = SOFTMAX_VARIANTS[variant]
    x, grad_out = normal(shape, dtype), normal(shape, dtype, seed=1)
    x.reshape(-1)[: x.size // 3] = -np.inf
    forward = Sample(op, {"x": x}, {"axis": axis, "masked": "zero"})
    compare_with_reference(forward, GPU)
    compare_twice(forward.replacing(grad_out=grad_out))


@pytest.mark.parametrize("width", [1, 5, 19])
@pytest.mark.parametrize("reduce", ["assign", "sum", "mean", "prod", "max", "min", "softmax"])
def test_groups_that_span_several_levels_of_the_fold(reduce, width):
    index = (300 * np.random.default_rng(0).random(40_000 if width == 1 else 3000) ** 8).astype(
        np.int64
    )
    src = (1 + normal((len(index), width)) / 8).round(1)
    if reduce == "softmax":
        sample = Sample("segment_softmax", {"x": src, "segment_ids": index}, {})
        compare_twice(sample.replacing(grad_out=normal(src.shape, seed=1)))
    else:
        x = normal((300, width))
        tensors = {"x": x, "index": index, "src": src, "grad_out": x}
        compare_twice(Sample("scatter", tensors, {"reduce": reduce, "broadcast": False}))


@pytest.mark.parametrize("row_bytes", [1, 2, 4, 8, 16, 48, 3])
def test_gather_moves_items_of_every_size(row_bytes):
    x = np.arange(7 * row_bytes, dtype=np.uint8).reshape(7, row_bytes)
    compare_twice(Sample("gather", {"x": x, "index": np.array([6, -7, 3])}, {}))


def test_tensordot_through_the_tiled_transpose():
    tensors = {"a": normal((3, 70, 45)), "b": normal((70, 50, 3)), "grad_out": normal((45, 50))}
    compare_twice(Sample("tensordot", tensors, {"axes_a": (0, 1), "axes_b": (2, 0)}))


@pytest.mark.parametrize("name", exact.FUNCTIONS)
def test_relative_accuracy_over_the_whole_range(name, thorough):
    for dtype in ("float32", "float64")[: 1 + thorough]:
        exact.check_accuracy(name, dtype, GPU)
