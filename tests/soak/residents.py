"""One user's work on resident tensors."""

import numpy as np

from tests.soak.model import ABSENT, MISSING, Held, Model
from tests.soak.tally import LOST, WRONG
from tests.soak.workloads import floats, some_size
from tests.support.server import npy, npz

NAMES = ("a", "b", "c", "d", "e")
_SHARED_SIZE = 50_000


class Residents:
    def __init__(self, user):
        self._user, self._wire, self._rng = user, user.wire, user.rng
        self.model = Model(user.tally, user.name)
        # The versions of the tensor that this user shares, whose every element is its version.
        self.acknowledged = self.attempted = 0

    def _name(self):
        return str(self._rng.choice(NAMES))

    def _value(self):
        return floats(self._rng, some_size(self._rng))

    def _note(self, name, answer):
        """What an answer tells of a name that the request read."""
        if answer.code in MISSING:
            self.model.saw_none(name, answer.code, self._user.rig.kills)
        elif answer.ok:
            self.model.saw(name, lambda _: True)

    def put(self):
        name, value = self._name(), self._value()
        answer = self._wire.ask("PUT", f"/v1/tensors/{name}", npy(value))
        self.model.change(name, [Held(value)], answer)

    def post(self):
        values = {str(name): self._value() for name in self._rng.choice(NAMES, 3, replace=False)}
        answer = self._wire.ask("POST", "/v1/tensors", npz(**values))
        for name, value in values.items():
            self.model.change(name, [Held(value)], answer)
        if not answer.ok:
            stored = {np.array_equal(self.fetch(name), value) for name, value in values.items()}
            if len(stored) > 1:
                self._user.tally.fail(WRONG, f"a POST of {self._user.name} was stored in part")

    def keep(self):
        source, target, step = self._name(), self._name(), floats(self._rng)
        query = {"use": f"a:{source}", "keep": f"out:{target}"}
        kills = self._user.rig.kills
        answer = self._wire.ask("POST", "/v1/ops/add", npz(b=step), expect=MISSING, **query)
        self._note(source, answer)
        kept = [Held(value + step, kills) for value in self.model.values(source)]
        self.model.change(target, kept, answer)

    def persist(self):
        source = self._name()
        target = source if self._rng.random() < 0.6 else self._name()
        query = {} if target == source else {"as": target}
        answer = self._wire.ask("POST", f"/v1/tensors/{source}/persist", expect=MISSING, **query)
        self._note(source, answer)
        self.model.change(target, list(map(Held, self.model.values(source))), answer)

    def delete(self):
        name = self._name()
        answer = self._wire.ask("DELETE", f"/v1/tensors/{name}", expect=[ABSENT.code])
        if answer.code == ABSENT.code:
            self._note(name, answer)
        self.model.change(name, [ABSENT], answer)

    def fetch(self, name=None):
        name = name or self._name()
        answer = self._wire.insist("GET", f"/v1/tensors/{name}", expect=MISSING)
        self._user.tally.count("answers checked", "resident tensor")
        if not answer.ok:
            return self._note(name, answer)
        self.model.saw_value(name, value := answer.tensors)
        return value

    def share(self):
        self.attempted += 1
        body = npy(np.full(_SHARED_SIZE, self.attempted))
        if self._wire.ask("PUT", "/v1/tensors/shared", body, share="true").ok:
            self.acknowledged = self.attempted

    def read_anothers(self):
        """While its owner replaces it."""
        owner = self._user.everyone[self._rng.integers(len(self._user.everyone))]
        path, oldest = f"/v1/tensors/{owner.name}/shared", owner.residents.acknowledged
        answer, tally = self._wire.ask("GET", path, expect=[ABSENT.code]), self._user.tally
        if answer.ok:
            tally.count("answers checked", "shared tensor")
            versions = np.unique(answer.tensors)
            if len(versions) != 1 or not oldest <= versions[0] <= owner.residents.attempted:
                tally.fail(WRONG, f"{path} holds {versions} after {oldest} was acknowledged")
        elif answer.code == ABSENT.code and oldest:
            tally.fail(LOST, f"{path} is not found")

    def check_and_clear(self):
        for name in NAMES:
            self.fetch(name)
        for name in (*NAMES, "shared"):
            self._wire.insist("DELETE", f"/v1/tensors/{name}", expect=[ABSENT.code])
        self.model, self.acknowledged = Model(self._user.tally, self._user.name), 0
