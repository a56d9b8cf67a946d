"""Common layers through `remote`, against PyTorch in process."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock

import gradwire
from gradwire.torch import _programs
from tests.support.models import Model, check_against_local, graph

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
