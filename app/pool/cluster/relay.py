"""The relay process: the server's one Ray driver, with a thread for each actor."""

import json
import logging
import os
import pickle
import socket
import threading
import time

import ray

from app import logs
from app.pool.cluster.ipc import HEARTBEAT_SECONDS, LONGEST_REQUEST, NodeInfo, Open
from app.pool.cluster.packing import Store
from app.pool.cluster.proxy import ActorProxy
from app.pool.ipc import Evict, framed
from app.settings import Limits

_log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    requests, heartbeats = (socket.socket(fileno=int(fd)) for fd in arguments[:2])
    limits, address = Limits(**json.loads(arguments[2])), arguments[3]
    logs.set_up_worker()
    threading.Thread(target=_serve, args=(requests, limits), daemon=True).start()
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        own_node = ray.get_runtime_context().get_node_id()
        while (nodes := _living_nodes()) and own_node in {node.id for node in nodes}:
            heartbeats.sendall(framed(nodes))
            time.sleep(HEARTBEAT_SECONDS)
        _log.error("the Ray node on the server's machine is gone")
    except Exception as error:
        _log.error("Ray failed: %s", error)
    # Ray's own shutdown would wait for the cluster.
    os._exit(1)


def _living_nodes() -> list[NodeInfo]:
    return [
        NodeInfo(
            node["NodeID"],
            node["NodeManagerAddress"],
            int(node["Resources"].get("CPU", 0)),
            int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _serve(requests: socket.socket, limits: Limits) -> None:
    """Ends the process once the server is gone."""
    store = Store()
    try:
        while True:
            data, fds, _, _ = socket.recv_fds(requests, LONGEST_REQUEST, 3)
            request: Open | Evict = pickle.loads(data)
            if isinstance(request, Evict):
                store.evict(request.residents)
            else:
                proxy = ActorProxy(request, fds, store, limits)
                threading.Thread(target=proxy.serve, daemon=True).start()
    except (EOFError, ConnectionError):
        os._exit(0)
    except Exception:
        _log.exception("the relay failed")
        os._exit(1)
