"""What the comparison of whole ops cannot show: conversions, compiling, cancelling."""

import importlib

import numpy as np
import pytest

from app.kernels import Resources, open_backend, warm_up
from app.kernels.interface import Cancelled, Signal, Softmax
from app.memory import Memory
from app.ops import OPS
from app.tensors import HALVES, dtype_named
from tests.samples import SAMPLERS, samplers
from tests.support.compute import assert_close, run


@pytest.mark.parametrize("width", [1, 8, 32])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_read_and_rounded_as_numpy_does(dtype, width):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype_named(dtype))
    for other in (np.zeros_like(every), np.roll(every, 1), np.roll(every, 3000)):
        x = np.concatenate([every, other]).reshape(-1, width)
        ids = np.tile(np.arange(len(x) // 2), 2)
        found = run("segment_reduce", {"x": x, "segment_ids": ids}, reduce="mean")["out"]
        with np.errstate(all="ignore"):
            mean = (every.astype(np.float64) + other.astype(np.float64)) / 2
            expected = mean.astype(np.float32).astype(every.dtype)
        np.testing.assert_array_equal(found.ravel().astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 85), ("float64", 700)])
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_exp_and_log_are_accurate_over_their_range(op, dtype, reach):
    rng = np.random.default_rng(0)
    top = rng.uniform(-100, 100, 200_000)
    x = np.stack([top, top - rng.uniform(0, reach, top.size)]).astype(dtype)
    assert_close(run(op, {"x": x}, axis=0)["out"], run(op, {"x": x}, "numpy", axis=0)["out"])


@pytest.mark.parametrize("shape", [(400_000,), (30_000, 3), (9000, 96)])
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_a_split_slice_with_masked_parts_and_one_peak(op, shape):
    x = np.full(shape, -np.inf, np.float32)
    x[-1], x[len(x) // 2] = 1e4, 1e4 - 25
    body = {"x": x, "grad_out": np.where(x == 1e4, 0, 1e-3)}
    found, expected = run(op, body, axis=0), run(op, body, "numpy", axis=0)
    assert_close(found["out"], expected["out"])
    assert_close(found["grad_x"], expected["grad_x"])


def test_no_float32_call_compiles_after_the_warm_up(monkeypatch):
    module = importlib.import_module("app.kernels.cpu.lang.kernel")
    for kernel in module._KERNELS:
        monkeypatch.setattr(kernel, "compiled", {})
    warm_up("cpu")
    compile_it = module.Kernel.compile

    def only_a_wide_scatter(kernel, dtype):
        """Ops such as `argmax` scatter positions or float64 terms, which the start leaves out."""
        assert ".scatter." in kernel._function.__module__ and dtype in ("float64", "int64")
        compile_it(kernel, dtype)

    monkeypatch.setattr(module.Kernel, "compile", only_a_wide_scatter)
    for op, dtype in samplers("float32"):
        for seed in range(1 if OPS[op].elementwise else 4):
            assert SAMPLERS[op].sample(seed, dtype, True, large=seed == 3).run()


def test_a_cancelled_kernel_computes_nothing_more():
    resources = Resources(Memory(1 << 30), threads=2)
    resources.signals[Signal.CANCEL] = True
    x = np.zeros((1000, 1000, 1), np.float32)
    out = np.full_like(x, 7)
    with pytest.raises(Cancelled):
        open_backend("cpu", resources).softmax(Softmax(x, out, None, None))
    assert (out == 7).all()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_a_copy_of_any_permutation(dtype):
    rng, backend = np.random.default_rng(0), open_backend("cpu", Resources(Memory(1 << 30), 3))
    source = rng.integers(0, 200, (3, 70, 5, 131)).astype(dtype)
    for _ in range(20):
        turned = source.transpose(rng.permutation(4))
        target = np.zeros(turned.shape, dtype)
        backend.copy(turned, target)
        np.testing.assert_array_equal(target, turned)
