"""What the back ends that compute in host memory share."""

from contextlib import AbstractContextManager, nullcontext

from app.tensors import Array


class OnHost:
    """Nothing needs to move."""

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, host: Array) -> Array:
        return host

    def fetch(self, array: Array) -> Array:
        return array

    def counterpart(self, host: Array) -> Array:
        return host

    def download(self, array: Array, host: Array) -> None:
        assert array is host
