"""What the wire is measured against, each in a process of its own. It prints its port."""

import asyncio
import os
import socket
import sys

import uvicorn
from fastapi import FastAPI, Request, Response


def echo(listener: socket.socket) -> None:
    """Takes a length and that many bytes into a reused buffer, and then sends them back."""
    connection, _ = listener.accept()
    buffer = memoryview(b"")
    while size := int.from_bytes(connection.recv(8, socket.MSG_WAITALL)):
        if len(buffer) < size:
            buffer = memoryview(bytearray(size))
        connection.recv_into(buffer[:size], size, socket.MSG_WAITALL)
        connection.sendall(buffer[:size])


def _serve(api: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(api, loop="uvloop", http="httptools", log_level="error")
    uvicorn.Server(config).run([listener])


def empty_route(listener: socket.socket) -> None:
    api = FastAPI()

    @api.post("/")
    async def nothing() -> Response:
        return Response()

    _serve(api, listener)


def relaying_route(listener: socket.socket) -> None:
    """The least that a route with a worker can do: wake it, and send the body back."""
    api, (ours, theirs), streams = FastAPI(), socket.socketpair(), []
    if not os.fork():
        ours.close()
        while theirs.recv(1):
            theirs.send(b"+")
        os._exit(0)

    @api.post("/")
    async def relay(request: Request) -> Response:
        if not streams:
            streams.extend(await asyncio.open_unix_connection(sock=ours))
        (reader, writer), body = streams, await request.body()
        writer.write(b"+")
        await reader.readexactly(1)
        return Response(body)

    _serve(api, listener)


if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 0))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(server.getsockname()[1], flush=True)
    {peer.__name__: peer for peer in (echo, empty_route, relaying_route)}[sys.argv[1]](server)
