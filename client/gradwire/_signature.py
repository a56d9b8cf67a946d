"""How the arguments and results of a Python call map to the tensors and parameters of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradwire._errors import InvalidRequest
from gradwire._nesting import Layout, flattened
from gradwire._recording import ACTIVE
from gradwire._type_tests import refuse_untraced


@dataclass(frozen=True)
class Signature:
    name: str
    # By argument, in order.
    inputs: Mapping[str, Layout]
    results: Layout
    # Tensors and variables that are sent unless they are given.
    default_tensors: Mapping[str, Any] = field(default_factory=dict)
    default_variables: Mapping[str, Any] = field(default_factory=dict)
    # Keyword-only parameters that no step reads, which the server would refuse.
    unused_variables: frozenset[str] = frozenset()
    # By input or variable, the kinds of value for which the function takes another branch.
    untraced: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of_program(cls, name: str, source: Mapping[str, Any]) -> "Signature":
        outputs = {output: output for output in source["outputs"]}
        results = "out" if list(outputs) == ["out"] else outputs
        return cls(name, {each: each for each in source["inputs"]}, results)

    def bound(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tensors and the parameters."""
        if len(args) > len(self.inputs):
            raise TypeError(
                f"{self.name} takes the inputs {', '.join(self.inputs)}, but got {len(args)}; "
                "give parameters by name"
            )
        given = dict(zip(self.inputs, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise TypeError(f"{self.name} got {min(twice)} twice")
        given |= {name: value for name, value in kwargs.items() if name in self.inputs}
        params = {name: value for name, value in kwargs.items() if name not in self.inputs}
        for name in self.untraced.keys() & given.keys():
            refuse_untraced(name, given[name], self.untraced[name])
        return self.completed(
            flattened(dict(self.inputs), given, f"the call of {self.name}"), params
        )

    def completed(
        self, tensors: Mapping[str, Any], params: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        every = {**self.default_variables, **params}
        used = {name: value for name, value in every.items() if name not in self.unused_variables}
        for name in self.untraced.keys() & every.keys():
            refuse_untraced(name, every[name], self.untraced[name])
        for name in self.default_variables:
            # A query cannot spell None, and the server would take the default in its place.
            if used.get(name, 0) is None and ACTIVE.get() is None:
                detail = f"{name} is None, but a variable needs a value: trace that case apart"
                raise InvalidRequest(detail, "invalid_parameter", None, name)
        return {**self.default_tensors, **tensors}, used
