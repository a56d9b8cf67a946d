"""A user, who does one thing at a time."""

import json
from functools import partial

import numpy as np

from tests.soak import workloads
from tests.soak.jobs import Jobs
from tests.soak.model import Held, Model
from tests.soak.residents import Residents
from tests.soak.tally import WRONG
from tests.soak.wire import Wire
from tests.soak.workloads import KINDS, agree, some_size
from tests.support.server import npz

_PROGRAM = "/v1/programs/pool"
_NO_PROGRAM = Held(code="program_not_found")


class User:
    def __init__(self, name, rig, tally, rng, everyone):
        self.name, self.rig, self.tally, self.rng, self.everyone = name, rig, tally, rng, everyone
        self.wire = Wire(rig, rig.make_key(name), tally)
        self.residents, self._jobs = Residents(self), Jobs(self)
        # Of the scale in this user's program.
        self._programs = Model(tally, name, _NO_PROGRAM)

    def work_until(self, over):
        """Does everything at least once, however slow the machine is."""
        residents, jobs = self.residents, self._jobs
        deck = [
            *(partial(self._call, kind) for kind in KINDS * 2),
            *[self._call_a_batch, self._call_the_program, jobs.submit] * 2,
            *[residents.put, residents.keep, residents.keep, residents.fetch] * 2,
            *[residents.post, residents.persist, residents.delete],
            *[residents.share, residents.read_anothers, jobs.submit_on_a_resident],
            *[self._put_the_program, self._call_wrongly],
        ]
        finished_a_deck = False
        while True:
            for place in self.rng.permutation(len(deck)):
                if finished_a_deck and over.is_set():
                    return
                deck[place]()
            finished_a_deck = True

    def _check(self, what, work):
        save = np.savez_compressed if self.rng.random() < 0.05 else np.savez
        answer = self.wire.ask(
            "POST", f"/v1/ops/{work.op}", npz(save, **work.inputs), **work.params
        )
        if answer.ok:
            self.tally.count("answers checked", what)
            if not agree(answer.tensors, work.expected):
                self.tally.fail(WRONG, f"a {what} of {work.op} by {self.name} differs from NumPy")

    def _call(self, kind):
        self._check("call", kind(self.rng, some_size(self.rng)))

    def _call_a_batch(self):
        kind, count = self.rng.choice(KINDS), self.rng.integers(2, 40)
        works = [kind(self.rng, some_size(self.rng, 1 << 14)) for _ in range(count)]
        self._check("batch", workloads.batch_of(works))

    def _call_wrongly(self):
        work = workloads.take(self.rng, some_size(self.rng))
        work.inputs["index"][-1] = len(work.inputs["x"])
        body = npz(**work.inputs)
        if self.wire.ask("POST", "/v1/ops/take", body, expect=["index_out_of_range"]).ok:
            self.tally.fail(WRONG, "an index that is out of range was taken")

    def _put_the_program(self):
        scale = int(self.rng.integers(1, 100))
        answer = self.wire.ask("PUT", _PROGRAM, json.dumps(workloads.program(scale)).encode())
        self._programs.change("pool", [Held(scale)], answer)

    def _call_the_program(self):
        work = workloads.program_call(self.rng, some_size(self.rng, 1 << 17))
        body = npz(**work.inputs)
        answer = self.wire.insist("POST", _PROGRAM, body, expect=[_NO_PROGRAM.code], **work.params)
        self.tally.count("answers checked", "program")
        if answer.ok:
            found, unscaled = answer.tensors, work.expected.items()
            self._programs.saw("pool", lambda by: agree(found, {n: by * t for n, t in unscaled}))
        else:
            self._programs.saw_none("pool", answer.code, self.rig.kills)

    def check_and_clear(self):
        """Checks all that this user has stored, and deletes it."""
        self._jobs.check_and_clear()
        self.residents.check_and_clear()
        self._call_the_program()
        self.wire.insist("DELETE", _PROGRAM, expect=[_NO_PROGRAM.code])
        self._programs = Model(self.tally, self.name, _NO_PROGRAM)
        self.wire.close()
