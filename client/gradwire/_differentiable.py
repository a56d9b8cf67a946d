"""An op or a program as a forward and a backward pass, for PyTorch and JAX to wrap."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gradwire._calls import Params, Spec, Tensors, look_up
from gradwire._client import Client
from gradwire._errors import NotFound
from gradwire._leftovers import LEFTOVERS, Kept
from gradwire._nesting import names_in
from gradwire._programs import Program
from gradwire._signature import Signature
from gradwire._tensors import Tensor

TOKEN_BYTES = 16

_TTL_SECONDS = 3600


class Differentiable:
    def __init__(self, client: Client, target: str | Program, params: Params) -> None:
        name = target if isinstance(target, str) else target.name
        self.callee, described = look_up(client._transport, name)
        self._params = params
        if isinstance(target, Program):
            self.signature = target._signature
        elif self.callee.kind == "programs":
            self.signature = Signature.of_program(name, described)
        elif described["differentiable"]:
            inputs = [each["name"] for each in described["inputs"] if each["required"]]
            self.signature = Signature(name, dict(zip(inputs, inputs, strict=True)), "out")
        else:
            raise ValueError(f"{name} has no gradient; call it as client.{name}")

    def bound(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        by_place = list(self.signature.inputs)[: len(args)]
        presets = {name: value for name, value in self._params.items() if name not in by_place}
        tensors, params = self.signature.bound(args, presets | dict(kwargs))
        if refused := params.keys() & {"keep", "dry_run"}:
            raise TypeError(f"a differentiable function takes no {min(refused)}")
        if self.callee.kind == "ops":
            params["outputs"] = "out"
        return tensors, params

    def specs(self, tensors: Tensors, params: Params) -> dict[str, Spec]:
        return self.callee.call(tensors, {**params, "ttl": None, "dry_run": True})

    def evaluate(self, tensors: Tensors, params: Params) -> dict[str, Any]:
        return self.callee.call(tensors, {**params, "ttl": None})

    def forward(
        self, tensors: Tensors, params: Params, single_use: bool = False
    ) -> tuple[dict[str, Any], bytes]:
        """Keeps the inputs until the token that it gives is released.

        Residents are kept too, as their names may hold other values by the backward pass.
        """
        token = os.urandom(TOKEN_BYTES)
        # `keep` would take such a name for the result's.
        ambiguous = set(names_in(self.signature.results))
        names = {
            name: f"backward.{token.hex()}.{place}"
            for place, (name, value) in enumerate(tensors.items())
            if name not in ambiguous and not isinstance(value, int | float)
        }
        LEFTOVERS.add(token, Kept(self.callee.transport, names, single_use))
        ttl = params.get("ttl") or _TTL_SECONDS if names else None
        try:
            results = self.callee.call(tensors, {**params, "keep": names, "ttl": ttl})
        except BaseException:
            LEFTOVERS.release(token)
            raise
        return {name: result for name, result in results.items() if name not in names}, token

    def backward(
        self, token: bytes, tensors: Tensors, params: Params, seeds: Tensors, wanted: Iterable[str]
    ) -> dict[str, Any]:
        """Gradients by input, from `seeds` by result. `tensors` go again if the kept are gone."""
        gradients = {f"grad_{name}": name for name in wanted}
        seeded = {f"grad_{name}": seed for name, seed in seeds.items()}

        def from_inputs(inputs: Tensors) -> dict[str, Any]:
            results = self.evaluate({**inputs, **seeded}, {**params, "outputs": list(gradients)})
            return {name: results[gradient] for gradient, name in gradients.items()}

        if kept := LEFTOVERS.find(token):
            handles = {name: Tensor(kept.transport, own) for name, own in kept.names.items()}
            try:
                with suppress(NotFound):
                    return from_inputs({**tensors, **handles})
            finally:
                if kept.single_use:
                    LEFTOVERS.release(token)
        for name, value in tensors.items():
            if isinstance(value, Tensor):
                detail = f"the value that {value.name} had in the forward pass is no longer kept"
                raise NotFound(f"{detail}; run that pass again", "tensor_lost", 410, name)
        return from_inputs(tensors)


def first_derivatives_only(cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"{cause}, but gradwire gives only first derivatives, in reverse mode"
    )


def no_gradient_for(parameter: str) -> TypeError:
    return TypeError(
        f"{parameter} is a parameter, and only inputs get gradients: pass it as an input (in a "
        "traced function, before the *), or detach it"
    )
