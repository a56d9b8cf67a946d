"""A whole training step as one call, with the weights and the optimiser's state on the server."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NoReturn

import torch

from gradwire._client import Client
from gradwire._errors import TraceError
from gradwire.torch._arguments import unflatten
from gradwire.torch._attributes import assign
from gradwire.torch._autograd import from_numpy
from gradwire.torch._optimizers import (
    Rule,
    check_supported,
    clipped,
    rule_of,
    updated,
    variables_of,
)
from gradwire.torch._programs import Preparation, source_of
from gradwire.torch._remote import unwrapped
from gradwire.torch._state import STEPS, State, bind_trained, key_of
from gradwire.torch._steps import INPUT, Step, is_random, new_seed, reached_by_gradients, upstream
from gradwire.torch._translate import Translation
from gradwire.torch._variants import Variants
from gradwire.torch._workspace import Source, Workspace

# Weights that share a rule and its variables, each with its key and its input.
_Cohorts = tuple[tuple[Rule, tuple[tuple[str, Step], ...]], ...]


def train_step(
    client: Client,
    model: torch.nn.Module,
    loss: Callable[..., torch.Tensor],
    optimizer: torch.optim.Optimizer,
    *,
    clip_norm: float | None = None,
) -> "TrainStep":
    """`loss(model, *batch)` gives one number. `clip_norm` is as in `clip_grad_norm_`."""
    check_supported(optimizer)
    if clip_norm is not None and not clip_norm >= 0:
        raise ValueError(f"clip_norm is {clip_norm}, but must be at least 0")
    return TrainStep(client, unwrapped(model), loss, optimizer, clip_norm)


class TrainStep:
    """The local model and optimiser stay as they are until they are pulled."""

    def __init__(
        self, client: Client, model: torch.nn.Module, loss: Callable[..., torch.Tensor],
        optimizer: torch.optim.Optimizer, clip_norm: float | None,
    ) -> None:  # fmt: skip
        self.clip_norm, self._model, self._optimizer = clip_norm, model, optimizer
        self._workspace = Workspace(client)
        self._variants = Variants(model, loss)
        self._state = State(self._workspace, model, optimizer)
        self._losses = weakref.WeakKeyDictionary[Translation, _Loss]()

    def __call__(self, /, *batch: Any, **named: Any) -> torch.Tensor:
        """Makes one step, and gives the loss from before the update."""
        state, workspace = self._state, self._workspace
        with torch.enable_grad():
            translation, tensors, _ = bind_trained(self._variants, batch, named, state)
        if translation not in self._losses:
            self._losses[translation] = _Loss(translation)
        loss = self._losses[translation]
        state.catch_up()

        keys = {id(weight): key for key, weight in state.weights.items()}
        resident = {x: keys[id(tensors[x])] for x in loss.weights if id(tensors[x]) in keys}
        sent = [step for step in loss.inputs if step not in resident]
        local = [*(tensors[step] for step in sent), *translation.valued]
        _check_gradients_stay(state, self._optimizer, local)
        cohorts, variables = self._cohorts({x: k for x, k in resident.items() if x in loss.reach})
        variables |= new_seed() if loss.is_random else {}
        variables |= {} if self.clip_norm is None else {"clip_norm": float(self.clip_norm)}

        inputs: dict[str, Any] = state.handles()
        inputs |= {step.name: inputs[key] for step, key in resident.items()}
        inputs |= {step.name: workspace.input(tensors[step], step.name) for step in sent}
        inputs[STEPS] = state.counted(key for _, members in cohorts for key, _ in members)
        prepared = loss.preparation.pays_for(inputs)
        program = loss.program(cohorts, self.clip_norm is not None, prepared)
        outputs = [name for name in program.document["outputs"] if name not in loss.outputs]
        keep = {name: state.name_of(name.removeprefix("new.")) for name in outputs}
        shapes = {step.name: x.shape for step, x in tensors.items()}

        def attempt() -> dict[str, Any]:
            given = loss.preparation.results(workspace, inputs, shapes) if prepared else {}
            return workspace.call(program, inputs | given, variables, keep)

        results = state.changing(
            attempt, inputs[STEPS], (name.removeprefix("new.") for name in keep)
        )
        # Else a scheduler would warn that it was stepped before the optimiser.
        self._optimizer._opt_called = True
        leaves = (from_numpy(results[name], torch.device("cpu")) for name in loss.outputs)
        value, assigned = unflatten(translation.results, leaves)
        assign(self._model, assigned)
        state.replaced(key_of(".".join(filter(None, place))) for place in assigned)
        return value

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a train_step's state is on the server, so it cannot be pickled or copied: "
            "use checkpoint(name), or pull() and save the model and the optimiser"
        )

    def pull(self) -> None:
        """Copy the weights, the buffers and the optimiser's state from the server."""
        self._state.pull()

    def push(self) -> None:
        """Replace what the server has by the local model's and optimiser's state."""
        self._state.push()

    def checkpoint(self, name: str) -> None:
        """Store a durable copy of the state, all or none, as the tensors `name.*`."""
        self._state.checkpoint(name)

    def restore(self, name: str) -> None:
        """Go on from a checkpoint, which may be another script's."""
        self._state.restore(name)

    def _cohorts(self, reached: Mapping[Step, str]) -> tuple[_Cohorts, dict[str, Any]]:
        """Weights of one group differ in their variables if some have had fewer updates."""
        state, members = self._state, dict[tuple[int, int], list[tuple[str, Step]]]()
        for step, key in reached.items():
            if key in state.groups and state.weights[key].requires_grad:
                members.setdefault((state.groups[key], state.steps[key]), []).append((key, step))
        if not members:
            raise ValueError("the loss depends on none of the parameters that the optimiser trains")
        cohorts, variables = [], dict[str, Any]()
        for number, ((group, steps_made), weights) in enumerate(members.items()):
            settings = self._optimizer.param_groups[group]
            cohorts.append((rule := rule_of(settings), tuple(weights)))
            own = variables_of(rule, settings, steps_made)
            variables |= {f"v{number}.{name}": value for name, value in own.items()}
        return tuple(cohorts), variables


