"""How the arguments and results of a Python call map to the tensors and parameters of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradwire._nesting import Layout, flattened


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
        return self.completed(
            flattened(dict(self.inputs), given, f"the call of {self.name}"), params
        )

    def completed(
        self, tensors: Mapping[str, Any], params: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        every = {**self.default_variables, **params}
        used = {name: value for name, value in every.items() if name not in self.unused_variables}
        return {**self.default_tensors, **tensors}, used
