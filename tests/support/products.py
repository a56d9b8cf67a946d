"""Shapes for `matmul`, and its check against NumPy."""

import numpy as np

from tests.support.compute import assert_close, run

SHAPES = [
    ((4,), (4,)), ((4,), (4, 3)), ((2, 4), (4,)), ((5, 2, 4), (4, 3)), ((5, 2, 4), (1, 1, 4, 3)),
    ((4,), (5, 4, 3)), ((2, 4), (5, 4, 3)), ((5, 2, 4), (5, 4, 3)), ((2, 1, 3, 1), (4, 1, 5)),
    ((2, 3, 0), (2, 0, 4)), ((0, 3, 2), (2, 4)), ((2, 210, 220), (2, 220, 230)),
]  # fmt: skip


def check_matmul(shapes, device, dtype="float64"):
    """It is linear in each operand, so a gradient is right if it gives the value back."""
    rng = np.random.default_rng(0)
    a, b, *directions = (rng.integers(-3, 4, shape).astype(dtype) for shape in 2 * shapes)
    grad_out = np.asarray(rng.integers(-1, 2, np.shape(a @ b))).astype(dtype)
    results = run("matmul", {"a": a, "b": b, "grad_out": grad_out}, device)
    assert_close(results["out"], a @ b)
    for name, direction, moved in (
        ("grad_a", directions[0], directions[0] @ b),
        ("grad_b", directions[1], a @ directions[1]),
    ):
        assert results[name].dtype == dtype
        assert np.sum(results[name] * direction, dtype=float) == np.sum(
            moved * grad_out, dtype=float
        )
