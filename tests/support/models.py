"""Small graphs and models, and the comparison of a remote model with a local one."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def graph(nodes=12, edges=40, width=6):
    """With self loops, repeated edges and a node that no edge reaches."""
    edge_index = torch.randint(nodes - 1, (2, edges))
    edge_index[:, :2], edge_index[:, 2] = 1, edge_index[:, 3]
    return torch.randn(nodes, width), edge_index


class Model(torch.nn.Module):
    """`forward(self, *args)`, with these members."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-9, atol=1e-10, equal_nan=True)


def _outcome(model, args):
    """The results, the gradients of all floating arguments and parameters, and the buffers."""
    args = [
        each.clone().requires_grad_(each.is_floating_point()) if torch.is_tensor(each) else each
        for each in args
    ]
    results = model(*args)
    generator = torch.Generator().manual_seed(1)
    moving = [each for each in tree_leaves(results) if each.requires_grad]
    seeds = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in moving]
    leaves = [x for x in (*args, *model.parameters()) if getattr(x, "requires_grad", False)]
    gradients = torch.autograd.grad(moving, leaves, seeds, allow_unused=True) if moving else ()
    return {"results": results, "gradients": gradients, "buffers": dict(model.named_buffers())}


def check_against_local(remote, *args):
    expected = _outcome(copy.deepcopy(remote._model), args)
    close(_outcome(remote, args), expected)


def local_step(model, loss, optimizer, clip_norm=None):
    def step(*batch):
        optimizer.zero_grad()
        (value := loss(model, *batch)).backward()
        if clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        return value.detach()

    return step
