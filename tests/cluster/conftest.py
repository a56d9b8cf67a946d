import pytest


@pytest.fixture(scope="session")
def cluster():
    """These tests break their cluster, so they do without the shared one."""
