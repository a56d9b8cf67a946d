import asyncio
import threading

import numpy as np
import pytest

from app.calls.checks import checked_plan
from app.calls.options import CallOptions
from app.calls.programs import parse_program
from app.errors import Code, Problem
from app.service.deadline import Deadline
from app.service.threads import in_cancellable_thread
from app.settings import Limits
from app.tensors import TensorSpec


def test_planning_stops_at_the_deadline():
    text = b"""{"inputs": ["x"], "outputs": {"late": "e"},
        "steps": [{"name": "e", "op": "exp", "inputs": {"x": "x"}}]}"""
    options, planned = CallOptions.of(parse_program("p", text), {}, None), []
    specs, expired = {"x": TensorSpec.of(np.ones(3))}, threading.Event()

    def work(stop):
        assert expired.wait(30)
        planned.append(checked_plan(options, specs, Limits(), stop))

    async def call():
        with Deadline().within(0.01):
            asyncio.get_running_loop().call_later(0.02, expired.set)
            await in_cancellable_thread(work, 1 << 30)

    with pytest.raises(Problem) as stopped:
        asyncio.run(call())
    assert stopped.value.code is Code.DEADLINE_EXCEEDED and planned == []
