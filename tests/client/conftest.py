import pytest

import gradwire


@pytest.fixture
def client(server):
    """It leaves the shared server as it found it."""
    with gradwire.Client(server.url, key="") as client:

        def stored():
            return {
                *((client.job, job.id) for job in client.jobs()),
                *((client.tensor, tensor.name) for tensor in client.tensors()),
                *((client.program, program["name"]) for program in client.programs()),
            }

        before = stored()
        yield client
        client.close()
        for handle, name in stored() - before:
            handle(name).delete()
