"""Collective calls that never hang."""

import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from specstep.core.errors import RankError
from specstep.ranks.communicator import DeviceEvent
from specstep.ranks.link import Kind, Link, Message, describe_silence

T = TypeVar("T")

# Ranks at the same work mostly arrive within this of each other, and waking from sleep takes time.
_SPIN_SECONDS = 0.0003
_LONGEST_SLEEP = 0.1
# A wait for the device looks at it this often, and at the other ranks once it has lasted this long.
_DEVICE_SLEEP, _DEVICE_SECONDS = 1e-5, 0.1
SAME_CALLS = "every rank must make the same calls"


class RankLeftError(RankError):
    """A rank has shut down, without a failure, while this one waited for it."""


class RankGroup:
    """The `Communicator` of several ranks. It is for one thread at a time.

    In every call each rank hears from all the others, so all of them learn at once that one has
    failed, has left or makes another call. From then on every call raises `RankError`.

    Args:
        link: Carries the messages.
        timeout: The seconds for which a rank may keep the others waiting within `promptly`.

    Attributes:
        failure: Why the group can no longer be used, unless it was simply closed.
        carry_columns: What does `gather_columns`. Replace it to use a faster route than the link.
        can_capture: Whether a CUDA graph may hold that route.
        spin_seconds: How long a wait keeps its core. Make it 0 where ranks outnumber cores.
        is_placed: Whether its ranks have been given their cores and their route.
        on_close: What to call when the group closes.
    """

    def __init__(self, link: Link, timeout: float) -> None:
        self.rank, self.size, self.timeout = link.rank, link.size, timeout
        self.failure: RankError | None = None
        self.carry_columns: Callable[[Tensor, Sequence[int]], Tensor] = self.gather_over_link
        self.can_capture = False
        self.on_close: list[Callable[[], object]] = []
        self.spin_seconds, self.is_placed = _SPIN_SECONDS, False
        self._link = link
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        # Messages that came before their call.
        self._early: dict[int, deque[Message]] = {peer: deque() for peer in self._peers}
        self._is_prompt = self._is_closed = False
        self._pid = os.getpid()

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        payloads = self._exchange(Kind.BROADCAST, b"" if self.rank else pickle.dumps(value))
        return pickle.loads(payloads[0]) if self.rank else value

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in order, on every rank."""
        payloads = self._exchange(Kind.ALL_GATHER, pickle.dumps(value))
        return [value if i == self.rank else pickle.loads(p) for i, p in enumerate(payloads)]

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins each rank's `[rows, widths[rank]]` float32 into `[rows, sum(widths)]`."""
        return self.carry_columns(part, widths)

    def gather_over_link(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Does `gather_columns` by messages, through the host."""
        mine = np.ascontiguousarray(part.numpy(force=True))
        rows, parts = len(mine), []
        payloads = self._exchange(Kind.GATHER_COLUMNS, mine.reshape(-1).view(np.uint8))
        for rank, (payload, width) in enumerate(zip(payloads, widths, strict=True)):
            if len(payload) != rows * width * mine.itemsize:
                self.refuse_batch_of(rank)
            parts.append(np.ndarray((rows, width), mine.dtype, payload))
        whole = torch.from_numpy(np.concatenate(parts, axis=1))
        return whole if part.is_cpu else whole.to(part.device)

    def wait_off_link(self, peer: int, has_come: Callable[[], bool]) -> None:
        """Waits for what a rank sends by another route, and fails if it sends a message instead."""

        def attempt() -> bool:
            if message := self._receive(peer):
                if not has_come():
                    self._fail(self._explain(peer, *message))
                self._early[peer].appendleft(message)
            return has_come()

        self._wait(peer, attempt)

    def wait_for_device(self, event: DeviceEvent) -> None:
        """See `Communicator.wait_for_device`. It is timed, as NCCL times a gather of its own."""
        if not self.can_capture:  # Every gather has ended on the host.
            self.check()
            event.synchronize()
            return
        start, waited = time.monotonic(), 0.0
        while not event.query():
            if time.monotonic() - start > _DEVICE_SECONDS:
                start, waited = time.monotonic(), waited + _DEVICE_SECONDS
                self._listen_for_failure()
                if waited > self.timeout:
                    self._give_up(describe_silence(None, self.timeout))
                self.check()
            time.sleep(_DEVICE_SLEEP)
        self.check()

    def refuse_batch_of(self, peer: int) -> NoReturn:
        """Fails because a rank's columns have another size than they must."""
        self._fail(RankError(f"ranks {self.rank} and {peer} are running different batches"))

    @contextmanager
    def promptly(self) -> Iterator[None]:
        """Marks work that all ranks have begun, in which a long wait means that one is stuck.

        Elsewhere a rank that is alive may take as long as it likes.
        """
        self._is_prompt = True
        try:
            yield
        finally:
            self._is_prompt = False

    def close(self, error: BaseException | None = None) -> None:
        """Leaves the group without waiting, and tells the others of any error that is the cause."""
        if self._is_closed or os.getpid() != self._pid:  # A forked child is no rank.
            return
        self._is_closed = True
        if error is not None and self.failure is None:
            self.failure = RankError(describe_failure(self.rank, error))
        is_orderly = self.failure is None or isinstance(self.failure, RankLeftError)
        self._link.close("" if is_orderly else str(self.failure))
        self.carry_columns = self.gather_over_link
        while self.on_close:
            self.on_close.pop()()

    def check(self) -> None:
        """Raises `RankError` if the group can no longer be used."""
        if self.failure:
            self._fail(self.failure)
        if self._is_closed:
            raise RankError("this rank has left its group")

    def _exchange(self, kind: Kind, payload: Any) -> list[Any]:
        """Sends bytes to every rank, and returns every rank's."""
        self.check()
        link, payloads = self._link, [payload] * self.size
        link.send(kind, payload)
        for peer in self._peers:
            message = self._receive(peer) or self._wait(peer, partial(link.receive, peer))
            if message.kind != kind:
                self._fail(self._explain(peer, *message))
            payloads[peer] = message.payload
        if not link.has_sent():
            self._wait(self._peers[0], link.has_sent)
        return payloads

    def _receive(self, peer: int) -> Message | None:
        early = self._early[peer]
        return early.popleft() if early else self._link.receive(peer)

    def _wait(self, peer: int, attempt: Callable[[], T | None]) -> T:
        """Tries until there is a result: first eagerly, and then with ever longer sleeps."""
        waited, last = 0.0, time.monotonic()
        while not (result := attempt()):
            now = time.monotonic()
            waited += min(now - last, 0.25)  # Any more, and it is this process that was stopped.
            last = now
            if waited < self.spin_seconds:
                continue
            if self._is_prompt and waited > self.timeout:
                self._give_up(describe_silence(peer, self.timeout))
            self.check()
            self._link.pause(peer, min(waited / 32, _LONGEST_SLEEP))
        return result

    def _listen_for_failure(self) -> None:
        """Fails if a rank has. One whose device was quicker may have gone on, or left in order."""
        self.check()
        for peer, early in self._early.items():
            while not (early and early[-1].kind == Kind.FAREWELL):
                if not (message := self._link.receive(peer)):
                    break
                early.append(message)
            if early and early[-1].kind == Kind.FAREWELL and early[-1].payload:
                self._fail(self._explain(peer, *early[-1]))

    def _give_up(self, cause: str) -> None:
        if not self.failure:
            self.failure = RankError(cause)
            self._link.abandon(cause)

    def _explain(self, peer: int, kind: int, payload: bytearray) -> RankError:
        if kind != Kind.FAREWELL:
            return RankError(f"ranks {self.rank} and {peer} are out of step; {SAME_CALLS}")
        if payload:
            return RankError(payload.decode(errors="replace"))
        return RankLeftError(
            f"rank {peer} has shut down while rank {self.rank} waits for it; {SAME_CALLS}"
        )

    def _fail(self, error: RankError) -> NoReturn:
        self.failure = self.failure or error
        self.close()
        raise type(self.failure)(*self.failure.args)


def describe_failure(rank: int, error: BaseException) -> str:
    """Words a rank's error for the others."""
    if isinstance(error, RankError):
        return str(error)
    words = " ".join(str(error).split()).encode(errors="replace").decode()
    return f"rank {rank} failed: {type(error).__name__}: {words}".removesuffix(": ")
