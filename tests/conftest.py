from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a GPU, not emulated")
    parser.addoption("--all-ops", action="store_true", help="many more random calls of each op")
    parser.addoption("--ray", action="store_true", help="servers compute on a two-node Ray cluster")


@pytest.fixture
def seeds(pytestconfig):
    """Random calls cost new kernels, so --all-ops draws more of them."""
    return lambda usual, thorough: range(thorough if pytestconfig.getoption("--all-ops") else usual)


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "cluster" and not config.getoption("--ray")) or None


@pytest.fixture(scope="session", autouse=True)
def cluster(request):
    """With --ray, every server that names no cluster of its own uses this one."""
    if not request.config.getoption("--ray"):
        yield None
        return
    from tests.cluster.nodes import Cluster
    from tests.support.server import Server

    with Cluster() as Server.cluster:
        yield Server.cluster


@pytest.fixture
def clients():
    with ThreadPoolExecutor(8) as executor:
        yield executor


@pytest.fixture(scope="session")
def session_server(tmp_path_factory, cluster):
    # Imported late: the kernel tests also run where there is no HTTP client.
    from tests.support.server import PATIENT, Server

    # Two workers either way, as a cluster has this many on each node.
    flags = ("--workers", 1 if cluster else 2)
    with Server(tmp_path_factory.mktemp("server"), *flags, command=PATIENT) as running:
        yield running
        assert running.metric("worker_restarts") == 0
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def server(session_server):
    """One process for all files. Each finds it empty, so their order cannot matter."""
    yield session_server
    session_server.clear()
