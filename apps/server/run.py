"""Runs the server: the engine on the calling thread, and HTTP on another."""

import contextlib
import gc
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn

from specstep.apps.server.access import Access
from specstep.apps.server.app import create_app
from specstep.apps.server.connection import Connection
from specstep.apps.server.service import Service
from specstep.core.errors import SpecstepError

# A dead engine goes on answering for this long, so that its clients and monitors learn the cause.
_LINGER_SECONDS = 2.0
# Longer than clients keep an idle connection, so that none sends on one as it is being closed.
_KEEP_ALIVE_SECONDS = 75
# The usual limit of 1,024 would run out before the queue is full.
_OPEN_FILES = 65536
# A step gives up the interpreter's lock at each of its hundreds of tensor operations, and while a
# worker parses or writes it waits this long to get it back. The usual 5 ms make that seconds.
_SWITCH_SECONDS = 0.0002


def serve(
    service: Service,
    listener: socket.socket,
    *,
    access: Access,
    access_log: bool,
    step_timeout: float | None,
    on_ready: Callable[[], None],
) -> None:
    """Serves until SIGTERM or SIGINT, and finishes the requests that it has. A second one ends it.

    Call it on the main thread, which must have loaded the models: a second thread that ran kernels
    would get a second OpenMP pool, and both would stop spinning between a draft's short passes.

    Raises:
        SpecstepError: The engine or the HTTP server has died.
    """
    _allow_more_open_files()
    sys.setswitchinterval(_SWITCH_SECONDS)
    connection: Any = partial(Connection, client_timeout=service.bounds.client_timeout)
    config = uvicorn.Config(
        create_app(service, access),
        http=connection,
        log_config=None,
        access_log=access_log,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    http = threading.Thread(target=server.run, args=([listener],), name="specstep-http")

    def on_signal(*_: object) -> None:
        server.force_exit, server.should_exit = server.should_exit, True

    service.supervisor.warm_up(step_timeout)
    gc.freeze()  # A full collection would walk all of torch and transformers, in mid-stream.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    listener.listen(config.backlog)

    def start() -> None:
        http.start()
        on_ready()

    try:
        service.supervisor.run(lambda: not http.is_alive(), start)
        if failure := service.llm.engine.failure:
            time.sleep(_LINGER_SECONDS)
            raise SpecstepError(f"the engine has died: {failure}")
        if not server.should_exit:
            raise SpecstepError("the HTTP server has died")
    finally:
        server.should_exit = server.force_exit = True
        http.join()
        service.workers.shutdown(cancel_futures=True)


def _allow_more_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS allows fewer than its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
