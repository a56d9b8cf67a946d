import copy
import io
import multiprocessing
import pickle
import socket

import jax
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gradwire

KEY = "gw_secret"


@pytest.fixture
def keyed(client):
    """The shared server has no keys, so it lets any pass."""
    with gradwire.Client(client.url, KEY) as keyed:
        yield keyed


def test_a_pickle_holds_no_key_and_reads_the_variable(keyed, monkeypatch):
    w = keyed.put("w", [1.0, 2.0])
    program, job = keyed.trace(lambda x: x * w), keyed.submit("relu", {"x": w})
    saved = pickle.dumps((keyed, w, program, job, gradwire.jax.function(keyed, program)))
    assert KEY.encode() not in saved
    monkeypatch.setenv("GRADWIRE_KEY", "gw_other")
    client, w, program, job, function = pickle.loads(saved)
    assert client._transport.key == "gw_other"
    assert client.relu(w).tolist() == job.result()["out"].tolist() == [1, 2]
    assert program(np.full(2, 3.0)).tolist() == [3, 6]
    with jax.enable_x64():
        assert jax.grad(lambda x: function(x).sum())(np.ones(2)).tolist() == [1, 2]
    with pytest.raises(gradwire.TraceError, match="plain function"):
        client.trace(lambda x: program(x))


def test_a_module_is_saved_and_copied(keyed):
    module = torch.nn.Linear(2, 1)
    weight = module.weight
    program = keyed.trace(lambda x: (x * weight).sum())
    module.remote = gradwire.torch.function(keyed, program)
    x = torch.tensor([1.0, 2.0])
    module.remote(x).backward()
    module.zero_grad()
    torch.save(module, file := io.BytesIO())
    assert KEY.encode() not in file.getvalue()
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(module)):
        twin.remote(x).backward()
        assert_close(twin.weight.grad[0], x)
    assert module.weight.grad is None


def test_a_deep_copy_keeps_the_key_and_the_function(keyed):
    w, double = copy.deepcopy((keyed.put("w", [1.0]), keyed.trace(lambda x: x * 2)))
    assert keyed.trace(lambda x: double(x) + 1)(w).tolist() == [3]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_process_gets_the_key(keyed, method):
    w = keyed.put("w", [1.0])
    # The child cannot import this file.
    code = f"assert client._transport.key == {KEY!r}; client.add(w, w, keep='sum')"
    child = multiprocessing.get_context(method).Process(
        target=exec, args=(code, {"client": keyed, "w": w})
    )
    child.start()
    child.join()
    assert child.exitcode == 0 and keyed.tensor("sum").numpy().tolist() == [2]


def test_a_bridged_function_notices_that_its_program_was_replaced(client):
    weight = np.float32([1, 2])
    function = gradwire.torch.function(client, client.trace(lambda x: x * x * weight, "f"))
    x = torch.ones(2, requires_grad=True)
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    client.trace(lambda x: x * x + weight, "f")
    for call in (lambda: pickle.loads(pickle.dumps(function))(x), slope.sum().backward):
        with pytest.raises(gradwire.TraceError, match="stored again"):
            call()


@pytest.mark.parametrize(("key", "words"), [(KEY, "did not answer"), ("", "with no keys")])
def test_a_pickle_of_an_unknown_owner_needs_its_key(monkeypatch, key, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        away = gradwire.Client(f"127.0.0.1:{closed.getsockname()[1]}", key)
        saved = pickle.dumps(away.tensor("w"))
        monkeypatch.setenv("GRADWIRE_KEY", key)
        assert pickle.loads(saved).name == copy.copy(away.tensor("w")).name == "w"
        monkeypatch.setenv("GRADWIRE_KEY", "gw_other")
        with pytest.raises(gradwire.AccessDenied, match=words):
            pickle.loads(saved)
