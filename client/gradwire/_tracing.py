"""Turning a Python function into a program's source."""

import inspect
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradwire._digests import digest_of
from gradwire._errors import TraceError
from gradwire._nesting import Layout, flattened, layout_of, names_in, nested
from gradwire._recording import ACTIVE, Recording
from gradwire._signature import Signature
from gradwire._steps import source_of
from gradwire._traced import TRACED_OPS, Traced
from gradwire._type_tests import noting_type_tests, refuse_untraced


def trace(
    function: Callable[..., Any], groups: Mapping[str, Iterable[str]]
) -> tuple[dict[str, Any], Signature]:
    """The signature has no name yet."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(getattr(function, "__self__", function), torch.nn.Module):
        raise TraceError(
            "client.trace takes a function of gradwire.ops, and not a torch.nn.Module: "
            "use gradwire.torch.export(client, model, example_inputs)"
        )
    parameters = inspect.signature(function).parameters.values()
    inputs = _inputs(parameters, groups)
    variables = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    recording, source, results = _recorded(function, inputs, variables)
    text = json.dumps(recording.steps)
    unused = frozenset(each for each in variables if f'"${each}"' not in text)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    untraced = {name.removeprefix("$"): sorted(kinds) for name, kinds in recording.untraced.items()}
    if computed := untraced.keys() & recording.numbers:
        line = recording.steps[recording.place_of(min(computed))]["at"]
        raise TraceError(
            f"the function branches on the type of the number from {line}, which is no Python "
            "number while it is traced: decide outside the function"
        )
    for name in sorted(defaults.keys() & untraced.keys()):
        # What a step reads cannot be None, so each call must give it anyway.
        if defaults[name] is not None or name in unused:
            refuse_untraced(name, defaults[name], untraced[name])
    if spelled := sorted(unused & recording.spelled):
        raise TraceError(
            f"the function reads {spelled[0]} only as text, but it has no value while it is "
            "traced: decide outside the function, and trace it once for each case"
        )
    # A test may be hidden in a call, as in `options.get("how") is None`, but its default shows it.
    if doubtful := sorted(unused & defaults.keys()):
        others = [each for each in variables if each not in doubtful]
        if digest_of(_recorded(function, inputs, others)[1]) != digest_of(source):
            raise TraceError(
                f"the function branches on {' or '.join(doubtful)}, which has no value while it is "
                "traced: decide outside the function, and trace it once for each case"
            )
    tensors = flattened(inputs, {n: d for n, d in defaults.items() if n in inputs}, "a default")
    return source, Signature(
        "",
        inputs,
        results,
        default_tensors=tensors | recording.captured,
        default_variables={n: default for n, default in defaults.items() if n in variables},
        unused_variables=unused,
        untraced=untraced,
    )


def _recorded(
    function: Callable[..., Any], inputs: Mapping[str, Layout], variables: Iterable[str]
) -> tuple[Recording, dict[str, Any], Layout]:
    """With the program's source, and the layout of its results."""
    recording = Recording(names_in(inputs))
    stand_ins = {each: Traced(recording, each) for each in recording.inputs}
    token = ACTIVE.set(recording)
    try:
        with noting_type_tests():
            returned = function(
                *(nested(layout, stand_ins) for layout in inputs.values()),
                **{each: Traced(recording, f"${each}") for each in variables},
            )
        results = layout_of(returned)
        for name, count in Counter(names_in(results)).items():
            if count > 1:
                raise TraceError(f"{count} results would be named {name}; give them other keys")
        values = flattened(results, returned, "the result")
        if not values or len(values) < len([*names_in(results)]):
            raise TraceError("a traced function must return a tensor, or a tuple or dict of them")
        outputs = {output: _output(recording, output, value) for output, value in values.items()}
    finally:
        ACTIVE.reset(token)
    recording.freeze_changed()
    source = {"inputs": recording.inputs, "steps": recording.steps, "outputs": outputs}
    return recording, source, results


def _inputs(
    parameters: Iterable[inspect.Parameter], groups: Mapping[str, Iterable[str]]
) -> dict[str, Layout]:
    inputs: dict[str, Layout] = {}
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise TraceError(f"a program cannot take {each}; for many tensors, use groups=")
        if each.kind is not each.KEYWORD_ONLY:
            inputs[each.name] = each.name
    for group, keys in groups.items():
        if group not in inputs:
            raise TraceError(f"groups names {group}, but the inputs are {', '.join(inputs)}")
        inputs[group] = {key: f"{group}.{key}" for key in keys}
    return inputs


def _output(recording: Recording, name: str, value: Any) -> str:
    source = source_of(recording, name, value)
    if source in recording.inputs or (isinstance(value, Traced) and str(source)[0] != "$"):
        return str(recording.unchanged(source))
    # Only a step can make a tensor of a number.
    return str(source_of(recording, name, TRACED_OPS.multiply(value, 1)))


def name_of(function: Callable[..., Any], source: Mapping[str, Any]) -> str:
    """With a digest, so that it replaces no other function's program and hides no op."""
    stem = re.sub(r"[^A-Za-z0-9_]", "", getattr(function, "__name__", "")) or "traced"
    return f"{stem[:100]}-{digest_of(source)[:12]}"
