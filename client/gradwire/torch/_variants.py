"""A model's translations, and which of them serves a call."""

import dis
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradwire._errors import TraceError
from gradwire.torch._arguments import flatten, forget_the_data
from gradwire.torch._steps import Step
from gradwire.torch._translate import Translation, named_weights, translate

_MOST_VARIANTS = 32
_LONGEST_CONTAINER = 64
_PLAIN = frozenset((type(None), bool, int, float, str))
_MODULES_OWN = frozenset(vars(torch.nn.Module())) - {
    "training",
    "_forward_hooks",
    "_forward_pre_hooks",
}


class Bound(NamedTuple):
    translation: Translation
    # The tensor for each of its inputs.
    tensors: dict[Step, torch.Tensor]
    # The model's parameters and buffers, by their names.
    weights: dict[str, torch.Tensor]


class _Variant(NamedTuple):
    key: tuple[Any, ...]
    # The tensors that the model found outside its arguments and weights, by their places.
    found: dict[int, torch.Tensor]
    translation: Translation


class Variants:
    def __init__(self, model: torch.nn.Module, run: Callable[..., Any]) -> None:
        self._model, self._run = model, run
        self._variants: list[_Variant] = []

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        leaves: list[torch.Tensor] = []
        nest = flatten((tuple(args), dict(kwargs)), leaves, sizes=True)
        weights = named_weights(self._model)
        for name, tensor in weights.items():
            if torch.nn.parameter.is_lazy(tensor):
                raise TraceError(
                    f"{name} is lazy and has no shape yet: call the model once locally"
                )
        kinds = (
            nest,
            torch.get_default_dtype(),
            *((x.dtype, x.ndim) for x in leaves),
            *((name, x.dtype, x.shape) for name, x in weights.items()),
        )
        settings, in_reach = self._surroundings()
        for key, found, translation in self._variants:
            same = key == (kinds, settings) and all(in_reach[n] is x for n, x in found.items())
            if same and translation.guards.hold_for(leaves):
                break
        else:
            translation = translate(self._model, self._run, nest, leaves)
            forget_the_data(nest)
            # Running the model may have changed its surroundings.
            settings, in_reach = self._surroundings()
            read = {id(each) for each in translation.constants.values()}
            found = {place: x for place, x in enumerate(in_reach) if id(x) in read}
            variant = _Variant((kinds, settings), found, translation)
            self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]
        tensors = dict(zip((each.step for each in translation.arguments), leaves, strict=True))
        tensors |= {step: weights[name] for name, step in translation.weights.items()}
        return Bound(translation, tensors | translation.constants, weights)

    def _surroundings(self) -> tuple[list[Any], list[torch.Tensor]]:
        """What an export takes for constant: numbers such as `self.p`, and the tensors in reach."""
        settings: list[Any] = []
        tensors: list[torch.Tensor] = []
        seen: set[int] = set()

        def look_at(value: Any, depth: int) -> None:
            if type(value) in _PLAIN or isinstance(value, np.generic):
                settings.append(value)
            elif isinstance(value, torch.Tensor):
                settings.append(torch.Tensor)
                tensors.append(value)
            elif depth and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, torch.nn.Module | types.FunctionType):
                    settings.append(id(value))
                for part in _parts_of(value):
                    look_at(part, depth - 1)

        for each in (*self._model.modules(), self._run):
            look_at(each, depth=4)
        return settings, tensors


def _parts_of(value: Any) -> Iterator[Any]:
    """What code that has this value can read through it. Libraries' own objects are left shut."""
    if isinstance(value, torch.nn.Module):
        yield from [each for name, each in vars(value).items() if name not in _MODULES_OWN]
        yield type(value).forward
    elif isinstance(value, tuple | list | dict):
        if value and len(value) <= _LONGEST_CONTAINER:
            yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, types.MethodType | partial):
        names = ("func", "args", "keywords") if type(value) is partial else ("__func__", "__self__")
        yield from operator.attrgetter(*names)(value)
    elif isinstance(value, types.FunctionType):
        if not _is_a_librarys(value):
            yield from (cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell))
            yield from map(value.__globals__.get, _globals_read_by(value.__code__))
    elif hasattr(type(value), "stores"):
        yield from (each for store in value.stores for each in store.values())
    elif not isinstance(value, type | types.ModuleType) and (
        not _is_a_librarys(type(value)) or type(value).__name__.endswith("Namespace")
    ):
        yield from getattr(value, "__dict__", {}).values()


def _is_a_librarys(thing: Any) -> bool:
    package = (thing.__module__ or "").partition(".")[0]
    return package in ("torch", "torch_geometric", "gradwire") or package in sys.stdlib_module_names


def _is_filled(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


@lru_cache(maxsize=1024)
def _globals_read_by(code: types.CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
