"""What the wire is measured against, each in a process of its own. It prints its port."""

import socket
import sys

import uvicorn
from fastapi import FastAPI, Response


def echo(listener: socket.socket) -> None:
    """Takes a length and that many bytes into a reused buffer, and then sends them back."""
    connection, _ = listener.accept()
    buffer = memoryview(b"")
    while size := int.from_bytes(connection.recv(8, socket.MSG_WAITALL)):
        if len(buffer) < size:
            buffer = memoryview(bytearray(size))
        connection.recv_into(buffer[:size], size, socket.MSG_WAITALL)
        connection.sendall(buffer[:size])


def empty_route(listener: socket.socket) -> None:
    api = FastAPI()

    @api.post("/")
    async def nothing() -> Response:
        return Response()

    config = uvicorn.Config(api, loop="uvloop", http="httptools", log_level="error")
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 0))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(server.getsockname()[1], flush=True)
    {"echo": echo, "empty_route": empty_route}[sys.argv[1]](server)
