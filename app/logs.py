"""The log of the server and its workers: one line for each event, on stderr.

A thread of its own writes, so a reader that stalls costs lines and never holds up a call.
"""

import atexit
import json
import logging
import os
import re
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

FORMATS = ("auto", "json", "text")

_FORMAT_VARIABLE = "GRADWIRE_LOG_FORMAT"
_STDERR = 2
_MOST_WAITING_LINES = 10_000
_LONGEST_TEXT = 1 << 14
# Lines gather for this long, since waking the thread costs more than making a line.
_GATHER_SECONDS = 0.05
_FLUSH_SECONDS = 1

_KEY = re.compile(r"gw_[A-Za-z0-9_-]{43}")
_WORD = re.compile(r"[A-Za-z0-9_.:@/{}-]+")
_UNPRINTABLE = re.compile(r"[^ -~]")
_encode = json.JSONEncoder(separators=(",", ":")).encode

Fields = Mapping[str, object]


@dataclass(frozen=True)
class LogSettings:
    log_format: str = "auto"
    log_requests: str = "on"


@lru_cache(maxsize=1)
def _second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _spelled(moment: float) -> str:
    second, millisecond = divmod(int(moment * 1000), 1000)
    return f"{_second(second)}.{millisecond:03}Z"


def _as_json(level: str, message: str, fields: Fields, moment: float) -> str:
    return _encode({"time": _spelled(moment), "level": level, "message": message, **fields})


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: _encode(found[0])[1:-1], text)


def _as_text(level: str, message: str, fields: Fields, moment: float) -> str:
    """Only an event starts at the margin, and no character can move a terminal's cursor."""
    words = [_spelled(moment), f"{level.upper():7}", _printable(message)]
    for name, value in fields.items():
        if value not in (None, "") and name not in ("traceback", "logger"):
            text = str(value)
            words.append(f"{name}={text if _WORD.fullmatch(text) else _encode(text)}")
    traceback = str(fields["traceback"]).split("\n") if "traceback" in fields else []
    return "\n    | ".join([" ".join(words), *map(_printable, traceback)])


class Log:
    def __init__(self, fd: int, as_json: bool, requests: bool = True) -> None:
        self.wants_requests = requests
        self._fd = fd
        self._render = _as_json if as_json else _as_text
        self._waiting: deque[str | threading.Event] = deque()
        self._any_waiting, self._urgent = threading.Event(), threading.Event()
        self._counting = threading.Lock()
        self.dropped = self._dropped_and_told = 0
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def write(
        self, level: str, message: str, fields: Fields, urgent: bool = False, moment: float = 0
    ) -> None:
        """Never waits. Urgent lines have room of their own, so requests cannot crowd them out."""
        if len(self._waiting) >= _MOST_WAITING_LINES * (1.1 if urgent else 1):
            self._drop(1)
        else:
            self._queue(self._render(level, message, fields, moment or time.time()), urgent)

    def flush(self) -> None:
        """Waits a little for what was written so far, unless the reader is behind already."""
        if not any(isinstance(each, threading.Event) for each in self._waiting.copy()):
            self._queue(written := threading.Event(), urgent=True)
            written.wait(_FLUSH_SECONDS)

    def _queue(self, entry: str | threading.Event, urgent: bool) -> None:
        self._waiting.append(entry)
        if urgent:
            self._urgent.set()
        if not self._any_waiting.is_set():
            self._any_waiting.set()

    def _drop(self, lines: int) -> None:
        with self._counting:
            self.dropped += lines

    def _write_forever(self) -> None:
        while self._any_waiting.wait():
            self._urgent.wait(_GATHER_SECONDS)
            self._any_waiting.clear()
            self._urgent.clear()
            while self._waiting:
                if isinstance(self._waiting[0], threading.Event):
                    self._waiting[0].set()
                    self._waiting.popleft()
                elif not self._send(lines := self._take_lines()):
                    self._drop(len(lines))
            if (untold := self.dropped - self._dropped_and_told) and self._send(
                [self._render("warning", "log lines were dropped", {"lines": untold}, time.time())]
            ):
                self._dropped_and_told += untold

    def _take_lines(self) -> list[str]:
        """No more than a pipe takes in one piece, as the workers write to it too."""
        lines: list[str] = []
        room = select.PIPE_BUF
        while self._waiting and isinstance(line := self._waiting[0], str):
            room -= len(line) + 1
            if lines and room < 0:
                break
            lines.append(line)
            self._waiting.popleft()
        return lines

    def _send(self, lines: list[str]) -> bool:
        # A user may paste a key where a name belongs.
        data = (_KEY.sub("[a key]", "\n".join(lines)) + "\n").encode()
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:
                time.sleep(_GATHER_SECONDS)
            except OSError:
                return False
        return True


class _Handler(logging.Handler):
    def __init__(self, log: Log, in_worker: bool) -> None:
        super().__init__()
        self._log, self._in_worker = log, in_worker

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except (TypeError, ValueError):
            message = f"{record.msg} {record.args}"
        fields: dict[str, object] = {"logger": record.name}
        if self._in_worker:
            fields["worker"] = record.process
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
            fields["traceback"] = traceback[-_LONGEST_TEXT:]
        level = record.levelname.lower()
        self._log.write(level, message.strip()[:_LONGEST_TEXT], fields, urgent=True)
        if self._in_worker:
            # Its next step may be to exit at once.
            self._log.flush()


_log: Log | None = None


def write_request(level: str, fields: Fields, moment: float) -> None:
    """Goes round `logging`, which would double the cost."""
    if _log is not None and _log.wants_requests:
        _log.write(level, "request", fields, moment=moment)


def dropped_lines() -> int:
    return _log.dropped if _log else 0


def set_up_server(settings: LogSettings) -> None:
    # The workers inherit it.
    os.environ[_FORMAT_VARIABLE] = settings.log_format
    _set_up(logging.INFO, settings.log_requests == "on", in_worker=False)


def set_up_worker() -> None:
    _set_up(logging.WARNING, requests=False, in_worker=True)


def _set_up(level: int, requests: bool, in_worker: bool) -> None:
    global _log
    chosen = os.environ.get(_FORMAT_VARIABLE, "auto")
    _log = Log(_STDERR, not os.isatty(_STDERR) if chosen == "auto" else chosen == "json", requests)
    atexit.register(_log.flush)
    logging.basicConfig(level=level, handlers=[_Handler(_log, in_worker)], force=True)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = sys.unraisablehook = _log_uncaught_aside


def _log_uncaught(*exc_info: Any) -> None:
    logging.getLogger(__name__).error("an exception was not caught", exc_info=exc_info)


def _log_uncaught_aside(event: Any) -> None:
    _log_uncaught(event.exc_type, event.exc_value, event.exc_traceback)
