"""The path that every protocol's requests take: admission, generation, streaming and cancellation."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from kp.errors import KpError, WorkerError
from kp.request import Completion, Piece
from kp.server.call import Call
from kp.server.metrics import Metrics
from kp.server.relay import Inbox, Relay
from kp.server.service import Service
from kp.server.settings import HttpError, Settings
from kp.server.web import explain, json_response, read_body
from kp.server.wire import loads

if TYPE_CHECKING:
    from kp.llm import LLM

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange:
    """One protocol's endpoint. It is plain ASGI, so that a chunk costs little more than its write."""

    def __init__(
        self,
        protocol: Callable[[LLM, Any, str], Call],
        settings: Settings,
        service: Service,
        relay: Relay,
        metrics: Metrics,
    ) -> None:
        self._protocol, self._settings = protocol, settings
        self._service, self._relay, self._metrics = service, relay, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        llm = self._service.ready()
        with ExitStack() as held:
            held.enter_context(self._service.places(1))
            call = await asyncio.to_thread(self._parse, llm, await read_body(Request(scope, receive)))
            held.enter_context(self._service.places(len(call.requests) - 1))

            inbox = Inbox()
            held.callback(asyncio.create_task(_notice_disconnect(receive, inbox)).cancel)
            for index, request in enumerate(call.requests):
                post = partial(self._relay.post, asyncio.get_running_loop(), inbox, index)
                held.callback(llm.submit(request, post, post, call.stream).cancel)

            if call.stream:
                if seconds := self._settings.keep_alive_seconds:
                    held.callback(asyncio.create_task(_tick(seconds, inbox)).cancel)
                await self._stream(call, inbox, send)
            else:
                completions = await self._collect(call, inbox)
                response = await asyncio.to_thread(lambda: json_response(call.response(completions)))
                await response(scope, receive, send)

    def _parse(self, llm: LLM, body: bytes) -> Call:
        call = self._protocol(llm, loads(body), self._settings.name)
        if len(call.requests) > self._settings.max_requests:
            raise KpError(
                f"prompt and n ask for {len(call.requests):,} answers, and the queue holds "
                f"{self._settings.max_requests:,}; ask for fewer, or raise --max-requests."
            )
        return call

    async def _stream(self, call: Call, inbox: Inbox, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        unsent: list[str] = []
        try:
            await write(call.opening())
            done: dict[int, Completion] = {}
            while len(done) < len(call.requests):
                if unsent and inbox.empty():
                    await write("".join(unsent))
                    unsent.clear()
                index, item = await inbox.get()
                if item is None:
                    unsent.append(call.keep_alive)
                elif events := call.events(index, self._receive(index, item, done)):
                    unsent.append(events)
            unsent.append(call.closing([done[index] for index in sorted(done)]))
        except ClientDisconnect:
            raise
        except Exception as error:
            told = explain(error)
            self._metrics.broken_streams.inc()
            unsent.append(call.failing(told.status, told))
        await write("".join(unsent), more=False)

    async def _collect(self, call: Call, inbox: Inbox) -> list[Completion]:
        done: dict[int, Completion] = {}
        while len(done) < len(call.requests):
            index, item = await inbox.get()
            assert item is not None  # only streams tick
            self._receive(index, item, done)
        return [done[index] for index in sorted(done)]

    def _receive(self, index: int, item: Piece | BaseException, done: dict[int, Completion]) -> Piece:
        if isinstance(item, Piece):
            if item.completion:
                done[index] = item.completion
                self._metrics.record(item.completion)
            return item
        if isinstance(item, ClientDisconnect):
            raise ClientDisconnect  # a new one: this frame and `item` would hold the call in a cycle
        if self._service.state == "draining":
            raise HttpError(503, "the server shut down before the answer was finished; try again.")
        if isinstance(item, WorkerError):
            raise HttpError(503, f"the engine failed and is restarting; try again shortly. The cause: {item}")
        raise HttpError(500, str(item) if isinstance(item, KpError) else str(explain(item)))


async def _notice_disconnect(receive: Receive, inbox: Inbox) -> None:
    await receive()  # after the body, nothing else can come
    inbox.put_nowait((0, ClientDisconnect()))


async def _tick(seconds: float, inbox: Inbox) -> None:
    while True:
        await asyncio.sleep(seconds)
        inbox.put_nowait((0, None))
