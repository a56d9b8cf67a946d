from collections import Counter

from app.pool.fair_queue import FairQueue


def serve(queue, costs, turns):
    """One worker, and flows that never run dry. A task is (path, number). Gives each one's time."""
    spent = Counter()
    for _ in range(turns):
        path, number = task = queue.pop()
        queue.push((path, number + 2), path)
        queue.finish(task, costs[path])
        spent[path] += costs[path]
    return spent


def filled(paths, queue=None):
    queue = FairQueue() if queue is None else queue
    for path in paths:
        for number in range(2):
            queue.push((path, number), path)
    return queue


def test_time_is_shared_between_users_and_then_between_their_streams():
    costs = {("a", ""): 7, ("b", ""): 1, ("b", "job 1"): 3, ("b", "job 2"): 5}
    spent = serve(filled(costs), costs, 3000)
    share = {path: seconds / spent.total() for path, seconds in spent.items()}
    assert [round(share[path], 2) for path in costs] == [0.5, 0.17, 0.17, 0.17]


def test_a_newcomer_goes_next_but_has_saved_up_nothing():
    costs = {("a", ""): 1, ("b", ""): 1}
    queue = filled([("a", "")])
    serve(queue, costs, 100)
    running = queue.pop()
    queue.push((("a", ""), running[1] + 2), ("a", ""))
    filled([("b", "")], queue)
    queue.finish(running, 1)
    assert serve(queue, costs, 1) == {("b", ""): 1}
    assert serve(queue, costs, 20) == {("a", ""): 10, ("b", ""): 10}


def test_time_that_nobody_else_wanted_is_no_debt():
    queue = FairQueue()
    queue.push("long", ("b", ""))
    queue.finish(queue.pop(), 1000)
    filled([("a", "")], queue)
    running = queue.pop()
    queue.push("small", ("b", ""))
    queue.finish(running, 1)
    assert queue.pop() == "small"


def test_one_user_does_not_get_every_worker():
    queue = filled([("a", ""), ("b", "")])
    assert {queue.pop()[0], queue.pop()[0]} == {("a", ""), ("b", "")}


def test_a_user_who_may_not_start_is_passed_over():
    queue = filled([("a", ""), ("b", "")])
    assert [queue.pop({"b"})[0], queue.pop({"b"})[0], *queue.users] == [("b", ""), ("b", ""), "a"]


def test_a_paused_task_goes_after_the_newcomer_and_before_its_own_stream():
    queue = filled([("a", "")])
    long = queue.pop()
    queue.push("small", ("b", ""))
    queue.put_back(long, 1)
    assert [queue.pop(), queue.pop()] == ["small", long]


def test_a_removed_task_never_comes():
    queue = filled([("a", "")])
    queue.remove((("a", ""), 0))
    assert list(queue) == [queue.pop()] == [(("a", ""), 1)] and not queue
