"""Calls of the fused message-passing op, and the three ops that it stands for."""

import numpy as np

from app.ops.messages import POOLED_MESSAGES
from app.tensors import is_float
from tests.support.compute import assert_close, run
from tests.support.passes import run_in_passes

_FEATURES = ((), (1,), (7,), (8,), (64,), (300,), (4, 16), (3, 5), (2, 3, 9), (9, 1))


def fused(tensors, device="cpu", **options):
    return run_in_passes(POOLED_MESSAGES, tensors, device, **options)


def draw_graph(draw, edges=None, features=None):
    """The op's tensors. `grad_out` has a row for each segment."""
    features = draw.pick(*_FEATURES) if features is None else features
    edges = draw.pick(0, 1, 2, 5, 40, 70) if edges is None else edges
    rows, segments = draw.pick(1, 3, 50), draw.pick(1, 4, 30)
    varying = draw.rng.integers(len(features) + 1)
    weight = (edges, *features[:varying], *[1] * (len(features) - varying))
    shared = weight[1:] if np.prod(features[varying:]) > 1 else ()
    return {
        "x": draw.values((rows, *features)),
        "index": draw.ids(edges, rows, wrap=True),
        "weight": draw.values(draw.pick(weight, weight, weight, shared, ())),
        "segment_ids": draw.ids(edges, segments),
        "grad_out": draw.values((segments, *features)),
    }


def _unfused(tensors):
    """In float64 on the reference, so that nothing is rounded between the ops."""
    x, weight, grad = (tensors[name].astype(float) for name in ("x", "weight", "grad_out"))
    picking = {"x": x, "index": tensors["index"]}
    weighing = {"a": weight, "b": run("gather", picking, "numpy")["out"]}
    pooling = {"x": run("multiply", weighing, "numpy")["out"], "grad_out": grad}
    pooling["segment_ids"] = tensors["segment_ids"]
    pooled = run("segment_reduce", pooling, "numpy", num_segments=len(grad))
    weighed = run("multiply", weighing | {"grad_out": pooled["grad_x"]}, "numpy")
    picked = run("gather", picking | {"grad_out": weighed["grad_b"]}, "numpy")
    return {"out": pooled["out"], "grad_x": picked["grad_x"], "grad_weight": weighed["grad_a"]}


def compare_with_unfused(tensors, device):
    found = fused(tensors, device, num_segments=len(tensors["grad_out"]), together=True)
    sizes = _unfused({n: np.abs(t) if is_float(t.dtype) else t for n, t in tensors.items()})
    dtype, shared = tensors["x"].dtype, tensors["weight"].shape[:1] != tensors["index"].shape
    for name, expected in _unfused(tensors).items():
        assert found[name].dtype == dtype
        # Only these sums have terms that were rounded, and whose errors need not cancel.
        rounded = dtype == np.float64 or (shared and name == "grad_weight")
        scale = sizes[name][np.isfinite(sizes[name])].max(initial=0) if rounded else 0
        with np.errstate(over="ignore"):
            assert_close(found[name], expected.astype(dtype), name, scale)
    return found
