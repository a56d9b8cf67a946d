"""Copies, transfers, large offsets and faults."""

import numpy as np
import pytest

from app import selftest
from app.errors import Code, Problem
from app.kernels import Resources, open_backend, rest, warm_up
from app.kernels.interface import Scatter, Softmax
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import FLOAT32, INT64, dtype_named
from tests.samples import SAMPLERS, samplers
from tests.support.compute import run
from tests.support.gpu import GPU, afresh


@pytest.fixture
def backend():
    opened = open_backend(GPU, Resources(Memory(1 << 30)))
    with opened.session():
        yield opened


@pytest.mark.parametrize("shape", [(70, 131), (3, 70, 45), (2, 3, 2, 3, 2, 5), (2,) * 18])
@pytest.mark.parametrize("target_dtype", ["float32", "float64"])
def test_a_copy_of_any_permutation(backend, shape, target_dtype):
    rng = np.random.default_rng(0)
    source = rng.random(shape, np.float32)
    for order in (range(len(shape))[::-1], *(rng.permutation(len(shape)) for _ in range(5))):
        target = backend.empty(source.transpose(order).shape, np.dtype(target_dtype))
        backend.copy(backend.upload(source).transpose(order), target)
        np.testing.assert_array_equal(backend.fetch(target), source.transpose(order))


def test_transfers_and_grids_of_many_turns():
    x = np.arange(5_500_000, dtype=np.float32)
    out = run("gather", {"x": x, "index": np.arange(len(x))[::-1]}, GPU)["out"]
    np.testing.assert_array_equal(out, x[::-1])


def test_offsets_past_2_to_the_31(backend):
    x = backend.empty((1, 2**31 + 64, 1), np.dtype(np.uint8))
    far = backend.upload(np.uint8([5, 6]))
    backend.copy(far, x[0, 3 :: 2**31, 0])
    out = backend.empty((1, 3, 1), x.dtype)
    backend.gather(x, backend.upload(np.array([2**31 + 3, 3, -61]).reshape(1, 3, 1)), out)
    assert backend.fetch(out).ravel().tolist() == [6, 5, 6]
    positions = backend.locate(backend.upload(np.array([[1], [-1]])), (2, 2**32), 1, (2, 1), None)
    assert backend.fetch(positions).ravel().tolist() == [1, 2**33 - 1]


def test_softmax_and_pooling_past_2_to_the_31(backend, emulated):
    if emulated:
        pytest.skip("too slow to emulate")
    rows, half = 2**21 + 1, np.dtype(np.float16)
    x, ids = backend.empty((rows, 1024, 1), half), backend.empty((1, rows, 1), INT64)
    out, pooled = backend.empty(x.shape, half), backend.empty((1, 1, 1024), half)
    backend.zero(x)
    backend.zero(ids)
    backend.softmax(Softmax(x, out, None, None))
    assert (backend.fetch(out[-1]) == 1 / 1024).all()
    backend.scatter(Scatter("mean", 1, ids, out.reshape(1, rows, 1024), pooled))
    assert (backend.fetch(pooled) == 1 / 1024).all()


def test_too_little_device_memory_fails_that_call_alone():
    doomed = open_backend(GPU, Resources(Memory(0)))
    with pytest.raises(Problem) as refusal, doomed.session():
        doomed.empty((1 << 40,), FLOAT32)
    assert refusal.value.code == Code.DEVICE_MEMORY_FULL
    assert run("softmax", {"x": [1.0]}, GPU)["out"] == [1]


def test_copies_are_free_to_overlap_kernels(emulated):
    """The emulator's streams run only what is waited for, so its log shows what a copy needs."""
    if not emulated:
        pytest.skip("reads the emulator's log")
    import cupy

    body = {"x": np.ones((9, 1)), "segment_ids": [1, 0] * 4 + [2], "grad_out": np.ones((3, 1))}
    cupy.cuda.state.log.clear()
    run("segment_reduce", body, GPU, reduce="max", num_segments=3)
    log = list(cupy.cuda.state.log)
    after_fold = log[log.index("fold_rows") :]
    assert after_fold.index("download 24") < after_fold.index("hand_back")


