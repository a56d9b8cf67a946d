"""Handles of stored programs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any, Self

from gradwire._calls import Callee, Params, Tensors
from gradwire._digests import steps_digest
from gradwire._errors import TraceError, replaced
from gradwire._gradients import gradient_step
from gradwire._keeping import is_short, refuse_a_shift
from gradwire._nesting import Layout, flattened, names_in, nested
from gradwire._op_table import OPS
from gradwire._op_types import OpFacts
from gradwire._recording import ACTIVE
from gradwire._signature import Signature
from gradwire._traced import TRACED_OPS
from gradwire._whole import delete_constants


@dataclass(frozen=True)
class _Origin:
    """The function that was traced. A pickle leaves it out, as it seldom has an importable name."""

    function: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Origin, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Program:
    """A stored program, called as an op is: inputs in order or by name, then its variables."""

    def __init__(
        self,
        callee: Callee,
        source: Mapping[str, Any],
        signature: Signature,
        function: Callable[..., Any] | None = None,
    ) -> None:
        # What it adds to a call, or leaves out, fits only these steps. Others follow their name.
        if signature.default_tensors or signature.default_variables or signature.unused_variables:
            callee = callee._replace(steps=steps_digest(source))
        self._callee, self._signature, self._origin = callee, signature, _Origin(function)
        self.source = source
        # The results of each short `keep` that has passed, so that a loop pays for one check.
        self._checked: set[tuple[str, ...]] = set()

    @property
    def name(self) -> str:
        return self._callee.name

    def __call__(self, /, *args: Any, keep: Any = None, **kwargs: Any) -> Any:
        """Gives the results in the form that the function returned them.

        `keep` has that form too, with a name or a handle for each result that is to stay on the
        server. One name for a dict or a tuple of results is their prefix.

        If `outputs` or `keep` names a step, it gives a dict of all results by their flat names.
        """
        if (recording := ACTIVE.get()) is not None:
            if self._origin.function is None or keep is not None:
                raise TraceError(
                    f"{self.name} can be a part of a trace only as a plain function, with no keep: "
                    "as client.trace or client.load gives it"
                )
            # A program changes none of its caller's tensors.
            overwritten = dict(recording.overwritten)
            returned = self._origin.function(*args, **kwargs)
            recording.overwritten = overwritten
            return returned
        tensors, params = self._signature.bound(args, kwargs)
        results = self._callee.call(tensors, params | {"keep": self._kept(keep, tensors, params)})
        if params.get("outputs") is None and not results.keys() >= self.source["outputs"].keys():
            raise replaced(self.name)
        return self._as_returned(results)

    def value_and_grad(
        self,
        /,
        *args: Any,
        wrt: str | Iterable[str],
        grad_out: Any = 1,
        keep: Any = None,
        keep_grad: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """The results, and in the same pass the gradient for the argument that `wrt` names.

        For a list of names it is a tuple of gradients. `grad_out` has the form of the results,
        less those that add nothing. `keep_grad` is to the gradient what `keep` is to the results.
        """
        signature = self._signature
        tensors, params = signature.bound(args, kwargs)
        seeds = flattened(signature.results, grad_out, "grad_out")
        gradient = self._gradient(wrt) if isinstance(wrt, str) else tuple(map(self._gradient, wrt))
        if ACTIVE.get() is not None:
            if keep is not None or keep_grad is not None:
                raise TraceError("keep is for the call of the whole program, and not for a step")
            return self._traced_value_and_grad(tensors, params, seeds, gradient)
        params["keep"] = self._kept(keep, tensors, params)
        params["keep"] |= flattened(gradient, keep_grad, "keep_grad", spread=True)
        outputs = params.get("outputs") or names_in(signature.results)
        params["outputs"] = [*([outputs] if isinstance(outputs, str) else outputs)]
        params["outputs"] += names_in(gradient)
        results = self._callee.call(tensors | {f"grad_{n}": v for n, v in seeds.items()}, params)
        return self._as_returned(results, names_in(gradient)), nested(gradient, results)

    def jvp(self, /, *args: Any, tangents: Mapping[str, Any], **kwargs: Any) -> tuple[Any, Any]:
        """Forward mode: the results, and in the same form how they change in a direction.

        `tangents` has that direction for some arguments, by their names. The others stand still.
        """
        layout = self._signature.results
        if outputs := kwargs.get("outputs"):
            listed = outputs.split(",") if isinstance(outputs, str) else outputs
            kwargs["outputs"] = [*listed, *(f"tangent_{name}" for name in listed)]
        results = self._moved(args, kwargs, tangents, {})
        if results.keys() & self._steps:
            layout = {name: name for name in results if not name.startswith("tangent_")}
        return nested(layout, results), nested(_prefixed("tangent_", layout), results)

    def hvp(
        self, /, *args: Any, tangents: Mapping[str, Any], grad_out: Any = 1, **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The results, and the Hessian times `tangents`, for each argument that those name."""
        layout = self._signature.results
        seeds = {f"grad_{n}": seed for n, seed in flattened(layout, grad_out, "grad_out").items()}
        products = {name: _prefixed("tangent_", self._gradient(name)) for name in tangents}
        kwargs["outputs"] = [*names_in(layout), *names_in(products)]
        results = self._moved(args, kwargs, tangents, seeds)
        return self._as_returned(results, names_in(products)), nested(products, results)

    def delete(self) -> None:
        self._callee.transport.json("DELETE", self._callee.path)
        # What `Client.program` gives knows of no constants.
        if self._signature.default_tensors:
            delete_constants(self._callee.transport, self.name, self.source)

    def __repr__(self) -> str:
        return f"<gradwire.Program {self.name}({', '.join(self._signature.inputs)})>"

    def _traced_value_and_grad(
        self, tensors: dict[str, Any], params: dict[str, Any], seeds: dict[str, Any], layout: Layout
    ) -> tuple[Any, Any]:
        signature = self._signature
        names = [gradient.removeprefix("grad_") for gradient in names_in(layout)]
        if missing := [name for name in names if name not in tensors]:
            raise TypeError(f"{self.name} needs the input {missing[0]}")
        if not seeds:
            raise TypeError("grad_out has no entry for any result")
        # A step of its own for each, so that the tensor's other uses add nothing to its gradient.
        leaves = {name: TRACED_OPS.multiply(tensors[name], 1) for name in names}
        value = self(
            *(nested(each, tensors | leaves) for each in signature.inputs.values()), **params
        )
        results = flattened(signature.results, value, "the result")
        gradients = {
            f"grad_{name}": reduce(
                add, (gradient_step(results[n], leaf, s) for n, s in seeds.items())
            )
            for name, leaf in leaves.items()
        }
        return value, nested(layout, gradients)

    def _moved(
        self, args: Sequence[Any], kwargs: Params, tangents: Mapping[str, Any], seeds: Tensors
    ) -> dict[str, Any]:
        if ACTIVE.get() is not None:
            raise TraceError("forward mode is for the call of a whole program; here use ops.grad")
        tensors, params = self._signature.bound(args, kwargs)
        directions = flattened(dict(self._signature.inputs), tangents, "tangents")
        if not directions:
            raise TypeError("tangents needs a direction for at least one argument")
        # A dict has flat names here, so that it can name a tangent too.
        if not isinstance(params.get("keep"), Mapping):
            params["keep"] = self._kept(params.pop("keep", None), tensors, params)
        moving = {f"tangent_{name}": direction for name, direction in directions.items()}
        made = [f"tangent_{name}" for name in self.source["outputs"]]
        if taken := {*self.source["inputs"], *self.source["outputs"]} & {*moving, *made}:
            raise TypeError(f"{self.name} has a tensor called {min(taken)}; rename it first")
        return self._callee.call({**tensors, **seeds, **moving}, params)

    def _as_returned(self, results: dict[str, Any], gradients: Iterable[str] = ()) -> Any:
        """A step has no place in the function's results, so with one they stay flat."""
        if not results.keys() & self._steps:
            return nested(self._signature.results, results)
        apart = set(gradients)
        return {name: value for name, value in results.items() if name not in apart}

    def _kept(self, keep: Any, tensors: Tensors, params: Params) -> dict[str, Any]:
        if isinstance(keep, Mapping) and keep.keys() & self._steps:
            return dict(keep)
        kept = flattened(self._signature.results, keep, "keep", spread=True)
        if is_short(self._signature.results, keep) and (key := tuple(kept)) not in self._checked:
            refuse_a_shift(self._callee, tensors, params, kept)
            self._checked.add(key)
        return kept

    @cached_property
    def _steps(self) -> set[str]:
        """The names of the steps' results, less those that the function's results hide."""
        steps, layout = self.source["steps"], self._signature.results
        names = {step["name"] for step in steps}
        names |= {f"{s['name']}.{n}" for s in steps for n in OPS.get(s["op"], OpFacts()).results}
        return names - {*self.source["outputs"], *(layout if isinstance(layout, dict) else ())}

    def _gradient(self, argument: str) -> Layout:
        inputs = self._signature.inputs
        if argument not in inputs:
            raise TypeError(f"wrt names {argument}, but the inputs are {', '.join(inputs)}")
        return _prefixed("grad_", inputs[argument])


def _prefixed(prefix: str, layout: Layout) -> Layout:
    return nested(layout, {name: prefix + name for name in names_in(layout)})
