"""One request to generate, from its first byte to the last of its answer."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from specstep.apps.server import sizes
from specstep.apps.server.answers import Answer
from specstep.apps.server.engine import Engine
from specstep.apps.server.errors import ApiError
from specstep.apps.server.limits import MAX_HELD_BODIES, Bounds, Limits
from specstep.apps.server.logprobs import LogprobWriter
from specstep.apps.server.metrics import Metrics
from specstep.apps.server.order import make_order
from specstep.apps.server.protocol import Body
from specstep.apps.server.reading import read_object
from specstep.apps.server.writing import DONE, to_events, to_json
from specstep.llm import LLM

T = TypeVar("T")

_CLIENT_LEFT = 499
_WORKERS = 8
_SLICE_BYTES = 64 * 1024


class Allowance:
    """Something that requests share, such as places in the queue. It is for the event loop."""

    def __init__(self, total: int, refusal: str) -> None:
        self.total, self._used, self._refusal = total, 0, refusal

    @contextlib.contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        """Holds some of it, or raises a 429."""
        if self._used + amount > self.total:
            raise ApiError(429, f"{self._refusal}; try again later", code="queue_full")
        self._used += amount
        try:
            yield
        finally:
            self._used -= amount


class Service:
    """All that requests share.

    Args:
        llm: The models.
        model: The name that clients call them by.
        limits: See `Limits`.
    """

    def __init__(self, llm: LLM, model: str, limits: Limits) -> None:
        if llm.tokenizer is None:
            raise ValueError(f"{model} has no tokenizer, and the server needs one")
        executor = llm.engine.executor
        self.llm, self.model, self.limits = llm, model, limits
        self.created = int(time.time())
        self.metrics = Metrics(executor, model)
        self.engine = Engine(llm, self.metrics)
        self.logprob_writer = LogprobWriter(llm)
        places = executor.scheduler.limits.max_batch_size + limits.max_queue
        self.places = Allowance(places, "the queue is full")
        self.bounds = Bounds(
            vocab_size=executor.engine.vocab_size,
            max_seq_len=llm.max_seq_len,
            num_places=places,
            max_body_bytes=limits.max_body_bytes,
        )
        memory = MAX_HELD_BODIES * limits.max_body_bytes
        self.body_bytes = Allowance(memory, "the server holds too many large requests")
        self.workers = ThreadPoolExecutor(_WORKERS, "specstep-worker")

    def check_model(self, name: str | None) -> None:
        """Raises a 404 unless the name is ours or is left out."""
        if name and name != self.model:
            message = f"the model {name[:200]!r} does not exist; this server has {self.model!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs what would hold up the event loop. It must run no tensor operation."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, function, *arguments)


class Exchange(Response):
    """Reads a request, runs it and answers, and drops it as soon as its client leaves."""

    def __init__(self, service: Service, body_type: type[Body]) -> None:
        super().__init__()
        self._service, self._body_type = service, body_type
        self._arrival = time.monotonic()
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves the request."""
        self._send, service, status = send, self._service, 500
        try:
            with contextlib.ExitStack() as self._held:
                service.engine.check()
                self._held.enter_context(service.places.hold(1))
                body = await self._read_body(Request(scope, receive))
                await _unless_client_leaves(self._answer(body), receive)
            status = 200
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except ApiError as error:
            status = error.status
            if not self._has_begun:
                raise
            with contextlib.suppress(ClientDisconnect):
                await self._write(to_events([error.body()]) + DONE, is_last=True)
        finally:
            service.metrics.count_response(status)

    async def _read_body(self, request: Request) -> bytes:
        limits, body = self._service.limits, bytearray()
        too_large = ApiError(413, f"the body is larger than {limits.max_body_bytes} bytes")
        if int(request.headers.get("content-length", 0)) > limits.max_body_bytes:
            raise too_large
        try:
            async with asyncio.timeout(limits.client_timeout):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > limits.max_body_bytes:
                        raise too_large
                    if len(body) + len(chunk) > _SLICE_BYTES:  # Small requests always have room.
                        self._held.enter_context(self._service.body_bytes.hold(len(chunk)))
                    body += chunk
        except TimeoutError:
            raise ApiError(408, f"the body took over {limits.client_timeout:g} s") from None
        return bytes(body)

    def _parse(self, data: bytes) -> Body:
        bounds = self._service.bounds
        fields = read_object(data, bounds)
        sizes.check_lengths(fields, bounds)
        body = self._body_type.read(fields)
        self._service.check_model(body.model)
        sizes.check_options(body, bounds)
        return body

    async def _answer(self, data: bytes) -> None:
        service = self._service
        body = await service.in_worker(self._parse, data)
        self._held.enter_context(service.places.hold(body.num_choices - 1))
        order = await service.in_worker(make_order, service.llm, body, service.bounds)
        answer = Answer(order, service.model, service.logprob_writer)
        if order.body.stream:
            await self._begin(answer, {"content-type": "text/event-stream; charset=utf-8"})
        async with contextlib.aclosing(service.engine.results(order, self._arrival)) as results:
            async for parts in results:
                for part in parts:
                    answer.add(part)
                if order.body.stream:
                    await self._write(await self._render(_new_events, answer))

        if order.body.stream:
            has_usage = order.body.stream_options.include_usage
            end = to_events([answer.usage_chunk()] if has_usage else []) + DONE
        else:
            end = await self._render(_whole, answer)
            length = str(len(end))
            await self._begin(
                answer, {"content-type": "application/json", "content-length": length}
            )
        await self._write(end, is_last=True)

    async def _render(self, render: Callable[[Answer], bytes], answer: Answer) -> bytes:
        if answer.is_slow_to_write:
            return await self._service.in_worker(render, answer)
        return render(answer)

    async def _begin(self, answer: Answer, headers: dict[str, str]) -> None:
        headers |= {"x-request-id": answer.id, "cache-control": "no-cache"}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._has_begun = True
        await self._deliver({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        """Sends in slices, so that what a slow client has not taken is not buffered again."""
        for start in range(0, len(data), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            has_more = end < len(data) or not is_last
            message = {"type": "http.response.body", "body": data[start:end], "more_body": has_more}
            await self._deliver(message)
            if end < len(data):
                await asyncio.sleep(0)  # Sending yields only to a client that falls behind.

    async def _deliver(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:
            raise ClientDisconnect from None


async def _unless_client_leaves(work: Any, receive: Receive) -> None:
    """Awaits a coroutine, once the body has been read. The next message is then the last."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait((working, leaving))


def _new_events(answer: Answer) -> bytes:
    return to_events(answer.chunks(), is_long=answer.is_slow_to_write)


def _whole(answer: Answer) -> bytes:
    return to_json(answer.whole(), is_long=answer.is_slow_to_write)
