"""A model's translations, and which of them serves a call."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradwire._errors import TraceError
from gradwire.torch._arguments import Nest, flatten, forget_the_data
from gradwire.torch._attributes import Attributes
from gradwire.torch._containers import STAND_INS, containers_kept, stored
from gradwire.torch._one_way import NeedsGradientMode
from gradwire.torch._steps import Step
from gradwire.torch._surroundings import Snapshot, Surroundings
from gradwire.torch._translate import Translation, named_weights, translate
from gradwire.torch._workspace import digest_of

_MOST_VARIANTS = 32
_EXPORTS_BEFORE_A_WARNING = 5


class Bound(NamedTuple):
    translation: Translation
    # The tensor for each of its inputs.
    tensors: dict[Step, torch.Tensor]
    # The model's parameters and buffers, by their names.
    weights: dict[str, torch.Tensor]


class _Variant(NamedTuple):
    nest: Nest
    kinds: tuple[Any, ...]
    surroundings: Surroundings
    snapshot: Snapshot
    # Where in the surroundings the model found its constants. Others may take those places.
    places: dict[Step, int]
    # For each tensor whose value Python has read: its place or None, itself, and a digest.
    values: list[tuple[int | None, torch.Tensor, Hashable]]
    # Whether gradients were on, and for which tensors, if the model asks.
    gradients: tuple[bool, ...] | None
    translation: Translation

    def change_in(self, now: Snapshot) -> str | None:
        """The name of something that the export took for constant, and that has changed."""
        if now.settings != self.snapshot.settings:
            return _first_change(self.snapshot.settings, now.settings) or "a setting"
        for place, x, digest in self.values:
            if digest_of(x if place is None else now.tensors[place]) != digest:
                return "a tensor that Python reads as a number"
        return None


class Variants:
    def __init__(self, model: torch.nn.Module, run: Callable[..., Any]) -> None:
        self._model, self._run = model, run
        self._variants: list[_Variant] = []
        self._causes = Counter[str]()
        # Whether one of PyTorch's layers has asked if gradients are on.
        self._layer_asks_mode = False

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
            torch.get_default_dtype(),
            torch.backends.mha.get_fastpath_enabled(),
            *((x.dtype, x.ndim) for x in leaves),
            *((name, x.dtype, x.shape) for name, x in weights.items()),
        )
        on = (torch.is_grad_enabled(), *(x.requires_grad for x in (*leaves, *weights.values())))
        for variant in self._variants:
            if (variant.nest, variant.kinds) == (nest, kinds) and variant.gradients in (None, on):
                now = variant.surroundings.snapshot()
                if variant.change_in(now) is None and variant.translation.guards.hold_for(leaves):
                    break
        else:
            self._warn_if_frequent(nest)
            try:
                variant = self._exported(nest, kinds, leaves, on)
            except NeedsGradientMode:
                self._layer_asks_mode = True
                variant = self._exported(nest, kinds, leaves, on)
            now = variant.snapshot
        others = [each for each in self._variants if each is not variant]
        self._variants = [variant, *others[: _MOST_VARIANTS - 1]]
        translation = variant.translation
        tensors = dict(zip((each.step for each in translation.arguments), leaves, strict=True))
        tensors |= {step: weights[name] for name, step in translation.weights.items()}
        tensors |= translation.constants | {s: now.tensors[n] for s, n in variant.places.items()}
        return Bound(translation, tensors, weights)

    def _exported(
        self, nest: Nest, kinds: tuple[Any, ...], leaves: list[torch.Tensor], on: tuple[bool, ...]
    ) -> _Variant:
        everything = Surroundings(self._model, self._run, {})
        before, attributes = everything.snapshot(), Attributes(self._model, everything.is_a_counter)
        run, asks_mode = self._run, self._layer_asks_mode or everything.reads("is_grad_enabled")
        if not (asks := asks_mode or everything.reads("requires_grad")):
            leaves = [x.detach() for x in leaves]
        if asks_mode and not torch.is_grad_enabled():
            run = torch.no_grad()(run)
        with containers_kept(before):
            translation = translate(self._model, run, nest, leaves, attributes, asks_mode)
        forget_the_data(nest)
        _check_effects(before, everything.snapshot())
        surroundings = Surroundings(self._model, self._run, attributes.read)
        snapshot = surroundings.snapshot()
        in_reach = {id(x): place for place, x in snapshot.tensors.items()}
        places = {s: in_reach[id(x)] for s, x in translation.constants.items() if id(x) in in_reach}
        values = [(in_reach.get(id(x)), x, digest_of(x)) for x in translation.valued]
        gradients = on if asks else None
        return _Variant(nest, kinds, surroundings, snapshot, places, values, gradients, translation)

    def _warn_if_frequent(self, nest: Nest) -> None:
        if not self._variants:
            return
        last = self._variants[0]
        cause, advice = "a size", "pad the inputs, or use size() in the place of len()"
        if last.nest != nest:
            cause, advice = "an argument that is no tensor", "pass it as a tensor"
        elif changed := last.change_in(last.surroundings.snapshot()):
            cause, advice = changed, "keep it in a tensor, and compute with that"
        self._causes[cause] += 1
        if self._causes[cause] == _EXPORTS_BEFORE_A_WARNING:
            text = f"the model is exported again, which is slow, whenever {cause} changes: {advice}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)


def _first_change(old: Sequence[tuple[Any, ...]], new: Sequence[tuple[Any, ...]]) -> str | None:
    return next((b[0] for a, b in zip(old, new, strict=False) if a != b), None)


def _check_effects(before: Snapshot, after: Snapshot) -> None:
    """The model's Python runs only during the export, so later calls would not have them."""
    tensors = [(after.settings[place][0], x) for place, x in after.tensors.items()]
    for name, value in (*tensors, *after.objects):
        if isinstance(value, STAND_INS):
            raise stored(name)
    if changed := _first_change(before.variables, after.variables):
        raise TraceError(
            f"the model changes {changed} as it runs, which a server cannot do: keep it in a "
            "buffer, and draw random numbers with PyTorch"
        )
