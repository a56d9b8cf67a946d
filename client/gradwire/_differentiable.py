"""An op or a program as a function of arrays whose derivatives are such functions again.

PyTorch and JAX each wrap one thing, a `Call`. To differentiate or to map it, they make another.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from gradwire._arrays import Array
from gradwire._batching import batch_shape, is_shared, item, mapped
from gradwire._calls import Callee, Params, Spec, Tensors, look_up
from gradwire._client import Client
from gradwire._derivatives import (
    Derivative,
    Names,
    differentiated,
    program_of_op,
    split,
    with_program,
)
from gradwire._digests import steps_digest
from gradwire._errors import NotFound, TraceError, replaced
from gradwire._leftovers import LEFTOVERS, Kept
from gradwire._lists import with_dtypes
from gradwire._nesting import names_in
from gradwire._programs import Program
from gradwire._query import with_paired_axes
from gradwire._signature import Signature
from gradwire._tensors import Tensor

Answer = TypeVar("Answer")

TOKEN_BYTES = 16

_TTL_SECONDS = 3600


@dataclass(frozen=True)
class Target:
    """What the calls of an op or a program need to know of it. Equal ones are one object."""

    callee: Callee
    results: tuple[str, ...]
    op_parameters: tuple[str, ...]
    # Whether a program has names that start with `tangent_`, which then keep its meaning.
    has_tangent_names: bool
    # By this a compiled graph finds it in `TARGETS`.
    key: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _target, (self.callee, self.results, self.op_parameters, self.has_tangent_names)


TARGETS = WeakValueDictionary[str, Target]()


def _target(
    callee: Callee, results: tuple[str, ...], parameters: tuple[str, ...], tangents: bool
) -> Target:
    key = repr((id(callee.transport), callee.path, callee.steps, results, tangents))
    return TARGETS.setdefault(key, Target(callee, results, parameters, tangents, key))


class Differentiable:
    def __init__(self, client: Client, target: str | Program, params: Params) -> None:
        if not isinstance(target, str | Program):
            raise TypeError(
                f"this takes an op's name or a Program, not a {type(target).__name__}: give a "
                "function to client.trace first, and a torch.nn.Module to gradwire.torch.remote"
            )
        name = target if isinstance(target, str) else target.name
        self.callee, described = look_up(client._transport, name)
        # Whether it is an op that takes any number of tensors, as `x.0`, `x.1` and so on.
        self._params, self._takes_a_list = params, False
        if isinstance(target, Program):
            self.signature = target._signature
            self.callee = self.callee._replace(steps=target._callee.steps)
        elif self.callee.kind == "programs":
            self.signature = Signature.of_program(name, described)
        elif described["differentiable"]:
            listed = [each["name"] for each in described["inputs"]]
            inputs = [each for each in listed if not each.startswith(("grad_out", "x."))]
            self._takes_a_list = "x.0" in listed
            self.signature = Signature(name, {each: each for each in inputs}, "out")
        else:
            raise ValueError(f"{name} has no gradient; call it as client.{name}")
        own = [*described["inputs"], *described["outputs"]] if "steps" in described else []
        self.target = _target(
            self.callee,
            tuple(names_in(self.signature.results)),
            tuple(each["name"] for each in described.get("parameters", ())),
            any(each.startswith("tangent_") for each in own),
        )

    def bound(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tensors, and the parameters, among which `outputs` lists the results."""
        by_place = list(self.signature.inputs)[: len(args)]
        presets = {name: value for name, value in self._params.items() if name not in by_place}
        named, parts = presets | dict(kwargs), []
        if self._takes_a_list and not any(name in named for name in self.signature.inputs):
            if len(args) == 1 and isinstance(args[0], list | tuple):
                parts, args = list(args[0]), ()
            elif "x" in named:
                parts = named.pop("x")
        tensors, params = self.signature.bound(args, named)
        tensors |= {f"x.{number}": part for number, part in enumerate(parts)}
        for refused in ("keep", "dry_run"):
            if refused in params:
                raise TypeError(f"a differentiable function takes no {refused}")
        outputs = None if self.callee.kind == "ops" else params.get("outputs")
        if isinstance(outputs, str):
            outputs = outputs.split(",")
        for name in outputs or ():
            if name not in self.target.results:
                raise TypeError(f"outputs names {name}, but a function gives only its results")
        return tensors, params | {"outputs": list(outputs or self.target.results)}


