"""A call of an op or a program: plain, as a batch, or as a job."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gradwire._arrays import as_array, dtype_named
from gradwire._columns import columns_of, is_table
from gradwire._errors import NotFound
from gradwire._lists import with_dtypes
from gradwire._pickling import portable
from gradwire._profile import reported
from gradwire._query import query_of, with_paired_axes
from gradwire._sparse import coo, is_sparse
from gradwire._tensors import Tensor, name_for
from gradwire._transport import Request, Transport, read_json, segment
from gradwire._wire import encoded, fetch_tensors, outlined

Tensors = Mapping[str, Any]
Params = Mapping[str, Any]


class Spec(NamedTuple):
    """A result of a dry run. None in `shape` is a size that the data decides."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


class Callee(NamedTuple):
    transport: Transport
    kind: Literal["ops", "programs"]
    name: str
    # The digest of the steps that a program must still have.
    steps: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        name = portable(self.transport, self.name) if self.kind == "programs" else self.name
        return Callee, (self.transport, self.kind, name, self.steps)

    @property
    def path(self) -> str:
        return f"/v1/{self.kind}/{'/'.join(map(segment, self.name.split('/', 1)))}"

    def call(self, tensors: Tensors, params: Params) -> dict[str, Any]:
        results = self._answer(self._typed(tensors, params), params)
        return results if params.get("dry_run") else reported(results)

    def batch(
        self, items: Iterable[Tensors], shared: Tensors, params: Params
    ) -> list[dict[str, Any]]:
        items = list(items)
        if not items:
            return []
        results = by_item(self._answer(self._joined(items, shared, params), params))
        listed = [results[str(number)] for number in range(len(items))]
        return listed if params.get("dry_run") else [*map(reported, listed)]

    def submit(
        self, work: Tensors | Iterable[Tensors], shared: Tensors, params: Params, key: str | None
    ) -> str:
        """Gives the job's id."""
        if params.get("dry_run"):
            raise TypeError("a job cannot be a dry run; use call or batch")
        if isinstance(work, Mapping):
            tensors = self._typed({**shared, **work}, params)
        elif items := list(work):
            tensors = self._joined(items, shared, params)
        else:
            raise ValueError("a job needs at least one item")
        request = self._request(tensors, params, self._kept(params))
        # npz can hold any result. The format is chosen anew when they are fetched.
        request = replace(request, query={**request.query, "format": "npz"})
        return submit_job(self.transport, request, key or uuid.uuid4().hex)

    def _typed(self, tensors: Tensors, params: Params) -> Tensors:
        if not isinstance(tensors, Mapping):
            kind = type(tensors).__name__
            raise TypeError(f"the tensors must be a dict such as {{'x': x}}, not a {kind}")
        given = {name: value for name, value in tensors.items() if value is not None}
        return with_dtypes(self.name, given, params) if self.kind == "ops" else given

    def _joined(self, items: list[Tensors], shared: Tensors, params: Params) -> Tensors:
        joined: dict[str, Any] = {}
        for number, item in enumerate(items):
            if not (isinstance(item, Mapping) and item):
                raise TypeError(f"item {number} must be a dict of tensors such as {{'x': x}}")
            for name, value in self._typed({**shared, **item}, params).items():
                joined[f"{number}/{name}" if name in item else name] = value
        return joined

    def _answer(self, tensors: Tensors, params: Params) -> dict[str, Any]:
        request = self._request(tensors, params, keep := self._kept(params))
        if params.get("dry_run"):
            described = self.transport.send(request, read_json).items()
            return {n: Spec(dtype_named(d["dtype"]), tuple(d["shape"])) for n, d in described}
        kept = {result: Tensor(self.transport, name) for result, name in keep.items()}
        return {**fetch_tensors(self.transport, request), **kept}

    def _kept(self, params: Params) -> dict[str, str]:
        keep = params.get("keep") or {}
        named = keep if isinstance(keep, Mapping) else {"out": keep}
        return self._names(named)

    def _names(self, handles: Mapping[str, Tensor | str]) -> dict[str, str]:
        transport = self.transport
        # A model has many weights, which are spared a call each.
        names = {
            key: each.name
            if type(each) is Tensor and each._transport is transport
            else name_for(transport, each)
            for key, each in handles.items()
        }
        if "," in "".join(names.values()):
            # The server would take what follows for another entry of the list.
            name = next(name for name in names.values() if "," in name)
            raise ValueError(f"{name!r} cannot name a tensor: use 1 to 128 of A-Z a-z 0-9 _ . -")
        return names

    def _request(self, tensors: Tensors, params: Params, keep: Mapping[str, str]) -> Request:
        if "format" in params or "use" in params:
            raise TypeError(
                "the client sets format and use itself; give a resident as client.tensor(name)"
            )
        use = self._names({n: value for n, value in tensors.items() if isinstance(value, Tensor)})
        arrays = {name: as_array(name, value) for name, value in tensors.items() if name not in use}
        if self.kind == "ops":
            params = with_paired_axes(self.name, params)
        dry = params.get("dry_run")
        query = query_of(**{**params, "use": use or None, "keep": keep or None})
        body = None if not arrays else outlined(arrays) if dry else encoded(arrays)
        headers = {"Gradwire-Steps": self.steps} if self.steps else {}
        return Request("POST", self.path, query, body, headers, repeatable=bool(dry) or not keep)


def named_tensors(tensors: Any, params: dict[str, Any]) -> Any:
    """A table or a sparse matrix as a dict. For a table it takes `columns` out of `params`."""
    if is_sparse(tensors):
        return coo(tensors)
    if not is_table(tensors):
        return tensors
    picked = params.pop("columns", None)
    if isinstance(picked, str):
        pairs = (entry.strip().partition(":") for entry in picked.split(","))
        picked = {name: column or name for name, _, column in pairs}
    elif picked is not None and not isinstance(picked, Mapping):
        picked = {name: name for name in picked}
    return columns_of(tensors, picked)


def named_items(items: Iterable[Any], params: dict[str, Any]) -> list[Any]:
    listed = list(items)
    named = [named_tensors(item, dict(params)) for item in listed]
    if listed and all(map(is_table, listed)):
        params.pop("columns", None)
    return named


def look_up(transport: Transport, name: str) -> tuple[Callee, dict[str, Any]]:
    """With a program's source or an op's description. A program hides an op of its name."""
    program, op = Callee(transport, "programs", name), Callee(transport, "ops", name)
    try:
        return program, transport.json("GET", program.path)
    except NotFound:
        pass
    try:
        return op, transport.json("GET", op.path)
    except NotFound as missing:
        raise neither(missing) from None


def neither(missing: NotFound) -> NotFound:
    detail = missing.detail.replace("there is no op", "there is no program or op")
    return NotFound(detail, missing.code, missing.status, missing.field)


def submit_job(transport: Transport, request: Request, key: str) -> str:
    headers = {**request.headers, "Prefer": "respond-async", "Idempotency-Key": key}
    return str(transport.send(replace(request, headers=headers, repeatable=True), read_json)["id"])


def by_item(tensors: Tensors) -> dict[str, dict[str, Any]]:
    """The results of a plain call are the item ""."""
    items: dict[str, dict[str, Any]] = {}
    for whole, tensor in tensors.items():
        item, _, name = whole.rpartition("/")
        items.setdefault(item, {})[name] = tensor
    return items
