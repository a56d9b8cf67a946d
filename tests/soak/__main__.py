import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.soak import disks, waits
from tests.soak.loads import LOADS
from tests.soak.rig import WORKERS
from tests.soak.run import Soak
from tests.soak.tally import Tally


def arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=180, help="of work, without the checks")
    parser.add_argument("--no-mount", action="store_true", help="fill no tmpfs: use RLIMIT_FSIZE")
    parser.add_argument(
        "--loads", nargs="*", type=waits.known_load, default=[*LOADS], help="to measure waits under"
    )
    # Set by the run itself, as it starts again in a mount namespace.
    parser.add_argument("--mount-in", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def soak(options, folder, disk):
    print(f"seed {options.seed}, {options.seconds:g} s; the full disk is {disk.name}", flush=True)
    tally = Tally()
    run = Soak(folder, disk, tally, options.seed)
    run.run(options.seconds)
    # Measured apart from the faults, as a killed server keeps everyone waiting.
    seconds = min(options.seconds / 30, 5)
    longest = [*waits.measure(options.loads, WORKERS, seconds, tally)]
    print(*tally.lines(), *run.notes, *longest, "passed" if tally.passed else "FAILED", sep="\n")
    return 0 if tally.passed else 1


def main():
    options = arguments()
    if options.mount_in:
        return soak(options, options.mount_in, disks.Tmpfs(options.mount_in / "state"))
    with tempfile.TemporaryDirectory(prefix="gradwire-soak-") as folder:
        Path(folder, "state").mkdir()
        if options.no_mount or not disks.can_mount(folder):
            return soak(options, Path(folder), disks.FileSizeLimit())
        command = [sys.executable, "-m", "tests.soak", *sys.argv[1:], "--mount-in", folder]
        return subprocess.run([*disks.IN_A_NAMESPACE, *command]).returncode


sys.exit(main())
