"""The formatters and the handler that `logging` uses here: one line for each event, on stderr."""

import json
import logging
import os
import re
import select
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from queue import SimpleQueue
from typing import Any

FORMATS = ("auto", "json", "text")
# Has a record for each request, with its fields in `extra={"fields": ...}`.
REQUESTS = logging.getLogger("app.requests")

_FORMAT_VARIABLE = "GRADWIRE_LOG_FORMAT"
_STDERR = 2
_MOST_WAITING_LINES = 10_000
_LONGEST_TEXT = 1 << 14
_RETRY_SECONDS = 0.05
_FLUSH_SECONDS = 1

_KEY = re.compile(r"gw_[A-Za-z0-9_-]{43}")
_WORD = re.compile(r"[A-Za-z0-9_.:@/{}-]+")
_UNPRINTABLE = re.compile(r"[^ -~]")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class LogSettings:
    log_format: str = "auto"
    log_requests: str = "on"


@lru_cache(maxsize=1)
def _second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


class JsonFormatter(logging.Formatter):
    def __init__(self, in_worker: bool = False) -> None:
        super().__init__()
        self._in_worker = in_worker

    def format(self, record: logging.LogRecord) -> str:
        try:
            message = record.getMessage()
        except (TypeError, ValueError):
            message = f"{record.msg} {record.args}"
        fields = getattr(record, "fields", None) or {"logger": record.name}
        if self._in_worker:
            fields["worker"] = record.process
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)[-_LONGEST_TEXT:]
        second, millisecond = divmod(int(getattr(record, "ended", record.created) * 1000), 1000)
        moment = f"{_second(second)}.{millisecond:03}Z"
        return self._line(moment, record.levelname, message.strip()[:_LONGEST_TEXT], fields)

    def _line(self, moment: str, level: str, message: str, fields: Mapping[str, object]) -> str:
        return _encode({"time": moment, "level": level.lower(), "message": message, **fields})


class TextFormatter(JsonFormatter):
    """Only an event starts at the margin, and no character can move a terminal's cursor."""

    def _line(self, moment: str, level: str, message: str, fields: Mapping[str, object]) -> str:
        words = [moment, f"{level:7}", _printable(message)]
        for name, value in fields.items():
            if value not in (None, "") and name not in ("traceback", "logger"):
                text = str(value)
                words.append(f"{name}={text if _WORD.fullmatch(text) else _encode(text)}")
        traceback = str(fields["traceback"]).split("\n") if "traceback" in fields else []
        return "\n    | ".join([" ".join(words), *map(_printable, traceback)])


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: _encode(found[0])[1:-1], text)


class BackgroundHandler(logging.Handler):
    """A thread writes, so a reader that stalls costs lines and never holds up a call.

    A `QueueListener` would not do: at exit it waits without end for a stream that is stalled.
    """

    def __init__(self, fd: int, formatter: logging.Formatter, flushes: bool = False) -> None:
        """It `flushes` after each record in a worker, whose next step may be to exit at once."""
        super().__init__()
        self.setFormatter(formatter)
        self._fd, self._flushes = fd, flushes
        self._queue: SimpleQueue[str | threading.Event] = SimpleQueue()
        self._caught_up = threading.Event()
        self._caught_up.set()
        # Callers change the first, under the handler's lock, and the thread the others.
        self._overflowed = self._unwritten = self._told = 0
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def emit(self, record: logging.LogRecord) -> None:
        # Other events have room of their own, so that requests cannot crowd them out.
        room = _MOST_WAITING_LINES * (1 if record.name == REQUESTS.name else 1.1)
        if self._queue.qsize() >= room:
            self._overflowed += 1
        else:
            self._queue.put(self.format(record))
        if self._flushes:
            self.flush()

    def flush(self) -> None:
        """Waits a little for what was logged so far, unless the reader is behind already."""
        if self._caught_up.is_set():
            self._caught_up = threading.Event()
            self._queue.put(self._caught_up)
            self._caught_up.wait(_FLUSH_SECONDS)

    def _write_forever(self) -> None:
        block = ""
        while True:
            entry = self._queue.get()
            # A pipe takes this much in one piece, and the workers write to it too.
            if not isinstance(entry, str) or len(block) + len(entry) >= select.PIPE_BUF:
                self._unwritten += self._write(block)
                block = ""
            if isinstance(entry, str):
                block += entry + "\n"
            else:
                entry.set()
            if self._queue.empty():
                self._unwritten += self._write(block)
                block = ""
                self._tell_of_dropped_lines()

    def _tell_of_dropped_lines(self) -> None:
        if lines := self.dropped - self._told:
            warning = {"levelname": "WARNING", "msg": "log lines were dropped"}
            record = logging.makeLogRecord({**warning, "fields": {"lines": lines}})
            self._told += 0 if self._write(self.format(record) + "\n") else lines

    def _write(self, block: str) -> int:
        """Gives the number of lines that could not be written."""
        # A user may paste a key where a name belongs.
        data = _KEY.sub("[a key]", block).encode()
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:
                time.sleep(_RETRY_SECONDS)
            except OSError:
                return data.count(b"\n")
        return 0


def dropped_lines() -> int:
    handlers = logging.getLogger().handlers
    return sum(each.dropped for each in handlers if isinstance(each, BackgroundHandler))


def set_up_server(settings: LogSettings) -> None:
    # The workers inherit it.
    os.environ[_FORMAT_VARIABLE] = settings.log_format
    REQUESTS.disabled = settings.log_requests != "on"
    _set_up(logging.INFO, in_worker=False)


def set_up_worker() -> None:
    _set_up(logging.WARNING, in_worker=True)


def _set_up(level: int, in_worker: bool) -> None:
    chosen = os.environ.get(_FORMAT_VARIABLE, "auto")
    as_text = os.isatty(_STDERR) if chosen == "auto" else chosen == "text"
    formatter = (TextFormatter if as_text else JsonFormatter)(in_worker)
    handler = BackgroundHandler(_STDERR, formatter, flushes=in_worker)
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # No line shows these, and the logging HOWTO names them as what a record can be spared.
    logging._srcfile, logging.logThreads, logging.logMultiprocessing = None, False, False
    sys.excepthook = _log_uncaught
    threading.excepthook = sys.unraisablehook = _log_uncaught_aside


def _log_uncaught(*exc_info: Any) -> None:
    logging.getLogger(__name__).error("an exception was not caught", exc_info=exc_info)


def _log_uncaught_aside(event: Any) -> None:
    _log_uncaught(event.exc_type, event.exc_value, event.exc_traceback)