@dataclass(frozen=True, eq=False)
class Call:
    """Its operands are the `inputs`, the `variables`, and what each of the `derivatives` adds."""

    target: Target
    # The tensors and the parameters that are operands, and those that are constants.
    inputs: tuple[str, ...]
    variables: tuple[str, ...]
    tensors: Tensors = field(repr=False)
    params: Params = field(repr=False)
    derivatives: tuple[Derivative, ...] = ()
    # Each operand and result starts with so many.
    batch_axes: int = 0

    @property
    def names(self) -> Names:
        names = self._own_names
        for derivative in self.derivatives:
            names = names.after(derivative)
        return names

    @property
    def handles(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.tensors.items() if isinstance(each, Tensor)}

    def derivative(self, forward: bool, of: Sequence[int], wrt: Sequence[int]) -> "Call":
        for place, name in enumerate(self.variables, len(self.inputs)):
            if place in wrt:
                raise no_derivative_for(name)
        derivative = Derivative(forward, tuple(of), tuple(wrt))
        return replace(self, derivatives=(*self.derivatives, derivative))

    def batched(self) -> "Call":
        # A batch keeps no arrays on the server, and these may change before its derivatives come.
        copies = {n: a.copy() for n, a in self.tensors.items() if isinstance(a, np.ndarray)}
        return replace(self, tensors={**self.tensors, **copies}, batch_axes=self.batch_axes + 1)

    def specs(self, operands: Sequence[Any]) -> list[Spec]:
        """Of one item, from the dtypes and shapes of the operands."""
        ones = [np.broadcast_to(np.ones((), x.dtype), x.shape[self.batch_axes :]) for x in operands]
        return replace(self, batch_axes=0)._run(ones, {}, dry_run=True)

    def evaluate(self, operands: Sequence[Array]) -> list[Array]:
        return self._run(operands, {})

    def keeping(self, operands: Sequence[Array]) -> tuple[list[Array], bytes]:
        """Keeps the inputs for the derivatives, until the token that it gives is released.

        Residents are kept too, as their names may hold other values by then.
        """
        token = os.urandom(TOKEN_BYTES)
        given = dict(zip(self.inputs, operands, strict=False)) | dict(self.tensors)
        names = {name: f"backward.{token.hex()}.{place}" for place, name in enumerate(given)}
        # A batch cannot keep anything, and `keep` would take a result's name for the result.
        results = set(self.target.results)
        keep = {
            name: names[name]
            for name, value in given.items()
            if not (self.batch_axes or name in results or isinstance(value, int | float))
        }
        copies = {name: names[name] for name in self.handles if name not in keep}
        transport, ttl = self.target.callee.transport, self.params.get("ttl") or _TTL_SECONDS
        LEFTOVERS.add(token, Kept(transport, keep | copies))
        try:
            copied = self._copied(copies, ttl) if copies else {}
            return self._run(operands, copied, keep=keep, ttl=ttl if keep else None), token
        except BaseException:
            LEFTOVERS.release(token)
            raise

    def from_kept(self, token: bytes, operands: Sequence[Array]) -> list[Array]:
        """If what the token stands for is gone, the inputs are sent again."""
        if kept := LEFTOVERS.find(token):
            with suppress(NotFound):
                handles = {name: Tensor(kept.transport, own) for name, own in kept.names.items()}
                return self._run(operands, handles)
        for name, value in self.handles.items():
            detail = f"the value that {value.name} had in the forward pass is no longer kept"
            raise NotFound(f"{detail}; run that pass again", "tensor_lost", 410, name)
        return self._run(operands, {})

    @property
    def _own_names(self) -> Names:
        return Names(self.inputs + self.variables, tuple(self.params["outputs"]))

    def _copied(self, names: Mapping[str, str], ttl: float) -> dict[str, Tensor]:
        outputs = {f"copy.{place}": name for place, name in enumerate(names)}
        source = {"inputs": list(names), "steps": [], "outputs": outputs}
        handles = {name: self.tensors[name] for name in names}
        params = {"keep": {output: names[name] for output, name in outputs.items()}, "ttl": ttl}
        copies = with_program(self.target.callee, source, lambda to: to.call(handles, params))
        return {name: copies[output] for output, name in outputs.items()}

    def _run(self, operands: Sequence[Array], kept: Tensors, **options: Any) -> list[Any]:
        axes = self.batch_axes
        shape = batch_shape((each.shape for each in operands), axes)
        if 0 in shape:
            specs = static(self, self.specs(operands))
            return [np.empty((*shape, *sizes), dtype) for dtype, sizes in specs]

        def send(callee: Callee, names: Names, tensors: Tensors, params: Params) -> list[Any]:
            own = dict(zip(names.operands, operands, strict=True))
            variables = {name: own.pop(name) for name in self.variables}
            shared = dict(tensors)
            for name in [name for name, array in own.items() if is_shared(array, axes)]:
                shared[name] = item(own.pop(name), (0,) * axes)
            shared |= {name: handle for name, handle in kept.items() if name not in own}
            params = {**params, "outputs": list(names.results), "ttl": None, **options}
            if self.derivatives and not self.derivatives[-1].forward:
                shared |= {n: _compact(a) for n, a in shared.items() if n.startswith("grad_")}
            if axes:
                results = mapped(callee, shape, own, shared, variables, params)
            else:
                results = callee.call(shared, {**params, **variables})
            return [results[name] for name in names.results]

        return self._addressed(operands, send)

    def _addressed(
        self, operands: Sequence[Array], send: Callable[[Callee, Names, Tensors, Params], Answer]
    ) -> Answer:
        callee, names = self.target.callee, self._own_names
        tensors, params = self.tensors, self.params
        inner, outer = split(self.derivatives, not self.target.has_tangent_names)
        if not inner:
            return send(callee, self.names, tensors, params)
        if callee.kind == "ops":
            first = (0,) * self.batch_axes
            given = {name: item(x, first) for name, x in zip(self.inputs, operands, strict=False)}
            typed = with_dtypes(callee.name, {**given, **tensors}, params)
            tensors = {name: typed[name] for name in tensors}
            params = with_paired_axes(callee.name, params)
            named = [
                name
                for name in self.target.op_parameters
                if name in self.variables or params.get(name) is not None
            ]
            source = program_of_op(callee.name, typed, named, names.results)
        else:
            # The name may stand for another program by now, and the forward pass ran that one.
            source = callee.transport.json("GET", callee.path)
            if callee.steps and callee.steps != steps_digest(source):
                raise replaced(callee.name)
        source, names = differentiated(source, names, inner)
        for derivative in outer:
            names = names.after(derivative)
        return with_program(callee, source, lambda to: send(to, names, tensors, params))


