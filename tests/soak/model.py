"""What a name may hold, given what was acknowledged and what was only asked for."""

from typing import Any, NamedTuple

import numpy as np

from tests.soak.tally import LOST, WRONG

MISSING = ("tensor_not_found", "tensor_lost")


class Held(NamedTuple):
    value: Any = None
    # Of a kept value: how many kills there had been when it was asked for. A later one may lose it.
    kept_at: int | None = None
    # What using it gives, if it has no value.
    code: str | None = None


ABSENT, GONE = (Held(code=code) for code in MISSING)


class Model:
    def __init__(self, tally, owner, absent=ABSENT):
        self._tally, self._owner, self._absent = tally, owner, absent
        self._possible = {}

    def __getitem__(self, name):
        return self._possible.get(name, [self._absent])

    def values(self, name):
        return [held.value for held in self[name] if held.code is None]

    def change(self, name, possible, answer):
        """A refusal changes nothing."""
        if answer.ok:
            self._possible[name] = possible
        elif answer.may_have_acted:
            self._possible[name] = self[name] + possible

    def saw(self, name, fits):
        """The name holds a value, for which `fits` is true."""
        left = [held for held in self[name] if held.code is None and fits(held.value)]
        self._narrow(name, left, WRONG, "a value that it cannot hold", self[name])

    def saw_value(self, name, value):
        self.saw(name, lambda held: held.dtype == value.dtype and np.array_equal(held, value))

    def saw_none(self, name, code, kills):
        def explains(held):
            may_be_gone = held.kept_at is not None and held.kept_at < kills
            return held.code == code or (code == GONE.code and may_be_gone)

        left = [Held(code=code)] if any(map(explains, self[name])) else []
        self._narrow(name, left, LOST if self.values(name) else WRONG, code, [Held(code=code)])

    def _narrow(self, name, left, kind, what, otherwise):
        if not left:
            known = [h.code or ("durable" if h.kept_at is None else "kept") for h in self[name]]
            self._tally.fail(kind, f"{self._owner}/{name} gave {what}, but is one of {known}")
        self._possible[name] = left or otherwise
