"""`train_step` against the same training in process."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import gradwire
from tests.support.models import Model, close, graph, local_step


def regression(model, x, y):
    return F.mse_loss(model(x), y)


def small():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.unused = nn.Parameter(torch.ones(2))
    model[3].bias.requires_grad_(False)
    return model


def batch(rows=8):
    return torch.randn(rows, 3), torch.randn(rows, 1)


def both(client, model, loss, make, **options):
    """A local and a remote run, each as its step, its model and its optimiser."""
    twin = copy.deepcopy(model)
    own, other = make(twin), make(model)
    step = gradwire.torch.train_step(client, model, loss, other, **options)
    return (local_step(twin, loss, own, **options), twin, own), (step, model, other)


def check_states(local, remote):
    remote[0].pull()
    close(remote[1].state_dict(), local[1].state_dict())
    close(remote[2].state_dict()["state"], local[2].state_dict()["state"])


def grouped(model):
    rest = [model.unused, *model[2:].parameters()]
    return [{"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0}, {"params": rest}]


@pytest.mark.parametrize(
    ("make", "clip_norm"),
    [
        (lambda p: SGD(p, 0.05), None),
        (lambda p: SGD(p, 0.05, momentum=0.9, dampening=0.3, weight_decay=0.1), 0.5),
        (lambda p: SGD(p, 0.01, momentum=0.9, nesterov=True, maximize=True), None),
        (lambda p: Adam(p, 0.01, betas=(0.8, 0.5), weight_decay=0.1, amsgrad=True), None),
        (lambda p: AdamW(p, 0.01, weight_decay=0.1), 0.5),
    ],
)
def test_the_trajectory_is_pytorchs(client, requests, make, clip_norm):
    runs = both(client, small(), regression, lambda m: make(grouped(m)), clip_norm=clip_norm)
    schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.8) for _, _, optimizer in runs]
    for rows in range(5, 11):
        data = batch(rows)
        requests.clear()
        close(runs[1][0](*data), runs[0][0](*data))
        for scheduler in schedulers:
            scheduler.step()
    assert [each.method for each in requests].count("POST") == 1
    check_states(*runs)


def test_a_loss_on_forces(client):
    def energy(m, positions, edges):
        distances = (positions[edges[0]] - positions[edges[1]]).norm(dim=1, keepdim=True)
        return m.net(distances).sum()

    def loss(model, positions, edges, forces):
        positions = positions.detach().requires_grad_()
        total = model(positions, edges)
        (gradient,) = torch.autograd.grad(total, positions, create_graph=True)
        return F.mse_loss(-gradient, forces) + total**2 / 1000

    model = Model(energy, net=nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1)))
    runs = both(client, model, loss, lambda m: Adam(m.parameters(), 0.01))
    for atoms in (5, 7, 6):
        data = torch.randn(atoms, 3), torch.triu_indices(atoms, atoms, 1), torch.randn(atoms, 3)
        close(runs[1][0](*data), runs[0][0](*data))
    check_states(*runs)


def test_a_gradient_with_respect_to_a_long_argument_is_not_cut_off(client):
    def loss(model, distances):
        energy = (model.weight * distances.requires_grad_().sin()).sum()
        return torch.autograd.grad(energy, distances, create_graph=True)[0].square().mean()

    runs = both(client, nn.Linear(1, 1), loss, lambda m: SGD(m.parameters(), 0.1))
    distances = torch.rand(10_000)
    close(runs[1][0](distances), runs[0][0](distances))


def test_a_graph_is_sent_and_prepared_once(client, requests):
    def loss(model, x, edge_index, y, mask):
        return F.cross_entropy(model(x, edge_index)[mask], y[mask])

    runs = both(client, pyg.GCN(6, 8, 2, 3), loss, lambda m: Adam(m.parameters(), 0.01))
    x, edge_index = graph(1000, 5000)
    data = x, edge_index, torch.randint(3, (1000,)), torch.rand(1000) < 0.5
    for changes in (True, False, True, False):
        if changes:
            edge_index.numpy()[0, :100] = torch.randint(1000, (100,))
        requests.clear()
        close(runs[1][0](*data), runs[0][0](*data))
        calls = [each.body.size for each in requests if each.method == "POST"]
        assert changes or (len(calls) == 1 and calls[0] < 1000)
    check_states(*runs)


def test_checkpoints_and_local_changes(client):
    local, remote = both(client, small(), regression, lambda m: Adam(m.parameters(), 0.01))
    (step, model, optimizer), data = remote, batch()
    # The optimiser's state is taken over.
    for first in (local[0], local_step(model, regression, optimizer)):
        first(*data)
    close(step(*data), local[0](*data))
    step.checkpoint("run-1")
    later = [step(*data) for _ in range(3)]

    fresh = small()
    other = gradwire.torch.train_step(client, fresh, regression, Adam(fresh.parameters(), 0.01))
    other.restore("run-1")
    assert [other(*data) for _ in range(3)] == later
    step.restore("run-1")
    check_states(local, remote)

    for each in (model, local[1]):
        each[0].weight.data.mul_(0.5)
    close(step(*data), local[0](*data))
    model.load_state_dict(small().state_dict())
    with pytest.raises(RuntimeError, match=r"changed locally.*push\(\)"):
        step(*data)
    step.push()
    close(step(*data), regression(copy.deepcopy(model), *data))
    with pytest.raises(gradwire.NotFound, match="no checkpoint 'run-2'"):
        step.restore("run-2")
    model = nn.Linear(3, 1)
    other = gradwire.torch.train_step(client, model, regression, SGD(model.parameters()))
    with pytest.raises(gradwire.InvalidRequest, match="missing in the checkpoint"):
        other.restore("run-1")


def test_a_step_that_fails_changes_nothing_and_one_whose_reply_is_lost_counts(client, monkeypatch):
    def loss(model, x, labels):
        return F.cross_entropy(model(x) * scale, labels)

    def make(model):
        return Adam([*model.parameters(), scale], 0.1)

    scale, x = nn.Parameter(torch.tensor(2.0)), torch.randn(4, 3)
    model, labels = nn.Linear(3, 2), torch.tensor([0, 1, 1, 0])
    twin = copy.deepcopy(model)
    step = gradwire.torch.train_step(client, model, loss, make(model))
    step(x, labels)
    with pytest.raises(gradwire.InvalidRequest, match=r"test_training\.py"):
        step(x, labels + 1)
    send = client._transport.send

    def interrupted(request, *rest, **options):
        reply = send(request, *rest, **options)
        if "keep" in request.query:
            raise KeyboardInterrupt
        return reply

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(client._transport, "send", interrupted)
        step(x, labels)
    values = step(x, labels), step(x, labels)
    local = local_step(twin, loss, make(twin))
    close(values, [local(x, labels) for _ in range(4)][2:])


def test_what_it_cannot_do_is_refused(client):
    model = nn.Linear(3, 1)
    with pytest.raises(gradwire.TraceError, match="not RMSprop"):
        gradwire.torch.train_step(
            client, model, regression, torch.optim.RMSprop(model.parameters())
        )
    step = gradwire.torch.train_step(client, model, lambda m, x: m(x), SGD(model.parameters()))
    with pytest.raises(gradwire.TraceError, match="one element"):
        step(torch.ones(2, 3))


def test_a_step_cannot_be_copied(client):
    model = nn.Linear(2, 1)
    step = gradwire.torch.train_step(
        client, model, lambda m, x: m(x).sum(), SGD(model.parameters())
    )
    with pytest.raises(TypeError, match="use checkpoint"):
        copy.deepcopy(step)


def test_what_local_autograd_would_have_to_do_is_refused(client):
    model, (x, y) = nn.Linear(3, 1), batch()
    step = gradwire.torch.train_step(client, model, regression, SGD(model.parameters()))
    with pytest.raises(gradwire.TraceError, match="computed locally with gradients"):
        step(nn.Linear(3, 3)(x), y)
    with pytest.raises(gradwire.TraceError, match=r"given model\.weight, or a view"):
        step(model.weight.detach().expand(len(y), 3), y)
    model.bias.register_hook(torch.neg)
    with pytest.raises(gradwire.TraceError, match=r"hooks of model\.bias"):
        step(x, y)


def test_freezing_new_groups_and_local_settings_take_effect_midway(client):
    model = Model(lambda m, x: m.b(m.a(x).tanh()) * m.scale, a=nn.Linear(3, 4), b=nn.Linear(4, 1))
    model.register_buffer("scale", torch.tensor(1.0))
    start = copy.deepcopy(model.state_dict())
    runs = both(client, model, regression, lambda m: AdamW(m.b.parameters(), 0.1))
    for change in (
        lambda model, optimizer: None,
        lambda model, optimizer: optimizer.add_param_group({"params": model.a.parameters()}),
        lambda model, optimizer: model.b.bias.requires_grad_(False),
        lambda model, optimizer: model.scale.fill_(2),
        lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0, betas=(0.5, 0.6)),
        lambda model, optimizer: model.b.bias.requires_grad_(True),
    ):
        data = batch()
        for _, each, optimizer in runs:
            each.zero_grad()
            change(each, optimizer)
        close(runs[1][0](*data), runs[0][0](*data))
    # The local weights still have these values, so only the writing shows what is meant.
    model.b.load_state_dict({name: start[f"b.{name}"] for name in ("weight", "bias")})
    with pytest.raises(RuntimeError, match="changed locally"):
        runs[1][0](*data)
    check_states(*runs)


@pytest.mark.parametrize("one_optimizer", [True, False])
def test_steps_that_share_weights_see_each_others_training(client, one_optimizer):
    def run(model, make_step):
        first = Adam(model.parameters(), 0.1)
        second = first if one_optimizer else Adam(model[0].parameters(), 0.1)
        # The second one's model is a part, and its loss reads the rest from outside.
        steps = [
            make_step(model, regression, first),
            make_step(model[0], lambda m, x, y: regression(model[1], m(x), -y), second),
        ]
        return steps, [steps[n](*data) for n in (0, 1, 1, 0, 1)], (first, second)

    model, data = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)), batch()
    twin = copy.deepcopy(model)
    local, expected, own = run(twin, local_step)
    steps, values, optimizers = run(model, partial(gradwire.torch.train_step, client))
    close(values, expected)
    for number, step in enumerate(steps):
        step.checkpoint(f"run-{number}")
    for step in steps:
        step(*data)
    for number, step in enumerate(steps):
        step.restore(f"run-{number}")
    close([step(*data) for step in steps], [step(*data) for step in local])
    for step, optimizer, other in zip(steps, optimizers, own, strict=True):
        check_states((None, twin, other), (step, model, optimizer))


def test_remote_and_export_use_what_a_step_has_trained(client):
    local, (step, model, _) = both(
        client, nn.Linear(3, 1), regression, lambda m: SGD(m.parameters())
    )
    remote, (x, y) = gradwire.torch.remote(client, model), batch()
    for call in (remote, lambda x: torch.from_numpy(gradwire.torch.export(client, model, x)(x))):
        close(step(x, y), local[0](x, y))
        close(call(x), local[1](x))
    step(x, y)
    model.reset_parameters()
    with pytest.raises(RuntimeError, match="changed locally"):
        remote(x)


def test_a_checkpoint_with_more_layers_is_named(client):
    def step_of(layers):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers)))
        return gradwire.torch.train_step(client, model, regression, SGD(model.parameters()))

    step_of(2).checkpoint("deep")
    with pytest.raises(gradwire.InvalidRequest, match=r"has model\.1\.bias, which the model"):
        step_of(1).restore("deep")


@pytest.mark.parametrize("criterion", [F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits])
def test_a_loss_on_pooled_graphs(client, criterion):
    def loss(model, x, graphs, y):
        return criterion(pyg.global_add_pool(model(x), graphs).squeeze(-1), y)

    runs = both(client, nn.Linear(3, 1), loss, lambda m: SGD(m.parameters(), 0.1))
    for count in (3, 4, 1):
        data = torch.randn(2 * count, 3), torch.arange(2 * count) // 2, torch.rand(count)
        close(runs[1][0](*data), runs[0][0](*data))
    for graphs, targets in ((3, 2), (2, 3), (3, 1)):
        with pytest.raises(gradwire.InvalidRequest):
            runs[1][0](torch.randn(6, 3), torch.arange(6) % graphs, torch.rand(targets))
    check_states(*runs)
