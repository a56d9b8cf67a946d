"""A node other than the head. Only the launcher runs this.

The setting that stops Ray's search for its own address also turns `ray start --address` off. So the
node is made as `ray.cluster_utils` makes its nodes.
"""

import signal
import sys
import time

from ray._private.node import Node
from ray._private.parameter import RayParams


def main(head: str, ip: str, cpus: str) -> None:
    parameters = RayParams(
        gcs_address=head,
        node_ip_address=ip,
        num_cpus=int(cpus),
        resources={"TPU": 0},
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
    try:
        node = Node(parameters, head=False, shutdown_at_exit=True, spawn_reaper=True)
    except Exception as error:
        sys.exit(f"gradwire-server: cannot join {head}: {error}")
    print("Ray runtime started.", flush=True)
    while not node.dead_processes():
        time.sleep(1)
    sys.exit("a process of this Ray node has ended")


if __name__ == "__main__":
    main(*sys.argv[1:])
