import pytest

import gradwire
from gradwire._leftovers import LEFTOVERS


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


@pytest.fixture
def uploads(client, monkeypatch):
    """The size of each body that the client sends from now on."""
    sizes, send = [], client._transport.send

    def counting(request, *rest, **options):
        sizes.extend([request.body.size] if request.body else [])
        return send(request, *rest, **options)

    monkeypatch.setattr(client._transport, "send", counting)
    return sizes


@pytest.fixture
def kept(client):
    """Gives the tensors that wait for a backward pass, less those that have been released."""

    def listed():
        LEFTOVERS.sweep()
        return [each for each in client.tensors() if each.name.startswith("backward.")]

    return listed
