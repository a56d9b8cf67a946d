"""What a model reads or changes beside its arguments and weights, which an export would miss."""

import copy
import random
import types

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import gradwire
from tests.support.models import Model, check_against_local, close, graph, local_step

config = types.ModuleType("config")
config.scale, OFFSET, TABLE = 2.0, 1.0, torch.ones(2)


class Tuned(nn.Module):
    power, calls = 2, 0

    def __init__(self):
        super().__init__()
        self.activation, self.array, self.long = torch.relu, np.ones(3), [0.0] * 100
        self.mask = torch.ones(3)

    def shifted(self, x):
        return sum([x + OFFSET for _ in range(len(TABLE))])

    def forward(self, x):
        self.calls += 1
        x = self.activation(self.shifted(x)) ** self.power * config.scale
        return x * torch.from_numpy(self.array.copy()) * self.mask + self.long[-1]


def test_a_change_to_anything_that_the_model_reads_is_followed(client, exports, monkeypatch):
    model, x = Tuned(), torch.randn(4, 3)
    remote = gradwire.torch.remote(client, model)
    for change in (
        lambda: None,
        lambda: monkeypatch.setattr(Tuned, "power", 3),
        lambda: monkeypatch.setattr(config, "scale", 5.0),
        lambda: monkeypatch.setitem(globals(), "OFFSET", 2.0),
        lambda: monkeypatch.setitem(globals(), "TABLE", torch.ones(3)),
        lambda: setattr(remote, "activation", torch.tanh),
        lambda: model.array.fill(4),
        lambda: model.long.__setitem__(-1, 7.0),
    ):
        change()
        close(remote(x), model(x))
    exports.clear()
    for change in (
        lambda: model.mask.mul_(3),
        lambda: setattr(model, "mask", torch.randn(3)),
        lambda: setattr(model, "epoch", 5),
        model.eval,
    ):
        change()
        close(remote(x), model(x))
    assert not exports


def test_a_number_that_keeps_changing_is_named(client):
    model, x = Model(lambda m, x: x * m.tau), torch.ones(2)
    remote = gradwire.torch.remote(client, model)
    with pytest.warns(RuntimeWarning, match="whenever tau changes"):
        for model.tau in np.linspace(1, 2, 6).tolist():
            close(remote(x), model(x))


def test_a_tensor_that_python_reads_as_a_number_is_followed(client):
    model, x = Model(lambda m, x: x * m.tau.item(), tau=torch.tensor(2.0)), torch.ones(2)
    remote = gradwire.torch.remote(client, model)
    close(remote(x), x * 2)
    model.tau.numpy()[...] = 3
    close(remote(x), x * 3)


def test_a_model_may_ask_about_gradients_and_give_its_sizes_to_numpy(client):
    def forward(m, x):
        return x * (2 + x.requires_grad + 4 * torch.is_grad_enabled()) / np.sqrt(x.size(0))

    remote = gradwire.torch.remote(client, model := Model(forward))
    for rows, wanted, enabled in ((4, False, True), (4, True, True), (9, True, False)):
        with torch.set_grad_enabled(enabled):
            x = torch.ones(rows, requires_grad=wanted)
            close(remote(x), model(x))


def test_weights_may_be_tied_and_buffers_replaced(client):
    def forward(m, x):
        m.average = 0.9 * m.average + x.detach().mean(0)
        return m.again(m.other(m.norm(m.linear(x)))) - m.average

    norm = nn.BatchNorm1d(3)
    model = Model(forward, linear=nn.Linear(3, 3), other=nn.Linear(3, 3), norm=norm, again=norm)
    model.register_buffer("average", torch.zeros(3))
    model.other.weight = model.linear.weight
    twin, x = copy.deepcopy(model), torch.randn(5, 3)
    check_against_local(gradwire.torch.remote(client, copy.deepcopy(model)), x)

    def loss(model, x):
        return model(x).sin().sum()

    step = gradwire.torch.train_step(client, model, loss, torch.optim.SGD(model.parameters(), 0.1))
    local = local_step(twin, loss, torch.optim.SGD(twin.parameters(), 0.1))
    close([step(x) for _ in range(3)], [local(x) for _ in range(3)])
    step.checkpoint("tied")
    step(x)
    step.restore("tied")
    close([step(x), step(x)], [local(x), local(x)])
    step.pull()
    close(model.state_dict(), twin.state_dict())


def recurrent(m, x):
    m.rows = x.size(0)
    state = m.linear(x).sum(0) / m.rows + m.state
    m.penalty, m.state = state.square().sum(), state.detach()
    return state


def test_attributes_that_the_model_sets_are_set(client, exports):
    model = Model(recurrent, linear=nn.Linear(3, 2), state=torch.zeros(2))
    twin, remote = copy.deepcopy(model), gradwire.torch.remote(client, model)
    for rows in (4, 5, 6):
        x = torch.randn(rows, 3)
        for each in (remote, twin):
            (each(x).sum() + each.penalty).backward()
        close((model.state, model.rows), (twin.state, rows))
        close(model.linear.weight.grad, twin.linear.weight.grad)
    assert len(exports) == 1

    def loss(model, x):
        return model(x).sum() + model.penalty

    step = gradwire.torch.train_step(client, model, loss, torch.optim.SGD(model.parameters(), 0))
    close([step(x), step(x)], [loss(twin, x), loss(twin, x)])


def test_a_cached_graph_is_kept_as_it_is_locally(client):
    model = pyg.GCNConv(6, 2, cached=True)
    twin, remote = copy.deepcopy(model), gradwire.torch.remote(client, model)
    for data in (graph(), graph()):
        close(remote(*data), twin(*data))


def decays(m, x):
    config.scale *= 0.5
    return x * config.scale


ACTIVATIONS, GENERATOR = {}, np.random.default_rng(0)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, x: x * (random.random() < 0.5), "Python's or NumPy's random generator"),
        (lambda m, x: x * GENERATOR.random(), "changes GENERATOR"),
        (decays, "changes scale"),
        (lambda m, x: ACTIVATIONS.setdefault("last", x * 2), "an item of ACTIVATIONS"),
    ],
)
def test_an_effect_that_only_the_export_would_have_is_refused(client, forward, words):
    with pytest.raises(gradwire.TraceError, match=words):
        gradwire.torch.remote(client, Model(forward))(torch.ones(3))


class Meter:
    total = 0.0

    def update(self, value):
        self.total += value


def test_a_number_that_is_stored_is_refused_and_taken_out_again(client):
    log, stats, meter, total = [1.0], {"total": 0.0}, Meter(), 0.0

    def forward(m, x):
        nonlocal total
        value = x.sum().item()
        log.append({"loss": value})
        stats["total"] += value
        meter.update(value)
        total += value
        return x

    for function, words in (
        (forward, "stores a tensor, or a number from one"),
        (lambda m, x: meter.update(x.sum().item()) or x, "from one, as total"),
        (lambda m, x: setattr(m, "last", x.sum().item()) or x, "attribute last.*keep the tensor"),
    ):
        with pytest.raises(gradwire.TraceError, match=words):
            gradwire.torch.remote(client, Model(function))(torch.ones(3))
        assert repr((log, stats, vars(meter), total)) == "([1.0], {'total': 0.0}, {}, 0.0)"
