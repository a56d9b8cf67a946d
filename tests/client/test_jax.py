import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import ops

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
IDS = np.array([0, 1, 0, 2])


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, jax.vmap, jax.jacrev, lambda f: jax.jit(jax.jacrev(f))],
    ids=["plain", "jit", "vmap", "jacrev", "jit of jacrev"],
)
def test_transformations_agree_with_jax(client, kept, transform):
    ours = transform(gradwire.jax.function(client, "softmax", axis=0))(jnp.asarray(X))
    assert_allclose(ours, transform(lambda x: jax.nn.softmax(x, 0))(X), atol=1e-6)
    gc.collect()
    assert not kept()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_inputs_cross_once_and_are_freed(client, uploads, kept, wrap):
    f, x = gradwire.jax.function(client, "mean"), jnp.ones(100_000)
    assert_allclose(wrap(jax.grad(f))(x), 1e-5, rtol=1e-6)
    assert sum(uploads) < 1.1 * x.nbytes and not kept()


def test_a_backward_that_never_comes(client, kept):
    f = gradwire.jax.function(client, "exp")
    y, pull_back = jax.vjp(f, jnp.asarray(X))
    assert len(kept()) == 1
    assert_allclose(pull_back(y)[0], np.exp(2 * X), rtol=1e-5)
    del pull_back
    assert not kept()
    jax.block_until_ready(jax.jit(lambda x: jax.vjp(f, x))(X))
    client.close()
    assert not kept()


def test_a_program_with_integers_a_resident_and_a_traced_seed(client):
    def layer(x, w, ids, *, seed):
        return ops.dropout(x @ w, seed=seed)[ids].sum(), ids * 2

    program, w = client.trace(layer), client.put("w", X.T)
    f = gradwire.jax.function(client, program)
    step = jax.jit(jax.grad(lambda x, ids, seed: f(x, w, ids, seed=seed), has_aux=True))
    for seed in (1, 2):
        gradient, doubled = step(X, IDS, seed)
        expected = program.value_and_grad(X, w, IDS, seed=seed, wrt="x", grad_out=(1,))[1]
        assert_allclose(gradient, expected)
        assert doubled.tolist() == [0, 2, 0, 4]


def test_jit_does_not_freeze_a_resident(client):
    w, f = client.put("w", X), gradwire.jax.function(client, "relu")
    compiled = jax.jit(lambda: f(w))
    assert compiled().any()
    client.put("w", 0 * X)
    assert not compiled().any()


def test_a_size_that_the_data_decides(client):
    f, x = gradwire.jax.function(client, "segment_reduce"), jnp.asarray(X, jnp.bfloat16)
    gradient = jax.grad(lambda x: f(x, IDS).sum())(x)
    assert gradient.dtype == jnp.bfloat16 and (gradient == 1).all()
    with pytest.raises(gradwire.TraceError, match=r"data decides.*num_segments"):
        jax.jit(f)(x, IDS)
    assert jax.jit(lambda x, ids: f(x, ids, num_segments=5))(x, IDS).shape == (5, 3)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_parameter_is_not_silently_given_the_gradient_0(client, wrap):
    add = gradwire.jax.function(client, "add")
    total = wrap(lambda x, alpha: add(x, x, alpha=alpha).sum())
    assert_allclose(jax.grad(total)(X, 2.0), 3)
    with pytest.raises(TypeError, match="alpha is a parameter"):
        jax.grad(total, 1)(X, 2.0)


def penalised(f):
    return jax.grad(lambda x: f(x) + jnp.square(jax.grad(f)(x)).sum())


def mapped(f):
    return lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "derivative",
    [
        jax.jacfwd,
        jax.hessian,
        penalised,
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.jacrev(jax.jacfwd(jax.grad(f))),
        lambda f: jax.hessian(mapped(jax.checkpoint(f))),
        lambda f: lambda x: jax.grad(lambda seed: jax.vjp(f, x)[1](seed)[0].sum())(1.0),
    ],
)
def test_higher_derivatives_agree_with_jax(client, kept, wrap, derivative):
    remote = gradwire.jax.function(client, client.trace(lambda x, w: ops.tanh(x * w).sum()))
    x = jnp.asarray(X[0])
    expected = derivative(lambda x: jnp.tanh(x * X[1]).sum() * x[0])(x)
    assert_allclose(wrap(derivative(lambda x: remote(x, X[1]) * x[0]))(x), expected, 1e-5, 1e-7)
    gc.collect()
    assert not kept()


def test_a_resident_serves_every_order_under_jit(client, kept):
    f, w = gradwire.jax.function(client, "multiply"), client.put("w", X[1])
    step, x = jax.jit(penalised(lambda x: f(x * x, w).sum())), X[0]
    for _ in range(3):
        assert_allclose(step(x), 2 * x * X[1] + 8 * x * X[1] ** 2, rtol=1e-5)
    assert len(kept()) == 2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_vmap_is_one_request(client, uploads, wrap):
    f, x = gradwire.jax.function(client, "multiply"), jnp.asarray(X)
    outer = wrap(jax.vmap(jax.vmap(f, (None, 1)), (1, None)))
    outer(x, x).block_until_ready()
    uploads.clear()
    assert_allclose(outer(x, x), X.T[:, None] * X.T)
    assert len(uploads) == 1
    assert_allclose(jax.grad(lambda a: outer(a, x).sum())(x), X.sum(1)[:, None] + 0 * X, 1e-5)
    assert outer(x[:, :0], x).shape == (0, 3, 4)


def test_a_vmap_over_a_parameter(client):
    f = gradwire.jax.function(client, "dropout")
    masks = jax.vmap(lambda seed: f(X, seed=seed))(jnp.array([1, 2, 1]))
    assert_allclose(masks, [client.dropout(X, seed=seed) for seed in (1, 2, 1)])


def test_a_branch_and_a_loop_under_vmap(client):
    multiply, w = gradwire.jax.function(client, "multiply"), client.put("w", X[1])

    def total(scale, x):
        def body(x, _):
            return jax.lax.cond(x[0] > 0, lambda x: scale(x * x), jnp.sin, x), None

        return jax.lax.scan(body, x, length=2)[0].sum()

    ours = jax.vmap(jax.grad(lambda x: total(lambda x: multiply(x, w), x)))(X)
    assert_allclose(ours, jax.vmap(jax.grad(lambda x: total(lambda x: x * X[1], x)))(X), 1e-5)


def test_a_linear_op_can_be_transposed(client):
    f = gradwire.jax.function(client, "gather")
    (counts,) = jax.linear_transpose(lambda x: f(x, IDS), X[:, 0])(jnp.ones(4))
    assert counts.tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("wide", [np.int64(2**32 + 7), np.uint64(2**32), np.float64(1e300)])
def test_a_result_that_needs_64_bits_is_not_wrapped(client, kept, wrap, wide):
    f = gradwire.jax.function(client, client.trace(lambda x, y: (x.sum(), y * 1)))
    for run in (f, jax.grad(f, has_aux=True)):
        with pytest.raises((OverflowError, jax.errors.JaxRuntimeError), match="jax_enable_x64"):
            jax.block_until_ready(
                wrap(lambda x, run=run: run(x, np.array([5, wide], wide.dtype)))(X)
            )
    assert wrap(lambda x: f(x, np.array([5], wide.dtype)))(X)[1].tolist() == [5]
    gc.collect()
    assert not kept()


def test_with_x64_a_wide_result_is_exact(client):
    with jax.enable_x64():
        assert gradwire.jax.function(client, "add")(np.array([2**32]), 7).tolist() == [2**32 + 7]