def _compact(seed: Array) -> Array:
    """The gradient of a sum is one number, stretched, and the server can stretch it too."""
    return item(seed, (0,) * seed.ndim) if seed.size and not any(seed.strides) else seed


def static(call: Call, specs: Sequence[Spec]) -> list[tuple[np.dtype[Any], tuple[int, ...]]]:
    for name, spec in zip(call.names.results, specs, strict=True):
        if None in spec.shape:
            raise TraceError(
                f"{call.target.callee.name} cannot be compiled, as the data decides a size of "
                f"{name}, {spec.shape}: give segment_reduce its num_segments, or call this outside"
            )
    return [(spec.dtype, tuple(size or 0 for size in spec.shape)) for spec in specs]


class Tokens:
    """Frees what compiled code keeps, where no Python object says when its derivatives are done."""

    def __init__(self) -> None:
        # Whether more than one derivative may read what one forward pass kept.
        self.many_readers = False
        self._spent: list[bytes] = []

    def keeping(self, call: Call, operands: Sequence[Array]) -> tuple[list[Array], bytes]:
        spent, self._spent = self._spent, []
        for token in spent:
            LEFTOVERS.release(token)
        return call.keeping(operands)

    def from_kept(self, call: Call, token: bytes, operands: Sequence[Array]) -> list[Array]:
        try:
            return call.from_kept(token, operands)
        finally:
            # A later reader can send arrays again, but not the value that a resident had.
            if self.many_readers and call.handles:
                self._spent.append(token)
            else:
                LEFTOVERS.release(token)


def token_in(carrier: Array) -> bytes:
    """A mapped `cond` stretches a token, and fills in zeros where its branch was not taken."""
    tokens = {row.tobytes() for row in carrier.reshape(-1, TOKEN_BYTES) if row.any()}
    return tokens.pop() if len(tokens) == 1 else b""


def no_derivative_for(parameter: str) -> TypeError:
    return TypeError(
        f"{parameter} is a parameter, and only inputs have derivatives: pass it as an input (in a "
        "traced function, before the *), or detach it"
    )
