"""The server's process: HTTP on one thread, and the engine's supervisor and the signals on the main one."""

import ctypes
import ipaddress
import logging
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import uvicorn

from kp.errors import KpError
from kp.server.app import build
from kp.server.service import Service
from kp.server.settings import Settings

if TYPE_CHECKING:
    from kp.llm import LLM

# Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_CONNECTION_SECONDS = 75
_UNREAD_SECONDS = 300  # a client that has vanished, or stopped reading, then gives up its place
_LAST_WRITES_SECONDS = 2
# The engine's thread waits this long each time that it wants the GIL back from one that is reading a request,
# and every worker waits with it. Python's own is ten times as long.
_GIL_TURN_SECONDS = 0.0005
_M_ARENA_MAX = -8  # of glibc's mallopt
# Requests would import these on first use, and a broken install must not look healthy until then.
_LAZY_MODULES = "jinja2.sandbox", "kp.text.grammar"


def run(load: Callable[[], LLM], settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    for name in _LAZY_MODULES:
        import_module(name)
    listener = _listen(settings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 is too few sockets
    # Or each of up to 32 threads that read bodies keeps a heap as large as the most that it ever needed.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    sys.setswitchinterval(_GIL_TURN_SECONDS)
    service = Service(load, settings.max_requests)
    config = uvicorn.Config(
        build(settings, service),
        loop="asyncio",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="kp-http", daemon=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts a background job with the first ignored
        signal.signal(number, signal.default_int_handler)
    try:
        thread.start()
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        logging.getLogger("kp").info("kp: listening on http://%s:%d; loading the model.", address, port)
        service.supervise()
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            service.drain(settings.drain_seconds)
    finally:
        server.should_exit = True
        thread.join()


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_key or settings.no_auth):
            raise KpError(
                f"--host {host} lets other machines in; give --api-key or KP_API_KEY, "
                "or --no-auth if everyone on the network may use the model."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise KpError(
            f"cannot listen on {host} port {port} ({error}); give another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit both
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
    return listener
