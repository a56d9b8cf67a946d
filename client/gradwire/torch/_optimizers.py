"""PyTorch's SGD, Adam and AdamW as steps of a program.

A program depends only on which parts of the rule are in use. Their numbers are its variables.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from gradwire._errors import TraceError
from gradwire.torch._rows import Builder
from gradwire.torch._steps import Step

Group = Mapping[str, Any]


class Rule(NamedTuple):
    """The parts of the update that one group of parameters uses."""

    # The tensors that it keeps for each parameter, by PyTorch's names.
    state: tuple[str, ...]
    maximize: bool
    nesterov: bool
    # "coupled" adds it to the gradient, and "decoupled" shrinks the parameter.
    decay: str | None


def check_supported(optimizer: Any) -> None:
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise TraceError(
            f"train_step takes torch.optim.SGD, Adam or AdamW, not {type(optimizer).__name__}; "
            "gradwire.torch.remote works with any optimiser"
        )


def rule_of(group: Group) -> Rule:
    state: tuple[str, ...] = ("momentum_buffer",) if group.get("momentum") else ()
    if "betas" in group:
        state = ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"]))
    decay = "decoupled" if group.get("decoupled_weight_decay") else "coupled"
    nesterov = bool(group.get("nesterov"))
    return Rule(state, bool(group["maximize"]), nesterov, decay if group["weight_decay"] else None)


def variables_of(rule: Rule, group: Group, steps_made: int) -> dict[str, float]:
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    variables = {"rate": rate}
    if rule.decay:
        variables["decay"] = decay if rule.decay == "coupled" else 1 - rate * decay
    if "exp_avg" in rule.state:
        first, second = map(float, group["betas"])
        variables |= {
            "rate": rate / (1 - first ** (steps_made + 1)),
            "first_share": 1 - first,
            "second": second,
            "second_share": 1 - second,
            "correction": math.sqrt(1 - second ** (steps_made + 1)),
            "eps": float(group["eps"]),
        }
    elif rule.state:
        # The buffer starts as the first gradient, undamped.
        share = 1 - float(group["dampening"]) if steps_made else 1.0
        variables |= {"momentum": float(group["momentum"]), "share": share}
    return variables


def updated(
    b: Builder, rule: Rule, prefix: str, weight: Step, gradient: Step, state: Mapping[str, Step]
) -> tuple[Step, dict[str, Step]]:
    """The new weight and state. The names of the variables begin with `prefix`."""

    def times(x: Step, variable: str) -> Step:
        return b.binary("multiply", x, f"${prefix}{variable}")

    add, new = partial(b.binary, "add"), {}
    if rule.maximize:
        gradient = b.unary("negative", gradient)
    if rule.decay == "coupled":
        gradient = add(gradient, times(weight, "decay"))
    elif rule.decay:
        weight = times(weight, "decay")
    direction = gradient
    if "exp_avg" in state:
        gap = b.binary("subtract", gradient, state["exp_avg"])
        new["exp_avg"] = add(state["exp_avg"], times(gap, "first_share"))
        square = b.binary("multiply", times(gradient, "second_share"), gradient)
        new["exp_avg_sq"] = scale = add(times(state["exp_avg_sq"], "second"), square)
        if "max_exp_avg_sq" in state:
            new["max_exp_avg_sq"] = scale = b.binary("maximum", state["max_exp_avg_sq"], scale)
        root = b.binary("divide", b.unary("sqrt", scale), f"${prefix}correction")
        direction = b.binary("divide", new["exp_avg"], add(root, f"${prefix}eps"))
    elif state:
        buffer = add(times(state["momentum_buffer"], "momentum"), times(gradient, "share"))
        new["momentum_buffer"] = buffer
        direction = add(gradient, times(buffer, "momentum")) if rule.nesterov else buffer
    return b.binary("subtract", weight, times(direction, "rate")), new


def clipped(b: Builder, gradients: Sequence[Step]) -> list[Step]:
    """As `clip_grad_norm_`, to the variable `clip_norm`."""
    wide = [b.cast(each, torch.float64) for each in gradients]
    squares = [b.unary("sum", b.binary("multiply", each, each)) for each in wide]
    norm = b.unary("sqrt", reduce(partial(b.binary, "add"), squares))
    factor = b.unary("clip", b.binary("divide", "$clip_norm", b.binary("add", norm, 1e-6)), max=1)
    return [b.binary("multiply", each, b.cast(factor, each.dtype)) for each in gradients]
