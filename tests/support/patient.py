"""Starts the server with its fixed one-second waits made longer than a busy machine's pauses."""

import sys
from pathlib import Path
from unittest.mock import patch

SECONDS = 5
WAITS = (
    # For a worker to give up a cancelled call, before it is killed.
    "app.pool.pool._GRACE_SECONDS",
    # For a client to send the rest of a request that was refused, before it is cut off.
    "app.api.middleware._DRAIN_PAUSE",
    "app.api.protocol._LINGER_SECONDS",
)

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    from app import cli

    for name in WAITS:
        patch(name, SECONDS).start()
    cli.main()
