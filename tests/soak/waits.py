"""Measures how long one user's small call waits while another user keeps the server busy.

python -m tests.soak.waits [--workers 1] [--seconds 5] [LOAD ...]
"""

import argparse
import http.client
import multiprocessing
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tests.soak.loads import LOADS
from tests.soak.tally import OTHER, Tally
from tests.support.server import COMMAND, Server, wait_for

PROMISED_SECONDS = 0.25
_FEW_FILES = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *COMMAND)
_PROBES = (
    ("POST", "/v1/ops/softmax", b'{"x": [1, 2]}'),
    # These two change the database.
    ("POST", "/v1/ops/softmax?keep=out:probe", b'{"x": [1, 2]}'),
    ("DELETE", "/v1/tensors/probe", None),
    ("GET", "/healthz", None),
    ("GET", "/readyz", None),
)
_BETWEEN_PROBES = 0.02


def _probe(port, key, pipe):
    """Runs in a process of its own, or it would wait for the load's clients as well."""

    def one_round():
        for method, path, body in _PROBES:
            started = time.perf_counter()
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
                connection.request(method, path, body, {"authorization": f"Bearer {key}"})
                (response := connection.getresponse()).read()
            yield time.perf_counter() - started, response.status, f"{method} {path}"
            time.sleep(_BETWEEN_PROBES)

    # The first calls may load kernels.
    list(one_round())
    pipe.send("ready")
    answers = []
    while not (answers and pipe.poll()):
        answers += one_round()
    pipe.send(answers)


@contextmanager
def _probing(user):
    """Gives a list, which at the end has the seconds, status and name of each small request."""
    (ours, theirs), answers = multiprocessing.Pipe(), []
    prober = multiprocessing.get_context("spawn").Process(
        target=_probe, args=(user.port, user.key, theirs), daemon=True
    )
    prober.start()
    theirs.close()
    ours.recv()
    try:
        yield answers
    finally:
        ours.send("over")
        answers += ours.recv()
        prober.join()


def _repeat(actions, seconds):
    """Each action runs at least once. Counts the statuses."""
    over = threading.Event()

    def repeat(action):
        statuses = [action().status_code]
        while not over.is_set():
            statuses.append(action().status_code)
        return statuses

    with ThreadPoolExecutor(len(actions)) as clients:
        running = [clients.submit(repeat, action) for action in actions]
        time.sleep(seconds)
        over.set()
        return Counter(status for each in running for status in each.result())


def _under_load(name, workers, seconds):
    """Each load has a new server, so that it meets nothing that another has left."""
    flags = ("--workers", workers, "--spare-workers", 1)
    with (
        tempfile.TemporaryDirectory(prefix="gradwire-waits-") as folder,
        Server(folder, *flags, command=_FEW_FILES, ready=False) as server,
    ):
        heavy, light = server.as_user("heavy"), server.as_user("light")
        wait_for(lambda: heavy.metric("workers_live") > workers, 300)
        with _probing(light) as answers:
            statuses = _repeat(LOADS[name].prepare(heavy), seconds)
        return answers, statuses, "Traceback" in server.log


def measure(names, workers, seconds, tally):
    """Gives a line for each load. A wrong status is a failure, but a long wait is only reported."""
    for name in names:
        answers, statuses, traceback = _under_load(name, workers, seconds)
        if refused := Counter(status for _, status, _ in answers if status >= 300):
            tally.fail(OTHER, f"under {name}, the other user got {dict(refused)}")
        if traceback or statuses.keys() - LOADS[name].statuses:
            tally.fail(OTHER, f"{name} got {dict(statuses)}; a traceback in the log: {traceback}")
        waits = sorted(seconds for seconds, _, _ in answers)
        yield (
            f"{name:16} longest wait {1e3 * waits[-1]:5.0f} ms, median "
            f"{1e3 * waits[len(waits) // 2]:4.0f} ms of {len(waits):4}; "
            f"the load made {statuses.total()} requests"
            + (f"  TOO LONG: {max(answers)[2]}" if waits[-1] > PROMISED_SECONDS else "")
        )


def known_load(name):
    if name not in LOADS:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(LOADS)}")
    return name


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.waits")
    parser.add_argument("loads", nargs="*", type=known_load, metavar="LOAD", help="by default all")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5, help="of each load, at least")
    options, tally = parser.parse_args(), Tally()
    for line in measure(options.loads or LOADS, options.workers, options.seconds, tally):
        print(line, flush=True)
    print(*tally.failures[OTHER], "passed" if tally.passed else "FAILED", sep="\n")
    return 0 if tally.passed else 1


if __name__ == "__main__":
    sys.exit(main())
