"""A model's arguments or results as a flat list of tensors and sizes, and the nest around them."""

import copy
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gradwire._errors import TraceError

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, slice, type(...))


class Nest(NamedTuple):
    """Two nests are equal if a model can tell them apart only by their leaves."""

    # "tensor", "size", "constant", "graph", or the type of a container.
    kind: Any
    # A constant, or the keys of the parts.
    context: Any = None
    parts: tuple["Nest", ...] = ()


class _Blank:
    """A PyG graph without its attributes. All of one class are equal."""

    def __init__(self, graph: Any) -> None:
        self._name = type(graph).__qualname__
        self._graph = graph

    def filled(self, attributes: list[dict[str, Any]]) -> Any:
        graph = copy.copy(self._graph)
        for store, own in zip(graph.stores, attributes, strict=True):
            store._mapping.clear()
            for key, value in own.items():
                setattr(store, key, value)
        return graph

    def forget_the_data(self, stores: int) -> None:
        self._graph = self.filled([{}] * stores)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Blank) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)


def flatten(value: Any, leaves: list[Any], sizes: bool) -> Nest:
    """Adds the tensors to `leaves`, and with `sizes` the integers that may be sizes too."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise TraceError("a model's tensors must be dense; give a graph as an edge_index")
        leaves.append(value)
        return Nest("tensor")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.SymInt) or (sizes and type(value) is int and value > 1):
        leaves.append(torch.empty(value, 0))
        return Nest("size")
    if isinstance(value, torch.SymFloat | torch.SymBool):
        raise TraceError(
            "a number from item() cannot leave the model: keep the tensor, and call item() on it "
            "after the call"
        )
    if isinstance(value, _CONSTANTS) or (callable(value) and not _is_graph(value)):
        # With its type, as 1 and True are equal.
        return Nest("constant", (type(value), value))

    def each(values: Any) -> tuple[Nest, ...]:
        return tuple([flatten(part, leaves, sizes) for part in values])

    if _is_graph(value):
        stores = value.stores
        keys = tuple(store._key for store in stores)
        return Nest("graph", (_Blank(value), keys), each(map(_attributes, stores)))
    if dataclasses.is_dataclass(value):
        return Nest(type(value), tuple(vars(value)), each(vars(value).values()))
    if isinstance(value, dict):
        return Nest(dict, tuple(value), each(value.values()))
    if isinstance(value, tuple | list):
        return Nest(type(value), None, each(value))
    raise TraceError(
        f"a model cannot take or return a {type(value).__name__}: use tensors, numbers, strings, "
        "PyG's Data and Batch, or tuples, lists, dicts and dataclasses of them"
    )


def unflatten(nest: Nest, leaves: Iterator[Any]) -> Any:
    kind, context = nest.kind, nest.context
    if kind == "tensor":
        return next(leaves)
    if kind == "size":
        return next(leaves).size(0)
    parts = [unflatten(part, leaves) for part in nest.parts]
    if not isinstance(context, tuple):
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    if kind == "constant":
        return context[1]
    if kind == "graph":
        return context[0].filled(parts)
    members = dict(zip(context, parts, strict=True))
    if kind is dict:
        return members
    made = object.__new__(kind)
    vars(made).update(members)
    return made


def paths_in(nest: Nest, path: str = "") -> Iterator[tuple[str, str]]:
    """For each leaf, its place, such as `x` in a graph or `0` in a tuple, and its kind."""
    if nest.kind in ("tensor", "size"):
        yield path, nest.kind
    keys: Any = nest.context or range(len(nest.parts))
    for key, part in zip(keys[1] if nest.kind == "graph" else keys, nest.parts, strict=False):
        yield from paths_in(part, _below(path, key))


def by_path(value: Any, path: str = "") -> dict[str, Any]:
    """Its parts, named as by `paths_in`. They may be arrays and handles too."""
    parts: Any
    if _is_graph(value):
        parts = {store._key: {**store, **vars(store)} for store in value.stores}
        return {_below(_below(path, kind), k): x for kind in parts for k, x in parts[kind].items()}
    if not isinstance(value, dict | tuple | list) and not dataclasses.is_dataclass(value):
        return {path: value}
    parts = (
        enumerate(value)
        if isinstance(value, tuple | list)
        else (value if isinstance(value, dict) else vars(value)).items()
    )
    return {name: x for key, part in parts for name, x in by_path(part, _below(path, key)).items()}


def _below(path: str, key: Any) -> str:
    """A graph of one type has the key None, and an edge type is three names."""
    return ".".join(
        map(
            str,
            filter(
                lambda part: part not in (None, ""),
                (path, *(key if isinstance(key, tuple) else [key])),
            ),
        )
    )


def forget_the_data(nest: Nest) -> None:
    """For a nest that is kept, so that it does not keep its first batch alive."""
    if nest.kind == "graph" and isinstance(nest.context, tuple):
        nest.context[0].forget_the_data(len(nest.parts))
    for part in nest.parts:
        forget_the_data(part)


def _is_graph(value: Any) -> bool:
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def _attributes(store: Any) -> dict[str, Any]:
    """Names and the like are left out, as each batch has others and would need its own export."""
    numeric = torch.Tensor | int | float
    found = {key: value for key, value in sorted(store.items()) if isinstance(value, numeric)}
    if "_num_graphs" in vars(store):
        found["_num_graphs"] = store._num_graphs
    return found
