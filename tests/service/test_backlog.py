import asyncio

from app.api.backlog import Backlog


def test_chores_wait_and_are_then_done_in_order_unasked():
    async def story():
        backlog, done = Backlog(), []
        for _ in range(2):
            finished = asyncio.Event()
            backlog.add(done.append, 1)
            backlog.add(done.append, 2)
            backlog.add(finished.set)
            assert done == []
            await asyncio.wait_for(finished.wait(), 120)
            assert done == [1, 2]
            done.clear()

    asyncio.run(story())


def test_a_busy_loop_does_not_let_chores_pile_up():
    async def story():
        backlog, done = Backlog(), []
        for number in range(1000):
            backlog.add(done.append, number)
        assert len(done) > 800
        backlog.flush()
        assert done == list(range(1000))

    asyncio.run(story())


def test_a_chore_that_fails_holds_up_no_other(caplog):
    async def story():
        backlog, done = Backlog(), []
        backlog.add(int, "no number")
        backlog.add(done.append, 1)
        backlog.flush()
        assert done == [1]

    asyncio.run(story())
    assert "no number" in caplog.text
