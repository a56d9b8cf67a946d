"""A call's options: all that its query asks for, checked against the op or the program."""

import pickle
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

from app import engine
from app.cache import WeighedCache
from app.calls.names import check_name
from app.calls.patterns import Kinds, expanded_names, expanded_pairs
from app.calls.programs import Program
from app.calls.query import parse_query
from app.engine import Call
from app.engine.program import program_of
from app.errors import Code, Problem, excerpt
from app.formats.common import Selection, listed
from app.formats.reply import Format, FormatPreference
from app.ops.record import Op, Params, gradient_of, tangent_of
from app.schemas.query import CallQuery, query_model

_MOST_CACHED = 256

Callee = Op | Program


@dataclass(frozen=True, eq=False)
class CallOptions:
    """All that a caller asked for, beside the tensors.

    An op's are made once for each query, so what follows from them is cached by their identity.
    A program's are a copy of a cached one, which lacks only the program and its arguments.
    """

    call: Call
    selection: Selection
    preference: FormatPreference
    device: str
    dry_run: bool
    timeout: float | None
    # Input -> resident tensor, and result -> the name to keep it under.
    use: Mapping[str, str]
    keep: Mapping[str, str]
    ttl: float | None
    # As `use`, for the residents that a program names as its defaults.
    default_use: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, callee: Callee, given: Mapping[str, str], accepted: Format | None) -> "CallOptions":
        """`given` is the query. Callers must not change the options."""
        if isinstance(callee, Op):
            return _op_options(callee, tuple(given.items()), accepted)
        pairs = tuple([pair for pair in given.items() if pair[0] not in callee.variables])
        if (template := _TEMPLATES.get(key := (callee.digest, pairs, accepted))) is None:
            template = _options(callee, pairs, accepted)
            size = len(template._pickled) + sum(len(value) for _, value in pairs)
            _TEMPLATES.put(key, template, size + _TEMPLATE_BYTES)
        call = callee.bound(given)
        return template._with(
            call=template.call._replace(target=call.target, arguments=call.arguments)
        )

    @property
    def is_of_an_op(self) -> bool:
        return isinstance(self.call.target, str)

    def on(self, device: str) -> "CallOptions":
        if device == self.device:
            return self
        return _replaced(self, device=device) if self.is_of_an_op else self._with(device=device)

    def without_program(self) -> "CallOptions":
        """For a worker: with the program's digest in place of the program."""
        program: Any = self.call.target
        return self._with(call=self.call._replace(target=program.digest))

    def completed(self, programs: WeighedCache[engine.Program]) -> "CallOptions | None":
        """With its program, which it adds to `programs` or else finds there, if it can."""
        if isinstance(target := self.call.target, engine.ProgramHeader):
            if not isinstance(target, engine.Program):
                target = program_of(target.digest, target.text)
            programs.put(target.digest, target, len(target.text))
            return self._with(call=self.call._replace(target=target))
        found = programs.get(target)
        return None if found is None else self._with(call=self.call._replace(target=found))

    def _with(self, **changes: Any) -> "CallOptions":
        """Unlike `replace`, it keeps what has been pickled."""
        options = object.__new__(CallOptions)
        options.__dict__.update(self.__dict__, **changes)
        return options

    @property
    def _fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self._fields)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_of_an_op:
            return _unpickled, (self._pickled,)
        return _filled_in, (self._pickled, self.call.target, self.call.arguments, self.device)


# The options of programs, less what each call fills in, by the length of their pickles.
_TEMPLATES: WeighedCache[CallOptions] = WeighedCache(1 << 23)
_TEMPLATE_BYTES = 1024

_replaced: Callable[..., CallOptions] = lru_cache(maxsize=_MOST_CACHED)(replace)


@lru_cache(maxsize=_MOST_CACHED)
def _unpickled(pickled: bytes) -> CallOptions:
    return CallOptions(*pickle.loads(pickled))


