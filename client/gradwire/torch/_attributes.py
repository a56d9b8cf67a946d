"""The attributes that a model reads as it runs, and those that it sets, such as a cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gradwire._errors import TraceError

_ABSENT = object()
# A recurrent layer notes in these which weights it has, and an export gives it others.
_PYTORCHS_OWN = ("_flat_weights", "_flat_weight_refs")


def _dicts_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module), module._buffers, module._parameters, module._modules


class Attributes:
    def __init__(self, model: torch.nn.Module, is_a_counter: Callable[[str, Any], bool]) -> None:
        self._modules, self._is_a_counter = dict(model.named_modules()), is_a_counter
        self._before = self._copies()
        # By the module's id. One that the model sets before it reads it is not among them.
        self.read = {module: set[str]() for module in self._before}

    def _copies(self) -> dict[int, list[dict[str, Any]]]:
        return {id(each): list(map(dict, _dicts_of(each))) for each in self._modules.values()}

    @contextmanager
    def watched(self, stand_ins: Mapping[int, Any]) -> Iterator[dict[tuple[str, str], Any]]:
        """Gives a dict that gets the new values, by the names of the module and the attribute.

        Until `restore`, the weights are replaced by `stand_ins`, which go by the weights' ids.
        """
        for module in self._modules.values():
            for weights in _dicts_of(module)[1:3]:
                weights.update({name: stand_ins.get(id(x), x) for name, x in weights.items()})
        start, get = self._copies(), object.__getattribute__

        def noting(module: torch.nn.Module, name: str) -> Any:
            old, now = start.get(id(module)), get(module, "__dict__")
            if old is not None and now.get(name, _ABSENT) is old[0].get(name, _ABSENT):
                self.read[id(module)].add(name)
            return get(module, name)

        new: dict[tuple[str, str], Any] = {}
        torch.nn.Module.__getattribute__ = noting
        try:
            yield new
        finally:
            del torch.nn.Module.__getattribute__
        for path, module in self._modules.items():
            plain, buffers, parameters, children = (
                {name: x for name, x in now.items() if x is not old.get(name, _ABSENT)}
                for now, old in zip(_dicts_of(module), start[id(module)], strict=True)
            )
            for name in parameters | children:
                raise TraceError(f"the model makes {name} as it runs: call it once locally first")
            for name, value in (plain | buffers).items():
                if name not in _PYTORCHS_OWN and not self._is_a_counter(name, value):
                    new[path, name] = value

    def restore(self) -> None:
        for module in self._modules.values():
            for now, old in zip(_dicts_of(module), self._before[id(module)], strict=True):
                for name in now.keys() - old.keys():
                    del now[name]
                now.update(old)


def assign(model: torch.nn.Module, values: Mapping[tuple[str, str], Any]) -> None:
    for (path, name), value in values.items():
        setattr(model.get_submodule(path), name, value)
