"""What a program has for the inputs and variables that a call leaves out."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from app.errors import Code, Problem, excerpt
from app.formats.common import Selection
from app.graph.core import Graph, Kind, Primitive, Value
from app.kernels.interface import Backend
from app.memory import Memory
from app.tensors import Array

# Before an input's name, it marks the resident tensor that the front has found for its default.
DEFAULT = "default:"
# More than the longest program can need.
_MOST_BYTES = 1 << 30


class _Constant:
    """Unlike its array, it can be a node's param, which is hashed."""

    def __init__(self, array: Array) -> None:
        self.array = array


def _uploaded(backend: Backend, constant: _Constant) -> Array:
    return backend.upload(constant.array)


_CONSTANT = Primitive("constant", _uploaded, kind=Kind.RETURNS)


class Defaults:
    def __init__(
        self, given: Mapping[str, Any], inputs: Collection[str], variables: Collection[str],
        integral: frozenset[str],
    ) -> None:  # fmt: skip
        # Each as a query spells it.
        self.variables: dict[str, str] = {}
        # The name of a resident tensor, by the input.
        self.residents: dict[str, str] = {}
        written = {}
        for name, default in given.items():
            if name.startswith("$") and name[1:] in variables:
                items = default if isinstance(default, list) else [default]
                self.variables[name[1:]] = ",".join(map(_spelled, items))
            elif name not in inputs:
                detail = f"defaults has {excerpt(name)}, which is no input and no $variable"
                raise Problem(Code.INVALID_PROGRAM, detail, name[:80])
            elif isinstance(default, dict) and list(default) == ["tensor"]:
                self.residents[name] = _spelled(default["tensor"])
            else:
                written[name] = default
        arrays = {}
        if written:
            # Imported late, so that the engine runs on a machine that has no orjson.
            from app.formats import json as json_format

            body, selection = json.dumps(written).encode(), Selection((), None, integral)
            arrays = json_format.read(memoryview(body), selection, Memory(_MOST_BYTES))
        self._constants = {name: _Constant(array) for name, array in arrays.items()}
        self.inputs = frozenset((*self.residents, *written))

    def completed(self, graph: Graph, given: Mapping[str, Value]) -> dict[str, Value]:
        values = {name: value for name, value in given.items() if not name.startswith(DEFAULT)}
        for name in self.residents:
            if DEFAULT + name in given:
                values.setdefault(name, given[DEFAULT + name])
        for name, constant in self._constants.items():
            if name not in values:
                dtype, shape = constant.array.dtype, constant.array.shape
                values[name] = graph.add(_CONSTANT, (), dtype, shape, constant=constant)
        return values


def _spelled(item: Any) -> str:
    return item if isinstance(item, str) else json.dumps(item)
