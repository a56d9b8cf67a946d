"""Element-wise ops of several tensors, which broadcast as in NumPy."""

from app.errors import Code, Problem
from app.kernels.formulas import Formula, Function
from app.ops.checks import converted, wrong_shape
from app.ops.record import (
    Example,
    Inference,
    Input,
    Op,
    Parameter,
    Params,
    Role,
    Specs,
    Step,
    gradient_of,
)
from app.ops.summing import sum_stretched_axes
from app.tensors import (
    BOOL,
    INTEGERS,
    NUMBERS,
    Array,
    Shape,
    TensorSpec,
    at_least_float32,
    dtype_named,
    is_float,
    name_of,
)

_OPERANDS = ("a", "b", "condition")
_MULTIPLY, _DIVIDE = Formula(Function.MULTIPLY), Formula(Function.DIVIDE)
_WHERE = Formula(Function.WHERE)


def _broadcast(shapes: dict[str, Shape]) -> Shape:
    rank = max(map(len, shapes.values()))
    sizes, owners = [1] * rank, [""] * rank
    for name, shape in shapes.items():
        for axis, size in enumerate(shape, rank - len(shape)):
            if sizes[axis] == 1:
                sizes[axis], owners[axis] = size, name
            elif size not in (1, sizes[axis]):
                other = owners[axis]
                needed = (
                    f"it must broadcast with {other}, of shape {shapes[other]}: "
                    f"on axis {axis - rank} the sizes are {size} and {sizes[axis]}"
                )
                raise wrong_shape(name, shape, needed)
    return tuple(sizes)


def _infer(specs: Specs, params: Params) -> Inference:
    shapes = {name: specs[name].shape for name in _OPERANDS if name in specs}
    out = _broadcast(shapes)
    with_rows = [n for n, shape in shapes.items() if (len(shape), shape[:1]) == (len(out), out[:1])]
    return Inference({"out": TensorSpec(specs["a"].dtype, out)}, tuple(with_rows))


def _infer_add(specs: Specs, params: Params) -> Inference:
    dtype, alpha = specs["a"].dtype, params["alpha"]
    if not is_float(dtype) and (alpha != int(alpha) or abs(alpha) >= 1 << 53):
        detail = f"alpha is {alpha}, but for {name_of(dtype)} tensors it must be a whole number"
        detail += " below 2^53"
        raise Problem(Code.INVALID_PARAMETER, detail, "alpha")
    return _infer(specs, params)


def _infer_divide(specs: Specs, params: Params) -> Inference:
    if not is_float(dtype := specs["a"].dtype):
        name = "b" if specs["b"].rank and not specs["a"].rank else "a"
        detail = f"{name} is {name_of(dtype)}, but divide needs floats: cast it first"
        raise Problem(Code.INVALID_DTYPE, detail, name)
    return _infer(specs, params)


def _value(step: Step, formula: Formula, *operands: Array) -> Array | None:
    """Write `out` if it is wanted. Returns `grad_out`, if a gradient is."""
    if (out := step.result("out")) is not None:
        step.backend.elementwise(formula, operands, out)
    shape = _broadcast({name: step.inputs[name].shape for name in _OPERANDS if name in step.inputs})
    return step.grad_out(shape, step.inputs["a"].dtype)


def _gradient(
    step: Step, name: str, grad_out: Array, formula: Formula | None, *operands: Array
) -> None:
    """An input's gradient: the formula's terms, summed over the axes that it was stretched along.

    With no formula, the terms are `grad_out`.
    """
    backend, wanted, own = step.backend, gradient_of(name), step.inputs[name]
    if not step.wants(wanted):
        return
    stretched = own.size != grad_out.size
    if formula is None and not stretched:
        step.forward(wanted, grad_out.reshape(own.shape))
        return
    # A half type would round away the terms of a sum.
    dtype = at_least_float32(own.dtype) if stretched else own.dtype
    result = step.result(wanted, dtype)
    assert result is not None
    wide = [converted(backend, a, dtype) if is_float(a.dtype) else a for a in operands]
    if formula is None:
        sum_stretched_axes(backend, converted(backend, grad_out, dtype), result)
    elif not stretched:
        backend.elementwise(formula, wide, result.reshape(grad_out.shape))
    elif formula == _MULTIPLY and wide[0].shape == wide[1].shape:
        sum_stretched_axes(backend, wide[0], result, factors=wide[1])
    else:
        terms = backend.empty(grad_out.shape, dtype)
        backend.elementwise(formula, wide, terms)
        sum_stretched_axes(backend, terms, result)


