"""Element-wise ops of one tensor."""

import hashlib
from typing import NamedTuple

from app.kernels.formulas import Formula, Function
from app.ops.record import Example, Inference, Input, Op, Parameter, Params, Specs, Step
from app.tensors import FLOATS, NUMBERS, TensorSpec


def _infer(specs: Specs, params: Params) -> Inference:
    return Inference({"out": TensorSpec(specs["x"].dtype, specs["x"].shape)}, ("x",))


class _Rule(NamedTuple):
    value: Function
    gradient: Function
    # What the gradient is found from. Not `out` where that has lost the digits, as tanh's has.
    source: str = "x"

    def compute(self, step: Step) -> None:
        backend, x = step.backend, step.inputs["x"]
        slope = float(step.params.get("slope", 1))
        out, grad_x = step.result("out"), step.result("grad_x")
        if out is not None:
            backend.elementwise(Formula(self.value, slope), (x,), out)
        grad_out = step.grad_out(x.shape, x.dtype)
        if grad_x is None or grad_out is None:
            return
        known = x if self.source == "x" else step.saved if out is None else out
        if known is None:
            known = grad_x
            backend.elementwise(Formula(self.value, slope), (x,), known)
        operands = (grad_out, known) if self.gradient is Function.DIVIDE else (known, grad_out)
        backend.elementwise(Formula(self.gradient, slope), operands, grad_x)


def _activation(
    name: str, summary: str, rule: _Rule, example: Example,
    parameters: tuple[Parameter, ...] = (), dtypes: tuple[str, ...] = FLOATS,
) -> Op:  # fmt: skip
    return Op(
        name,
        summary,
        inputs=(Input("x", "The values.", dtypes),),
        parameters=parameters,
        infer=_infer,
        compute=rule.compute,
        reads=lambda name, params: (rule.source,),
        example=example,
    )


def _dropout(step: Step) -> None:
    x, p = step.inputs["x"], float(step.params["p"])
    digest = hashlib.blake2b(f"{step.params['seed']} {step.name}".encode(), digest_size=8).digest()
    formula = Formula(Function.DROPOUT, p, int.from_bytes(digest, "little", signed=True))
    for name, source in (("out", x), ("grad_x", step.grad_out(x.shape, x.dtype))):
        if source is None or not step.wants(name):
            continue
        if p == 0:
            step.forward(name, source)
        elif (result := step.result(name)) is not None:
            step.backend.elementwise(formula, (source,), result)


OPS = (
    _activation(
        "relu",
        "`x` where it is above 0, and 0 elsewhere. NaN stays NaN.",
        _Rule(Function.RELU, Function.RELU_GRADIENT, "out"),
        Example({}, {"x": [-1, 0, 2], "grad_out": 1}, {"out": [0, 0, 2], "grad_x": [0, 0, 1]}),
        dtypes=NUMBERS,
    ),
    _activation(
        "leaky_relu",
        "`x` where it is above 0, and `slope * x` elsewhere.",
        _Rule(Function.LEAKY_RELU, Function.LEAKY_RELU_GRADIENT),
        Example({"slope": 0.25}, {"x": [-2, 3]}, {"out": [-0.5, 3]}),
        parameters=(Parameter("slope", "The slope at and below 0.", "number", 0.01, late=True),),
    ),
    _activation(
        "elu",
        "`x` where it is above 0, and `exp(x) - 1` elsewhere.",
        _Rule(Function.ELU, Function.ELU_GRADIENT),
        Example({}, {"x": [-100, 0, 2]}, {"out": [-1, 0, 2]}),
    ),
    _activation(
        "tanh",
        "The hyperbolic tangent.",
        _Rule(Function.TANH, Function.TANH_GRADIENT),
        Example({}, {"x": [-100, 0, 100]}, {"out": [-1, 0, 1]}),
    ),
    _activation(
        "sigmoid",
        "`1 / (1 + exp(-x))`.",
        _Rule(Function.SIGMOID, Function.SIGMOID_GRADIENT),
        Example({}, {"x": [0], "grad_out": 1}, {"out": [0.5], "grad_x": [0.25]}),
    ),
    _activation(
        "exp",
        "The exponential.",
        _Rule(Function.EXP, Function.MULTIPLY, "out"),
        Example({}, {"x": [0, -1000]}, {"out": [1, 0]}),
    ),
    _activation(
        "log",
        "The natural logarithm.",
        _Rule(Function.LOG, Function.DIVIDE),
        Example({}, {"x": [1], "grad_out": 3}, {"out": [0], "grad_x": [3]}),
    ),
    _activation(
        "sqrt",
        "The square root.",
        _Rule(Function.SQRT, Function.SQRT_GRADIENT, "out"),
        Example({}, {"x": [4], "grad_out": 1}, {"out": [2], "grad_x": [0.25]}),
    ),
    Op(
        "dropout",
        "Set elements to 0 at random, and scale the others by `1 / (1 - p)`.",
        inputs=(Input("x", "The values.", FLOATS),),
        parameters=(
            Parameter("p", "The probability of a 0.", "number", 0.5, bounds=(0, 1), late=True),
            Parameter("seed", "With the step's name, it fixes the mask.", "integer", 0, late=True),
        ),
        infer=_infer,
        compute=_dropout,
        reads=lambda name, params: (),
        example=Example({"p": 0.5, "seed": 1}, {"x": [1, 2, 3, 4]}, {"out": [2, 0, 0, 0]}),
    ),
)
