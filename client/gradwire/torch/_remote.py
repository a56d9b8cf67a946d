"""A module whose forward and backward passes run on a server."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce, wraps
from typing import Any, Self

import numpy as np
import torch

from gradwire._client import Client
from gradwire._errors import NotFound, TraceError
from gradwire.torch._arguments import unflatten
from gradwire.torch._attributes import assign
from gradwire.torch._autograd import from_numpy
from gradwire.torch._programs import Preparation, source_of, stand_in_for, worth_saving
from gradwire.torch._rows import Builder
from gradwire.torch._state import bind_trained
from gradwire.torch._steps import INPUT, Step, is_random, new_seed, reached_by_gradients, upstream
from gradwire.torch._translate import Translation
from gradwire.torch._variants import Variants
from gradwire.torch._workspace import Input, Kept, Source, Workspace, digest_of

# PyG's link prediction calls these in the place of `forward`.
_MOVED_METHODS = ("encode", "decode")


def remote(client: Client, model: torch.nn.Module | Callable[..., Any]) -> "Remote":
    """A module that shares the model's parameters and buffers, and computes on the server.

    Given a method, such as `model.embed`, it computes that in the place of `forward`.
    """
    method = getattr(model, "__wrapped__", model) if inspect.isfunction(model) else model
    if inspect.ismethod(method) and isinstance(method.__self__, torch.nn.Module):
        if not isinstance(method.__self__, Remote):
            return Remote(client, method.__self__, method.__func__)
        model = method.__self__
    return Remote(client, unwrapped(model))


def unwrapped(model: object) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, Remote) and model._run is not call_model:
        raise TypeError("give the model itself, and not one of its methods that is remote")
    return model._model if isinstance(model, Remote) else model


def call_model(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


class Remote(torch.nn.Module):
    """Its `state_dict` and its attributes are the model's. Only calling it is different."""

    def __init__(
        self, client: Client, model: torch.nn.Module, run: Callable[..., Any] = call_model
    ) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        self.__dict__.update({name: vars(model)[name] for name in shared})
        del self.__dict__["training"]
        self.__dict__.update(
            _model=model,
            _workspace=Workspace(client),
            _run=run,
            _variants=Variants(model, run),
            _methods={},
            _passes=weakref.WeakKeyDictionary(),
        )

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():
            return self._run(self._model, *args, **kwargs)
        return self._on_the_server(args, kwargs)

    @torch.compiler.disable
    def _on_the_server(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch._C._are_functorch_transforms_active():
            raise TraceError(
                "a remote model cannot run under torch.func: use torch.autograd, or give "
                "gradwire.torch.function the program that gradwire.torch.export makes"
            )
        translation, tensors, weights = bind_trained(self._variants, args, kwargs)
        constant = frozenset(
            x.step for x in translation.arguments if not tensors[x.step].requires_grad
        )
        passes = self._passes.setdefault(translation, {})
        if constant not in passes:
            passes[constant] = _forward_pass(translation, constant)
        forward = passes[constant]
        # The backward pass needs the values that buffers had before.
        tensors |= {translation.weights[n]: weights[n].clone() for n in translation.updates}
        devices = [each.device for each in tensors.values() if each.device.type != "cpu"]
        call = _Call(self._workspace, new_seed() if forward.is_random else {}, *devices[:1])
        operands = [tensors[step] for step in forward.inputs]
        call.saves = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        results = _Applied.apply(forward, call, *operands) if forward.outputs else ()
        with torch.no_grad():
            updates = results[len(translation.outputs) :]
            for name, new in zip(translation.updates, updates, strict=True):
                weights[name].copy_(new)
        returned, assigned = unflatten(translation.results, iter(results))
        assign(self._model, assigned)
        return returned

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._model, name)
        if not inspect.ismethod(value) or value.__self__ is not self._model:
            return value
        if (key := (name, value.__func__)) not in self._methods:
            self._methods[key] = self._method(name, value)
        return self._methods[key]

    def _method(self, name: str, method: Any) -> Callable[..., Any]:
        """Any method may do what a server cannot, such as sample or score, so few are moved."""
        moved = remote(self._workspace.client, method) if name in _MOVED_METHODS else None
        warned = False

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal warned
            if moved is not None:
                return moved(*args, **kwargs)
            if not warned and (args or kwargs) and not torch.compiler.is_compiling():
                warned = True
                advice = f"gradwire.torch.remote(client, model.{name}) moves it to the server"
                warnings.warn(f"{name}() runs locally; {advice}", RuntimeWarning, stacklevel=2)
            return method(*args, **kwargs)

        return call

    # Python looks these up on the class. They serve containers, such as `Sequential`.
    def __getitem__(self, key: Any) -> Any:
        return self._model[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self._model

    def __len__(self) -> int:
        return len(self._model)

    def __bool__(self) -> bool:
        return bool(self._model)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_model" in vars(self) and name not in vars(self):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._workspace.client, self._model, self._run)


class _Pass:
    """Some steps of a translation. Its gradient is another pass, so derivatives nest."""

    def __init__(
        self, builder: Builder, inputs: Sequence[Step], outputs: Sequence[Step],
        preparation: Preparation, saved: Sequence[Step], order: int = 0,
    ) -> None:  # fmt: skip
        self.inputs, self.outputs, self.order = inputs, outputs, order
        self.preparation, self.saved = preparation, saved
        self.is_random = is_random(outputs)
        # For each output, the inputs that its gradient goes to.
        self.reach = [reached_by_gradients([each]).intersection(inputs) for each in outputs]
        self._builder = builder
        self._sources: dict[tuple[bool, bool], Source] = {}
        self._gradients: dict[tuple[tuple[int, ...], ...], _Pass] = {}

    def source(self, prepared: bool, saving: bool) -> Source:
        """With `saving`, the forward pass gives the saved values too, and the others take them."""
        if (prepared, saving) not in self._sources:
            outputs = {f"out.{place}": step for place, step in enumerate(self.outputs)}
            saved = self.saved if saving else ()
            if not self.order:
                outputs, saved = outputs | {stand_in_for(step): step for step in saved}, ()
            given = self.preparation.steps if prepared else ()
            self._sources[prepared, saving] = source_of(outputs, set(given), set(saved))
        return self._sources[prepared, saving]

    def gradient(self, seeded: tuple[int, ...], wanted: tuple[int, ...]) -> "_Pass":
        """It takes the inputs, and a gradient for each output that is `seeded`."""
        if (seeded, wanted) not in self._gradients:
            b, of = self._builder, [self.outputs[place] for place in seeded]
            seeds = [b.input(f"seed.{self.order}.{n}", self.outputs[n].dtype) for n in seeded]
            wrt = [self.inputs[place] for place in wanted]
            if len(of) == 1:
                outputs = b.gradients(of[0], wrt, seeds[0])
            else:
                products = map(partial(b.binary, "multiply"), of, seeds)
                sums = [b.cast(b.unary("sum", each), torch.float64) for each in products]
                outputs = b.gradients(reduce(partial(b.binary, "add"), sums), wrt)
            self._gradients[seeded, wanted] = _Pass(
                b, [*self.inputs, *seeds], outputs, self.preparation, self.saved, self.order + 1
            )
        return self._gradients[seeded, wanted]


def _forward_pass(translation: Translation, constant: frozenset[Step]) -> _Pass:
    b, results = translation.builder, [each.step for each in translation.outputs]
    outputs = [*results, *translation.updates.values()]
    inputs = [step for step in upstream(outputs) if step.op == INPUT]
    return _Pass(b, inputs, outputs, Preparation(b, outputs, constant), worth_saving(results))


@dataclass
class _Call:
    """What a forward pass shares with its derivatives."""

    workspace: Workspace
    variables: Mapping[str, int]
    device: torch.device = field(default=torch.device("cpu"))
    saves: bool = False
    # These hold on to what the server keeps, by the names of the inputs.
    inputs: dict[str, Input] = field(default_factory=dict)
    prepared: dict[str, Kept] = field(default_factory=dict)
    saved: dict[str, Kept] = field(default_factory=dict)
    # Autograd drops what it has saved just when no further derivative can come, and this with it.
    carrier: "weakref.ref[Any] | None" = None

    def run(self, each: _Pass, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        workspace, tensors = self.workspace, dict(zip(map(str, each.inputs), operands, strict=True))
        if not each.order:
            self.inputs.update({name: workspace.input(x, name) for name, x in tensors.items()})
            if self.saves:
                self.saved.update({stand_in_for(step): workspace.kept() for step in each.saved})
        results = workspace.recovering(partial(self._attempt, each, tensors))
        return [from_numpy(results[f"out.{n}"], self.device) for n in range(len(each.outputs))]

    def _attempt(self, each: _Pass, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        if each.order:
            self._check_unchanged()
        if prepared := each.preparation.pays_for(self.inputs):
            shapes = {name: x.shape for name, x in tensors.items()}
            self.prepared.update(each.preparation.results(self.workspace, self.inputs, shapes))
        saving = self.saves and (not each.order or all(x.present for x in self.saved.values()))
        return self.workspace.call(
            each.source(prepared, saving),
            {**tensors, **self.inputs, **self.prepared, **self.saved},
            self.variables if each.is_random else {},
            {} if each.order else self.saved,
        )

    def _check_unchanged(self) -> None:
        """Of what has to be sent again."""
        for name, (tensor, digest, kept) in self.inputs.items():
            if not kept.present and digest_of(tensor) != digest:
                detail = f"{name} has changed since the forward pass, whose value the server lacks"
                raise NotFound(f"{detail}; run that pass again", "tensor_lost", 410, name)

    def token(self) -> torch.Tensor:
        carrier = self.carrier and self.carrier()
        if carrier is None:
            self.carrier = weakref.ref(carrier := np.zeros(1))
            for held in (self.inputs, self.prepared, self.saved):
                weakref.finalize(carrier, held.clear).atexit = False
        return torch.from_numpy(carrier)


class _Applied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, each: _Pass, call: _Call, *operands: torch.Tensor) -> tuple[Any, ...]:
        results = call.run(each, operands)
        ctx.each, ctx.call = each, call
        ctx.save_for_backward(call.token(), *operands)
        ctx.set_materialize_grads(False)
        moving = {step for step, x in zip(each.inputs, operands, strict=True) if x.requires_grad}
        pairs = zip(results, each.reach, strict=True)
        ctx.mark_non_differentiable(*(x for x, reach in pairs if moving.isdisjoint(reach)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        seeds = {place: seed for place, seed in enumerate(incoming) if seed is not None}
        if not seeds:
            # A later call leads here through a tensor that its loss does not depend on.
            return (None,) * len(ctx.needs_input_grad)
        each, (_, *operands) = ctx.each, ctx.saved_tensors
        reached = {step for place in seeds for step in each.reach[place]}
        needs = zip(each.inputs, ctx.needs_input_grad[2:], strict=True)
        wanted = tuple(n for n, (step, needed) in enumerate(needs) if needed and step in reached)
        found = {}
        if wanted:
            dense = [seed.to_dense() for seed in seeds.values()]
            results = _Applied.apply(
                each.gradient(tuple(seeds), wanted), ctx.call, *operands, *dense
            )
            found = dict(zip(wanted, results, strict=True))
        return None, None, *map(found.get, range(len(operands)))
