"""A model as a stored program, which anyone can call without PyTorch."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradwire import ops
from gradwire._client import Client
from gradwire._errors import TraceError
from gradwire._programs import Program
from gradwire._signature import Signature
from gradwire.torch._arguments import Nest, by_path, flatten, paths_in, unflatten
from gradwire.torch._remote import call_model, unwrapped
from gradwire.torch._state import bind_trained
from gradwire.torch._steps import INPUT, RESULT, SEED, Step, is_random, upstream
from gradwire.torch._translate import checked, server_name
from gradwire.torch._variants import Variants
from gradwire.torch._workspace import Workspace

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def export(
    client: Client,
    model: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    share: bool = False,
) -> Program:
    """Store what the model does in its present mode, for arguments like these of any size.

    The weights become the tensors `name.*`. With no `name`, all goes when the program is dropped.
    """
    if share and not name:
        raise ValueError("an export that is shared needs a name")
    model, kwargs = unwrapped(model), dict(kwargs or {})
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    translation, tensors, _ = bind_trained(Variants(model, call_model), args, kwargs)
    b, arguments = translation.builder, iter(translation.arguments)
    # For each input: the argument that it is or is a part of, and its path in that.
    places: dict[Step, tuple[str, str]] = {}
    integers = set()
    for argument, value in (
        dict(zip(_names(model, len(args)), args, strict=True)) | kwargs
    ).items():
        for path, kind in paths_in(flatten(value, [], sizes=True)):
            places[step := next(arguments).step] = argument, server_name(path)
            integers |= {step} if kind == "size" else set()

    # A stored program changes nothing, so the attributes that the model sets are left out.
    returned = translation.results.parts[0]
    ends = [each.step for each in translation.outputs[: len(list(paths_in(returned)))]]
    # A graph may have attributes that the model does not read.
    read = set(upstream(ends))
    given = {step: place for step, place in places.items() if step in read or not place[1]}
    for condition in translation.guards.as_steps(b, translation.arguments):
        if all(step in given for step in upstream([condition]) if step.op == INPUT):
            b.conditions[condition] = (
                "the sizes must be of the kind that the model was exported for"
            )
    outputs = [checked(b, each) for each in ends]
    weights = {step.name.removeprefix("model."): step for step in read if step not in places}
    weights = {key: step for key, step in sorted(weights.items()) if step.op == INPUT}

    workspace = None if name else Workspace(client)
    if workspace:
        workspace.claim(name := workspace.prefix + os.urandom(8).hex())
    prefix = workspace.prefix if workspace else f"{name}."

    def replay(*values: Any, seed: Any = None) -> Any:
        known: dict[Step, Any] = {step: client.tensor(prefix + k) for k, step in weights.items()}
        by_name, results = dict(zip(names, values, strict=True)), dict[Step, Any]()
        for step, (argument, path) in given.items():
            known[step] = by_name[argument][path] if path else by_name[argument]
        for step in upstream(outputs):
            if step.op == "size" and step.inputs["x"] in integers:
                known[step] = 0 if step.params["axis"] else known[step.inputs["x"]]
            elif step.op == RESULT:
                ((result, of),) = step.inputs.items()
                known[step] = results[of][result]
            elif step.op != INPUT:
                results[step] = _replayed(client, step, known, seed)
                known[step] = results[step]["out"]
        return unflatten(_as_plain(returned), (known[step] for step in outputs))

    names = list(dict.fromkeys(argument for argument, _ in given.values()))
    parameters = [inspect.Parameter(each, _POSITIONAL[1]) for each in names]
    parameters += [inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY)] * is_random(outputs)
    vars(replay)["__signature__"] = inspect.Signature(parameters)
    groups: dict[str, list[str]] = {}
    for argument, path in given.values():
        if path:
            groups.setdefault(argument, []).append(path)

    program = client.trace(replay, name, groups=groups, share=share)
    values = {key: tensors[step] for key, step in weights.items()}
    if workspace:
        workspace.put_all(values)
    else:
        client.put_all(values, prefix, share=share)
    program._signature = _TakingGraphs(**vars(program._signature))
    # The function that was traced goes with the program, and not with a pickle of it.
    vars(replay)["workspace"] = workspace
    return program


def _names(model: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    own = [each.name for each in parameters if each.kind in _POSITIONAL]
    return [own[place] if place < len(own) else f"argument_{place}" for place in range(count)]


def _replayed(client: Client, step: Step, known: Mapping[Step, Any], seed: Any) -> Any:
    def resolved(thing: Any) -> Any:
        if isinstance(thing, tuple):
            return [resolved(each) for each in thing]
        return known[thing] if isinstance(thing, Step) else seed if thing == SEED else thing

    inputs = {name: resolved(each) for name, each in step.inputs.items()}
    if step.op == "grad":
        return {"out": ops.grad(**inputs)}
    return client.call(step.op, inputs, **{n: resolved(x) for n, x in step.params.items()})


def _as_plain(results: Nest) -> Nest:
    """A program gives tensors, in tuples and dicts."""
    if results.kind in ("constant", "graph", "size"):
        raise TraceError("an exported model must return a tensor, or tuples and dicts of tensors")
    kind = results.kind if not results.parts else dict if results.context else tuple
    return Nest(kind, results.context, tuple(map(_as_plain, results.parts)))


class _TakingGraphs(Signature):
    """Where the program takes a dict, this also takes what the model did, such as a `Batch`."""

    def bound(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        def as_group(name: str | None, value: Any) -> Any:
            if not isinstance(keys := self.inputs.get(name or ""), dict):
                return value
            parts = {server_name(path): part for path, part in by_path(value).items()}
            return {key: parts[key] for key in keys if key in parts}

        names = iter(self.inputs)
        placed = [as_group(next(names, None), each) for each in args]
        return super().bound(placed, {name: as_group(name, x) for name, x in kwargs.items()})
