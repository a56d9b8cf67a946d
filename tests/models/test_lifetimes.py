"""Restarts, what a script leaves on a server, and the private server of `gradwire.local`."""

import gc
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

import gradwire
from gradwire.torch import _workspace
from tests.support import ROOT
from tests.support.models import close
from tests.support.server import clean_environment, wait_for


def loss(model, x):
    return model(x).square().mean()


def stored(client):
    return [each.name for each in client.tensors()] + [each["name"] for each in client.programs()]


def the_private_server():
    (server,) = (p for p in psutil.Process().children() if "--stop-with-stdin=on" in p.cmdline())
    return server


def test_after_a_restart_remote_goes_on_and_train_step_names_its_checkpoint(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    with gradwire.local(state_dir=tmp_path, workers=1) as first:
        server = the_private_server()
        pickle.loads(pickle.dumps(first)).close()
        client = gradwire.Client(first.url, key="")
        remote = gradwire.torch.remote(client, model)
        step = gradwire.torch.train_step(client, model, loss, torch.optim.Adam(model.parameters()))
        step(x)
        step.checkpoint("run-1")
        second_loss, waiting, spoilt = step(x), loss(remote, x), loss(remote, other := x + 1)
    assert not server.is_running()

    # This call is made while nothing listens.
    early = ThreadPoolExecutor(1).submit(remote, x)
    with gradwire.local(state_dir=tmp_path, workers=1, port=first.url.rpartition(":")[2]):
        close(early.result(), model(x))
        parameters = list(model.parameters())
        expected = torch.autograd.grad(loss(model, x), parameters)
        close(torch.autograd.grad(waiting, parameters), expected)
        other.numpy()[0] = 0
        with pytest.raises(gradwire.NotFound, match="has changed since the forward pass"):
            spoilt.backward()
        for attempt in (lambda: step(x), step.pull, lambda: step.checkpoint("run-1")):
            with pytest.raises(gradwire.NotFound, match=r"restore\('run-1'\).*push\(\)"):
                attempt()
        step.restore("run-1")
        assert step(x) == second_loss


def test_a_private_server_ends_with_a_script_that_is_killed(tmp_path):
    script = "import gradwire; c = gradwire.local(workers=1); print(c.relu([-1, 2])); input()"
    environment = clean_environment(PYTHONPATH=str(ROOT / "client"), TMPDIR=str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], env=environment, **pipes) as process:
        assert process.stdout.readline() == b"[0 2]\n"
        (server,) = psutil.Process(process.pid).children()
        process.kill()

    def ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(ended)


def test_a_wrong_flag_is_named():
    with pytest.raises(gradwire.ServerError, match="--wrokers"):
        gradwire.local(wrokers=1)


def test_tensors_last_while_their_model_lives_and_no_longer(client, monkeypatch):
    monkeypatch.setattr(_workspace, "TTL_SECONDS", 3)
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    abandoned = f"torch.{os.urandom(8).hex()}.{'0' * 16}"
    client.put_program(abandoned, {"inputs": ["x"], "steps": [], "outputs": {"out": "x"}})
    step = gradwire.torch.train_step(client, model, loss, torch.optim.SGD(model.parameters(), 0.1))
    first = step(x)
    assert abandoned not in stored(client)
    assert {each.ttl for each in client.tensors()} == {3}
    time.sleep(4)
    assert step(x) < first
    del step
    gc.collect()
    wait_for(lambda: not stored(client))


def test_a_loop_holds_no_more_as_it_goes_on_and_the_exit_frees_all(client):
    remote, counts = gradwire.torch.remote(client, nn.Linear(3, 2)), []
    for _ in range(8):
        loss(remote, torch.randn(5, 3)).backward()
        counts.append(len(stored(client)))
    assert counts[-1] <= counts[3]
    _workspace._CARETAKER.sweep(everything=True)
    assert not stored(client)
