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


@pytest.mark.parametrize(
    "derivative",
    [
        jax.hessian,
        lambda f: jax.jit(jax.jacrev(jax.grad(f))),
        lambda f: jax.grad(lambda x: f(x) + jnp.square(jax.grad(f)(x)).sum()),
        lambda f: lambda x: jax.grad(lambda seed: jax.vjp(f, x)[1](seed)[0].sum())(1.0),
    ],
)
def test_a_higher_derivative_raises(client, derivative):
    energy = gradwire.jax.function(client, client.trace(lambda x: (x * x).sum()))
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        derivative(energy)(jnp.array([1.0, 2.0]))


def test_forward_mode_raises(client):
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(gradwire.jax.function(client, "exp"))(X)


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
