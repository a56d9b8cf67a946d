"""One task in a worker: unpack, check, and compute into the reply buffer."""

import numpy as np

from app.engine import execute
from app.formats import reply as replies
from app.formats import request
from app.kernels import Resources, open_backend
from app.memory import ALIGNMENT, Memory
from app.pool.messages import Results, Task
from app.pool.shared import SharedBuffer
from app.schemas.calls import check
from app.settings import Limits
from app.tensors import Array, TensorSpec


class ReplySpace:
    """Hands out consecutive parts of the reply buffer."""

    def __init__(self, buffer: SharedBuffer, memory: Memory) -> None:
        self._buffer = buffer
        self._memory = memory
        self.size = 0
        self.offsets: dict[str, int] = {}

    def _take(self, nbytes: int) -> tuple[int, memoryview]:
        start = self.size + -self.size % ALIGNMENT
        part = self._buffer.view(start + nbytes)[start:]
        self.size = start + nbytes
        return start, part

    def place(self, name: str, spec: TensorSpec) -> Array:
        self.offsets[name], part = self._take(self._memory.charge(spec.shape, spec.dtype, name))
        return np.ndarray(spec.shape, spec.dtype, part)

    def append(self, data: bytes) -> slice:
        start, part = self._take(len(data))
        part[:] = data
        return slice(start, self.size)


def perform(
    task: Task, body: memoryview, reply: ReplySpace, resources: Resources, limits: Limits
) -> Results:
    order, memory = task.order, resources.memory
    body_format, tensors = request.unpack(body, task.outline, order.selection, limits, memory)
    specs = {name: TensorSpec.of(array) for name, array in tensors.items()}
    plan, reply_format = check(order, body_format, specs, limits)
    if order.dry_run:
        return Results(reply_format, plan.results, {})

    resources.stop_if_cancelled()
    results = execute(plan, tensors, open_backend(order.device, resources), reply.place)
    text = None
    if replies.is_rendered(reply_format):
        text = reply.append(replies.render(reply_format, results, tensors, memory))
    specs = {name: TensorSpec.of(array) for name, array in results.items()}
    return Results(reply_format, specs, reply.offsets, text)
