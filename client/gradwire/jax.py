"""Ops and programs as differentiable functions of JAX arrays."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gradwire._arrays import Array, is_float
from gradwire._client import Client
from gradwire._differentiable import (
    TOKEN_BYTES,
    Differentiable,
    first_derivatives_only,
    no_gradient_for,
)
from gradwire._errors import TraceError
from gradwire._leftovers import LEFTOVERS
from gradwire._nesting import nested
from gradwire._programs import Program

__all__ = ["function"]

Arrays = dict[str, Any]

_TOKEN = jax.ShapeDtypeStruct((TOKEN_BYTES,), np.uint8)


def function(client: Client, name: str | Program, /, **params: Any) -> Callable[..., Any]:
    """The function takes the inputs in order or by name, and further parameters by name.

    It works under `grad`, `jit` and `vmap`. Under the last two, no size may hang on the data.
    """
    return partial(_call, Differentiable(client, name, params))


def _call(remote: Differentiable, /, *args: Any, **kwargs: Any) -> Any:
    tensors, given = remote.bound(args, kwargs)
    inputs = {n: tensors.pop(n) for n, v in [*tensors.items()] if isinstance(v, jax.Array)}
    variables = {n: given.pop(n) for n, v in [*given.items()] if _is_tracer(v)}
    passes = _Call(remote, tensors, given)
    differentiable = jax.custom_vjp(lambda *operands: passes.evaluate(*operands))
    differentiable.defvjp(passes.forward, passes.backward, symbolic_zeros=True)
    return nested(remote.signature.results, differentiable(inputs, variables))


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _needs_gradient(marked: Any) -> bool:
    return bool(marked.perturbed and jnp.issubdtype(jnp.result_type(marked.value), jnp.floating))


def _is_staged(*operands: Any) -> bool:
    """Whether values will exist only later. Under `jit`, even a constant's negative is a tracer."""
    return any(map(_is_tracer, jax.tree.leaves(operands))) or _is_tracer(jnp.negative(0))


def _later(callback: Callable[..., Any], shapes: Any, *operands: Any) -> Any:
    def on_the_host(*values: Any) -> Any:
        return callback(*jax.tree.map(np.asarray, values))

    def refuse(*_: Any) -> NoReturn:
        raise first_derivatives_only("a gradient is being differentiated")

    staged = jax.custom_jvp(
        partial(jax.pure_callback, on_the_host, shapes, vmap_method="sequential")
    )
    staged.defjvp(refuse)
    return staged(*operands)


def _narrowed(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Unless `jax_enable_x64` is set, JAX has only 32 bits, and would wrap what needs more."""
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


def _in_jax(arrays: Arrays) -> Arrays:
    return {
        name: jnp.asarray(_narrowed(name, array, jax.dtypes.canonicalize_dtype(array.dtype)))
        for name, array in arrays.items()
    }


def _fitted(results: Arrays, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    for name, expected in shapes.items():
        if results[name].shape != expected.shape:
            raise TraceError(f"a traced parameter decides the shape of {name}; make it static")
    return {name: _narrowed(name, results[name], each.dtype) for name, each in shapes.items()}


@dataclass(frozen=True)
class _Call:
    """Holds the inputs and parameters that JAX does not follow. The others are operands."""

    remote: Differentiable
    tensors: Arrays
    params: Arrays

    def evaluate(self, inputs: Arrays, variables: Arrays) -> Any:
        def now(inputs: Arrays, variables: Arrays) -> Arrays:
            return self.remote.evaluate(inputs | self.tensors, variables | self.params)

        if not _is_staged(inputs, variables):
            return _in_jax(now(inputs, variables))
        shapes = self._shapes(inputs, variables)
        return _later(lambda *values: _fitted(now(*values), shapes), shapes, inputs, variables)

    def forward(self, marked_inputs: Arrays, marked_variables: Arrays) -> tuple[Any, Any]:
        for name, each in marked_variables.items():
            if _needs_gradient(each):
                raise no_gradient_for(name)
        inputs = {name: each.value for name, each in marked_inputs.items()}
        variables = {name: each.value for name, each in marked_variables.items()}
        # As the keys of a dict, names can be part of the residuals.
        wanted = {name: None for name, each in marked_inputs.items() if _needs_gradient(each)}
        if _is_staged(inputs, variables):
            shapes = self._shapes(inputs, variables)

            def keeping(inputs: Arrays, variables: Arrays) -> Any:
                tensors, params = inputs | self.tensors, variables | self.params
                results, token = self.remote.forward(tensors, params, single_use=True)
                try:
                    return _fitted(results, shapes), np.frombuffer(token, np.uint8)
                except Exception:
                    LEFTOVERS.release(token)
                    raise

            results, carrier = _later(keeping, (shapes, _TOKEN), inputs, variables)
        else:
            arrays, token = self.remote.forward(inputs | self.tensors, variables | self.params)
            carrier = jnp.asarray(np.frombuffer(token, np.uint8))
            # JAX holds the residuals for as long as a backward pass can come.
            weakref.finalize(carrier, LEFTOVERS.release, token)
            results = _in_jax(arrays)
        return results, (carrier, inputs, variables, wanted)

    def backward(self, residuals: Any, incoming: Arrays) -> tuple[Any, Any]:
        carrier, inputs, variables, wanted = residuals
        seeds = {
            name: seed
            for name, seed in incoming.items()
            if not isinstance(seed, jax.custom_derivatives.SymbolicZero)
            and seed.dtype != jax.dtypes.float0
        }

        def now(carrier: Any, inputs: Arrays, variables: Arrays, seeds: Arrays) -> Arrays:
            tensors, params = inputs | self.tensors, variables | self.params
            return self.remote.backward(
                np.asarray(carrier).tobytes(), tensors, params, seeds, wanted
            )

        operands = (carrier, inputs, variables, seeds)
        if not (seeds and wanted):
            gradients = {}
        elif _is_staged(operands):
            shapes = {n: jax.ShapeDtypeStruct(inputs[n].shape, inputs[n].dtype) for n in wanted}
            gradients = _later(now, shapes, *operands)
        else:
            gradients = _in_jax(now(*operands))
        return {name: gradients.get(name) for name in inputs}, dict.fromkeys(variables)

    def _shapes(self, inputs: Arrays, variables: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        def stand_ins(arrays: Arrays) -> Arrays:
            return {n: np.broadcast_to(np.ones((), a.dtype), a.shape) for n, a in arrays.items()}

        specs = self.remote.specs(
            stand_ins(inputs) | self.tensors, stand_ins(variables) | self.params
        )
        for name, spec in specs.items():
            if None in spec.shape:
                raise TraceError(
                    f"{self.remote.callee.name} cannot run under jit or vmap, as the data decides "
                    f"a size of {name}, {spec.shape}: give segment_reduce its num_segments, or "
                    "call this outside them"
                )
        return {
            name: jax.ShapeDtypeStruct(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))
            for name, spec in specs.items()
        }
