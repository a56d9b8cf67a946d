"""The reverse pass: adds the gradients to a graph's steps, and drops all that nothing needs."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from app.engine.graph import Number, Slot, blaming
from app.engine.instructions import Instruction, stretching
from app.errors import Code, Problem
from app.ops import find_op
from app.ops.record import GRAD_OUT, Role, gradient_of
from app.tensors import TensorSpec, is_float


class Sweep:
    """Walks the steps backwards once. By then all that reads a step has been seen."""

    def __init__(
        self,
        steps: list[Instruction],
        specs: Mapping[Slot, TensorSpec],
        unsure: Collection[Slot],
        leaves: Collection[Slot],
    ) -> None:
        """`unsure` tensors have a sure shape only once made. `leaves` get gradients."""
        self._steps, self._specs, self._unsure = steps, specs, unsure
        self._varying = self._downstream_of(leaves)
        self._needed: set[Slot] = set()
        # The terms of each tensor's gradient: those that the caller gave, and those computed.
        self._seeds: dict[Slot, list[Slot]] = defaultdict(list)
        self._terms: dict[Slot, list[Slot]] = defaultdict(list)
        self._forward: list[Instruction] = []
        self._backward: list[Instruction] = []
        self._numbers = itertools.count()

    def _downstream_of(self, leaves: Collection[Slot]) -> set[Slot]:
        varying = set(leaves)
        for step in self._steps:
            if self._varying_inputs(step, varying):
                varying.update(s for s in step.results.values() if is_float(self._specs[s].dtype))
        return varying

    @staticmethod
    def _varying_inputs(step: Instruction, varying: set[Slot]) -> dict[str, Slot]:
        return {
            name: source
            for name, source in step.inputs.items()
            if isinstance(source, Slot)
            and source in varying
            and step.op.tensors[name].role is not Role.INDEX
        }

    def need(self, slot: Slot) -> None:
        self._needed.add(slot)

    def seed(self, slot: Slot, gradient: Slot) -> None:
        if slot in self._varying:
            self._seeds[slot].append(gradient)

    def run(self) -> None:
        for step in reversed(self._steps):
            self._visit(step)

    def gradient(self, leaf: Slot) -> Slot:
        """After `run`."""
        if self._seeds[leaf] or self._terms[leaf]:
            return self._total(leaf)
        zeros = self._fresh()
        self._add(self._backward, stretching(Number("0"), leaf, zeros))
        return zeros

    @property
    def instructions(self) -> list[Instruction]:
        return [*reversed(self._forward), *self._backward]

    def _visit(self, step: Instruction) -> None:
        flowing = [s for s in step.results.values() if self._seeds[s] or self._terms[s]]
        if flowing and not step.op.differentiable:
            with blaming(step.blame):
                raise Problem(Code.INVALID_PARAMETER, "a gradient must pass it, but it has none")
        if not flowing:
            self._add_forward(step)
            return
        (out,) = flowing
        # With the gradient at hand from the start, one pass gives the value and the gradients.
        joint = len(self._seeds[out]) == 1 and not self._terms[out]
        backward = self._gradients_of(step, self._seeds[out][0] if joint else self._total(out))
        reads = self._reads(step, backward)
        if joint and ("out" in reads or self._wanted(step)):
            results = {**self._wanted(step), **backward.results}
            self._add(self._forward, replace(backward, results=results))
            return
        unread = frozenset(step.inputs) - reads
        saved = out if "out" in reads else None
        self._add(self._backward, replace(backward, unread=unread, saved=saved))
        self._add_forward(step)

    def _gradients_of(self, step: Instruction, grad_out: Slot) -> Instruction:
        results = {}
        for name, source in self._varying_inputs(step, self._varying).items():
            results[gradient_of(name)] = self._fresh()
            self._terms[source].append(results[gradient_of(name)])
        return replace(step, inputs={**step.inputs, GRAD_OUT: grad_out}, results=results)

    @staticmethod
    def _reads(step: Instruction, backward: Instruction) -> set[str]:
        if step.op.reads is None:
            return set(step.inputs)
        names = [name for name in step.inputs if gradient_of(name) in backward.results]
        return {read for name in names for read in step.op.reads(name, step.params)}

    def _wanted(self, step: Instruction) -> dict[str, Slot]:
        return {name: slot for name, slot in step.results.items() if slot in self._needed}

    def _add_forward(self, step: Instruction) -> None:
        if wanted := self._wanted(step):
            self._add(self._forward, replace(step, results=wanted))

    def _total(self, slot: Slot) -> Slot:
        terms = list(self._terms[slot])
        for seed in self._seeds[slot]:
            terms.append(self._fresh())
            self._add(self._backward, stretching(seed, slot, terms[-1]))
        total, *others = terms
        add = find_op("add")
        for term in others:
            inputs, total = {"a": total, "b": term}, self._fresh()
            self._add(
                self._backward, Instruction("a sum", add, add.defaults, inputs, {"out": total})
            )
        return total

    def _add(self, instructions: list[Instruction], instruction: Instruction) -> None:
        instructions.append(instruction)
        self._needed.update(instruction.reads)
        self._needed.update(s for s in instruction.inputs.values() if s in self._unsure)  # type: ignore[misc]

    def _fresh(self) -> Slot:
        """No step's name has a space."""
        return Slot("a gradient", str(next(self._numbers)))
