"""`specstep serve`."""

import contextlib
import importlib.util
import ipaddress
import logging
import signal
import socket
from typing import Annotated

from typer import BadParameter, Option

from specstep.cli.options import ModelFlags
from specstep.cli.terminal import printable, say
from specstep.core.launch import launched_rank, launched_size

KEY_VARIABLE = "SPECSTEP_API_KEY"


def serve(
    *,
    models: ModelFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=KEY_VARIABLE, help="Clients must send it as a bearer token.")
    ] = None,
    served_model_name: Annotated[
        str | None, Option(help="The name that clients use; by default --model's value.")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="Choices that may wait for the batch.")] = 1024,
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = 8 * 2**20,
    client_timeout: Annotated[
        float, Option(min=0.1, help="Seconds for a client to send its body, or to read on.")
    ] = 60,
    access_log: Annotated[bool, Option(help="Log a line for each request.")] = True,
) -> None:
    """Serves OpenAI's chat and completion routes."""
    name = served_model_name or models.arguments()["model"]
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise BadParameter("it is empty or has spaces around it", param_hint="--api-key")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise ValueError('the server needs its extra: pip install "specstep[serve]"')
    if launched_rank():
        _follow(models)
        return

    with contextlib.ExitStack() as stack:
        # A port in use is best found before loading, but other ranks only hear of a later failure.
        listener = stack.enter_context(_bind(host, port)) if launched_size() == 1 else None
        llm = stack.enter_context(models.load())
        listener = listener or stack.enter_context(_bind(host, port))

        from specstep.server import run
        from specstep.server.exchange import Service
        from specstep.server.limits import Limits

        limits = Limits(
            max_body_bytes=max_body_bytes, max_queue=max_queue, client_timeout=client_timeout
        )
        _start_log()
        run.serve(
            Service(llm, name, limits),
            listener,
            api_key=api_key,
            access_log=access_log,
            on_ready=lambda: _announce(name, listener, has_key=bool(api_key)),
        )


def _follow(models: ModelFlags) -> None:
    from specstep.core.errors import RequestError

    with models.load() as llm:
        # `mpirun` passes the signal to every rank, and rank 0 needs the others to finish its work.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with contextlib.suppress(RequestError):  # Or the first grammar would hold up a step.
            llm._builder.grammars.vocabulary()
        llm._driver.follow()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        # asyncio turns off Nagle's delay only on a socket that names its protocol.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


def _announce(name: str, listener: socket.socket, *, has_key: bool) -> None:
    host, port = listener.getsockname()[:2]
    if not (has_key or ipaddress.ip_address(host).is_loopback):
        say("warning: anyone who can reach this address can use the model; see --api-key")
    say(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _is_news(record: logging.LogRecord) -> bool:
    """Leaves out the traceback of each request that a second signal cancels."""
    return not record.exc_info or isinstance(record.exc_info[1], Exception)


def _start_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.addFilter(_is_news)
    for name in ("uvicorn", "specstep"):
        logging.getLogger(name).addHandler(handler)
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
