import sys

import pytest

from tests.support.gpu import EMULATOR


@pytest.fixture(scope="session", autouse=True)
def emulated(pytestconfig):
    emulating = not pytestconfig.getoption("--gpu")
    if emulating:
        sys.path.insert(0, str(EMULATOR))
    import cupy

    assert hasattr(cupy, "EMULATED") == emulating
    return emulating


@pytest.fixture
def thorough(pytestconfig):
    return pytestconfig.getoption("--all-ops")
