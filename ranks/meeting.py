"""Connects the ranks of a `torch.distributed` store to each other by TCP."""

import hashlib
import json
import os
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias

import psutil

from specstep.core.errors import RankError
from specstep.core.validation import bad_value
from specstep.ranks.link import TIMEOUT_VARIABLE

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"

# The listener's secret, the caller's rank, and which of its two connections this is.
_HELLO = struct.Struct("!16sIB")
_HELLO_SECONDS = 2.0
_LONGEST_SLEEP = 0.05

Connections: TypeAlias = dict[int, socket.socket]


def listen(is_one_host: bool) -> tuple[socket.socket, str]:
    """Opens a free port, and names the host by which the other ranks reach it."""
    address = LOOPBACK if is_one_host else _interface_address()
    return socket.create_server((address, 0)), address or socket.gethostname()


def meet(store: Any, rank: int, size: int, seconds: float) -> tuple[Connections, Connections]:
    """Returns two connections to each other rank, all of which make this call within `seconds`.

    Only keys under `specstep/` are written. No rank may call it again before all have returned.
    """
    deadline, secret = time.monotonic() + seconds, secrets.token_hex(16)
    hosts = _swap(store, "hosts", rank, size, [socket.gethostname(), secret], deadline)
    listener, address = listen(len({host for host, _ in hosts}) == 1)
    connections: tuple[Connections, Connections] = ({}, {})
    with listener, ExitStack() as opened:
        card = [address, listener.getsockname()[1], secret]
        cards = _swap(store, "ports", rank, size, card, deadline)
        for peer, (host, port, their_secret) in enumerate(cards[:rank]):
            for number, ends in enumerate(connections):
                ends[peer] = opened.enter_context(_call(peer, host, port, deadline))
                ends[peer].sendall(_HELLO.pack(bytes.fromhex(their_secret), rank, number))
        while missing := [peer for peer in range(rank + 1, size) if not _has(connections, peer)]:
            listener.settimeout(_seconds_left(deadline, missing))
            with suppress(TimeoutError):
                _admit(opened.enter_context(listener.accept()[0]), secret, connections)
        opened.pop_all()
    for end in (*connections[0].values(), *connections[1].values()):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connections


def _swap(store: Any, name: str, rank: int, size: int, card: Any, deadline: float) -> list[Any]:
    """Returns every rank's card, each of which must hold something new.

    The store may still have those of an earlier meeting, or of a job that was restarted. So a rank
    believes the cards only once every rank has confirmed the very same ones.
    """

    def read(kind: str) -> list[bytes | None]:
        keys = [f"specstep/{name}/{kind}/{peer}" for peer in range(size)]
        return [store.get(key) if store.check([key]) else None for key in keys]

    store.set(f"specstep/{name}/card/{rank}", json.dumps(card))
    confirmed, sleep = None, 0.001
    while True:
        cards = read("card")
        digest = hashlib.sha256(repr(cards).encode()).hexdigest()
        if digest != confirmed:
            store.set(f"specstep/{name}/seen/{rank}", confirmed := digest)
        missing = [peer for peer, seen in enumerate(read("seen")) if seen != digest.encode()]
        if not missing:
            return [json.loads(each or b"") for each in cards]
        sleep = min(1.2 * sleep, _LONGEST_SLEEP, _seconds_left(deadline, missing))
        time.sleep(sleep)


def _call(peer: int, host: str, port: int, deadline: float) -> socket.socket:
    try:
        return socket.create_connection((host, port), _seconds_left(deadline, [peer]))
    except OSError as error:
        raise RankError(
            f"rank {peer} cannot be reached at {host}:{port} ({error}); between hosts, "
            f"{INTERFACE_VARIABLE} names the network interface to use"
        ) from error


def _admit(caller: socket.socket, secret: str, connections: tuple[Connections, ...]) -> None:
    """Keeps a caller that knows the secret, since its messages will be unpickled."""
    caller.settimeout(_HELLO_SECONDS)
    hello = b""
    with suppress(OSError):
        while len(hello) < _HELLO.size and (more := caller.recv(_HELLO.size - len(hello))):
            hello += more
    if len(hello) == _HELLO.size:
        given, peer, number = _HELLO.unpack(hello)
        if secrets.compare_digest(given.hex(), secret):
            connections[number][peer] = caller
            return
    caller.close()


def _has(connections: tuple[Connections, ...], peer: int) -> bool:
    return all(peer in ends for ends in connections)


def _seconds_left(deadline: float, missing: list[int]) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise RankError(
            f"rank {missing[0]} has not joined the others in time; every rank of the group must "
            f"make this call (the limit follows {TIMEOUT_VARIABLE})"
        )
    return left


def _interface_address() -> str:
    """Returns the address of the interface that gloo is told to use, or none for all of them."""
    if not (name := os.environ.get(INTERFACE_VARIABLE, "").split(",")[0]):
        return ""
    for entry in psutil.net_if_addrs().get(name, ()):
        if entry.family == socket.AF_INET:
            return entry.address
    raise bad_value(INTERFACE_VARIABLE, name, "a network interface with an IPv4 address")
