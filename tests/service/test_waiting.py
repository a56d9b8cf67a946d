import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.errors import Code, Problem
from app.service import waiting


def test_work_that_got_no_thread_is_refused_and_never_runs(monkeypatch):
    monkeypatch.setattr(waiting, "DISK_THREADS", ThreadPoolExecutor(1))
    done = []
    # No address space has room for such a stack.
    before = threading.stack_size(1 << 60)
    try:
        with pytest.raises(Problem, match="run out of threads") as refused:
            asyncio.run(waiting.on_disk(lambda: done.append("refused")))
    finally:
        threading.stack_size(before)
    assert refused.value.code is Code.MEMORY_FULL
    asyncio.run(waiting.on_disk(lambda: done.append("next")))
    assert done == ["next"]
