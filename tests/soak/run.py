"""A run's three stretches: with the server killed, warming up, and watched for leaks."""

import random
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from tests.soak.footprint import Footprint, leftovers
from tests.soak.rig import Rig
from tests.soak.tally import OTHER
from tests.soak.user import User
from tests.support.server import wait_for

USERS = 4
_CRASHING, _WARMING, _WATCHED = 0.5, 0.1, 0.4
_SETTLING_SECONDS = 60


class Soak:
    def __init__(self, folder, disk, tally, seed):
        self._tally, self._rng = tally, random.Random(seed)
        self._rig = Rig(folder, disk, tally, self._rng)
        self._users = []
        for number in range(USERS):
            rng = np.random.default_rng([seed, number])
            self._users.append(User(f"user{number}", self._rig, tally, rng, self._users))
        self.notes = []

    def run(self, seconds):
        rig = self._rig
        mild = [rig.kill_a_worker, rig.fill_the_disk]
        try:
            rig.wait_for_all_workers()
            rare = [*mild, rig.kill_the_server_on_a_full_disk]
            self._stretch(_CRASHING * seconds, [rig.kill_the_server], rare)
            rig.spared = rig.process.children()[0]
            self._stretch(_WARMING * seconds, [])
            self._watch_for_leaks(lambda: self._stretch(_WATCHED * seconds, mild))
        except Exception:
            self._tally.fail(OTHER, traceback.format_exc())
        finally:
            rig.stop()

    def _stretch(self, seconds, certain, others=()):
        over = threading.Event()
        with ThreadPoolExecutor(USERS) as threads:
            working = [threads.submit(user.work_until, over) for user in self._users]
            try:
                self._inject(seconds, certain, others)
            finally:
                over.set()
            for each in working:
                each.result()
            list(threads.map(User.check_and_clear, self._users))
        self._rig.wait_for_all_workers()
        if left := _once_settled(lambda: leftovers(self._rig)):
            self._tally.fail(OTHER, f"all was deleted, but the server holds {left}")

    def _inject(self, seconds, certain, others):
        """The `certain` faults come first, however slow the machine is."""
        end, due, faults = time.monotonic() + seconds, list(certain), [*certain, *others]
        while due or time.monotonic() < end:
            time.sleep(self._rng.uniform(0.5, min(3, 0.5 + seconds / 10)))
            if due:
                due.pop(0)()
            elif faults and time.monotonic() < end:
                self._rng.choice(faults)()

    def _watch_for_leaks(self, work):
        processes = {"server": self._rig.process, "worker": self._rig.spared}
        before = {name: Footprint.of(process) for name, process in processes.items()}
        requests = self._tally.counts["requests"].total()
        work()
        requests = self._tally.counts["requests"].total() - requests
        if not processes["worker"].is_running():
            # On a slow machine, the server kills a worker that is late to give up a dropped call.
            self.notes.append("the server replaced the spared worker, so that is not compared")
            del processes["worker"]

        def grown():
            return [n for n, p in processes.items() if Footprint.of(p).has_outgrown(before[n])]

        for name in _once_settled(grown):
            self._tally.fail(OTHER, f"the {name} has grown")
        self.notes.append(f"before and after the last {requests} requests, with no restart:")
        for name, process in processes.items():
            self.notes.append(f"  {name}: {before[name]} -> {Footprint.of(process)}")


def _once_settled(find_faults):
    """Some things are let go a moment after the reply."""
    with suppress(AssertionError):
        wait_for(lambda: not find_faults(), _SETTLING_SECONDS)
    return find_faults()