def _filled_in(pickled: bytes, target: Any, arguments: Params, device: str) -> CallOptions:
    if (template := _TEMPLATES.get(pickled)) is None:
        template = CallOptions(*pickle.loads(pickled))._with(_pickled=pickled)
        _TEMPLATES.put(pickled, template, len(pickled) + _TEMPLATE_BYTES)
    return template._with(
        call=template.call._replace(target=target, arguments=arguments), device=device
    )


def _options(
    callee: Callee, pairs: tuple[tuple[str, str], ...], accepted: Format | None
) -> CallOptions:
    given = dict(pairs)
    if isinstance(callee, Op):
        query = parse_query(query_model(callee.name), given, callee.name)
        call = Call(callee.name, {name: getattr(query, name) for name in callee.defaults})
    else:
        query = parse_query(CallQuery, given, callee.name, callee.variables)
        call = Call("", {})
    selection, (taken, made) = selection_of(callee), _kinds_of(callee)
    use = expanded_pairs("use", query.use or {}, taken)
    keep = expanded_pairs("keep", query.keep or {}, (made[0], taken[0], *made[1:]))
    outputs = query.outputs and expanded_names("outputs", query.outputs, made)
    _check_residents(use, keep, query.ttl, selection)
    positional = tuple(name for name in selection.positional if name not in use)
    debug = None if query.dry_run else query.debug
    defaults = callee.default_residents(use) if isinstance(callee, Program) else {}
    return CallOptions(
        call._replace(outputs=outputs, kept=tuple(keep), debug=debug),
        selection._replace(positional=positional, columns=query.columns),
        FormatPreference(query.format, accepted),
        query.device, query.dry_run, query.timeout, use, keep, query.ttl,
        tuple(sorted(defaults.items())),
    )  # fmt: skip


_op_options = lru_cache(maxsize=_MOST_CACHED)(_options)


def selection_of(callee: Callee) -> Selection:
    if isinstance(callee, Program):
        inputs = callee.names.inputs
        seeds = map(gradient_of, callee.names.outputs)
        known = (*inputs, *seeds)
        return Selection(inputs, (*known, *map(tangent_of, known)), callee.integral_inputs)
    integral = frozenset(name for name, each in callee.tensors.items() if each.is_integral)
    positional, numbered = tuple(each.name for each in callee.inputs), callee.numbered
    return Selection(
        positional, tuple(callee.tensors), integral, numbered=numbered.name if numbered else None
    )


def _kinds_of(callee: Callee) -> tuple[Kinds, Kinds]:
    """The names that a call may take, and those that it may give."""

    def kinds(values: Collection[str], others: Collection[str]) -> Kinds:
        gradients = [*map(gradient_of, others)]
        return values, gradients, [*map(tangent_of, values)], [*map(tangent_of, gradients)]

    if isinstance(callee, Op):
        inputs, outputs = [each.name for each in callee.inputs], list(callee.results)
    else:
        inputs, outputs = list(callee.names.inputs), list(callee.names.outputs)
    taken = inputs if isinstance(callee, Op) else callee.uncaptured_inputs
    return kinds(taken, outputs), kinds(outputs, inputs)


def _check_residents(
    use: Mapping[str, str], keep: Mapping[str, str], ttl: float | None, selection: Selection
) -> None:
    known = dict.fromkeys(selection.known or ())
    for name in use:
        if name not in known and not selection.takes(name):
            detail = f"use names {excerpt(name)}, but this call takes {listed(known)}"
            raise Problem(Code.UNKNOWN_TENSOR, detail, name[:80])
    names = [check_name(name, "a tensor", "keep") for name in keep.values()]
    if len(set(names)) < len(names):
        raise Problem(Code.INVALID_PARAMETER, "keep gives one name to two tensors", "keep")
    if ttl is not None and not names:
        raise Problem(Code.INVALID_PARAMETER, "ttl is for what keep makes; keep is missing", "ttl")
