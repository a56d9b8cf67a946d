"""Starts the server, one of its workers, its relay to a cluster, or a device's self-test.

Our package is named `app`, as many users' own are. So it is loaded from beside this file, and not
from wherever the working folder or PYTHONPATH would find one.
"""

import importlib.machinery
import importlib.util
import os
import platform
import signal
import sys


def check_system() -> None:
    """Before any other import, which would fail with a traceback. Older Pythons can run this."""
    system = platform.system()
    if sys.version_info < (3, 11):  # noqa: UP036
        advice = "name one as in: make serve PYTHON=python3.12"
        sys.exit(f"gradwire needs Python 3.11 or newer, not {platform.python_version()}; {advice}")
    if system not in ("Linux", "Darwin"):
        sys.exit(f"gradwire's server needs Linux, not {system}: use Docker or WSL 2")
    if (system, platform.machine()) != ("Linux", "x86_64"):
        found = f"{system} on {platform.machine()}"
        print(f"gradwire supports Linux on x86-64; {found} is untested", file=sys.stderr)


def _load_our_package() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec("app", [here])
    assert spec is not None and spec.loader is not None
    sys.modules["app"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["app"])


def main() -> None:
    if os.getpid() == 1:
        # The first process of a container ignores any signal that it has no handler for.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    _load_our_package()
    if sys.argv[1:2] == ["worker"]:
        from app.pool import worker

        worker.main(sys.argv[2:])
    elif sys.argv[1:2] == ["relay"]:
        from app.pool.cluster import relay

        relay.main(sys.argv[2:])
    elif sys.argv[1:2] == ["test-device"]:
        from app import selftest

        sys.exit(not selftest.report(sys.argv[2]))
    else:
        check_system()
        from app import cli

        cli.main()


if __name__ == "__main__":
    main()
