"""Ops and programs as differentiable functions of JAX arrays.

They are one primitive, whose rules for tangents, transposition and batching bind it again. Its
first operand and its last result are a token, which names the inputs that the server keeps.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradwire._arrays import Array, is_float
from gradwire._batching import batch_shape
from gradwire._client import Client
from gradwire._differentiable import TOKEN_BYTES, Call, Differentiable, Tokens, static, token_in
from gradwire._errors import TraceError
from gradwire._leftovers import LEFTOVERS
from gradwire._nesting import nested
from gradwire._programs import Program

__all__ = ["function"]

_NO_TOKEN = np.zeros(TOKEN_BYTES, np.uint8)


def function(client: Client, name: str | Program, /, **params: Any) -> Callable[..., Any]:
    """The function takes the inputs in order or by name, and further parameters by name.

    It has derivatives of any order, and works under `vmap` and `jit`. Under `jit`, no size may
    hang on the data.
    """
    return partial(_call, Differentiable(client, name, params))


def _call(remote: Differentiable, /, *args: Any, **kwargs: Any) -> Any:
    tensors, params = remote.bound(args, kwargs)
    inputs = {n: tensors.pop(n) for n, v in [*tensors.items()] if isinstance(v, jax.Array)}
    variables = {n: params.pop(n) for n, v in [*params.items()] if isinstance(v, jax.core.Tracer)}
    call = Call(remote.target, tuple(inputs), tuple(variables), tensors, params)
    *results, _ = _REMOTE.bind(_NO_TOKEN, *inputs.values(), *variables.values(), plan=_Plan(call))
    return nested(remote.signature.results, dict(zip(params["outputs"], results, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class _Plan:
    call: Call
    keeps: bool = False
    # The dtype and shape of each result of one item, where they are known without a dry run.
    specs: Sequence[tuple[Any, tuple[int, ...]]] | None = None
    tokens: Tokens = field(default_factory=Tokens)

    def derivative(
        self, forward: bool, of: Sequence[int], wrt: Sequence[int], like: Sequence[Any]
    ) -> "_Plan":
        specs = [(each.dtype, each.shape[self.call.batch_axes :]) for each in like]
        return _Plan(self.call.derivative(forward, of, wrt), False, specs, self.tokens)

    def __repr__(self) -> str:
        return f"{self.call.target.callee.name}:{','.join(self.call.names.results)}"


def _narrowed(name: str, array: Array) -> Array:
    """Unless `jax_enable_x64` is set, JAX has only 32 bits, and would wrap what needs more."""
    return _fitted(name, array, jax.dtypes.canonicalize_dtype(array.dtype), array.shape)


def _fitted(name: str, array: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if array.shape != shape:
        raise TraceError(f"a traced parameter decides the shape of {name}; make it static")
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = np.isinf(narrow) & np.isfinite(array) if is_float(dtype) else narrow != array
    if lost.any():
        raise OverflowError(
            f"{name} holds {array[lost][0]}, which does not fit JAX's {dtype}; set jax_enable_x64"
        )
    return narrow


def _now(token: Any, *operands: Any, plan: _Plan) -> list[Any]:
    call, arrays, carrier = plan.call, [np.asarray(each) for each in operands], _NO_TOKEN
    if plan.keeps:
        results, kept = call.keeping(arrays)
        carrier = np.frombuffer(kept, np.uint8)
    elif call.derivatives:
        results = call.from_kept(token_in(np.asarray(token)), arrays)
    else:
        results = call.evaluate(arrays)
    token = jnp.asarray(carrier)
    if plan.keeps:
        # JAX holds it, as a residual, for as long as a derivative can come.
        weakref.finalize(token, LEFTOVERS.release, kept)
    return [*map(jnp.asarray, map(_narrowed, call.names.results, results)), token]


def _shapes(token: Any, *operands: Any, plan: _Plan) -> list[Any]:
    call = plan.call
    specs = plan.specs or static(call, call.specs(operands))
    batch = batch_shape((each.shape for each in operands), call.batch_axes)
    results = [
        jax.core.ShapedArray((*batch, *shape), jax.dtypes.canonicalize_dtype(dtype))
        for dtype, shape in specs
    ]
    return [*results, jax.core.ShapedArray(_NO_TOKEN.shape, _NO_TOKEN.dtype)]


def _later(*operands: Any, plan: _Plan) -> Any:
    call, shapes = plan.call, _shapes(*operands, plan=plan)

    def on_the_host(*values: Any) -> list[Array]:
        token, *arrays = map(np.asarray, values)
        kept = _NO_TOKEN.tobytes()
        if plan.keeps:
            results, kept = plan.tokens.keeping(call, arrays)
        elif call.derivatives:
            results = plan.tokens.from_kept(call, token_in(token), arrays)
        else:
            results = call.evaluate(arrays)
        try:
            described = zip(call.names.results, results, shapes, strict=False)
            fitted = [_fitted(name, a, like.dtype, like.shape) for name, a, like in described]
        except Exception:
            LEFTOVERS.release(kept)
            raise
        return [*fitted, np.frombuffer(kept, np.uint8)]

    structs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in shapes]
    return jax.pure_callback(on_the_host, structs, *operands)


def _zero_tangent(value: Any) -> Any:
    dtype = value.dtype if is_float(value.dtype) else jax.dtypes.float0
    return ad.Zero(jax.core.ShapedArray(value.shape, dtype))


def _is_moving(derivative: Any) -> bool:
    return not isinstance(derivative, ad.Zero) and derivative.dtype != jax.dtypes.float0


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plan: _Plan) -> Any:
    (token, *operands), tangents = primals, tangents[1:]
    if plan.keeps or plan.call.derivatives:
        plan.tokens.many_readers = True
    wrt = [place for place, each in enumerate(tangents) if _is_moving(each)]
    keeps = bool(wrt) and not plan.call.derivatives
    results = _REMOTE.bind(*primals, plan=replace(plan, keeps=plan.keeps or keeps))
    of = [place for place, each in enumerate(results) if is_float(each.dtype)]
    moved = {}
    if of and wrt:
        found = _REMOTE.bind(
            results[-1] if keeps else token, *operands, *(tangents[place] for place in wrt),
            plan=plan.derivative(True, of, wrt, [results[place] for place in of]),
        )  # fmt: skip
        moved = dict(zip(of, found, strict=False))
    return results, [moved.get(place, _zero_tangent(each)) for place, each in enumerate(results)]


def _transpose(cotangents: Sequence[Any], token: Any, *operands: Any, plan: _Plan) -> Any:
    """The gradient of a linear function. If that is a tangent, the function below it will do."""
    call, axes = plan.call, plan.call.batch_axes
    linear = {place: x.aval for place, x in enumerate(operands) if ad.is_undefined_primal(x)}
    seeds = {place: each for place, each in enumerate(cotangents[:-1]) if _is_moving(each)}
    if not seeds:
        return [None] * (1 + len(operands))
    last = call.derivatives[-1] if call.derivatives else None
    below = len(operands) - len(last.wrt) if last and last.forward else None
    of, wrt = list(seeds), list(linear)
    if last and below is not None and min(linear) >= below:
        plan = replace(plan, call=replace(call, derivatives=call.derivatives[:-1]))
        of, wrt = [last.of[place] for place in of], [last.wrt[place - below] for place in wrt]
        given = list(operands[:below])
    else:
        given = [
            jnp.zeros(linear[place].shape, linear[place].dtype) if place in linear else each
            for place, each in enumerate(operands)
        ]
    if not call.derivatives:
        # No forward pass has run, so there is nothing to be true to but the residents of now.
        token = _REMOTE.bind(token, *given, plan=replace(plan, keeps=True))[-1]
    derivative = plan.derivative(False, of, wrt, list(linear.values()))
    found = _REMOTE.bind(token, *given, *seeds.values(), plan=derivative)
    gradients = {
        place: each.sum([axis for axis in range(axes) if like.shape[axis] == 1], keepdims=True)
        for (place, like), each in zip(linear.items(), found, strict=False)
    }
    return [None, *map(gradients.get, range(len(operands)))]


def _vmap(values: Sequence[Any], axes: Sequence[int | None], *, plan: _Plan) -> Any:
    operands = [
        jnp.expand_dims(each, 0) if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in zip(values, axes, strict=True)
    ]
    size = next(x.shape[0] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    token = values[0] if axes[0] is None else operands[0]
    *results, token = _REMOTE.bind(
        token, *operands[1:], plan=replace(plan, call=plan.call.batched())
    )
    results = [jnp.broadcast_to(each, (size, *each.shape[1:])) for each in results]
    return [*results, token], [*[0] * len(results), None]


_REMOTE: Any = Primitive("gradwire")
_REMOTE.multiple_results = True
_REMOTE.def_impl(_now)
_REMOTE.def_abstract_eval(_shapes)
mlir.register_lowering(_REMOTE, mlir.lower_fun(_later, multiple_results=True))
ad.primitive_jvps[_REMOTE] = _jvp
ad.primitive_transposes[_REMOTE] = _transpose
batching.primitive_batchers[_REMOTE] = _vmap
