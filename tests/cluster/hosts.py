"""Machines made of namespaces, on a switch that leads nowhere else."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT

SWITCH = "switch"
_SPACES = ("--net", "--mount", "--uts", "--ipc", "--pid")
_BOOT = """
set -e
name=$1 folder=$2
shift 2
hostname "$name"
ip link set lo up
for file in hosts nsswitch.conf resolv.conf; do mount --bind "$folder/../$file" "/etc/$file"; done
for kept; do mkdir -p "$folder$kept" && mount --bind "$kept" "$folder$kept"; done
mount --rbind "$folder/tmp" /tmp
mount -t tmpfs -o size=1g tmpfs /dev/shm
echo up
# All the host's processes end with this shell, which ends with the tests.
cat
exit
"""


def _run(*command):
    subprocess.run(command, check=True)


class Host:
    """It shares only the code and the compiled kernels with the others."""

    def __init__(self, name, ip, folder):
        self.name, self.ip, self.tmp = name, ip, folder / name / "tmp"
        self.tmp.mkdir(parents=True)
        needed = {ROOT, Path(sys.prefix), Path(sys.base_prefix)}
        kept = sorted(path for path in needed if path.is_relative_to("/tmp"))
        boot = ("sh", "-c", _BOOT, "boot", name, folder / name, *kept)
        self._holder = subprocess.Popen(
            ["unshare", *_SPACES, "--fork", "--mount-proc", *boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(self._holder.pid).children()
        # A prefix that runs a command on this host.
        self.enter = ("nsenter", f"--target={self._init.pid}", *_SPACES, "env", "TMPDIR=/tmp")

    def connect(self):
        far_end = ("peer", "name", "eth0", "netns", str(self._init.pid))
        _run("ip", "link", "add", "name", f"to-{self.name}", "type", "veth", *far_end)
        _run("ip", "link", "set", f"to-{self.name}", "master", SWITCH, "up")
        self.add_address(self.ip)
        _run(*self.enter, "ip", "link", "set", "eth0", "up")

    def add_address(self, ip):
        _run(*self.enter, "ip", "address", "add", f"{ip}/24", "dev", "eth0")

    def set_link(self, state):
        """At the switch, so that packets vanish and nobody is told."""
        _run("ip", "link", "set", f"to-{self.name}", state)

    @property
    def attempts_to_leave(self):
        """Each IPv4 connection or packet to an address beyond the switch finds no route."""
        names, values = Path(f"/proc/{self._init.pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def switch_off(self):
        self._holder.communicate(timeout=60)


def _skip_unless_possible():
    if any(name != "lo" and state.isup for name, state in psutil.net_if_stats().items()):
        pytest.skip("hosts are made only where there is no network: use tests/cluster/offline")
    links = "ip link add type bridge && ip link add type veth && nsenter --version"
    trial = ["unshare", *_SPACES, "--fork", "--mount-proc", "sh", "-c", links]
    try:
        subprocess.run(trial, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"namespaces and their links cannot be made: {getattr(error, 'stderr', error)}")


@contextmanager
def network(folder, *names):
    """Hosts from 10.0.0.1 on, which this process reaches too."""
    _skip_unless_possible()
    ips = {name: f"10.0.0.{number}" for number, name in enumerate(names, 1)}
    known = {"localhost": "127.0.0.1"} | ips
    (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in known.items()))
    # The machine's own name server is beyond the switch.
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    with ExitStack() as stack:
        _run("ip", "link", "add", "name", SWITCH, "up", "type", "bridge")
        stack.callback(_run, "ip", "link", "delete", SWITCH)
        # Or it borrows a port's, and changes when that port goes.
        _run("ip", "link", "set", SWITCH, "address", "02:00:00:00:00:01")
        _run("ip", "address", "add", "10.0.0.254/24", "dev", SWITCH)
        hosts = []
        for name, ip in ips.items():
            hosts.append(Host(name, ip, folder))
            stack.callback(hosts[-1].switch_off)
            hosts[-1].connect()
        yield hosts
