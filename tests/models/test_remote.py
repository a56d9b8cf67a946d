"""What `remote` and `export` send, keep and give back."""

import copy
import gc
import runpy

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData

import gradwire
from gradwire.torch import _workspace
from tests.support.models import Model, check_against_local, close, graph


def sent(requests):
    """The bytes of tensors since the last time."""
    size = sum(each.body.size for each in requests if each.body and each.method == "POST")
    requests.clear()
    return size


def stored_ops(client):
    sources = [client.program(each["name"]).source for each in client.programs()]
    return {(s["op"], s["params"].get("reduce")) for source in sources for s in source["steps"]}


def test_an_input_crosses_the_wire_only_when_it_has_changed(client, requests):
    model = pyg.GCNConv(6, 2)
    remote, (x, edge_index) = gradwire.torch.remote(client, model), graph(2000, 9000)
    remote(x, edge_index)
    assert sent(requests) > x.nbytes + edge_index.nbytes
    remote(x.clone(), edge_index.clone()).sum().backward()
    assert len(requests) == 3, "a forward pass, and a backward pass with its program"
    assert sent(requests) < x.nbytes / 2
    for changed in (x, edge_index):
        changed.numpy()[1, -1] = 5
        close(remote(x, edge_index), model(x, edge_index))
        assert changed.nbytes < sent(requests) < changed.nbytes + 1000


def test_the_backward_pass_starts_from_what_was_saved_and_has_derivatives(client, requests):
    model = Model(
        lambda m, x, edges: m.last(m.attend(m.mean(x, edges).tanh(), edges).sin()),
        mean=pyg.SAGEConv(6, 4),
        attend=pyg.GATv2Conv(4, 2, heads=2),
        last=nn.Linear(4, 1),
    )
    remote, (x, edge_index) = gradwire.torch.remote(client, model), graph()

    def derivatives(function):
        found = [function(x.requires_grad_(), edge_index)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].square().sum(), x, create_graph=True)
        return found

    close(derivatives(remote), derivatives(model))
    assert {("segment_softmax", None), ("segment_reduce", "mean")} < stored_ops(client)
    assert ("scatter", "sum") not in stored_ops(client)

    def gradient(spoilt):
        out = remote(x, edge_index)
        kept = dict(each.split(":") for each in requests[-1].query["keep"].split(","))
        saved = [client.tensor(to) for name, to in kept.items() if name.endswith(".given")]
        for each in saved if spoilt else ():
            client.multiply(each, 2, keep=each.name, ttl=60)
        return torch.autograd.grad(out.sum(), x)[0]

    assert not torch.allclose(gradient(spoilt=True), gradient(spoilt=False))


def test_it_shares_the_weights_and_follows_the_sizes_that_python_sees(client):
    def forward(m, x):
        with torch.no_grad():
            scale = m.linear(x).abs()
        return m.linear(x) * scale + (1 if len(x) > 5 else 0)

    model = Model(forward, linear=nn.Linear(3, 3), unused=nn.Linear(2, 2))
    remote = gradwire.torch.remote(client, model)
    assert list(remote.state_dict()) == list(model.state_dict())
    assert set(remote.parameters()) == set(model.parameters())
    for rows in (4, 8, 1, 0):
        check_against_local(remote, torch.randn(rows, 3))
    twin = copy.deepcopy(remote)
    assert set(twin.parameters()).isdisjoint(model.parameters())


def batch_of(count):
    graphs = [graph(5 + number, 9) for number in range(count)]
    return Batch.from_data_list([Data(x, e, name=f"graph {len(x)}") for x, e in graphs])


def classifier():
    def forward(m, data):
        h = m.conv(data.x, data.edge_index)
        pooled = pyg.global_add_pool(h, data.batch, data.num_graphs)
        return {"mean": pyg.global_mean_pool(h, data.batch), "sum": pooled}

    return Model(forward, conv=pyg.GraphConv(6, 3))


def test_batches_of_any_size_need_one_export(client, exports):
    remote = gradwire.torch.remote(client, classifier())
    for count in (3, 5):
        check_against_local(remote, batch_of(count))
    assert len(exports) == 1


def test_a_graph_may_have_several_types(client):
    data, (x, edge_index) = HeteroData(), graph()
    data["a"].x, data["b"].x, data["a", "to", "b"].edge_index = x, x.flip(0), edge_index
    conv = pyg.HeteroConv({("a", "to", "b"): pyg.SAGEConv((6, 6), 2)})
    model = Model(lambda m, data: m.conv(data.x_dict, data.edge_index_dict), conv=conv)
    check_against_local(gradwire.torch.remote(client, model), data)


