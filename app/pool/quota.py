"""A counted limit, which may lie within a larger one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from app.errors import Problem


class Quota:
    def __init__(
        self,
        limit: int,
        refusal: Callable[["Quota", int], Problem],
        within: "Quota | None" = None,
    ) -> None:
        self.limit = limit
        self.used = 0
        self._refusal = refusal
        self._within = within

    def check(self, more: int) -> None:
        level = self if more > 0 else None
        while level is not None:
            if level.used + more > level.limit:
                raise level._refusal(level, more)
            level = level._within

    def check_replacing(self, more: int, freed: int) -> None:
        """Unlike `check`, this refuses even an even swap while the limit is passed."""
        if more and self.used + more - freed > self.limit:
            raise self._refusal(self, more - freed)

    @contextmanager
    def reserving(self, more: int, freed: int = 0) -> Iterator[None]:
        """While something is written, so that others who write meanwhile see it."""
        self.check_replacing(more, freed)
        self.count(more)
        try:
            yield
        finally:
            self.count(-more)

    def take(self, more: int) -> None:
        """A negative amount gives back."""
        self.check(more)
        self.count(more)

    def count(self, more: int) -> None:
        """For what is there already, whatever the limit."""
        level: Quota | None = self
        while level is not None:
            level.used += more
            level = level._within
