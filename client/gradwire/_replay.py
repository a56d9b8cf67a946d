"""A stored program as a function to trace, so that it can be a part of another."""

from collections.abc import Mapping
from graphlib import TopologicalSorter
from typing import Any

from gradwire._errors import TraceError
from gradwire._gradients import gradient_step
from gradwire._nesting import nested
from gradwire._signature import Signature
from gradwire._traced import TRACED_OPS, record


def replay(source: Mapping[str, Any], signature: Signature, /, *args: Any, **kwargs: Any) -> Any:
    tensors, variables = signature.bound(args, kwargs)
    if missing := [name for name in source["inputs"] if name not in tensors]:
        raise TraceError(f"{signature.name} needs the input {missing[0]}")
    values = tensors | {f"${name}": value for name, value in variables.items()}
    steps = {step["name"]: step for step in source["steps"]}
    unread = {f"${name}" for name in variables}

    def value_of(given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if given.startswith("$") and given not in values:
            raise TraceError(f"{signature.name} needs the parameter {given[1:]}")
        unread.discard(given)
        return values.get(given, given)

    def parameter(given: Any) -> Any:
        if isinstance(given, list):
            return [*map(parameter, given)]
        named = isinstance(given, str) and given.startswith(("$", "@"))
        return value_of(given.removeprefix("@")) if named else given

    # An input that is differentiated by must stay apart from the tensor's other uses.
    leaves = (step["inputs"]["wrt"] for step in steps.values() if step["op"] == "grad")
    for name in dict.fromkeys(leaf for leaf in leaves if leaf in tensors):
        values[name] = TRACED_OPS.multiply(values[name], 1)
    for step in _in_order(steps):
        inputs = {name: value_of(given) for name, given in step["inputs"].items()}
        # JSON spells NaN and the infinities as strings.
        inputs |= {name: float(each) for name, each in inputs.items() if isinstance(each, str)}
        params = {name: parameter(given) for name, given in step.get("params", {}).items()}
        made = (
            {"out": gradient_step(**inputs)}
            if step["op"] == "grad"
            else record(step["op"], inputs, params)
        )
        for result, value in made.items():
            values.setdefault(f"{step['name']}.{result}", value)
        values[step["name"]] = next(iter(made.values()))
    if unread:
        raise TraceError(f"{signature.name} has no parameter {min(unread)[1:]}")
    return nested(signature.results, {name: values[end] for name, end in source["outputs"].items()})


def _in_order(steps: Mapping[str, Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The author's order if it will do, in which each dropout keeps its name, and so its mask."""
    reads: dict[str, list[str]] = {}
    for name, step in steps.items():
        params = step.get("params", {}).values()
        items = [item for each in params for item in (each if isinstance(each, list) else [each])]
        named = [item[1:] for item in items if isinstance(item, str) and item.startswith("@")]
        named += [given for given in step["inputs"].values() if isinstance(given, str)]
        makers = (each if each in steps else each.rpartition(".")[0] for each in named)
        reads[name] = [maker for maker in makers if maker in steps]
    places = {name: place for place, name in enumerate(steps)}
    if all(places[read] < places[name] for name in steps for read in reads[name]):
        return [*steps.values()]
    return [steps[name] for name in TopologicalSorter(reads).static_order()]
