import logging

import pytest
import torch

import gradwire


@pytest.fixture
def client(server):
    with gradwire.Client(server.url, key="") as client:
        yield client


@pytest.fixture(autouse=True)
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def requests(client, monkeypatch):
    """Each request that the client makes from now on, in this thread or another."""
    made, send = [], client._transport.send

    def noting(request, *rest, **options):
        made.append(request)
        return send(request, *rest, **options)

    monkeypatch.setattr(client._transport, "send", noting)
    return made


@pytest.fixture
def exports(monkeypatch):
    """An entry for each export that succeeds from now on."""
    made, export = [], torch.export.export

    def noting(*args, **kwargs):
        made.append(export(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(torch.export, "export", noting)
    return made


@pytest.fixture(autouse=True)
def no_structured_log(monkeypatch):
    """pytest gives this logger a handler, and PyTorch then prints every graph for it."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
