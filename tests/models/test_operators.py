"""The translator's rows, many in one model, as an export costs more than any of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import SimpleConv
from torch_geometric.utils import segment

import gradwire
from tests.support.models import Model, check_against_local, close, graph


def elementwise(m, x, ids):
    y, positive = x.flip(0), x.abs() + 0.5
    halves = (x * 4).detach().round() / 2
    return [
        *(f(x) for f in (torch.cos, torch.erf, torch.expm1, torch.sign, torch.tan, torch.exp2)),
        *(f(x) for f in (torch.sinh, torch.cosh, torch.floor, torch.ceil, torch.trunc)),
        *(f(positive) for f in (torch.log2, torch.log10, torch.rsqrt, torch.reciprocal)),
        *(f(x * 9) for f in (F.elu, F.selu, F.silu, F.mish, F.relu6, F.hardswish, F.logsigmoid)),
        F.softplus(x * 9, 2), F.gelu(x, approximate="tanh"), F.celu(x, 2), m.prelu(x),
        x.tanh().atanh(), halves.round(), x.add(y, alpha=2), 1 - x, 2**x, positive**y, x % 0.3,
        x.fmod(positive), (ids - 3).fmod(2), (ids - 3).div(2, rounding_mode="trunc"), ids // 2,
        ids / 4, ids * 0.5, ids > 1.5, x.maximum(y), x.clamp(y, positive), x.clamp(max=0.2),
        ((x > 0) & (y < 0)) | ~(x > 1) ^ (y > 1), (x > 0) + (y > 0), (x > 0) * x, x.lerp(y, 0.3),
        (x.detach() / halves).isinf(), x.detach().log().nan_to_num(), x.float() + 1, x.long(),
        x / x.size(0), x * x.size(0) ** -0.5, x * ids.max().item(), x * x.detach() * y.data,
        (x * 3).asinh(), (positive + 1).acosh(), (ids & 3 | 8) ^ ~ids, (ids > 1) & True,
    ]  # fmt: skip


def layout(m, x, ids):
    rows, cube = x.size(0), x.view(-1, 2, 3)
    written = x.clone()
    written[:, 1] = x[:, 0] * 2
    written[1:, 2:5].mul_(3)
    written[-1] = 7
    return [
        written, cube.permute(2, 0, 1), x.T, x[1:-1, ::2], x[-2], x[: rows // 2], x[:, None, 3],
        *x.chunk(2, 1), *x.split([1, rows - 1]), *cube.unbind(1), torch.stack([x, x * 2], -1),
        torch.cat([x, ids[:, None]], 1), x.repeat(2, 1, 2), x.roll(2, 1), F.pad(x, (1, -2, 0, 2)),
        x[:, :1].expand(-1, 4), x[:, :1].squeeze(1), x.tril(), x.diagonal(1), torch.eye(rows),
        torch.linspace(0, 1, 5), torch.arange(1, rows, 2), x.new_full((rows, 2), -torch.inf),
        x.repeat_interleave(2, 1), x.repeat_interleave(ids, 0), F.one_hot(ids, 5),
        torch.arange(0, rows * 3, rows), torch.arange(rows / 2), x[: round(rows / 2)],
    ]  # fmt: skip


def indexing(m, x, ids):
    cube, rows, mask = x.view(-1, 2, 3), torch.arange(x.size(0)), ids > 1
    each = (ids[:, None] + torch.arange(6)) % 5
    put, added, masked = cube.clone(), x.clone(), x.clone()
    put[rows, :, ids % 3] = x[:, :2]
    added.index_put_((ids, ids - 2), x[:, 0], accumulate=True)
    masked[mask] = x[mask] * 2
    masked[x > 1] = 0
    spread = ids[:, None].expand(-1, 6)
    return [
        x[ids - 2], x[:, ids], x[rows, ids], cube[ids, :, ids % 3], cube[:, ids % 2, ids % 3],
        x[ids[:, None], each], x[x > 0], cube[cube[..., 0] > 0], mask.nonzero(), put, added, masked,
        x.gather(1, each), x.gather(0, spread), x.scatter(1, each, x * 2),
        x.scatter(0, spread, 2.0), x.scatter_add(0, spread, x), x.scatter_add(1, each, x),
        x.index_add(0, ids, x, alpha=2), x.T.index_add(1, ids, x.T), x.index_fill(0, ids, 1),
        x.masked_select(x > 0), torch.zeros_like(mask).scatter(0, ids, mask), m.embedding(ids),
        x.masked_select(mask[:, None]), x.masked_scatter(mask[:, None], x * 2), x.unfold(0, 3, 2),
        ids.bincount(minlength=3), F.embedding_bag(ids, x, torch.tensor([0, 3, 3]), mode="mean"),
        *(
            x.scatter_reduce(0, spread, x.sin(), how, include_self=own)
            for how in ("sum", "mean", "prod", "amin")
            for own in (True, False)
        ),
    ]  # fmt: skip


def reductions(m, x, ids):
    ties, cube = x.clamp(max=0.1), x.view(-1, 2, 3)
    return [
        x.sum(), cube.mean((0, 2), keepdim=True), ties.max(), ties.amax(1), *ties.max(1),
        *x.min(0, keepdim=True), x.argmax(), x.argmin(1), (x > 0).sum(0), (x > 0).any(1),
        (x > -1).all(), x.var(0), x.std(1, correction=0), *torch.var_mean(x, 1), x.prod(1),
        x.prod(), x.cumsum(0), (ids > 1).cumsum(0), x.logsumexp(1), x.norm(dim=1), x.norm(1),
        F.normalize(x), F.cosine_similarity(x, x.flip(0)), torch.cdist(x[:, :3], m.points),
        x @ x.T, x @ x[0], cube @ cube.mT, torch.einsum("nab,nb->a", cube, x[:, :3]),
        torch.addmm(x[0], x, x[:6], beta=2, alpha=3), x.softmax(0), x.log_softmax(1),
        *x.topk(2), *x.topk(3, 0, largest=False), *ids.sort(stable=True), *x.sort(0, True),
        *(segment(x[:9], torch.tensor([0, 2, 2, 9]), how) for how in ("sum", "mean", "max")),
        m.group(x), m.instance(cube), m.batch(cube), m.layer(cube), F.rms_norm(x, (6,)),
        F.pdist(x), F.bilinear(x[:, :2], x[:, 3:], cube[:4]), ids[:, None] @ ids[None], ids @ ids,
    ]  # fmt: skip


def edges(m, x, ids):
    """Kinks, ties and empty tensors, and operators that take several steps."""
    z, rows = x - x.detach() + (x.detach() * 2).round().clamp(-2, 2) / 2, x.size(0)
    nan, still = x.detach().log(), z.detach()
    return [
        (x * 9).atan(), z.atan2(z.flip(0)), (1 / still).atan2(-1 / still.flip(0)), still.acos(),
        (x.tanh() * 0.9).acos(), (x.tanh() * 0.9).asin(), F.hardswish(z * 3), nan.sign(),
        F.hardsigmoid(still * 4), x.detach().clamp(min=nan), z.norm(3, 1), z.norm(0.5, 1),
        still.norm(0), x.norm(-torch.inf), *ids.unique(return_inverse=True, return_counts=True),
        *still.unique(return_inverse=True), ids[ids > 9].unique(), *x[ids > 9].sort(0),
        torch.bucketize(still, torch.tensor([-0.5, 0, 1])), torch.triu_indices(rows, 4, 1),
        torch.bucketize(nan, torch.tensor([-0.5, 0]), right=True), torch.tril_indices(4, 4),
        *((1 - f(z * 99) * 1 + 1e-15).log() for f in (torch.tanh, torch.sigmoid)),
        x.clone().fill_diagonal_(3), F.pad(x, (1, -2, 10 - rows, 1)),
        F.conv1d(x.T[None], x[:4, :, None].expand(-1, -1, 3), x[0, :4], 2, 3, 2),
        F.conv1d(x.T, x[:4].view(4, 3, 2), padding=1, groups=2),
    ]  # fmt: skip


def losses(m, x, ids):
    weight, y = x[0].detach().abs(), x.flip(0).sigmoid().detach()
    return [
        F.cross_entropy(x, ids), F.cross_entropy(x, ids, weight, ignore_index=2),
        F.cross_entropy(x, ids, label_smoothing=0.1), F.cross_entropy(x, y, reduction="sum"),
        F.cross_entropy(x[0], ids[0]), F.nll_loss(x, ids, ignore_index=1, reduction="none"),
        F.binary_cross_entropy_with_logits(x, y, weight, pos_weight=weight + 1),
        F.binary_cross_entropy(x.sigmoid(), y), F.mse_loss(x, y), F.l1_loss(x, y),
        F.huber_loss(x, y), F.smooth_l1_loss(x, y), F.kl_div(x, y, reduction="batchmean"),
    ]  # fmt: skip


@pytest.mark.parametrize("family", [elementwise, layout, indexing, reductions, edges, losses])
def test_rows_give_what_pytorch_does(client, family):
    model = Model(
        family,
        prelu=nn.PReLU(6),
        embedding=nn.Embedding(5, 3, padding_idx=1),
        points=nn.Parameter(torch.randn(4, 3)),
        group=nn.GroupNorm(2, 6),
        instance=nn.InstanceNorm1d(2, affine=True),
        batch=nn.BatchNorm1d(2),
        layer=nn.LayerNorm((2, 3)),
    )
    remote = gradwire.torch.remote(client, model)
    for rows in (9, 14):
        check_against_local(remote, torch.randn(rows, 6), torch.randperm(rows) % 5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cross_entropy_of_a_saturated_sigmoid_has_pytorchs_gradient(client, dtype):
    def forward(m, x, y):
        return F.binary_cross_entropy(x.sigmoid(), y, reduction="none"), x.sigmoid()

    x = torch.tensor([-900, -50, -20, 0, 3, 20, 40, 900] * 2, dtype=dtype, requires_grad=True)
    y, found = (torch.arange(16) // 8).to(dtype), []
    for model in (remote := gradwire.torch.remote(client, Model(forward)), Model(forward)):
        losses, chances = model(x, y)
        both = losses, F.binary_cross_entropy(chances, y, reduction="none")
        found.append([losses, *(torch.autograd.grad(e.sum(), x, retain_graph=True) for e in both)])
    torch.testing.assert_close(*found)
    with pytest.raises(gradwire.InvalidRequest, match="between 0 and 1"):
        remote(x, y + 1)


def test_distributions_check_their_arguments_on_the_server(client):
    def forward(m, x, scale):
        normal = torch.distributions.Normal(x, scale)
        return normal.log_prob(x.flip(0)), torch.distributions.Categorical(logits=x).entropy()

    remote, x = gradwire.torch.remote(client, Model(forward)), torch.randn(4, 3)
    check_against_local(remote, x, x.exp())
    with pytest.raises(gradwire.InvalidRequest, match="must be in range"):
        remote(x, -x.exp())


def test_random_operators_have_their_distributions_and_follow_the_seed(client):
    def draws(m, x):
        dropped = F.dropout(x, 0.25, m.training), F.dropout(x, 0.25, m.training)
        chances = torch.bernoulli(x * 0.3), torch.randint(2, 6, x.shape)
        filled = x.new_empty(x.shape).uniform_(1, 3), x.new_empty(x.shape).normal_(1, 0.5)
        others = (x.new_empty(x.shape).exponential_(2) * -2).exp(), torch.normal(x.detach(), 0.5)
        return *dropped, torch.rand_like(x), torch.randn(x.size(0)), *chances, *filled, *others

    remote, x = gradwire.torch.remote(client, Model(draws)), torch.ones(40_000, requires_grad=True)
    torch.manual_seed(1)
    first, second, *others = drawn = remote(x)
    assert first.unique().tolist() == [0, 4 / 3]
    assert abs(((first == 0) & (second == 0)).double().mean() - 1 / 16) < 0.005
    moments = [(0.5, 1 / 12), (0, 1), (0.3, 0.21), (3.5, 1.25)]
    moments += [(2, 1 / 3), (1, 0.25), (0.5, 1 / 12), (1, 0.25)]
    for each, (mean, variance) in zip(others, moments, strict=True):
        assert abs(each.double().mean() - mean) < 0.02
        assert abs(each.double().var() / variance - 1) < 0.03
    assert not torch.equal(remote(x)[0], first)
    close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert all(map(torch.equal, remote(x), drawn))
    close(remote.eval()(x)[0], x)
    order = gradwire.torch.remote(client, Model(lambda m, x: torch.randperm(x.size(0))))(x[:50])
    assert order.tolist() != sorted(order.tolist()) == list(range(50))


@pytest.mark.parametrize("side", [0, 1])
def test_a_negative_node_is_refused_as_it_is_locally(client, side):
    x, edge_index = graph()
    edge_index[side, 0] = -1
    with pytest.raises(gradwire.InvalidRequest):
        gradwire.torch.remote(client, SimpleConv())(x, edge_index)


def test_each_missing_operator_is_listed_with_its_line(client):
    def helper(x):
        return torch.lgamma(x)

    def forward(m, x):
        y = m.convolution(x)
        return helper(y).sum(1)

    remote = gradwire.torch.remote(client, Model(forward, convolution=nn.Conv2d(3, 2, 2)))
    with pytest.raises(gradwire.TraceError) as refusal:
        remote(torch.randn(3, 2, 8))
    for operator, function in (
        ("convolution.default over several axes", forward),
        ("lgamma.default", helper),
    ):
        line = f"{__file__}:{function.__code__.co_firstlineno + 1}"
        assert f"aten.{operator}, at {line}" in str(refusal.value)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: -g)


def clamps_its_weight(m, x):
    m.weight.data.clamp_(0, 1)
    return x * m.weight


def hooks(m, x):
    (y := x * m.weight).register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, "test_operators.py.*only the data decides"),
        (lambda m, x: Reversal.apply(x), "autograd.Function"),
        (lambda m, x: x.mul_(2), "changes an argument in place"),
        (clamps_its_weight, "changes weight in place"),
        (hooks, "register_hook"),
        (lambda m, x: (x * m.weight).detach_(), "use detach"),
    ],
)
def test_what_a_program_would_get_wrong_is_refused(client, forward, words):
    remote = gradwire.torch.remote(client, Model(forward, weight=nn.Parameter(torch.ones(3))))
    with pytest.raises(gradwire.TraceError, match=words):
        remote(torch.ones(3))
