"""From PyTorch's exported graph to the steps of a program."""

import hashlib
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_arg

from gradwire._errors import TraceError
from gradwire.torch._arguments import Nest
from gradwire.torch._attributes import Attributes
from gradwire.torch._capture import Captured, capture
from gradwire.torch._guards import Guards
from gradwire.torch._rows import ROWS, Builder, Unsupported, Value, expression_of, shape_of
from gradwire.torch._steps import Step

for _family in ("elementwise", "layout", "indexing", "layers"):
    import_module(f"gradwire.torch._{_family}")

# The result's dtype says all that these do.
_IGNORED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_OF_ONE_DTYPE = (
    "linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "segment_matmul",
    "convolution", "binary_cross_entropy",
)  # fmt: skip
# A tensor's name has at most 128 characters, and a weight's gets a prefix.
_LONGEST_NAME = 72
_ADVICE = "Write them with other operators, or run those parts locally and make the rest remote."


@dataclass(eq=False)
class Translation:
    builder: Builder
    # An input for each leaf of the arguments.
    arguments: list[Value]
    # The model's parameters and buffers, by their names in it.
    weights: dict[str, Step]
    # Other tensors that the model reads.
    constants: dict[Step, torch.Tensor]
    # Those whose values Python has read, as with `item()`.
    valued: list[torch.Tensor]
    outputs: list[Value]
    # Around the outputs: a pair of what the model returns and of the attributes that it sets.
    results: Nest
    # The new values of buffers, by their names.
    updates: dict[str, Step]
    guards: Guards


def translate(
    model: torch.nn.Module, run: Callable[..., Any], nest: Nest, leaves: Sequence[torch.Tensor],
    attributes: Attributes, knows_mode: bool,
) -> Translation:  # fmt: skip
    """Of `run(model, *args, **kwargs)`, for arguments like these."""
    captured = capture(model, run, nest, leaves, attributes, ROWS, knows_mode)
    graph, signature = captured.exported.graph, captured.exported.graph_signature
    b, values = Builder(), dict[Any, Any]()
    placeholders = graph.find_nodes(op="placeholder")
    own_names = {id(tensor): name for name, tensor in named_weights(model).items()}
    arguments, weights, constants = _inputs(b, own_names, captured, placeholders, values)
    _walk(b, graph, values)

    outputs, updates = [], {}
    for spec, node in zip(signature.output_specs, graph.output_node().args[0], strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            outputs.append(replace(values[node], step=checked(b, values[node].step)))
            continue
        name = "an argument"
        if spec.kind is not OutputKind.USER_INPUT_MUTATION:
            name = own_names.get(id(captured.tensor_of(spec.target)), "a tensor")
        if spec.kind is not OutputKind.BUFFER_MUTATION:
            raise TraceError(f"the model changes {name} in place, but may change only its buffers")
        updates[name] = b.cast(values[node], model.get_buffer(name).dtype)
    examples = [node.meta["val"] for node in placeholders[len(placeholders) - len(leaves) :]]
    guards, valued = Guards(examples), list(captured.watcher.valued)
    return Translation(
        b, arguments, weights, constants, valued, outputs, captured.results, updates, guards
    )


def checked(b: Builder, x: Step) -> Step:
    """It, in a call that fails unless all conditions hold."""
    for condition, reason in b.conditions.items():
        b.line = f"{condition.line or 'the call'}, where {reason}"
        x = b.add("check", {"x": x, "condition": condition})
    return x


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A tensor that has several names is there once."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def server_name(name: str) -> str:
    """PyG has names such as `convs.<a___b>.weight`."""
    plain = re.sub(r"[^A-Za-z0-9_.]", lambda found: f"-{ord(found[0]):x}-", name)
    if len(plain) <= _LONGEST_NAME:
        return plain
    return f"{plain[: _LONGEST_NAME - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _inputs(
    b: Builder, own_names: dict[int, str], captured: Captured, nodes: list[Any],
    values: dict[Any, Any],
) -> tuple[list[Value], dict[str, Step], dict[Step, torch.Tensor]]:  # fmt: skip
    arguments, weights, constants = list[Value](), dict[str, Step](), dict[Step, torch.Tensor]()
    for spec, node in zip(captured.exported.graph_signature.input_specs, nodes, strict=True):
        example = node.meta["val"]
        if example.is_complex() or example.layout != torch.strided:
            raise TraceError("a model's tensors must be dense, and not complex")
        if spec.kind is InputKind.USER_INPUT:
            step = b.input(f"argument.{len(arguments)}", example.dtype, example.ndim)
            arguments.append(Value(step, shape_of(example)))
            b.dims(arguments[-1])
        else:
            tensor = captured.tensor_of(spec.target)
            if (name := own_names.get(id(tensor))) is None:
                step = b.input(f"constant.{len(constants)}", example.dtype, example.ndim)
                constants[step] = tensor
            else:
                step = b.input(f"model.{server_name(name)}", example.dtype, example.ndim)
                weights[name] = step
        values[node] = Value(step, shape_of(example))
    return arguments, weights, constants


