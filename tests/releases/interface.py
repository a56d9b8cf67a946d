"""All that a program can name in gradwire, as lines. A later release may only add lines."""

import importlib
import inspect
import re
import subprocess


def of_routes(document):
    """From an OpenAPI document: parameters and their values, media types, and replies' fields."""

    def described(schema, place, within=()):
        if (reference := schema.get("$ref")) and reference not in within:
            named = document["components"]["schemas"][reference.rpartition("/")[2]]
            yield from described(named, place, (*within, reference))
        for name, field in schema.get("properties", {}).items():
            yield f"{place}.{name}"
            yield from described(field, f"{place}.{name}", within)
        for inner in (schema.get("items"), schema.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from described(inner, f"{place}[]", within)
        for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            yield from described(option, place, within)
        yield from (f"{place} may be {value!r}" for value in schema.get("enum", ()))
        if schema.get("default") is not None:
            yield f"{place} defaults to {schema['default']!r}"

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            # The name of a path's variable is not seen on the wire.
            yield (route := f"{method.upper()} {re.sub(r'{[^}]*}', '*', path)}")
            for parameter in operation.get("parameters", ()):
                if parameter["in"] != "path":
                    yield (place := f"{route} {parameter['in']} {parameter['name']}")
                    yield from described(parameter["schema"], place)
                    if not parameter.get("required"):
                        yield f"{place} is optional"
            bodies = {"takes": operation.get("requestBody", {})}
            bodies |= {f"gives {s}": r for s, r in operation["responses"].items() if s < "300"}
            for role, body in bodies.items():
                for media_type, content in body.get("content", {}).items():
                    yield (place := f"{route} {role} {media_type}")
                    yield from described(content.get("schema", {}), f"{place} body")


def of_ops(ops):
    """From `/v1/ops`: their other names, and their inputs' order and dtypes."""
    for op in ops:
        yield from (f"{op['name']} is also {alias}" for alias in op["aliases"])
        for place, each in enumerate(op["inputs"]):
            name = f"input {place} of {op['name']}, {each['name']},"
            yield from (f"{name} may be {dtype}" for dtype in each["dtypes"])
            if not each["required"]:
                yield f"{name} is optional"


def of_command(name, command, env=None):
    """From `--help`: the flags of the command and of each of its subcommands."""
    text = subprocess.check_output([*command, "--help"], env=env, text=True)
    yield name
    for line in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.M):
        yield from (f"{name} {flag}" for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line))
    for subcommand in re.findall(r"^    ([a-z]+)(?:  |$)", text, re.M):
        yield from of_command(f"{name} {subcommand}", [*command, subcommand], env)


def of_metrics(text):
    """A `_created` series appears only once its metric has counted something."""
    found = re.findall(r"^# TYPE (gradwire_\w+(?<!_created) \w+)", text, re.M)
    return (f"metric {each}" for each in found)


def of_client():
    """Of the package that `gradwire` names just now: classes, functions and their parameters."""
    package = importlib.import_module("gradwire")
    for name in package.__all__:
        yield from _of_object(f"gradwire.{name}", getattr(package, name))
    yield from _of_object("gradwire.Client.admin", type(package.Client(key="").admin))
    for bridge in ("torch", "jax"):
        yield from _of_object(f"gradwire.{bridge}.function", getattr(package, bridge).function)


def _of_object(name, thing):
    yield name
    if inspect.isroutine(thing):
        yield from _of_signature(name, thing)
    elif inspect.isclass(thing) or inspect.ismodule(thing):
        members = {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}
        if inspect.isclass(thing):
            members -= set(dir(Exception))
            bases = (base.__name__ for base in thing.__mro__[1:])
            yield from (f"{name} is a {base}" for base in bases if issubclass(thing, Exception))
            if thing.__name__ == "Client":
                yield from _of_signature(name, thing)
        for member in members:
            value = getattr(thing, member, None)
            is_operator = member.endswith("__") and inspect.isfunction(value)
            if is_operator:
                yield f"{name}.{member}"
            elif not member.startswith("_"):
                yield from _of_object(f"{name}.{member}", value)


def _of_signature(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {each.kind.description} arguments"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} in place {place}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by name"
        if each.default is not each.empty:
            yield f"{name} defaults to {each.name}={each.default!r}"
