"""A real Ray cluster on loopback, whose nodes can be killed."""

import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.cluster.work import SMALL
from tests.support.server import COMMAND, Server, clean_environment, wait_for


class Node:
    def __init__(self, log, flags, env, command=COMMAND):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [*command, "node", *map(str, flags)],
                stdout=file,
                stderr=file,
                env=clean_environment(**env),
                start_new_session=True,
            )

    def has_started(self):
        assert self.process.poll() is None, self._log.read_text()
        return "Ray runtime started" in self._log.read_text()

    @property
    def processes(self):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    @property
    def actors(self):
        found = []
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith("ray::Actor"):
                    found.append(process)
        return found

    def kill(self):
        """All at once and with no farewell, as when the machine loses power."""
        if self.process.returncode is not None:
            return
        # Twice, for those that were born meanwhile.
        for end in (psutil.Process.suspend, psutil.Process.suspend, psutil.Process.kill):
            for process in self.processes:
                with suppress(psutil.NoSuchProcess):
                    end(process)
        self.process.wait()


class Cluster:
    def __init__(self, nodes=2, cpus=1):
        # Short, since Ray's sockets lie in it.
        self._folder = Path(tempfile.mkdtemp(prefix="ray"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.env = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": str(self._folder)}
        self.nodes, self._cpus = [], cpus
        try:
            for _ in range(nodes):
                self.add_node()
        except BaseException:
            self.close()
            raise

    def add_node(self, **env):
        """The first is the head."""
        role = "--join" if self.nodes else "--head"
        log = self._folder / f"node-{secrets.token_hex(4)}.log"
        node = Node(log, (role, self.address, "--cpus", self._cpus), self.env | env)
        self.nodes.append(node)
        wait_for(node.has_started, 120)
        return node

    def kill_node(self, node):
        self.nodes.remove(node)
        node.kill()

    def kill(self):
        while self.nodes:
            self.nodes.pop().kill()

    def close(self):
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


@contextmanager
def serving(cluster, folder, *flags):
    """A server with one worker a node, once all are ready."""
    with Server(
        folder, "--ray", cluster.address, "--workers", 1, *flags, env=cluster.env
    ) as server:
        wait_for_workers(server, len(cluster.nodes))
        yield server


def wait_for_workers(server, count, device="cpu"):
    def settled():
        devices = {each["name"]: each for each in server.client.get("/v1/status").json()["devices"]}
        return device in devices and devices[device]["workers"] == devices[device]["live"] == count

    wait_for(settled, 300)


@contextmanager
def held(*nodes):
    actors = [actor for node in nodes for actor in node.actors]
    for actor in actors:
        actor.suspend()
    try:
        yield actors
    finally:
        for actor in actors:
            with suppress(psutil.NoSuchProcess):
                actor.resume()


@contextmanager
def only_on(node, cluster, server, clients):
    """Ties up the other node's worker, so that this one gets all calls."""
    (other,) = (each for each in cluster.nodes if each is not node)
    with held(other):
        with held(node):
            calls = [clients.submit(server.call, "softmax", SMALL) for _ in range(2)]
            wait_for(lambda: server.metric("workers_busy") == 2)
        wait_for(lambda: server.metric("workers_busy") == 1)
        yield
    assert [call.result().status_code for call in calls] == [200, 200]
