"""Writes in place, where `detach`, `.data` or `no_grad` keeps them from autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradwire
from tests.support.models import Model, check_against_local, close


def through_a_detached_tensor(m, x):
    state, scores, y, filled = (x * 2).detach(), x @ x.T, m.linear(x), torch.zeros_like(x)
    state += m.linear(x)
    scores.data.masked_fill_(scores < 0, -torch.inf)
    filled.data[0] = y[1]
    alias = y.detach()
    alias.unsqueeze_(0)
    alias[0].data[1] = x[0]
    y.mul_(3)
    return state, scores.softmax(1), filled * x, alias, y


def under_no_grad(m, x):
    y, z, w = x * 2, m.linear(x), x * 3
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
        z[0].zero_()
        F.relu(z, inplace=True)
        torch.add(x, 1, out=w)
        same, view, largest = x.contiguous(), x.T, x.max(1).values
    return y, z, w, same * 2, view * x.T, largest


def after_an_idle_dropout(m, x):
    y = x * 2
    F.dropout(y, training=False).add_(x)
    return y


def into_buffers(m, x):
    with torch.no_grad():
        y = m.norm(x)
    m.norm.running_mean.data.mul_(2)
    statistics = m.norm.running_mean.data, m.norm.running_var.data
    return y + F.batch_norm(x, *statistics, training=True)


@pytest.mark.parametrize(
    "forward", [through_a_detached_tensor, under_no_grad, after_an_idle_dropout, into_buffers]
)
def test_values_are_shared_and_gradients_are_not(client, forward):
    model = Model(forward, linear=nn.Linear(3, 3), norm=nn.BatchNorm1d(3))
    check_against_local(gradwire.torch.remote(client, model), torch.randn(5, 3))


def test_a_state_with_a_gradient_may_outlive_the_backward_pass(client):
    def forward(m, x):
        m.total = m.total + (y := m.linear(x)).sum()
        return y

    model = Model(forward, linear=nn.Linear(3, 3))
    model.register_buffer("total", torch.zeros(()))
    twin, remote = copy.deepcopy(model), gradwire.torch.remote(client, model)
    for x in torch.randn(2, 5, 3):
        for each in (remote, twin):
            each(x).sum().backward()
    close((model.total, model.linear.weight.grad), (twin.total, twin.linear.weight.grad))
