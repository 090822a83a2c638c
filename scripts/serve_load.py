"""Drive streaming clients at an OpenAI-compatible server, or the same load through kp's library.

    python scripts/serve_load.py http://127.0.0.1:8000 --clients 32 [--inject 4000]
    python scripts/serve_load.py MODEL --clients 32

Prompts are random token ids, so that every server does the same work and none finds them in a cache.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, cast
from urllib.parse import urlsplit

import httptools

# Random prompts often draw special tokens, and a stream that hid them would seem to pause.
SAMPLING: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "skip_special_tokens": False}


@dataclass
class Answer:
    """What one request saw."""

    started: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of its chunks
    tokens: int = 0


class Connection(asyncio.Protocol):
    """One request. It only stores what comes, so that it takes little of the CPU that it measures."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.arrivals: list[float] = []  # of server-sent data, not of keep-alives
        self.ended = asyncio.Event()
        self.complete = False
        self._parser = httptools.HttpResponseParser(cast(Any, self))

    @classmethod
    async def open(cls, url: str, body: bytes) -> Connection:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        _, self = await asyncio.get_running_loop().create_connection(
            cls, parts.hostname or "", parts.port or (443 if secure else 80), ssl=secure
        )
        key = f"Authorization: Bearer {os.environ['KP_API_KEY']}\r\n" if os.environ.get("KP_API_KEY") else ""
        head = (
            f"POST {parts.path} HTTP/1.1\r\nHost: {parts.netloc}\r\n{key}Content-Type: application/json\r\n"
        )
        self.transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return self

    @property
    def status(self) -> int:
        return self._parser.get_status_code()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()

    def on_body(self, part: bytes) -> None:
        self.body += part
        if b"data:" in part:
            self.arrivals.append(time.perf_counter())

    def on_message_complete(self) -> None:
        self.complete = True
        self.transport.close()


Ask = Callable[[list[int], int, Answer], Awaitable[None]]  # takes a prompt and max_tokens, fills the answer


def over_http(url: str, model: str) -> Ask:
    async def ask(prompt: list[int], max_tokens: int, answer: Answer) -> None:
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, **SAMPLING}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        target = url.removesuffix("/").removesuffix("/v1") + "/v1/completions"
        connection = await Connection.open(target, json.dumps(body).encode())
        answer.arrivals = connection.arrivals
        await connection.ended.wait()
        chunks = [line[5:] for line in connection.body.splitlines() if line.startswith(b"data: {")]
        if not (connection.complete and chunks and (usage := json.loads(chunks[-1]).get("usage"))):
            raise ConnectionError(f"status {connection.status}, ending in {bytes(connection.body[-300:])!r}")
        answer.tokens = usage["completion_tokens"]

    return ask


def in_library(model: str) -> Ask:
    from kp import LLM, Piece, SamplingParams

    llm = LLM(model)

    async def ask(prompt: list[int], max_tokens: int, answer: Answer) -> None:
        loop = asyncio.get_running_loop()
        end: asyncio.Future[int] = loop.create_future()

        def on_piece(piece: Piece) -> None:
            answer.arrivals.append(time.perf_counter())
            if piece.completion:
                loop.call_soon_threadsafe(end.set_result, piece.completion.usage.completion_tokens)

        request = llm.prepare(prompt, SamplingParams(max_tokens=max_tokens, **SAMPLING))
        llm.submit(request, on_piece, lambda error: loop.call_soon_threadsafe(end.set_exception, error))
        answer.tokens = await end

    return ask


async def measure(ask: Ask, options: argparse.Namespace) -> dict[str, float]:
    rng = random.Random(options.seed)

    def prompt(length: int) -> list[int]:
        return rng.choices(range(options.vocabulary // 10, options.vocabulary), k=length)

    async def inject() -> None:
        while not all(answer.arrivals for answer in streams):
            await asyncio.sleep(0.05)
        injected.started = time.perf_counter()
        await ask(prompt(options.inject), 1, injected)

    await ask(prompt(options.prompt_tokens), 4, Answer())  # warms the server up
    start, cpu = time.perf_counter(), time.process_time()
    streams, injected = [Answer() for _ in range(options.clients)], Answer()
    clients = [ask(prompt(options.prompt_tokens), options.max_tokens, answer) for answer in streams]
    await asyncio.gather(*clients, *([inject()] if options.inject else []))
    seconds = max(answer.arrivals[-1] for answer in streams) - start
    pauses = [pair for answer in streams for pair in pairwise(answer.arrivals)]
    result = {
        "clients": options.clients,
        "seconds": seconds,
        "tokens_per_second": sum(answer.tokens for answer in streams) / seconds,
        "slowest_first_token_seconds": max(answer.arrivals[0] - answer.started for answer in streams),
        "longest_pause_seconds": max((end - begin for begin, end in pauses), default=0),
        "own_cpu_seconds": time.process_time() - cpu,
    }
    if options.inject:
        sent, answered = injected.started, injected.arrivals[0]
        during = (end - begin for begin, end in pauses if end > sent and begin < answered)
        result["injected_first_token_seconds"] = answered - sent
        result["longest_pause_during_injection_seconds"] = max(during, default=0)
        # If fewer than all, the pause covers only part of the prefill: raise --max-tokens.
        result["streams_outlasting_injection"] = sum(answer.arrivals[-1] > answered for answer in streams)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", help="a server's URL (its key in KP_API_KEY), or a model for the library")
    parser.add_argument("--model", default="kp", help="the name to ask a server for")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=20000, help="token ids stay below this")
    parser.add_argument("--inject", type=int, default=0, help="tokens of a prompt sent once all are decoding")
    parser.add_argument("--seed", type=int, help="repeats the prompts, which a server may then have cached")
    options = parser.parse_args()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in the kp program
    ask = over_http(options.target, options.model) if "://" in options.target else in_library(options.target)
    try:
        result = asyncio.run(measure(ask, options))
    except OSError as error:
        sys.exit(f"a request failed: {error}")
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    main()
