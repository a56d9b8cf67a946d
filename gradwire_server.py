"""Starts the server, one of its workers, or its relay to a cluster.

Our package is named `app`, as many users' own are. So it is loaded from beside this file, and not
from wherever the working folder or PYTHONPATH would find one.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _load_our_package() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec("app", [here])
    assert spec is not None and spec.loader is not None
    sys.modules["app"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["app"])


def main() -> None:
    _load_our_package()
    if sys.argv[1:2] == ["worker"]:
        from app.pool import worker

        worker.main(sys.argv[2:])
    elif sys.argv[1:2] == ["relay"]:
        from app.pool.cluster import relay

        relay.main(sys.argv[2:])
    else:
        from app import cli

        cli.main()


if __name__ == "__main__":
    main()
