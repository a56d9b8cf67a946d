"""Nested gradients, tangents and the reuse of plans, on random programs."""

import numpy as np

from tests.support.compute import run
from tests.support.random_programs import RandomProgram, assert_same

# Sizes that differ, are equal by chance, or are 1 or 0.
SIZES = [
    (6, 4, 5, 3), (7, 3, 2, 4), (4, 4, 4, 4), (5, 3, 4, 3), (6, 3, 5, 5), (6, 4, 5, 1),
    (1, 4, 5, 3), (6, 1, 1, 6), (0, 4, 5, 3), (3, 0, 2, 2), (2, 5, 6, 9),
]  # fmt: skip


def test_one_program_agrees_with_pytorch_on_one_size_after_another(seeds):
    for seed in seeds(20, 600):
        drawn = RandomProgram(seed)
        for n, d, m, s in np.random.default_rng(seed).permutation(SIZES)[:6].tolist():
            tensors = drawn.tensors(n, d, m, s)
            found = run(drawn.program, tensors, "numpy", m=m)
            assert_same(found, drawn.in_pytorch(tensors), (seed, n, d, m, s, drawn.steps))


def test_the_cpu_agrees_with_the_reference(seeds):
    for seed in seeds(12, 300):
        drawn = RandomProgram(seed)
        for n, m, s in ((6, 5, 3), (9, 7, 7), (9, 7, 2), (9, 7, 9)):
            tensors = drawn.tensors(n, 4, m, s)
            found, expected = (run(drawn.program, tensors, each, m=m) for each in ("cpu", "numpy"))
            assert_same(found, expected, (seed, n, m, s))


def test_a_result_is_the_same_when_asked_for_alone(seeds):
    for seed in seeds(12, 300):
        drawn = RandomProgram(seed)
        tensors = drawn.tensors()
        for name, value in run(drawn.program, tensors, "numpy", m=5).items():
            alone = run(drawn.program, tensors, "numpy", outputs=(name,), m=5)
            assert_same(alone, {name: value}, seed)
