import asyncio

import pytest

from app.errors import Code, Problem
from app.service.deadline import Deadline


def run(story):
    asyncio.run(story(Deadline()))


async def forever():
    await asyncio.Event().wait()


def test_it_expires_with_the_limit_that_it_was_moved_to():
    async def story(deadline):
        with deadline.within(1000):
            deadline.move(0.01)
            await forever()

    with pytest.raises(Problem, match=r"deadline of 0\.01 s") as stopped:
        run(story)
    assert stopped.value.code == Code.DEADLINE_EXCEEDED


def test_an_interruption_raises_its_reason_and_the_next_stretch_starts_afresh():
    async def story(deadline):
        with pytest.raises(KeyError), deadline.within(None):
            assert deadline.interrupt(KeyError())
            await forever()
        assert not asyncio.current_task().cancelling()
        with pytest.raises(Problem), deadline.within(0):
            await forever()

    run(story)


def test_nothing_strikes_after_the_stretch():
    async def story(deadline):
        with deadline.within(0):
            pass
        with deadline.within(None):
            assert deadline.interrupt(KeyError())
        assert not deadline.interrupt(KeyError())
        await asyncio.sleep(0.01)
        assert not asyncio.current_task().cancelling()

    run(story)


def test_a_cancel_from_elsewhere_is_not_swallowed():
    async def story(deadline):
        with deadline.within(None):
            deadline.interrupt(KeyError())
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            await forever()

    with pytest.raises(asyncio.CancelledError):
        run(story)
