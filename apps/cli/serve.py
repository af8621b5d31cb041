"""`specstep serve`."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import re
import signal
import socket
from typing import Annotated

from typer import BadParameter, Option

from specstep.apps.cli.options import ModelFlags, ProtocolFlags
from specstep.apps.server import KEY_VARIABLE
from specstep.apps.terminal import printable, say
from specstep.ranks.launch import launched_rank, launched_size


def serve(
    *,
    models: ModelFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=KEY_VARIABLE, help="Clients must send it with each request.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        Option(help="A name that the server goes by, such as a proxy's. It may be repeated."),
    ] = None,
    allowed_origin: Annotated[
        list[str] | None,
        Option(
            help="A web page that may call it, such as https://example.com. It may be repeated."
        ),
    ] = None,
    served_model_name: Annotated[
        str | None, Option(help="The name that clients use; by default --model's value.")
    ] = None,
    protocol: ProtocolFlags,
    max_queue: Annotated[int, Option(min=0, help="Choices that may wait for the batch.")] = 1024,
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = 8 * 2**20,
    client_timeout: Annotated[
        float, Option(min=0.1, help="Seconds for a client to send its body, or to read on.")
    ] = 60,
    step_timeout: Annotated[
        float | None,
        Option(min=0.1, help="Seconds in one step until /health fails; 30, or more if it is slow."),
    ] = None,
    access_log: Annotated[bool, Option(help="Log a line for each request.")] = True,
) -> None:
    """Serves OpenAI's and Anthropic's routes."""
    name = served_model_name or models.arguments()["model"]
    if api_key is None:  # The parser takes an empty variable for an unset one.
        api_key = os.environ.get(KEY_VARIABLE)
    if api_key is not None and not (
        api_key and api_key == api_key.strip() and api_key.isprintable()
    ):
        message = "it is empty, has spaces around it or holds a control character"
        raise BadParameter(message, param_hint=f"--api-key or {KEY_VARIABLE}")
    allowed_hosts = frozenset(map(_host_name, allowed_host or ()))
    allowed_origins = frozenset(map(_origin, allowed_origin or ()))
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise ValueError('the server needs its extra: pip install "specstep[serve]"')
    if launched_rank():
        _follow(models)
        return

    with contextlib.ExitStack() as stack:
        # A port in use is best found before loading, but other ranks only hear of a later failure.
        listener = stack.enter_context(_bind(host, port)) if launched_size() == 1 else None
        llm = stack.enter_context(models.load(**protocol.parsers))
        listener = listener or stack.enter_context(_bind(host, port))

        from specstep.apps.server import run
        from specstep.apps.server.access import Access
        from specstep.apps.server.limits import Bounds
        from specstep.apps.server.service import Service

        bounds = Bounds(
            vocab_size=llm.engine.vocab_size,
            max_seq_len=llm.max_seq_len,
            num_places=llm.engine.limits.max_batch_size + max_queue,
            max_body_bytes=max_body_bytes,
            client_timeout=client_timeout,
        )
        access = Access(
            api_key=api_key,
            listens_on=host,
            is_loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback,
            allowed_hosts=allowed_hosts,
            allowed_origins=allowed_origins,
        )
        service = Service(llm, name, bounds, protocol.generation_config)
        if service.defaults:
            values = ", ".join(f"{option}={value}" for option, value in service.defaults.items())
            say(f"Defaults from generation_config.json: {values}")
        _start_log()
        run.serve(
            service,
            listener,
            access=access,
            access_log=access_log,
            step_timeout=step_timeout,
            on_ready=lambda: _announce(name, listener, is_open=not (api_key or access.is_loopback)),
        )


def _host_name(given: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(given.strip("[]")))
    if not re.fullmatch(r"[\w-][\w.-]*", given, re.ASCII):
        message = f"{given!r} is not a name such as llm.example.com, with no scheme, port or *"
        raise BadParameter(message, param_hint="--allowed-host")
    return given.lower().removesuffix(".")


def _origin(given: str) -> str:
    """Spells a page's origin as browsers send it."""
    pattern = r"([a-z][a-z\d+.-]*)://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?/?"
    if not (found := re.fullmatch(pattern, given.lower(), re.ASCII)):
        message = f"{given!r} is not an origin such as http://localhost:3000, with no path or *"
        raise BadParameter(message, param_hint="--allowed-origin")
    scheme, host, port = found.groups("")
    is_usual = (scheme, port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host}{'' if is_usual else port}"


def _follow(models: ModelFlags) -> None:
    from specstep.core.errors import RequestError

    with models.load() as llm:
        # `mpirun` passes the signal to every rank, and rank 0 needs the others to finish its work.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with contextlib.suppress(RequestError):  # Or the first grammar would hold up a step.
            llm.engine.jobs.grammars.vocabulary()
        llm.engine.follow()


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


def _announce(name: str, listener: socket.socket, *, is_open: bool) -> None:
    host, port = listener.getsockname()[:2]
    if is_open:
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
