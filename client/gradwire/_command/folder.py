"""`gradwire run` on many files: a job for each, a few ahead of the one that is awaited."""

import hashlib
import json
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from gradwire._calls import Callee, submit_job
from gradwire._command.files import MEDIA_TYPES, body_of, refuse_to_overwrite, save
from gradwire._command.journal import Journal, stamp
from gradwire._command.listings import one_line
from gradwire._command.naming import outputs_for
from gradwire._errors import AccessDenied, Busy, ConnectionFailed, Error, LimitExceeded, NotFound
from gradwire._jobs import Job, job_path
from gradwire._tensors import tensor_path
from gradwire._transport import Request

_JOBS_AHEAD = 8
# Every other file would meet these too.
_FATAL = (AccessDenied, Busy, ConnectionFailed)


class _Work(NamedTuple):
    file: Path
    output: Path
    # A digest of all that decides the result.
    key: str
    # Of the file, as it was digested.
    stamp: list[int] | None


class FolderRun:
    def __init__(self, callee: Callee, program: Any, query: dict[str, str], folder: Path) -> None:
        if refused := query.keys() & {"keep", "dry_run"}:
            raise ValueError(f"{min(refused)} is for one file, and not for a folder of results")
        self._callee, self._transport = callee, callee.transport
        self._query, self._folder = query, folder
        self._call = [callee.path, program, sorted(query.items()), self._resident_digests()]
        self._journal = Journal(folder)
        self._pending = deque[tuple[_Work, Job]]()
        self._tally = Counter[str]()

    def process(self, files: list[Path]) -> bool:
        """Whether every file succeeded."""
        self._check_parameters()
        outputs = outputs_for(files, self._folder, self._query.get("format"))
        refuse_to_overwrite(files, outputs.values())
        self._folder.mkdir(parents=True, exist_ok=True)
        with tqdm(total=len(files), unit="file", disable=None) as self._bar:
            for file, output in outputs.items():
                with self._failing_alone(file, output):
                    self._begin(file, output)
                self._finish_all_but(_JOBS_AHEAD - 1)
            self._finish_all_but(0)
        counts = (f"{self._tally[word]} {word}" for word in ("done", "up to date", "failed"))
        print(", ".join(counts), file=sys.stderr)
        return not self._tally["failed"]

    def _resident_digests(self) -> list[str]:
        """A resident input may have changed under its name."""

        def digest(response: HTTPResponse) -> str:
            return hashlib.file_digest(response, "sha256").hexdigest()

        names = [each.split(":")[-1].strip() for each in self._query.get("use", "").split(",")]
        requests = [Request("GET", tensor_path(name), repeatable=True) for name in names if name]
        return [self._transport.send(request, digest) for request in requests]

    def _check_parameters(self) -> None:
        """Once, and not for each file. The server reads them before it misses the tensors."""
        query = {name: value for name, value in self._query.items() if name != "use"}
        request = Request("POST", self._callee.path, query | {"dry_run": "true"}, repeatable=True)
        try:
            self._transport.send(request, HTTPResponse.read)
        except Error as error:
            # Which results there are depends on the tensors.
            if error.code != "missing_tensor" and error.field != "outputs":
                raise

    @contextmanager
    def _failing_alone(self, file: Path, output: Path) -> Iterator[None]:
        try:
            yield
        except _FATAL:
            raise
        except (Error, OSError, ValueError) as error:
            reason = one_line(error).removeprefix(f"{file}: ")
            if os.path.isfile(output):
                reason += f" ({output} is left as it was, and is not from this run)"
            self._bar.write(f"gradwire: {file}: {reason}", sys.stderr)
            self._count("failed")

    def _count(self, outcome: str) -> None:
        self._tally[outcome] += 1
        self._bar.update()

    def _begin(self, file: Path, output: Path) -> None:
        before = stamp(file)
        if file.exists() and not file.is_file():
            raise ValueError("it is not a plain file")
        with file.open("rb") as opened:
            content = hashlib.file_digest(opened, "sha256").hexdigest()
        # With the output's name, equal files get a job each, and can each delete theirs.
        parts = [self._call, content, str(output.relative_to(self._folder))]
        work = _Work(file, output, _digest(parts), before)
        if self._journal.key_of(output) == work.key:
            self._count("up to date")
            return
        if self._query.get("format") == "scipy":
            # A job's results cannot have this format, so it takes a plain call.
            self._save(work, self._request(work))
            self._count("done")
            return
        try:
            job = self._submit(work)
        except LimitExceeded as error:
            if error.status != 507 or not self._pending:
                raise
            # It is the jobs ahead that fill the quota.
            self._finish_all_but(0)
            job = self._submit(work)
        self._pending.append((work, job))

    def _request(self, work: _Work) -> Request:
        body = body_of(work.file)
        return Request("POST", self._callee.path, self._query, body, _accept(work), True)

    def _submit(self, work: _Work) -> Job:
        request = self._request(work)
        key = _digest([work.key, str(self._folder.resolve())])
        job = Job(self._transport, submit_job(self._transport, request, key))
        if job.status().state == "cancelled":
            # That of an earlier run.
            job.delete()
            job = Job(self._transport, submit_job(self._transport, request, key))
        if stamp(work.file) != work.stamp:
            job.delete()
            raise ValueError("it changed while it was being sent")
        return job

    def _finish_all_but(self, count: int) -> None:
        while len(self._pending) > count:
            work, job = self._pending.popleft()
            with self._failing_alone(work.file, work.output):
                self._finish(work, job)

    def _finish(self, work: _Work, job: Job) -> None:
        status = job.wait()
        if status.errors or status.finished < status.items:
            # So that the next run tries it afresh.
            job.delete()
            raise next(iter(status.errors.values()), Error("its job was cancelled", "cancelled"))
        query = {name: value for name, value in self._query.items() if name == "format"}
        request = Request("GET", f"{job_path(job.id)}/result", query, None, _accept(work), True)
        self._save(work, request)
        with suppress(NotFound):
            job.delete()
        self._count("done")

    def _save(self, work: _Work, request: Request) -> None:
        work.output.parent.mkdir(parents=True, exist_ok=True)
        self._transport.send(request, lambda response: save(response, work.output))
        self._journal.record(work.output, work.key)


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _accept(work: _Work) -> dict[str, str]:
    return {"Accept": MEDIA_TYPES[work.output.suffix]}
