"""`make cluster`: two nodes on loopback, and a server on them, until Ctrl-C."""

import os
import signal
import subprocess
import sys

from tests.cluster.nodes import Cluster
from tests.support.server import COMMAND

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# The nodes are out of the terminal's reach, so every way out must pass their cleanup.
for sign in ENDINGS:
    signal.signal(sign, lambda number, _: sys.exit(128 + number))
print("starting two Ray nodes on loopback", flush=True)
with Cluster(cpus=max((os.cpu_count() or 1) // 2, 1)) as cluster:
    command = [*COMMAND, "--ray", cluster.address, *sys.argv[1:]]
    server = subprocess.Popen(command, env=os.environ | cluster.env, start_new_session=True)
    for sign in ENDINGS:
        signal.signal(sign, lambda *_: server.terminate())
    sys.exit(server.wait())
