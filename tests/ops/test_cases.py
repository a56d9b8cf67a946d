import pytest

from app.errors import Code, Problem
from app.kernels import DEVICES
from tests.support.cases import CASES
from tests.support.compute import assert_results, run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_known_answer(name, device):
    op, params, body, expected = CASES[name]
    if isinstance(expected, Code):
        with pytest.raises(Problem) as refusal:
            run(op, body, device, **params)
        assert refusal.value.code == expected
    else:
        assert_results(run(op, body, device, **params), expected)