def _walk(b: Builder, graph: Any, values: dict[Any, Any]) -> None:
    """It goes on after an operator that is missing, so as to report them all."""
    missing: dict[str, None] = {}
    gradients = graph.find_nodes(op="call_function", target=torch.ops.gradwire.grad.default)
    leaves = {leaf for node in gradients for leaf in node.args[1]}
    for node in graph.nodes:
        if node.op == "call_function":
            b.example, b.line = node.meta.get("val"), node.meta.get("stack_trace")
            b.users = {each.target for each in node.users}
            try:
                values[node] = _as_values(b, _translated(b, node, values), b.example)
            except Unsupported as reason:
                if _name_of(node) in ROWS:
                    _check_one_dtype(b, node)
                missing[f"  {_name_of(node)} {reason}".rstrip() + f", at {b.line}"] = None
                values[node] = _stand_in(b, b.example)
        if node in leaves:
            # Its gradient must not include that of an equal tensor.
            x = values[node]
            values[node] = Value(b.unary("cast", x, distinct=True, dtype=x.dtype), x.shape)
    b.line = None
    if missing:
        raise TraceError(
            "\n".join(["the model needs operators that gradwire lacks:", *missing, _ADVICE])
        )


def _name_of(node: Any) -> str:
    is_python = not isinstance(node.target, torch._ops.OpOverload)
    return str(node.target.__name__ if is_python else node.target)


def _translated(b: Builder, node: Any, values: dict[Any, Any]) -> Any:
    if node.target is operator.getitem:
        if (item := values[node.args[0]][node.args[1]]) is None and node.users:
            raise Unsupported(f"of result {node.args[1]} of {_name_of(node.args[0])}")
        return item
    if _name_of(node) not in ROWS:
        raise Unsupported
    if _name_of(node).partition(".")[2].partition(".")[0] in _OF_ONE_DTYPE:
        _check_one_dtype(b, node)
    kwargs = {name: each for name, each in node.kwargs.items() if name not in _IGNORED}
    args, kwargs = map_arg((node.args, kwargs), values.__getitem__)
    return ROWS[_name_of(node)](b, *args, **kwargs)


def _check_one_dtype(b: Builder, node: Any) -> None:
    """PyTorch refuses these when it computes, but not when it exports."""
    examples = [each.meta.get("val") for each in node.all_input_nodes]
    floats = [x.dtype for x in examples if isinstance(x, torch.Tensor) and x.is_floating_point()]
    if len(dtypes := list(dict.fromkeys(floats))) > 1:
        raise TraceError(
            f"{_name_of(node)} is given {dtypes[0]} and {dtypes[1]}, at {b.line}: convert the "
            "data or the model, so that both have one dtype"
        )


def _as_values(b: Builder, made: Any, example: Any) -> Any:
    """A tensor is a `Value`, and one of Python's numbers a bare step."""
    if isinstance(example, tuple | list):
        return [_as_values(b, *pair) for pair in zip(made, example, strict=True)]
    if isinstance(example, torch.SymInt) and isinstance(made, Step):
        b.sizes.setdefault(expression_of(example), made)
    if made is None or not isinstance(example, torch.Tensor):
        return made
    value = made if isinstance(made, Value) else Value(made, ())
    if value.dtype != example.dtype:
        raise Unsupported(f"with a result of {example.dtype}")
    value.step.rank = example.ndim
    return replace(value, shape=shape_of(example))


def _stand_in(b: Builder, example: Any) -> Any:
    if isinstance(example, tuple | list):
        return [_stand_in(b, each) for each in example]
    if isinstance(example, torch.Tensor):
        return Value(b.input(f"missing.{example.dtype}", example.dtype), shape_of(example))
    return b.input("missing", torch.int64)
