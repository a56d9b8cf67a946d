import asyncio
import itertools
from types import SimpleNamespace

import pytest

from app.service import loop_share
from app.service.loop_share import LoopShare


@pytest.fixture
def work(monkeypatch):
    """Moves a clock that nothing else moves."""
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(loop_share, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def work(seconds):
        clock.now += seconds

    return work


def started(share, coroutine):
    async def run():
        return await share.run(coroutine)

    return asyncio.create_task(run())


def test_a_request_passes_another_users_many(work):
    order = []

    async def request(name, steps, seconds):
        for _ in range(steps):
            await asyncio.sleep(0)
            work(seconds)
        order.append(name)
        return name

    async def main():
        heavy, light = LoopShare(), LoopShare()
        flood = [started(heavy, request(number, 1, 0.004)) for number in range(100)]
        await started(light, request("small", 1, 0))
        assert await asyncio.gather(*flood) == list(range(100))

    asyncio.run(main())
    assert order.index("small") <= 3
    assert all(a < b for a, b in itertools.pairwise(n for n in order if n != "small"))


def test_errors_and_cancels_reach_a_request_that_waits_for_its_turn(work):
    async def hog():
        work(1)

    async def main():
        share, future = LoopShare(), asyncio.get_running_loop().create_future()
        failing = started(share, asyncio.wait_for(future, None))
        cancelled = started(share, asyncio.sleep(0))
        started(share, hog())
        await asyncio.sleep(0)
        future.set_exception(KeyError("its own"))
        await asyncio.sleep(0)
        assert not cancelled.done()
        cancelled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        with pytest.raises(KeyError, match="its own"):
            await failing

    asyncio.run(main())
