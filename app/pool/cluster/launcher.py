"""The one way in which gradwire starts a Ray process: set up to contact only its own cluster."""

import importlib.util
import ipaddress
import os
import shutil
import site
import socket
import sys
from pathlib import Path
from typing import NoReturn

from app import machine
from app.errors import SetupError
from app.pool.process import ENTRY_POINT, ONE_THREAD

_NO_OUTSIDE_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray reports that reporting is off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Or Ray aims a socket at a public DNS server to learn its own address, even if it is told that.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# The operator's environment wins over these.
_DEFAULTS = {
    "RAY_AUTH_MODE": "token",
    # A node is given up after 5 checks that fail, a second apart.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "5",
}
# With less, as with Docker's usual 64 MB, a store in /tmp serves better.
_LEAST_SHARED_MEMORY = 1 << 29


def ray_environment() -> dict[str, str]:
    """For every process that imports Ray. Start it in the folder that `HOME` names."""
    if importlib.util.find_spec("ray") is None:
        raise SetupError("a cluster needs Ray: install gradwire-server with its extra, [ray]")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    environment = _DEFAULTS | dict(os.environ) | ONE_THREAD | _NO_OUTSIDE_CONTACT
    _find_token(environment)
    search_path = [str(ENTRY_POINT.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment |= {
        "HOME": str(_private_home(Path(cache, "gradwire", "ray-home").absolute())),
        # These two would follow HOME.
        "XDG_CACHE_HOME": cache,
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(search_path),
    }
    return environment


def _find_token(environment: dict[str, str]) -> None:
    given = environment.get("RAY_AUTH_TOKEN") or environment.get("RAY_AUTH_TOKEN_PATH")
    if given or environment["RAY_AUTH_MODE"] != "token":
        return
    usual = os.path.expanduser("~/.ray/auth_token")
    if not os.path.exists(usual):
        raise SetupError("set RAY_AUTH_TOKEN to the cluster's secret, the same on every node")
    environment["RAY_AUTH_TOKEN_PATH"] = usual


def _private_home(folder: Path) -> Path:
    """With no such file in its home, Ray probes the metadata addresses of three clouds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    except OSError as error:
        raise SetupError(f"Ray needs a folder: {error}; set XDG_CACHE_HOME") from None
    return folder


def own_address(host: str) -> str:
    """The address that `host` names, if a node can be reached there."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), 0, 0, socket.SOCK_DGRAM)[
            0
        ]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{host} is no address of this machine: {error}") from None
    ip = ipaddress.ip_address(address[0])
    # Debian gives the machine's own name a loopback address.
    if ip.is_unspecified or (ip.is_loopback and host.strip("[]") not in (str(ip), "localhost")):
        raise SetupError(f"other nodes could not reach this one at {ip}: give its network address")
    return str(ip)


def _address_towards(host: str, port: int) -> str:
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            host.strip("[]"), port, 0, socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{host} cannot be reached: {error}") from None


def _store_within_shared_memory() -> dict[str, str]:
    """Ray sizes its store by the machine's memory, and moves it to /tmp if /dev/shm is smaller."""
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    most = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(free * 9 // 10)}
    return most if free >= _LEAST_SHARED_MEMORY else {}


def _head(ip: str, port: str, cpus: str) -> list[str]:
    return [
        "ray.scripts.scripts", "start", "--block", "--head",
        f"--node-ip-address={ip}", f"--port={port}", f"--num-cpus={cpus}",
        "--include-dashboard=false", "--disable-usage-stats",
        # The search for TPUs asks a cloud's metadata address.
        '--resources={"TPU":0}',
        # Free ports, so that nodes can share a machine.
        "--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0",
    ]  # fmt: skip


def become_a_node(head: str, is_head: bool, ip: str | None, cpus: int | None) -> NoReturn:
    """`head` is HOST:PORT, and `ip` is where the other nodes reach this one."""
    host, _, port = head.rpartition(":")
    environment = _store_within_shared_memory() | ray_environment()
    ip = own_address(ip or host) if ip or is_head else _address_towards(host, int(port))
    cores = str(machine.cores() if cpus is None else cpus)
    arguments = _head(ip, port, cores) if is_head else ["app.pool.cluster.joining", head, ip, cores]
    os.chdir(environment["HOME"])
    os.execve(sys.executable, [sys.executable, "-m", *arguments], environment)
