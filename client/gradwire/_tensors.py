"""Handles of resident tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from gradwire._arrays import Array, dtype_named
from gradwire._errors import Error
from gradwire._pages import Page
from gradwire._pickling import portable
from gradwire._query import query_of
from gradwire._transport import Request, Transport, read_json, segment
from gradwire._wire import fetch_tensors


@dataclass(frozen=True)
class TensorInfo:
    """A resident tensor as it was when the server was asked."""

    name: str
    owner: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    durable: bool
    shared: bool
    device: str
    ttl: float | None


def list_tensors(transport: Transport, retry: bool = True, **params: Any) -> Page[TensorInfo]:
    def info(entry: Mapping[str, Any]) -> TensorInfo:
        known = {each.name: entry[each.name] for each in fields(TensorInfo)}
        known["shape"] = tuple(entry["shape"])
        return TensorInfo(**known)

    request = Request("GET", "/v1/tensors", query_of(**params), repeatable=True)
    listed = transport.send(request, read_json, retry)
    return Page(map(info, listed["tensors"]), listed.get("next"))


def tensor_path(name: str) -> str:
    return "/v1/tensors/" + "/".join(map(segment, name.split("/")))


class Tensor:
    """The name of a tensor on the server, good wherever an array is.

    It stands for whatever the name holds now, and dropping it deletes nothing.
    """

    def __init__(self, transport: Transport, name: str) -> None:
        self._transport, self.name = transport, name

    def numpy(self) -> Array:
        request = Request("GET", tensor_path(self.name), repeatable=True)
        (array,) = fetch_tensors(self._transport, request).values()
        return array

    def __getitem__(self, key: Any) -> Any:
        """Fetches only that part. Inside a traced function it is a step, as for any tensor."""
        # Imported late, since these know of handles.
        from gradwire._slices import part_of

        return part_of(self, key)

    # Or Python would iterate through `__getitem__`, with a request for each row.
    __iter__ = None

    def info(self) -> TensorInfo:
        return list_tensors(self._transport, name=self.name)[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(self.info().dtype)

    def persist(self, name: str | None = None, *, share: bool | None = None) -> "Tensor":
        """Make it durable, or with `name` make a durable copy: a checkpoint."""
        query = query_of(share=share, **{"as": name})
        stored = self._transport.json("POST", f"{tensor_path(self.name)}/persist", **query)
        return Tensor(self._transport, stored["name"])

    def delete(self) -> None:
        self._transport.json("DELETE", tensor_path(self.name))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """In a trace `array @ handle` is a step, or the program would keep today's value."""
        from gradwire._recording import ACTIVE
        from gradwire._traced import ufunc_step

        if ACTIVE.get() is not None:
            return ufunc_step(ufunc, method, inputs, options)
        changed = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(each, Tensor) for each in changed):
            return NotImplemented
        options = {name: _fetched(each) for name, each in options.items()}
        return getattr(ufunc, method)(*map(_fetched, inputs), **options)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            raise TypeError(f"{self.name} is a handle: compare its numpy(), or use the op equal")
        return NotImplemented

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._transport, portable(self._transport, self.name))

    def __repr__(self) -> str:
        try:
            (info,) = list_tensors(self._transport, retry=False, name=self.name)
        except Error as error:
            return f"<gradwire.Tensor {self.name}: {error.code}>"
        return f"<gradwire.Tensor {self.name}: {info.dtype} {info.shape}>"


def _fetched(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def name_for(transport: Transport, tensor: Tensor | str) -> str:
    """Its name in a request of this client's."""
    if isinstance(tensor, str):
        return tensor
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a result is kept under a name or a handle, not a {type(tensor).__name__}")
    own = tensor._transport
    if own is not transport and (own.url, own.key) != (transport.url, transport.key):
        # There the same name would be another tensor.
        raise ValueError(
            f"{tensor.name} is a handle of another server or user; "
            "name a shared tensor with client.tensor('owner/name')"
        )
    return tensor.name
