"""A private server for one script."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from gradwire._client import Client
from gradwire._errors import ConnectionFailed, ServerError

_COMMAND = "gradwire-server"
_POLL_SECONDS = 0.05


def local(**flags: Any) -> Client:
    """Start a server on a free port. The client stops it on `close()` or at exit.

    `flags` are those of `gradwire-server`, as in `local(workers=1)`. Unless they name a
    `state_dir`, all that is stored goes when the server stops.
    """
    beside = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    command = shutil.which(_COMMAND, path=beside)
    if command is None:
        detail = f"gradwire.local() needs the package {_COMMAND}, whose command is not installed"
        raise ServerError(detail, "not_installed")
    return _LocalClient(command, flags)


class _LocalClient(Client):
    def __init__(self, command: str, flags: dict[str, Any]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="gradwire-"))
        defaults = {"port": 0, "state_dir": folder / "state", "log_requests": False}
        if "state_dir" not in flags:
            # There is no point in saving kept tensors to a folder that is about to go.
            defaults["drain_timeout"] = 0
        arguments = [_flag(*each) for each in (defaults | flags).items() if each[1] is not None]
        with (folder / "log").open("w") as log:
            # In a session of its own, so that Ctrl-C in a notebook leaves it running.
            process = subprocess.Popen(
                [command, *arguments, "--stop-with-stdin=on"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # These are settings for the team's server.
                env={k: v for k, v in os.environ.items() if not k.startswith("GRADWIRE_")},
                start_new_session=True,
            )
        try:
            self._wait_until_ready(process, folder / "log", None if "state_dir" in flags else "")
        except BaseException:
            _stop(process, folder, os.getpid())
            raise
        # Handles and programs go on using the server after the client itself has been dropped.
        self._stop = weakref.finalize(self._transport, _stop, process, folder, os.getpid())

    def _wait_until_ready(
        self, process: "subprocess.Popen[bytes]", log: Path, key: str | None
    ) -> None:
        while process.poll() is None:
            if found := re.search(r"listening on (https?://\S+:\d+)", log.read_text()):
                super().__init__(found[1], key)
                try:
                    if self.ready():
                        return
                except ConnectionFailed:
                    process.wait(10)
            time.sleep(_POLL_SECONDS)
        last_line = log.read_text().strip().rpartition("\n")[2]
        raise ServerError(f"the server did not start: {last_line}", "not_started")

    def close(self) -> None:
        """Stop the server."""
        super().close()
        self._stop()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain client, which leaves the server running."""
        return object.__new__, (Client,), {k: v for k, v in vars(self).items() if k != "_stop"}


def _flag(name: str, value: Any) -> str:
    word = ("on" if value else "off") if isinstance(value, bool) else value
    return f"--{name.replace('_', '-')}={word}"


def _stop(process: "subprocess.Popen[bytes]", folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        process.terminate()
        process.communicate()
        shutil.rmtree(folder, ignore_errors=True)
