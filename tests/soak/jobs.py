"""One user's jobs."""

import time
from dataclasses import dataclass

from tests.soak.rig import PATIENCE
from tests.soak.tally import LOST, WRONG
from tests.soak.workloads import REPEATABLE, Work, agree, batch_of, floats, some_size
from tests.support.server import ASYNC, npz

_MOST_OPEN = 3
_NOT_FOUND = "job_not_found"


@dataclass
class Job:
    id: str
    # As a plain batch, with no resident input.
    work: Work
    headers: dict
    may_be_cancelled: bool = False

    @property
    def path(self):
        return f"/v1/jobs/{self.id}"


class Jobs:
    def __init__(self, user):
        self._user, self._wire, self._rng, self._tally = user, user.wire, user.rng, user.tally
        self._open = []

    def submit(self):
        rng = self._rng
        kind, count = rng.choice(REPEATABLE), rng.integers(2, 120)
        work = batch_of([kind(rng, some_size(rng, 1 << 13)) for _ in range(count)])
        self._submit(work, work.inputs)

    def submit_on_a_resident(self):
        """The job must go on with the value that the name has now."""
        if (value := self._user.residents.fetch("a")) is None:
            return
        steps = floats(self._rng, 6)
        work = batch_of([Work("multiply", {}, {"b": b}, {"out": value * b}) for b in steps])
        self._submit(work._replace(inputs=work.inputs | {"a": value}), work.inputs, use="a:a")

    def _submit(self, work, inputs, **query):
        headers = ASYNC | {"idempotency-key": self._rng.bytes(8).hex()}
        path, query = f"/v1/ops/{work.op}", work.params | query
        answer = self._wire.insist("POST", path, npz(**inputs), headers, ["tensor_lost"], **query)
        if answer.ok:
            self._open.append(Job(answer.json["id"], work, headers))
            if self._rng.random() < 0.1:
                self._open[-1].may_be_cancelled = True
                self._wire.ask("POST", f"{self._open[-1].path}/cancel")
        else:
            self._user.residents.model.saw_none("a", answer.code, self._user.rig.kills)
        if len(self._open) > _MOST_OPEN:
            self._collect(self._open.pop(0))

    def _wait_for(self, job):
        end = time.monotonic() + PATIENCE
        while (answer := self._wire.insist("GET", job.path, expect=[_NOT_FOUND], wait=5)).ok:
            if answer.json["state"] not in ("queued", "running"):
                return answer.json
            assert time.monotonic() < end, f"a job does not end: {answer.json}"
        return None

    def _collect(self, job):
        if (ended := self._wait_for(job)) is None:
            self._tally.fail(LOST, f"the job {job.id} is not found")
            return
        work, wire = job.work, self._wire
        call = ("POST", f"/v1/ops/{work.op}", npz(**work.inputs))
        if wire.insist(*call, job.headers, **work.params).json.get("id") != job.id:
            self._tally.fail(WRONG, f"the key of the job {job.id} gave another job")

        found = wire.insist("GET", f"{job.path}/result").tensors
        succeeded = {name.split("/")[0] for name in found}
        items = {name.split("/")[0] for name in work.expected}
        # An item is given up if two workers die on it.
        excused = {item for item, e in ended["errors"].items() if e["code"] == "worker_died"}
        cancelled = job.may_be_cancelled and ended["state"] == "cancelled"
        whole = ended["state"] == "done" and succeeded == items - excused
        if not (cancelled or whole) or len(succeeded) != ended["finished"] - len(excused):
            self._tally.fail(LOST, f"{len(succeeded)} items have results in {ended}")
        if not agree(
            found, {n: t for n, t in work.expected.items() if n.split("/")[0] in succeeded}
        ):
            self._tally.fail(WRONG, f"the job {job.id} ({work.op}) differs from NumPy")
        plain = wire.insist(*call, **work.params).tensors
        if any(tensor.tobytes() != plain[name].tobytes() for name, tensor in found.items()):
            self._tally.fail(WRONG, f"the job {job.id} ({work.op}) has other bits than a call")
        self._tally.count("answers checked", "job")
        wire.insist("DELETE", job.path, expect=[_NOT_FOUND])

    def check_and_clear(self):
        while self._open:
            self._collect(self._open.pop(0))
        for job in self._wire.insist("GET", "/v1/jobs").json["jobs"]:
            self._tally.fail(WRONG, f"a job that was deleted, or made twice, is listed: {job}")
