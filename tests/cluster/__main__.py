"""`make cluster`: two nodes on loopback, and a server on them, until Ctrl-C."""

import os
import signal
import subprocess
import sys

from tests.cluster.nodes import Cluster
from tests.support.server import COMMAND

signal.signal(signal.SIGTERM, signal.default_int_handler)
print("starting two Ray nodes on loopback", flush=True)
with Cluster(cpus=max((os.cpu_count() or 1) // 2, 1)) as cluster:
    command = [*COMMAND, "--ray", cluster.address, *sys.argv[1:]]
    server = subprocess.Popen(command, env=os.environ | cluster.env, start_new_session=True)
    for sign in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(sign, lambda *_: server.terminate())
    sys.exit(server.wait())
