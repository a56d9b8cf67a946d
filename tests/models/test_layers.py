"""Common layers through `remote`, against PyTorch in process."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock
from torch_geometric.utils import to_dense_batch, to_undirected

import gradwire
from gradwire.torch import _programs
from tests.support.models import Model, check_against_local, close, graph

WIDTH = 6


def mlp(*sizes):
    return nn.Sequential(nn.Linear(*sizes), nn.BatchNorm1d(sizes[1]), nn.ReLU())


def plain(x, edge_index):
    return x, edge_index


def with_features(x, edge_index):
    return x, edge_index, torch.randn(edge_index.size(1), WIDTH)


def with_weights(x, edge_index):
    return x, edge_index, torch.rand(edge_index.size(1)) + 0.5


def with_types(x, edge_index):
    return x, edge_index, torch.arange(edge_index.size(1)) % 3


def with_batch(x, edge_index):
    return x, torch.arange(len(x)) // 5


def schnet():
    return Model(
        lambda m, x, edges, distance: m.block(x, edges, distance, m.smear(distance)),
        block=InteractionBlock(WIDTH, 5, 4, cutoff=2.0),
        smear=GaussianSmearing(0, 2, 5),
    )


def pooling():
    pools = (pyg.global_mean_pool, pyg.global_max_pool, pyg.global_add_pool)
    return Model(lambda m, x, batch: [pool(x, batch) for pool in pools])


def pna():
    aggregators = ["mean", "min", "max", "std"]
    scalers = ["identity", "amplification", "attenuation"]
    return pyg.PNAConv(WIDTH, 4, aggregators, scalers, torch.tensor([1, 3, 4, 2]), towers=2)


LAYERS = {
    "GCN": (lambda: pyg.GCNConv(WIDTH, 4), plain),
    "GCN-weighted": (lambda: pyg.GCNConv(WIDTH, 4), with_weights),
    "SAGE": (lambda: pyg.SAGEConv(WIDTH, 4, normalize=True), plain),
    "SAGE-max": (lambda: pyg.SAGEConv(WIDTH, 4, aggr="max"), plain),
    "GIN": (lambda: pyg.GINConv(mlp(WIDTH, 4), train_eps=True), plain),
    "GINE": (lambda: pyg.GINEConv(mlp(WIDTH, 4)), with_features),
    "GAT": (lambda: pyg.GATConv(WIDTH, 4, heads=2, edge_dim=WIDTH), with_features),
    "GATv2": (lambda: pyg.GATv2Conv(WIDTH, 4, heads=2, concat=False), plain),
    "Transformer": (lambda: pyg.TransformerConv(WIDTH, 4, heads=2, beta=True), plain),
    "EdgeConv": (lambda: pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, 4), nn.Tanh())), plain),
    "PNA": (pna, plain),
    "FastRGCN": (lambda: pyg.FastRGCNConv(WIDTH, 4, 3), with_types),
    "RGCN": (lambda: pyg.RGCNConv(WIDTH, 4, 3), with_types),
    "GEN": (lambda: pyg.GENConv(WIDTH, WIDTH, learn_t=True, msg_norm=True), with_features),
    "ResGatedGraph": (lambda: pyg.ResGatedGraphConv(WIDTH, 4), plain),
    "APPNP": (lambda: pyg.APPNP(3, 0.1), plain),
    "Cheb": (lambda: pyg.ChebConv(WIDTH, 4, 3), plain),
    "NNConv": (lambda: pyg.NNConv(WIDTH, 4, nn.Linear(WIDTH, WIDTH * 4)), with_features),
    "GatedGraph": (lambda: pyg.GatedGraphConv(8, 2), plain),
    "CGConv": (lambda: pyg.CGConv(WIDTH, WIDTH, batch_norm=True), with_features),
    "LGConv": (pyg.LGConv, plain),
    "SchNet": (schnet, with_weights),
    "TransformerEncoder": (
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True),
        lambda x, edge_index: (torch.randn(len(x) // 4, len(x), WIDTH),),
    ),
    "GraphNorm": (lambda: pyg.GraphNorm(WIDTH), with_batch),
    "HeteroLinear": (lambda: pyg.HeteroLinear(WIDTH, 4, 5), with_batch),
    "pooling": (pooling, with_batch),
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_at_two_sizes_in_both_modes(client, exports, monkeypatch, name):
    make, arguments = LAYERS[name]
    remote = gradwire.torch.remote(client, make())
    # The larger graph goes the way of large ones, on which what the edges decide is kept.
    monkeypatch.setattr(_programs, "WORTH_PREPARING", 170)
    check_against_local(remote, *arguments(*graph(12, 40)))
    check_against_local(remote, *arguments(*graph(23, 90)))
    assert len(exports) == 1
    check_against_local(remote.eval(), *arguments(*graph(23, 90)))


def test_edges_may_be_merged_and_dense_batches_returned(client):
    def forward(m, x, edge_index, batch):
        return to_undirected(edge_index, x[edge_index[0]]), to_dense_batch(x, batch), m.a(x, batch)

    model = Model(forward, a=pyg.MLPAggregation(WIDTH, 2, 5, num_layers=1))
    remote, (x, edge_index) = gradwire.torch.remote(client, model), graph()
    batch = torch.arange(12) // 5
    check_against_local(remote, x, edge_index, batch)
    check_against_local(remote, x, torch.tensor([[0, 1, 2], [3, 4, 5]]), batch)
    with pytest.raises(gradwire.InvalidRequest, match="needs a sorted index"):
        remote(x, edge_index, batch.flip(0))


def test_running_statistics_do_not_chain_a_call_to_the_last(client):
    norm = pyg.InstanceNorm(WIDTH, track_running_stats=True)
    remote, twin = gradwire.torch.remote(client, norm), copy.deepcopy(norm)
    for _ in range(2):
        x = torch.randn(9, WIDTH, requires_grad=True)
        close(*(torch.autograd.grad(each(x.sin())[0, 0], x) for each in (remote, twin)))
    close(norm.state_dict(), twin.state_dict())
