"""Takes connections from the listening socket, but only while there are descriptors for them.

The event loop's own server takes all that come, and with no descriptor left it resets them. Here
they wait in the system's queue, until they can be served or given their 429.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sized
from contextlib import suppress

from app.settings import Limits

_PAUSE_SECONDS = 0.02


async def _next_connection(listener: socket.socket) -> socket.socket:
    """One that is there takes no turn of the event loop, or a burst would hold up those behind."""
    try:
        return listener.accept()[0]
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]


async def accept(
    listener: socket.socket,
    new_protocol: Callable[[], asyncio.Protocol],
    tls: ssl.SSLContext | None,
    connections: Sized,
    limits: Limits,
    make_room: Callable[[], None],
) -> None:
    """Until it is cancelled. `connections` are those that the protocols have open."""
    loop = asyncio.get_running_loop()
    patience = limits.stall_timeout if tls else None
    handshakes: set[asyncio.Task[None]] = set()
    # Those past the limit are open only while they are refused.
    most = limits.max_connections * 3 // 2 + 4

    async def take_up(peer: socket.socket) -> None:
        with suppress(OSError):
            await loop.connect_accepted_socket(
                new_protocol, peer, ssl=tls, ssl_handshake_timeout=patience
            )

    listener.setblocking(False)
    while True:
        while len(connections) + len(handshakes) >= most:
            await asyncio.sleep(_PAUSE_SECONDS)
        try:
            peer = await _next_connection(listener)
        except ConnectionError:
            continue
        except (OSError, MemoryError):
            make_room()
            await asyncio.sleep(_PAUSE_SECONDS)
        else:
            handshakes.add(handshake := asyncio.create_task(take_up(peer)))
            handshake.add_done_callback(handshakes.discard)
