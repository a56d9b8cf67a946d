"""Launches maps, each as a kernel generated for it."""

import math
from collections.abc import Sequence
from typing import Any

from app.kernels.cpu.team import Team, in_one_chunk, worth_streaming
from app.kernels.interface import Prepared
from app.kernels.llvm.access import CACHE_LINE
from app.kernels.llvm.code import LANES
from app.kernels.llvm.maps import CHUNK, source_of
from app.kernels.maps import Map
from app.memory import host_address
from app.tensors import Array, Shape, pieces


def evaluate(
    team: Team, kernel: Map, sizes: Shape, constants: Sequence[int],
    inputs: Sequence[Array], outputs: Sequence[Array],
) -> None:  # fmt: skip
    written = list(map(host_address, outputs))
    streaming = (
        worth_streaming(outputs[0])
        and (kernel.rank == 1 or sizes[-1] % LANES == 0)
        and not any(address % CACHE_LINE for address in written)
    )
    words = (streaming, *sizes, *constants, *map(host_address, inputs), *written)
    team.launch_generated(kernel, source_of, pieces(math.prod(sizes), CHUNK), words)


def prepare(
    kernel: Map, sizes: Sequence[Any], constants: Sequence[int], addresses: Sequence[Any]
) -> Prepared:
    return in_one_chunk(kernel, source_of, (0, *sizes, *constants, *addresses))
