from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a GPU, not emulated")
    parser.addoption("--all-ops", action="store_true", help="the whole op suite, when emulated too")


@pytest.fixture
def clients():
    with ThreadPoolExecutor(8) as executor:
        yield executor


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for the tests that leave it as they found it."""
    # Imported late: the kernel tests also run where there is no HTTP client.
    from tests.support.server import Server

    with Server(tmp_path_factory.mktemp("server"), "--workers", 2) as running:
        yield running
        assert running.metric("worker_restarts") == 0
        assert "Traceback" not in running.log
