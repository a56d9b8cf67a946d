"""The client."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike

from gradwire._admin import Admin
from gradwire._arrays import Array, as_array
from gradwire._calls import Callee, Params, Tensors, named_items, named_tensors, neither
from gradwire._errors import Busy, NotFound, TraceError
from gradwire._jobs import Job, JobStatus, status_from
from gradwire._leftovers import LEFTOVERS
from gradwire._op_methods import Ops
from gradwire._op_table import OPS
from gradwire._pages import Page
from gradwire._programs import Program
from gradwire._query import query_of
from gradwire._recording import ACTIVE
from gradwire._replay import replay
from gradwire._signature import Signature
from gradwire._spellings import respelled
from gradwire._tensors import Tensor, TensorInfo, list_tensors, tensor_path
from gradwire._traced import record
from gradwire._tracing import name_of, trace
from gradwire._transport import Request, Transport, read_json
from gradwire._whole import constants_stored, members_of, signature_of, with_own_constants
from gradwire._wire import encoded

Answer = TypeVar("Answer")


def _require_text(what: str, given: Any) -> None:
    if not isinstance(given, str):
        raise TypeError(
            f"the first argument is the {what}, a str, and not a {type(given).__name__}"
        )


# The `Any` is the handle that `keep` gives, or the traced value inside a traced function.
class Client(Ops[Array | Any]):
    """A connection to a gradwire server, which threads may share.

    `url`, `key` and `ca_file` default to GRADWIRE_URL (then localhost:8000), GRADWIRE_KEY and
    GRADWIRE_CA_FILE. A busy server is asked again for up to `retry_for` seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        retry_for: float = 60,
    ) -> None:
        self._transport = Transport(url, key, ca_file, retry_for)
        self.admin = Admin(self._transport)

    @property
    def url(self) -> str:
        return self._transport.url

    def call(
        self, name: str | Program, /, tensors: Tensors | Any = None, **params: Any
    ) -> dict[str, Any]:
        """Call an op or a program, and give all results by name.

        `grad_out` among the tensors asks for gradients, and `tangent_<input>` for tangents. Beside
        its own parameters, a call takes `outputs`, `keep` (result -> name), `ttl`, `device`,
        `timeout`, `dry_run` and `debug`.
        """
        given = {} if tensors is None else named_tensors(tensors, params)
        if ACTIVE.get() is not None:
            return record(name if isinstance(name, str) else name.name, given, params)
        return self._route(name, given, params, Callee.call)

    def jvp(
        self, name: str | Program, /, tensors: Tensors, tangents: Tensors, **params: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Forward mode: the results of `call`, and their tangents under the same names.

        `tangents` has a direction for some inputs. With `grad_out` among the tensors, the tangent
        of `grad_x` is a Hessian-vector product.
        """
        if ACTIVE.get() is not None:
            raise TraceError("forward mode is for the call of a whole program; here use ops.grad")
        if not tangents:
            raise TypeError("tangents needs a direction for at least one input")
        directions = {f"tangent_{key}": tangent for key, tangent in tangents.items()}
        if twice := directions.keys() & tensors.keys():
            raise TypeError(f"{min(twice)} is among the tensors already")
        if outputs := params.pop("outputs", None):
            listed = outputs.split(",") if isinstance(outputs, str) else outputs
            params["outputs"] = [*listed, *(f"tangent_{key}" for key in listed)]
        results = self.call(name, {**tensors, **directions}, **params)
        moving = [key for key in results if f"tangent_{key}" in results]
        found = {key: results.pop(f"tangent_{key}") for key in moving}
        return results, found

    def batch(
        self,
        name: str | Program,
        /,
        items: Iterable[Tensors],
        shared: Tensors | None = None,
        **params: Any,
    ) -> list[dict[str, Any]]:
        """Many calls in one request. Each item also gets the `shared` tensors, sent once."""
        listed = named_items(items, params)
        return self._route(name, shared or {}, params, lambda to, s, p: to.batch(listed, s, p))

    def submit(
        self,
        name: str | Program,
        /,
        tensors: Tensors | Iterable[Tensors],
        shared: Tensors | None = None,
        *,
        idempotency_key: str | None = None,
        **params: Any,
    ) -> Job:
        """Make a job of a call, or with a list of a batch. A repeated key gives the same job."""
        tensors = named_tensors(tensors, params)
        work = tensors if isinstance(tensors, Mapping) else named_items(tensors, params)
        job_id = self._route(
            name, shared or {}, params, lambda to, s, p: to.submit(work, s, p, idempotency_key)
        )
        return self.job(job_id)

    def job(self, id: str) -> Job:
        return Job(self._transport, id)

    def jobs(
        self, owner: str | None = None, *, limit: int | None = None, after: str | None = None
    ) -> Page[JobStatus]:
        """The oldest first. An admin may name another `owner`, or "*" for all."""
        listed = self._transport.json(
            "GET", "/v1/jobs", **query_of(owner=owner, limit=limit, after=after)
        )
        return Page(map(status_from, listed["jobs"]), listed.get("next"))

    def put(
        self, name: str, array: ArrayLike, *, share: bool = False, ttl: float | None = None
    ) -> Tensor:
        """Store a tensor durably, or with `ttl` until it has been unused for so many seconds."""
        _require_text("name", name)
        body, query = encoded({"x": as_array(name, array)}), query_of(share=share, ttl=ttl)
        self._transport.send(Request("PUT", tensor_path(name), query, body), read_json)
        return self.tensor(name)

    def put_all(
        self,
        arrays: Mapping[str, ArrayLike] | Any,
        prefix: str = "",
        *,
        share: bool = False,
        ttl: float | None = None,
    ) -> dict[str, Tensor]:
        """Store each as `prefix + key`, all or none. Gives the handles by key.

        A table gives its columns, and a sparse matrix `indices`, `values` and `shape`.
        """
        arrays = named_tensors(arrays, {})
        if not isinstance(arrays, Mapping):
            kind = type(arrays).__name__
            raise TypeError(f"put_all takes a dict or a table, not a {kind}; put stores one tensor")
        if arrays:
            body = encoded({str(key): as_array(key, array) for key, array in arrays.items()})
            query = query_of(prefix=prefix, share=share, ttl=ttl)
            self._transport.send(Request("POST", "/v1/tensors", query, body), read_json)
        return {key: self.tensor(f"{prefix}{key}") for key in arrays}

    def tensor(self, name: str) -> Tensor:
        """The handle of a name. One that another user shares is `owner/name`."""
        return Tensor(self._transport, name)

    def tensors(
        self,
        owner: str | None = None,
        *,
        prefix: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> Page[TensorInfo]:
        """Yours, or those of `owner` ("*" for all) that you may see, that begin with `prefix`."""
        found = list_tensors(self._transport, owner=owner, prefix=prefix, limit=limit, after=after)
        if not found and owner and owner[-1] in "._-" and self.tensors(prefix=owner):
            raise ValueError(
                f"{owner!r} was taken for an owner, who has nothing; "
                f"for your tensors that begin with it, use tensors(prefix={owner!r})"
            )
        return found

    def group(self, prefix: str) -> dict[str, Tensor]:
        """The handles of all names that begin with `prefix`, by the rest of the name.

        It raises `NotFound` if one of them is lost, since the rest would pass for the whole.
        """
        found = list_tensors(self._transport, prefix=prefix, complete=True)
        return self._by_key((each.name for each in found), prefix)

    def persist_group(
        self, prefix: str, to: str | None = None, *, share: bool | None = None
    ) -> dict[str, Tensor]:
        """Make a group durable, or with `to` make durable copies under that prefix. All or none."""
        _require_text("prefix", prefix)
        query = query_of(prefix=prefix, share=share, **{"as": to})
        stored = self._transport.json("POST", "/v1/tensors/persist", **query)["tensors"]
        return self._by_key((each["name"] for each in stored), prefix if to is None else to)

    def delete_group(self, prefix: str) -> None:
        """Remove all whose names begin with `prefix`, if there are any."""
        _require_text("prefix", prefix)
        request = Request("DELETE", "/v1/tensors", {"prefix": prefix}, repeatable=True)
        self._transport.send(request, read_json)

    def _by_key(self, names: Iterable[str], prefix: str) -> dict[str, Tensor]:
        start = len(prefix.rpartition("/")[2])
        return {name.rpartition("/")[2][start:]: self.tensor(name) for name in names}

    def trace(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        groups: Mapping[str, Iterable[str]] | None = None,
        share: bool = False,
    ) -> Program:
        """Run a function on stand-ins, and store what it does as a program.

        Its parameters are the inputs, and its keyword-only parameters the variables. `groups`
        names the parameters that are dicts of tensors, with the keys of each. With `share`, other
        users may call it as `owner/name`.

        It runs once, or twice if no step reads a variable that has a default.
        """
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, not a {type(name).__name__}; give groups by name")
        source, signature = trace(function, groups or {})
        signature = with_own_constants(signature)
        members, large = members_of(signature, self._transport)
        source |= members
        callee = Callee(self._transport, "programs", name or name_of(function, source))
        with ExitStack() as stack:
            # Only a name that is given can be that of a program with other constants.
            if large or name:
                stack.enter_context(
                    constants_stored(self._transport, callee.name, large, source["defaults"], share)
                )
            self._transport.json("PUT", callee.path, source, **query_of(share=share or None))
        return Program(callee, source, replace(signature, name=callee.name), function)

    def put_program(self, name: str, source: Mapping[str, Any], *, share: bool = False) -> Program:
        """Store a program that is given in the form of the server's JSON."""
        path = Callee(self._transport, "programs", name).path
        self._transport.json("PUT", path, source, **query_of(share=share or None))
        return self._program(name, source)

    def load(self, name: str) -> Program:
        """A stored program as it was traced: with its defaults, captured tensors and nests.

        One that another user shares is `owner/name`.
        """
        _require_text("name", name)
        callee = Callee(self._transport, "programs", name)
        source = self._transport.json("GET", callee.path)
        signature = signature_of(name, source, self._transport)
        return Program(callee, source, signature, partial(replay, source, signature))

    def program(self, name: str) -> Program:
        """A stored program as its JSON has it, with flat inputs and results."""
        path = Callee(self._transport, "programs", name).path
        return self._program(name, self._transport.json("GET", path))

    def programs(
        self, owner: str | None = None, *, limit: int | None = None, after: str | None = None
    ) -> Page[dict[str, Any]]:
        """The name, inputs, outputs and variables of yours, or of what `owner` shares."""
        listed = self._transport.json(
            "GET", "/v1/programs", **query_of(owner=owner, limit=limit, after=after)
        )
        return Page(listed["programs"], listed.get("next"))

    def ops(self) -> list[dict[str, Any]]:
        """The server's description of each op."""
        return list(self._transport.json("GET", "/v1/ops")["ops"])

    def limits(self) -> dict[str, Any]:
        """The server's limits, with your own under "user"."""
        return dict(self._transport.json("GET", "/v1/limits"))

    def ready(self) -> bool:
        """Whether the server can compute now: it is neither starting nor draining."""
        try:
            self._transport.send(Request("GET", "/readyz", repeatable=True), read_json, retry=False)
        except Busy:
            return False
        return True

    def close(self) -> None:
        """Free what is kept for backward passes, and close the connections. It stays usable."""
        LEFTOVERS.free_all(self._transport)
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gradwire.Client {self.url}>"

    def _apply(self, op: str, inputs: Mapping[str, Any], /, **params: Any) -> Any:
        inputs, params = respelled(op, inputs, params)
        if ACTIVE.get() is not None:
            return next(iter(record(op, inputs, params).values()))
        if isinstance(params.get("keep"), Mapping) or {"grad_out", "outputs"} & params.keys():
            raise TypeError(f"{op} gives one result; for others use client.call({op!r}, {{...}})")
        result = OPS[op].results[0]
        keep = {} if params.get("keep") is None else {result: params["keep"]}
        callee = Callee(self._transport, "ops", op)
        return callee.call(inputs, params | {"outputs": result, "keep": keep})[result]

    def _route(
        self,
        name: str | Program,
        tensors: Tensors,
        params: Params,
        send: Callable[[Callee, Tensors, Params], Answer],
    ) -> Answer:
        if ACTIVE.get() is not None:
            raise TraceError("a traced function cannot make a batch or a job")
        if isinstance(name, Program):
            callee = name._callee._replace(transport=self._transport)
            return send(callee, *name._signature.completed(tensors, params))
        program = Callee(self._transport, "programs", name)
        try:
            if name in OPS:
                # Seldom is there such a program, so ask before sending it the tensors.
                self._transport.json("GET", program.path)
            return send(program, tensors, params)
        except NotFound as missing:
            if missing.code != "program_not_found" or "/" in name:
                raise
        try:
            return send(Callee(self._transport, "ops", name), tensors, params)
        except NotFound as missing:
            raise neither(missing) from None

    def _program(self, name: str, source: Mapping[str, Any]) -> Program:
        callee = Callee(self._transport, "programs", name)
        return Program(callee, source, Signature.of_program(name, source))