def test_a_named_export_is_a_whole_program_that_stays(client):
    model, (x, edge_index) = pyg.GATConv(6, 2, heads=2, dropout=0.5).eval(), graph()
    program = gradwire.torch.export(client, model, (x, edge_index), name="gat")
    x, edge_index = graph(20, 70)
    expected = model(x.requires_grad_(), edge_index)
    out, grad_x = program.value_and_grad(x.detach().numpy(), edge_index.numpy(), wrt="x")
    close(torch.from_numpy(grad_x), torch.autograd.grad(expected.sum(), x)[0])
    del program
    gc.collect()
    _workspace._CARETAKER.sweep()
    assert all(each.durable and each.ttl is None for each in client.tensors(prefix="gat."))
    assert set(client.group("gat.")) == set(model.state_dict())
    np.testing.assert_array_equal(client.load("gat")(x, edge_index=edge_index), out)
    close(torch.from_numpy(out), expected)


def test_an_export_takes_batches_and_refuses_sizes_for_which_it_is_wrong(client):
    model, batch = classifier(), batch_of(4)
    program = gradwire.torch.export(client, model, batch_of(2))
    close({key: torch.from_numpy(each) for key, each in program(batch).items()}, model(batch))

    branching = Model(lambda m, x: x * 2 if x.size(0) > 5 else x)
    program = gradwire.torch.export(client, branching, (torch.ones(7),))
    assert program(np.ones(6)).tolist() == [2] * 6
    with pytest.raises(gradwire.InvalidRequest, match="condition is false"):
        program(np.ones(5))


def test_a_size_that_the_data_decides_is_checked_where_the_model_branches_on_it(client):
    def forward(m, x):
        chosen = x[x > 0]
        return chosen.sum() if chosen.size(0) > 0 else x.sum()

    remote = gradwire.torch.remote(client, Model(forward))
    assert remote(torch.tensor([1.0, -5, 2])) == 3
    with pytest.raises(gradwire.InvalidRequest, match="a size that the data decides"):
        remote(-torch.ones(3))


def test_methods_are_moved_or_say_that_they_are_not(client, requests):
    model, (x, edge_index) = pyg.GAE(pyg.GraphConv(6, 2)), graph()
    remote, z = gradwire.torch.remote(client, model), model.encode(x, edge_index)
    edges = z, edge_index, edge_index.flip(1).roll(1)
    for moved, local, args in (
        (remote.encode, model.encode, (x, edge_index)),
        (remote.decode, model.decode, (z, edge_index)),
        (gradwire.torch.remote(client, remote.recon_loss), model.recon_loss, edges),
    ):
        requests.clear()
        close(moved(*args), local(*args))
        assert sent(requests)
    with pytest.warns(RuntimeWarning, match=r"recon_loss\(\) runs locally") as caught:
        close(remote.recon_loss(*edges), remote.recon_loss(*edges))
    assert len(caught) == 1
    layers = gradwire.torch.remote(client, nn.Sequential(model))
    assert (layers[0], list(layers), len(layers), bool(remote)) == (model, [model], 1, True)


def test_a_transformer_takes_a_causal_mask(client):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), 1)
    x, mask = torch.randn(2, 3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    close(gradwire.torch.remote(client, encoder)(x, mask=mask), encoder(x, mask=mask))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_leaves_zeros_at_padding_just_where_pytorch_does(client):
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.Linear(4, 2)).eval()
    remote, x = gradwire.torch.remote(client, encoder), torch.randn(2, 3, 4)

    def compare(dtype):
        for hidden in ([[0, 0, 1], [0, 1, 1]], [[0, 1, 0], [0, 0, 1]]):
            mask = torch.zeros(2, 3).masked_fill(torch.tensor(hidden) == 1, -torch.inf).to(dtype)
            close(remote(x, None, mask), encoder(x, None, mask))

    with torch.no_grad():
        compare(torch.bool)
    compare(torch.bool)
    encoder.requires_grad_(False)
    compare(torch.float64)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, x, ids: m.linear(x.float()), "torch.float32 and torch.float64"),
        (lambda m, x, ids: sum(pyg.global_add_pool(x, ids).unbind()), "pass size="),
        (lambda m, x, ids: m.gae.recon_loss(x, ids.expand(2, -1)), "sample negative edges"),
        (lambda m, x, ids: nn.utils.rnn.pack_padded_sequence(x, ids).data, "the padded batch"),
        (lambda m, x, ids: x.to_sparse(), "sparse tensors cannot"),
        (lambda m, x, ids: pyg.aggr.SortAggregation(3)(x, ids), "another aggregation"),
    ],
)
def test_a_refusal_says_what_to_do(client, forward, words):
    model = Model(forward, linear=nn.Linear(3, 2), gae=pyg.GAE(nn.Identity()))
    with pytest.raises(gradwire.TraceError, match=words):
        gradwire.torch.remote(client, model)(torch.ones(3, 3), torch.tensor([2, 1, 1]))


def test_an_older_pytorch_keeps_function_and_is_told_what_the_rest_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    names = runpy.run_path(gradwire.torch.__file__)
    assert names["__all__"] == ["function"]
    with pytest.raises(ImportError, match=r"remote needs PyTorch 2\.10 or later, not 2\.9\.1"):
        names["__getattr__"]("remote")
