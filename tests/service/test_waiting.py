import asyncio
import threading

import numpy as np
import pytest

from app.errors import Code, Problem
from app.schemas.calls import Order, checked_plan
from app.schemas.programs import parse_program
from app.service.deadline import Deadline
from app.service.waiting import until_cancelled
from app.settings import Limits
from app.tensors import TensorSpec


def test_planning_stops_at_the_deadline():
    text = b"""{"inputs": ["x"], "outputs": {"late": "e"},
        "steps": [{"name": "e", "op": "exp", "inputs": {"x": "x"}}]}"""
    order, planned = Order.of(parse_program("p", text), {}, None), []
    specs, expired = {"x": TensorSpec.of(np.ones(3))}, threading.Event()

    def work(stop):
        assert expired.wait(30)
        planned.append(checked_plan(order, specs, Limits(), stop))

    async def call():
        with Deadline().within(0.01):
            asyncio.get_running_loop().call_later(0.02, expired.set)
            await until_cancelled(work, 1 << 30)

    with pytest.raises(Problem) as stopped:
        asyncio.run(call())
    assert stopped.value.code is Code.DEADLINE_EXCEEDED and planned == []
