"""Runs the application on a socket, and drains it on a signal."""

import asyncio
import dataclasses
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from contextlib import closing
from functools import partial
from types import FrameType

import uvicorn
import uvloop

from app.api.acceptor import accept
from app.api.auth import is_loopback
from app.api.middleware import RequestMiddleware
from app.api.protocol import Protocol
from app.api.routes import create_app
from app.errors import SetupError
from app.kernels.cuda.driver import find_gpus
from app.service.cluster import ClusterDevices
from app.service.devices import Devices, local_devices
from app.service.service import Service
from app.settings import Settings
from app.store.keys import Keys
from app.store.state import State

# Longer than clients keep an idle connection, so that it is never we who close one under them.
_KEEP_ALIVE_SECONDS = 120
_FLUSH_SECONDS = 3
# After each system call, the event loop waits this long for the GIL if a thread is computing.
_SWITCH_SECONDS = 0.0005

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """uvicorn would close its socket at the first signal. We go on answering, with 503."""

    def __init__(self, config: uvicorn.Config, service: Service, listener: socket.socket) -> None:
        super().__init__(config)
        self._service, self._listener = service, listener
        self.hurried = False

    async def main_loop(self) -> None:
        """uvicorn is given no socket, as we accept the connections."""
        config, state, service = self.config, self.server_state, self._service
        protocol = partial(Protocol.within(service.limits), config, state, app_state={})
        make_room = service.buffers.discard_idle
        accepting = asyncio.create_task(
            accept(
                self._listener, protocol, config.ssl, state.connections, service.limits, make_room
            )
        )
        with self._listener:
            try:
                await super().main_loop()
            finally:
                accepting.cancel()
                await asyncio.wait([accepting])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Only Ctrl-C hurries: a SIGTERM often comes twice, once through `make`.
        self.hurried = self._service.draining and sig == signal.SIGINT
        self._service.draining = True


def _listen(settings: Settings, keys: Keys) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not is_loopback(str(address[0])) and not keys.any_ever_made():
            raise SetupError(
                f"with no keys the server listens on loopback only, not on {settings.host}: "
                "first run `gradwire-server keys create NAME --admin`"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"cannot listen on {settings.host} port {settings.port}: {error}"
        ) from None


def _attainable(settings: Settings) -> Settings:
    limits = settings.attainable_limits()
    for name, value in dataclasses.asdict(limits).items():
        if value != (wanted := getattr(settings.limits, name)):
            flag = "-n" if name == "max_connections" else "-v"
            _log.warning("%s is %d, as ulimit %s is too low for %d", name, value, flag, wanted)
    return dataclasses.replace(settings, limits=limits)


async def _announce(service: Service, url: str) -> None:
    _log.info("listening on %s; starting workers (the first start compiles the kernels)", url)
    for pool in list(service.devices.pools.values()):
        await pool.became_ready.wait()
    _log.info("ready: %s/docs", url)


def _stop_with_stdin(service: Service) -> None:
    """So the server ends with the program that started it, even if that is killed."""
    while os.read(0, 1 << 16):
        pass
    service.draining = True


async def _drain_when_told(server: _Server, service: Service, patience: float) -> None:
    while not service.draining:
        await asyncio.sleep(0.1)
    _log.info("finishing %d calls in flight; Ctrl-C stops at once", len(service.in_flight))
    await service.drain(patience, lambda: server.hurried)
    server.should_exit = True


def _devices(settings: Settings) -> Devices:
    if settings.ray is not None:
        return ClusterDevices(settings.ray, settings)
    gpus = find_gpus()
    level = logging.WARNING if gpus.extra and gpus.obstacle else logging.INFO
    _log.log(level, "GPUs in use: %d%s", gpus.usable, f"; {gpus.obstacle}" if gpus.obstacle else "")
    return local_devices(settings, gpus)


async def _serve(settings: Settings, state: State, listener: socket.socket) -> None:
    service = Service(settings, _devices(settings), state)
    config = uvicorn.Config(
        RequestMiddleware(create_app(), service),
        http=Protocol,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = _Server(config, service, listener)
    # From here on jobs may run, so a signal must drain.
    signal.signal(signal.SIGTERM, server.handle_exit)
    await service.start()
    scheme = "https" if settings.tls_cert else "http"
    host, port = listener.getsockname()[:2]
    chores = [
        asyncio.create_task(
            _announce(service, f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}")
        ),
        asyncio.create_task(_drain_when_told(server, service, settings.drain_timeout)),
    ]
    if settings.stop_with_stdin == "on":
        threading.Thread(target=_stop_with_stdin, args=(service,), daemon=True).start()
    try:
        await server.serve([])
    finally:
        for chore in chores:
            chore.cancel()
        await service.close()


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise SetupError("--tls-key needs --tls-cert")
        return
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # The empty password keeps OpenSSL from asking for one.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, lambda: b"")
    except OSError as error:
        raise SetupError(
            f"TLS needs a PEM certificate and its key, with no password, but {settings.tls_cert} "
            f"and {settings.tls_key or 'no --tls-key'} give: {error}"
        ) from None


def serve(settings: Settings) -> None:
    settings = _attainable(settings)
    _check_tls(settings)
    with closing(State(settings.state_dir)) as state:
        uvloop.run(_serve(settings, state, _listen(settings, state.keys)))
