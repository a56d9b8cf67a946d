"""A model's weights and its optimiser's state, while they live on a server."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from gradwire._errors import InvalidRequest, NotFound
from gradwire.torch._autograd import from_numpy
from gradwire.torch._optimizers import rule_of
from gradwire.torch._translate import named_weights, server_name
from gradwire.torch._variants import Bound, Variants
from gradwire.torch._workspace import Source, Workspace, digest_of

# How often each weight has been updated. It changes in the same call as the weights do.
STEPS = "steps"

Answer = TypeVar("Answer")

# Several may have one weight. At most one is ahead on it, and the others get it by a pull.
_LIVING = weakref.WeakValueDictionary[int, "State"]()


def key_of(name: str) -> str:
    return f"model.{server_name(name)}"


def bind_trained(
    variants: Variants, args: Sequence[Any], kwargs: Mapping[str, Any], own: "State | None" = None
) -> Bound:
    """Binds a call, and pulls each other state that has trained a tensor of it."""
    while True:
        translation, tensors, weights = bound = variants.bind(args, kwargs)
        if not _pull_others(own, [*tensors.values(), *weights.values(), *translation.valued]):
            return bound


def _others(own: "State | None") -> list["State"]:
    living = (reference() for reference in _LIVING.valuerefs())
    return [state for state in living if state is not None and state is not own]


def _pull_others(own: "State | None", tensors: Iterable[torch.Tensor]) -> bool:
    """Gives whether any was ahead on these."""
    ahead = [state for state in _others(own) if state._ahead]
    memory = _memory_of(tensors) if ahead else set()
    ahead = [state for state in ahead if not state._ahead.isdisjoint(state._keys_in(memory))]
    for state in ahead:
        state._changes_in(state._local_tensors())
        state._fetch()
    return bool(ahead)


def _memory_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    """A view of a weight is as out of date as the weight."""
    return {x.untyped_storage().data_ptr() for x in tensors if x.numel()}


class State:
    """Its tensors have keys such as `model.lin.weight` and `exp_avg.model.lin.weight`."""

    def __init__(self, workspace: Workspace, model: torch.nn.Module, optimizer: Any) -> None:
        self._workspace, self._model, self._optimizer = workspace, model, optimizer
        self._prefix = workspace.prefix + "state."
        # The local tensors. The parameters among them that the optimiser has, with their groups.
        self.weights: dict[str, torch.Tensor] = {}
        self.groups: dict[str, int] = {}
        self.steps: dict[str, int] = {}
        # For each key on the server, what the local tensor held when the two were last matched.
        self._digests: dict[str, Hashable] = {}
        # The keys that the server has changed since then.
        self._ahead: set[str] = set()
        self._steps_are_known = True
        self._last_checkpoint: str | None = None
        _LIVING[id(self)] = self

    def name_of(self, key: str) -> str:
        return self._prefix + key

    def handles(self) -> dict[str, Any]:
        return {key: self._workspace.client.tensor(self.name_of(key)) for key in self._digests}

    def counted(self, updated: Iterable[str] = ()) -> Any:
        """The tensor `steps`, with one more for these weights."""
        steps = self.steps | {key: self.steps[key] + 1 for key in updated}
        return np.array([steps[key] for key in sorted(steps)], np.int64)

    def changing(self, attempt: Callable[[], Answer], steps: Any, keys: Iterable[str]) -> Answer:
        """For a call that changes these and the count. If it fails, it may have all the same."""
        self._ahead.update(keys)
        self._steps_are_known = False
        answer = self._recovering(attempt, repeatable=False)
        self._set_steps(steps)
        return answer

    def catch_up(self) -> None:
        """Sends what is new in the model and the optimiser, or has changed there."""
        self._learn_steps()
        local = self._local_tensors()
        if keys := [*self._changes_in(local), *(key for key in local if key not in self._digests)]:
            self._send({key: local[key] for key in keys})

    def _changes_in(self, local: Mapping[str, torch.Tensor | None]) -> list[str]:
        """It is an error if the server has changed one of them too."""
        digests = {key: _mark_of(x) for key, x in local.items()}
        changed = [
            key for key, digest in digests.items() if self._digests.get(key, digest) != digest
        ]
        if conflicts := [key for key in changed if key in self._ahead]:
            raise RuntimeError(
                f"{conflicts[0]} was changed locally, but the server has trained on since the last "
                "pull(); call push() to go on from the local state, or pull() to drop the change"
            )
        return changed

    def replaced(self, keys: Iterable[str]) -> None:
        """The server's values of these no longer count, so the next step sends the local ones."""
        for key in keys:
            self._ahead.discard(key)
            self._digests.pop(key, None)

    def push(self) -> None:
        self._send(self._local_tensors())
        self._ahead.clear()
        self._overrule_others(self.weights)

    def pull(self) -> None:
        self._fetch()
        self._local_tensors()
        _pull_others(self, self.weights.values())

    def _keys_in(self, memory: set[int]) -> list[str]:
        return [key for key, x in self.weights.items() if x.untyped_storage().data_ptr() in memory]

    def _overrule_others(self, keys: Iterable[str]) -> None:
        """Other states give up their values of these weights, and of a shared optimiser's state."""
        memory = _memory_of(self.weights[key] for key in keys)
        for other in _others(self):
            other.replaced(shared := other._keys_in(memory))
            if other._optimizer is self._optimizer:
                other.replaced(f"{slot}.{key}" for key in shared for slot in other._slots(key))

    def _fetch(self) -> None:
        if not self._ahead:
            return
        self._learn_steps()
        local, handles = self._local_tensors(), self.handles()
        arrays = self._recovering(
            lambda: self._copy({k: handles[k] for k in local if k in self._ahead})
        )
        for key, weight in self.weights.items():
            if key in arrays:
                with torch.no_grad():
                    weight.copy_(from_numpy(arrays[key], weight.device))
            if slots := [s for s in self._slots(key) if f"{s}.{key}" in arrays]:
                self._optimizer.state.pop(weight, None)
            if slots and self.steps[key]:
                state = {s: from_numpy(arrays[f"{s}.{key}"], weight.device) for s in slots}
                counts = (
                    {"step": torch.tensor(float(self.steps[key]))} if "exp_avg" in state else {}
                )
                self._optimizer.state[weight] = counts | state
        self._remember({key: x for key, x in self._local_tensors().items() if key in arrays})
        self._ahead.clear()
        self._overrule_others(key for key in self.weights if key in arrays)

    def checkpoint(self, name: str) -> None:
        self._local_tensors()
        _pull_others(self, self.weights.values())
        self.catch_up()
        self._recovering(lambda: self._workspace.client.persist_group(self._prefix, f"{name}."))
        self._last_checkpoint = name

    def restore(self, name: str) -> None:
        client, local = self._workspace.client, self._local_tensors()
        listed = self._workspace.recovering(lambda: list(client.tensors(prefix=f"{name}.")))
        found = {each.name: each for each in listed}
        if f"{name}.{STEPS}" not in found:
            raise NotFound(f"there is no checkpoint {name!r}", "tensor_not_found", 404)
        wanted = {key: _kind_of(self._filled(key, x)) for key, x in local.items()}
        for key, kind in wanted.items():
            info = found.get(f"{name}.{key}")
            if (has := f"{info.dtype} {info.shape}" if info else "missing") != kind:
                detail = f"{key} is {kind} here, but {has} in the checkpoint {name!r}"
                raise InvalidRequest(detail, "invalid_shape", None, key)
        if found[f"{name}.{STEPS}"].shape != (len(self.weights),):
            keys = sorted(each.removeprefix(f"{name}.") for each in found)
            extra = (key for key in keys if key.startswith(("model.", "group.")))
            key = next((key for key in extra if key not in local), "a weight")
            detail = f"the checkpoint {name!r} has {key}, which the model and optimiser here lack"
            raise InvalidRequest(detail, "invalid_shape", None, key)
        handles = {key: client.tensor(f"{name}.{key}") for key in (*local, STEPS)}
        self._ahead, self._steps_are_known = set(local), False
        self.steps = dict.fromkeys(self.weights, 0)
        self._workspace.recovering(lambda: self._copy(handles, keep=True))
        self._remember(local)
        self._overrule_others(self.weights)
        self._last_checkpoint = name

    def _slots(self, key: str) -> tuple[str, ...]:
        groups = self._optimizer.param_groups
        return rule_of(groups[self.groups[key]]).state if key in self.groups else ()

    def _local_tensors(self) -> dict[str, torch.Tensor | None]:
        """None stands for state that the optimiser has not made yet."""
        self.weights = {key_of(name): x for name, x in named_weights(self._model).items()}
        keys, self.groups = {id(x): key for key, x in self.weights.items()}, {}
        for number, group in enumerate(self._optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                # The loss may have parameters of its own.
                key = keys.get(id(parameter), f"group.{number}.{place}")
                self.weights[key] = parameter
                if (
                    parameter.requires_grad
                    or self._optimizer.state.get(parameter)
                    or self.steps.get(key)
                ):
                    self.groups[key] = number
        tensors: dict[str, torch.Tensor | None] = dict(self.weights)
        for key in self.groups:
            state = self._optimizer.state.get(self.weights[key], {})
            tensors |= {f"{slot}.{key}": state.get(slot) for slot in self._slots(key)}
        return tensors

    def _filled(self, key: str, x: torch.Tensor | None) -> torch.Tensor:
        return torch.zeros_like(self.weights[key.partition(".")[2]]) if x is None else x

    def _send(self, tensors: Mapping[str, torch.Tensor | None]) -> None:
        steps = {key: self.steps.get(key, 0) for key in self.weights}
        for key in self.groups:
            if any(f"{slot}.{key}" in tensors for slot in self._slots(key)):
                state = self._optimizer.state.get(self.weights[key], {})
                steps[key] = int(state.get("step", state.get("momentum_buffer") is not None))
        filled: dict[str, Any] = {key: self._filled(key, x) for key, x in tensors.items()}
        filled[STEPS] = np.array([steps[key] for key in sorted(steps)], np.int64)
        self._workspace.recovering(lambda: self._copy(filled, keep=True))
        self.steps, self._steps_are_known = steps, True
        self._remember(tensors)

    def _remember(self, tensors: Mapping[str, torch.Tensor | None]) -> None:
        self._digests |= {key: _mark_of(x) for key, x in tensors.items()}
        self._workspace.resident_names.update(map(self.name_of, (*tensors, STEPS)))

    def _copy(self, tensors: Mapping[str, Any], keep: bool = False) -> dict[str, Any]:
        """To here, or with `keep` to the state. It is one call, and so all or none."""
        outputs = {f"new.{key}": key for key in tensors}
        program = Source({"inputs": list(tensors), "steps": [], "outputs": outputs})
        kept = {output: self.name_of(key) for output, key in outputs.items() if keep}
        results = self._workspace.call(program, tensors, {}, kept)
        return {outputs[output]: array for output, array in results.items()}

    def _learn_steps(self) -> None:
        if not self._steps_are_known:
            self._set_steps(
                self._recovering(self._workspace.client.tensor(self.name_of(STEPS)).numpy)
            )

    def _set_steps(self, steps: Any) -> None:
        self.steps = dict(zip(sorted(self.steps), steps.tolist(), strict=True))
        self._steps_are_known = True

    def _recovering(self, attempt: Callable[[], Answer], repeatable: bool = True) -> Answer:
        """All else can be sent again, so what is still missing at the second try is the state."""
        try:
            return self._workspace.recovering(attempt, repeatable)
        except NotFound as error:
            raise self._lost() from error

    def _lost(self) -> NotFound:
        name = self._last_checkpoint
        advice = (
            f"go on from the last checkpoint with restore({name!r}), "
            "or from the local model with push()"
        )
        if name is None:
            advice = "there is no checkpoint, but push() starts again from the local model"
        detail = f"the server has lost the weights that it was training, as in a restart; {advice}"
        return NotFound(detail, "tensor_lost", 410)


def _mark_of(x: torch.Tensor | None) -> Hashable:
    """With its version, as loading the values that it already has is meant to undo the training."""
    return None if x is None else (digest_of(x), None if x.is_inference() else x._version)


def _kind_of(x: torch.Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}"
