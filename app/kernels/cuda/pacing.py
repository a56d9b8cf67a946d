"""Cuts a long call into parts, between which it can be cancelled or let other calls run.

Launches return at once, and nothing can take them back. So the host must not get far ahead of the
GPU: after it has queued a part, it waits for the one before. A short call has one part and no wait.
"""

from typing import Any

from app.kernels.cuda.transfers import new_event
from app.kernels.interface import Resources, Signal
from app.tensors import DType

# Work is counted in the bytes of GPU memory that could be moved in the same time. A part takes
# about 15 ms at 300 GB/s, which is the rate of a small card.
PART_BYTES = 1 << 32
# The least that a launch counts for, since it takes the host some time too.
LAUNCH_BYTES = PART_BYTES // 256
# What a byte on the bus counts for.
BUS_FACTOR = 32


def product_work(multiplications: int, dtype: DType) -> int:
    """For each byte that it moves, a small card makes 8 in float32, or half of one in float64."""
    return multiplications // 8 if dtype.itemsize < 8 else multiplications * 2


class Pace:
    def __init__(self, resources: Resources, stream: Any) -> None:
        self._resources, self._stream = resources, stream
        self._queued = 0
        self._end_of_last_part: Any = None

    def before(self, work: int) -> None:
        """Other calls may run in here, so no graph is being captured and no transfer is open."""
        if self._queued and self._queued + work > PART_BYTES:
            earlier, self._end_of_last_part = self._end_of_last_part, new_event()
            self._end_of_last_part.record(self._stream)
            # Whoever comes during one long kernel must not wait for the next one too. And the next
            # call's time must not include ours, or it would count against that user's share.
            if self._queued > PART_BYTES or self._resources.signals[Signal.GIVE_WAY]:
                earlier = self._end_of_last_part
            if earlier is not None:
                earlier.synchronize()
            self._queued = 0
            self._resources.give_way()
        self._resources.stop_if_cancelled()
        self._queued += work
