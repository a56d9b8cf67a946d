"""`gradwire run`: sorting its words, and the call for one file."""

import os
import re
import sys
from http.client import HTTPResponse
from pathlib import Path

from gradwire._calls import Callee, look_up
from gradwire._client import Client
from gradwire._command.files import MEDIA_TYPES, body_of, refuse_to_overwrite, save
from gradwire._transport import Request

_PARAMETER = re.compile(r"(?s)([A-Za-z0-9_.-]+)=(.*)")


def run(client: Client, name: str, words: list[str], out: str | None) -> bool:
    """Whether every file succeeded."""
    files, query = _files_and_query(words)
    if not files and "use" not in query:
        raise ValueError("name a file to send, or resident inputs with use=x:name")
    if len(files) == 1 and files[0].is_dir():
        raise ValueError(f"{files[0]} is a folder; name its files, as in {files[0] / '*.npz'}")
    if len(files) > 1 and out is None:
        raise ValueError("many files need a folder for their results: add -o OUT")
    callee, described = look_up(client._transport, name)
    if out is not None and files and (len(files) > 1 or out.endswith("/") or os.path.isdir(out)):
        # Imported late, with its progress bar, which one file has no need of.
        from gradwire._command.folder import FolderRun

        program = described if callee.kind == "programs" else None
        return FolderRun(callee, program, query, Path(out)).process(files)
    _run_one(callee, files, query, None if out is None else Path(out))
    return True


def _files_and_query(words: list[str]) -> tuple[list[Path], dict[str, str]]:
    files: dict[str, Path] = {}
    query: dict[str, str] = {}
    for word in words:
        parameter = _PARAMETER.fullmatch(word)
        # `day=1/part.parquet` may be a file.
        if parameter is None or os.path.isfile(word):
            files.setdefault(os.path.abspath(word), Path(word))
        elif query.setdefault(parameter[1], parameter[2]) != parameter[2]:
            raise ValueError(f"{parameter[1]} is given twice; a list is written with commas")
    return list(files.values()), query


def _run_one(callee: Callee, files: list[Path], query: dict[str, str], out: Path | None) -> None:
    if query.get("dry_run", "").lower() in ("1", "on", "t", "true", "y", "yes"):
        # Its reply is a description, which must not take the place of a result.
        out = None
    extension = ".json" if out is None else out.suffix.lower()
    if extension not in MEDIA_TYPES and "format" not in query:
        known = ", ".join(MEDIA_TYPES)
        raise ValueError(f"{out} must end in one of {known}, or in / for a folder; or give format=")
    if out is not None:
        refuse_to_overwrite(files, [out])
        out.parent.mkdir(parents=True, exist_ok=True)

    def receive(response: HTTPResponse) -> bytes:
        if out is None or response.status == 204:
            return response.read()
        save(response, out)
        return b""

    body = body_of(files[0]) if files else None
    headers = {"Accept": MEDIA_TYPES.get(extension, "*/*")}
    request = Request("POST", callee.path, query, body, headers, repeatable="keep" not in query)
    if printed := callee.transport.send(request, receive):
        is_text = query.get("format", "json") == "json"
        sys.stdout.buffer.write(printed.rstrip() + b"\n" if is_text else printed)
