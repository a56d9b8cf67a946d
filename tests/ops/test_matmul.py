import numpy as np
import pytest

from app.errors import Problem
from app.kernels import DEVICES
from tests.support.compute import run
from tests.support.products import SHAPES, check_matmul


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shapes", [*SHAPES, ((5000, 2, 3), (5000, 3, 2))], ids=str)
def test_it_is_numpys(shapes, device):
    check_matmul(shapes, device)


def test_half_operands():
    check_matmul(((2, 4), (5, 4, 3)), "cpu", "float16")


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [((), (2,), "needs an axis"), ((2, 3), (2, 3), "3 rows"), ((2, 1, 1), (3, 1, 1), "broadcast")],
)
def test_shapes_that_do_not_fit(a, b, words):
    with pytest.raises(Problem, match=words):
        run("matmul", {"a": np.ones(a), "b": np.ones(b)})