def test_the_warm_up_covers_the_usual_float32_calls(monkeypatch, seeds):
    from app.kernels.cuda.gpu import context_of

    context = context_of(0)
    monkeypatch.setattr(context, "modules", {})
    warm_up(GPU)
    warmed = set(context.modules)
    for op, dtype in samplers("float32"):
        for seed in seeds(1, 8):
            sample = SAMPLERS[op].sample(seed, dtype, wild=True)
            signed = {n: t.astype(INT64) for n, t in sample.tensors.items() if t.dtype.kind == "u"}
            sample.replacing(**signed).run(GPU)
    # Ops such as `argmax` scatter positions or float64 terms, which the start leaves out.
    for module in context.modules.keys() - warmed:
        wide = {"-DVALUE=float64", "-DVALUE=int64"} & set(module.macros)
        assert module.text or (module.source == "scatter.cu" and wide), module


def test_a_small_kept_array_pins_no_large_block(emulated, monkeypatch):
    if not emulated:
        pytest.skip("reads the emulator's count")
    import cupy

    monkeypatch.setattr(cupy, "_DEFAULT_POOL", cupy.cuda.MemoryPool())
    resources = Resources(Memory(1 << 30), memos=Memos(1 << 30))
    backend, large = open_backend(GPU, resources), (1 << 24,)
    rest(GPU)
    before = cupy.cuda.state.used
    with backend.session():
        backend.empty(large, FLOAT32), backend.lasting(large, FLOAT32)
        index, kept = backend.upload(np.arange(9)[::-1].copy()), backend.lasting((9,), FLOAT32)
        resources.memos.watch("index", index)
        backend.rank(index)
    rest(GPU)
    assert resources.memos.used_bytes and cupy.cuda.state.used - before < 1 << 20
    # With one pool for all, it would.
    backend.empty(large, FLOAT32)
    kept = backend.empty(kept.shape, FLOAT32)
    rest(GPU)
    assert cupy.cuda.state.used - before > 1 << 24


def test_a_long_map_of_odd_length_moves_packs_and_then_the_rest():
    x = np.arange(-40_000, 40_003, dtype=np.float32)
    np.testing.assert_array_equal(run("relu", {"x": x}, GPU)["out"], x.clip(0))


@pytest.mark.parametrize("shape", [(1, 300_000, 1), (700, 3, 1), (3, 5000, 5), (2, 200, 70)])
def test_sums_of_every_layout(shape):
    x = np.random.default_rng(0).integers(0, 9, shape).astype(np.float32)
    np.testing.assert_array_equal(run("sum", {"x": x}, GPU, axes=(1,))["out"], x.sum(1))


@pytest.mark.parametrize(("architecture", "dtype"), [("90", "bfloat16"), ("75", "float32")])
def test_a_stack_of_half_products_is_one_call_of_cublas(emulated, monkeypatch, architecture, dtype):
    if not emulated:
        pytest.skip("reads the emulator's log")
    import cupy

    from app.kernels.cuda.gpu import context_of

    monkeypatch.setattr(context_of(0), "architecture", architecture)
    a, b, g = np.random.default_rng(0).integers(-3, 4, (3, 9, 4, 4)).astype(dtype_named("bfloat16"))
    cupy.cuda.state.log.clear()
    found = run("matmul", {"a": a, "b": b, "grad_out": g}, GPU)
    assert [each for each in cupy.cuda.state.log if "gemm" in each] == [f"gemm {dtype}"] * 3
    for name, value in run("matmul", {"a": a, "b": b, "grad_out": g}, "numpy").items():
        assert found[name].tobytes() == value.tobytes()


def test_a_worker_does_not_serve_with_a_wrong_kernel(monkeypatch):
    from app.kernels.cuda import totals

    selftest.check_briefly(GPU)
    real = totals.total
    monkeypatch.setattr(totals, "total", lambda gpu, x, out, *_: real(gpu, x[:, 1:], out))
    with afresh(), pytest.raises(RuntimeError, match="self-test of sum: out differs"):
        selftest.check_briefly(GPU)


def test_the_selftest_prints_a_line_for_each_family(monkeypatch, capsys):
    from app.kernels.cuda import totals

    for name, value in {"_ROWS": 64, "_ROWS_TIMED_ON_A_GPU": 64, "_TIMED_RUNS": 1}.items():
        monkeypatch.setattr(selftest, name, value)
    assert selftest.report(GPU)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) > 10 and all(line.endswith("GB/s  ok") for line in lines)
    monkeypatch.setattr(totals, "total", lambda gpu, x, out, *_: gpu.zero(out))
    with afresh():
        assert not selftest.report(GPU)
    assert "WRONG: out differs" in capsys.readouterr().out