def _check_gradients_stay(state: State, optimizer: Any, sent: Iterable[torch.Tensor]) -> None:
    """Local autograd takes no part in a step, and the local weights are out of date."""
    memory = {x.untyped_storage().data_ptr(): key for key, x in state.weights.items() if x.numel()}
    for x in sent:
        if (key := memory.get(x.untyped_storage().data_ptr())) and key in state.groups:
            raise TraceError(
                f"the loss is given {key}, or a view of it, but that is trained on the server: "
                "let the loss read it from the model"
            )
        if x.grad_fn is not None:
            raise TraceError(
                "the loss is given a tensor that was computed locally with gradients, which "
                "train_step cannot pass back: compute it in the loss, or detach() it"
            )
    hooked = [
        key
        for key in state.groups
        if state.weights[key]._backward_hooks or state.weights[key]._post_accumulate_grad_hooks
    ]
    if hooked or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise TraceError(
            f"train_step cannot run the hooks of {hooked[0] if hooked else 'the optimiser'}; "
            "gradwire.torch.remote can"
        )


class _Loss:
    """A translated loss, and the programs that train with it."""

    def __init__(self, translation: Translation) -> None:
        outputs, b = translation.outputs, translation.builder
        if translation.results.parts[0].kind != "tensor" or any(n != 1 for n in outputs[0].shape):
            raise TraceError("the loss must give one tensor with one element, such as a mean")
        self._builder, self._value = b, outputs[0].step
        # The loss, and the attributes that the model sets.
        self.outputs = {f"out.{place}": each.step for place, each in enumerate(outputs)}
        self._buffers = {key_of(name): step for name, step in translation.updates.items()}
        ends, arguments = (
            [*self.outputs.values(), *self._buffers.values()],
            [x.step for x in translation.arguments],
        )
        self.inputs = [step for step in upstream(ends) if step.op == INPUT]
        self.weights = [step for step in self.inputs if step not in arguments]
        self.reach, self.is_random = reached_by_gradients([self._value]), is_random(ends)
        outside = [
            step
            for step, x in translation.constants.items()
            if not isinstance(x, torch.nn.Parameter) and not x.requires_grad
        ]
        self.preparation = Preparation(b, ends, [*arguments, *outside])
        self._programs: dict[Hashable, Source] = {}

    def program(self, cohorts: _Cohorts, clips: bool, prepared: bool) -> Source:
        if (key := (cohorts, clips, prepared)) not in self._programs:
            new = self._buffers | self._updates(cohorts, clips)
            new[STEPS] = self._builder.input(STEPS, torch.int64)
            outputs = self.outputs | {f"new.{name}": step for name, step in new.items()}
            self._programs[key] = source_of(
                outputs, set(self.preparation.steps if prepared else ())
            )
        return self._programs[key]

    def _updates(self, cohorts: _Cohorts, clips: bool) -> dict[str, Step]:
        b, new = self._builder, {}
        gradients = b.gradients(self._value, [x for _, members in cohorts for _, x in members])
        remaining = iter(clipped(b, gradients) if clips else gradients)
        for number, (rule, members) in enumerate(cohorts):
            for key, weight in members:
                state = {slot: b.input(f"{slot}.{key}", weight.dtype) for slot in rule.state}
                new[key], state = updated(b, rule, f"v{number}.", weight, next(remaining), state)
                new |= {f"{slot}.{key}": step for slot, step in state.items()}
        return new
