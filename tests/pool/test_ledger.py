import numpy as np
import pytest

from app.errors import Code, Problem
from app.memory import Ledger, Memory

MIB = 1 << 20
BYTE = np.dtype(np.uint8)


def test_calls_that_run_together_share_a_limit_that_one_alone_may_pass():
    used = np.zeros(2, np.int64)
    first, second = (Memory(100 * MIB, Ledger(used, slot, 10 * MIB)) for slot in (0, 1))
    first.charge((20 * MIB,), BYTE)
    second.charge((1000,), BYTE)
    with pytest.raises(Problem) as refusal:
        second.charge((2 * MIB,), BYTE)
    assert refusal.value.code == Code.MEMORY_FULL
    # What was refused must not count against the call that is running.
    first.charge((MIB,), BYTE)
    used[0] = 0
    second.charge((2 * MIB,), BYTE)
