import numpy as np
import pytest

from app.kernels import DEVICES
from tests.cases import CASES
from tests.support.compute import check_case, run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_known_answer(name, device):
    check_case(CASES[name], device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
@pytest.mark.parametrize("reduce", ["assign", "sum", "mean", "prod", "max", "min"])
def test_a_position_not_written_to_keeps_the_sign_of_its_zero(reduce, shape, device):
    body = {"x": np.full(shape, -0.0), "index": [1], "src": 1}
    assert np.signbit(run("scatter", body, device, reduce=reduce)["out"][0]).all()