def _add(step: Step) -> None:
    alpha = float(step.params["alpha"])
    grad = _value(step, Formula(Function.ADD, alpha), step.inputs["a"], step.inputs["b"])
    if grad is None:
        return
    _gradient(step, "a", grad, None)
    if alpha == 1:
        _gradient(step, "b", grad, None)
    else:
        _gradient(step, "b", grad, Formula(Function.SCALE, alpha), grad)


def _multiply(step: Step) -> None:
    a, b = step.inputs["a"], step.inputs["b"]
    if (grad := _value(step, _MULTIPLY, a, b)) is not None:
        _gradient(step, "a", grad, _MULTIPLY, grad, b)
        _gradient(step, "b", grad, _MULTIPLY, grad, a)


def _divide(step: Step) -> None:
    a, b = step.inputs["a"], step.inputs["b"]
    if (grad := _value(step, _DIVIDE, a, b)) is not None:
        _gradient(step, "a", grad, _DIVIDE, grad, b)
        _gradient(step, "b", grad, Formula(Function.DIVISOR_GRADIENT), a, grad, b)


def _where(step: Step) -> None:
    backend = step.backend
    condition = converted(backend, step.inputs["condition"], dtype_named(BOOL))
    if (grad := _value(step, _WHERE, step.inputs["a"], step.inputs["b"], condition)) is not None:
        zero = backend.empty((), grad.dtype)
        backend.zero(zero)
        _gradient(step, "a", grad, _WHERE, grad, zero, condition)
        _gradient(step, "b", grad, _WHERE, zero, grad, condition)


def _pair(first: str, second: str) -> tuple[Input, Input]:
    return Input("a", first, NUMBERS), Input("b", second, NUMBERS)


OPS = (
    Op(
        "add",
        "`a + alpha * b`, with broadcasting.",
        inputs=_pair("The first term.", "The second term."),
        parameters=(Parameter("alpha", "The factor of `b`: -1 subtracts.", "number", 1.0),),
        infer=_infer_add,
        compute=_add,
        reads=lambda name, params: (),
        example=Example(
            {"alpha": -2},
            {"a": [[1, 2], [3, 4]], "b": [1, 0], "grad_out": 1},
            {"out": [[-1, 2], [1, 4]], "grad_a": [[1, 1], [1, 1]], "grad_b": [-4, -4]},
        ),
    ),
    Op(
        "multiply",
        "`a * b`, with broadcasting.",
        inputs=_pair("The first factor.", "The second factor."),
        parameters=(),
        infer=_infer,
        compute=_multiply,
        reads=lambda name, params: ("b",) if name == "a" else ("a",),
        example=Example(
            {},
            {"a": [1, 2], "b": 3, "grad_out": 1},
            {"out": [3, 6], "grad_a": [3, 3], "grad_b": 3},
        ),
    ),
    Op(
        "divide",
        "`a / b` in floats, with broadcasting.",
        inputs=_pair("The dividend.", "The divisor."),
        parameters=(),
        infer=_infer_divide,
        compute=_divide,
        reads=lambda name, params: ("b",) if name == "a" else ("a", "b"),
        example=Example({}, {"a": [1, 6], "b": [2, 4]}, {"out": [0.5, 1.5]}),
    ),
    Op(
        "where",
        "`a` where `condition` holds and `b` elsewhere, with broadcasting.",
        inputs=(
            Input(
                "condition", "Bool, or integers where 0 is false.", (BOOL, *INTEGERS), Role.INDEX
            ),
            *_pair("The values where it holds.", "The values elsewhere."),
        ),
        parameters=(),
        infer=_infer,
        compute=_where,
        reads=lambda name, params: ("condition",),
        example=Example({}, {"condition": [1, 0], "a": [5, 6], "b": -1}, {"out": [5, -1]}),
    ),
)
