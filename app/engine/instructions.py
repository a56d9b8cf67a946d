"""A plan is a list of these: a graph's steps, their gradients, and the plumbing between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from app.engine.graph import Blame, Number, Slot, Source
from app.engine.rules import Rule, rule_of
from app.ops.record import Example, Inference, Input, Op, Params, Step
from app.tensors import BOOL, NUMBERS, STRING, TensorSpec


@dataclass(frozen=True)
class Instruction:
    """One run of an op's `compute`, for its value, its gradients or both."""

    name: str
    op: Op
    params: Params
    inputs: Mapping[str, Source]
    results: Mapping[str, Slot] = field(default_factory=dict)
    # None if it hangs on a size that the data decides, and so is found when the step runs.
    rule: Rule | None = None
    # The inputs of which only the dtype and shape are needed.
    unread: frozenset[str] = frozenset()
    saved: Slot | None = None
    blame: Blame = field(default_factory=dict)

    @property
    def reads(self) -> list[Slot]:
        sources = [source for name, source in self.inputs.items() if name not in self.unread]
        return [source for source in (*sources, self.saved) if isinstance(source, Slot)]

    def rule_for(self, specs: Mapping[Slot, TensorSpec]) -> Rule:
        own = {name: spec_of(source, specs) for name, source in self.inputs.items()}
        numbers = [name for name, source in self.inputs.items() if isinstance(source, Number)]
        return rule_of(self.op, self.params, own, numbers)


def spec_of(source: Source, specs: Mapping[Slot, TensorSpec]) -> TensorSpec:
    return specs[source] if isinstance(source, Slot) else TensorSpec.of(source.as_array())


def _pass_on(step: Step) -> None:
    x = step.inputs["x"]
    if step.wants("out"):
        step.forward("out", x)
    if (grad_out := step.grad_out(x.shape, x.dtype)) is not None:
        step.forward("grad_x", grad_out)


# Its value copies a tensor to a result. Its gradient gives `grad_out` the shape and dtype of `x`.
IDENTITY = Op(
    "identity",
    "The tensor itself.",
    inputs=(Input("x", "Any tensor.", (*NUMBERS, BOOL, STRING)),),
    parameters=(),
    infer=lambda specs, params: Inference({"out": specs["x"]}),
    compute=_pass_on,
    example=Example({}, {"x": [1]}, {"out": [1]}),
)


def copying(source: Slot, target: Slot) -> Instruction:
    return Instruction("a copy", IDENTITY, {}, {"x": source}, {"out": target})


def stretching(gradient: Source, like: Slot, target: Slot) -> Instruction:
    inputs = {"x": like, "grad_out": gradient}
    return Instruction("a stretch", IDENTITY, {}, inputs, {"grad_x": target}, unread=frozenset("x"))
