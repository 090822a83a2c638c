"""Start a server, and give it mixed load: every protocol, disconnects, bad requests and a killed worker.

    python scripts/soak.py MODEL --minutes 10 [FLAGS OF kp serve]

Exits non-zero unless every request got an answer or an error, no page stayed held, and memory was flat.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from serve_load import Connection

PATIENCE_SECONDS = 300  # for one answer, or for the model to load
MOST_GROWTH = 0.02  # from 65% of the run, when the restarted engine has warmed up, to its end
MOST_RESTART_GROWTH = 0.10  # over the restart; an old tokenizer that stayed would add far more

_WORDS = "the a river stone light north seven quickly grew under table music winter é 水 🙂".split()  # noqa: SIM905
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
}
# path -> what ends its stream, when all went well
_ENDINGS = {
    "/v1/chat/completions": rb"data: \[DONE\]",
    "/v1/completions": rb"data: \[DONE\]",
    "/v1/responses": rb"event: response.(completed|incomplete)\n.*",
    "/v1/messages": rb"event: message_stop\n.*",
}
_MISTAKES: list[dict[str, Any]] = [
    {"temperature": -1},
    {"top_p": "high"},
    {"mirostat": 2},
    {"prompt": "", "messages": [], "input": []},
    {"json_schema": {"type": "no such type"}},
    {"logit_bias": {"999999999": 1}},
]


def good_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    shared = " ".join(random.Random(rng.randrange(4)).choices(_WORDS, k=60))  # for the prefix cache
    text = f"{shared} {' '.join(rng.choices(_WORDS, k=rng.choice([1, 10, 30, 200])))}"
    path, limit = rng.choice(list(_ENDINGS)), rng.choice([1, 8, 32, 96])
    body: dict[str, Any] = {"stream": rng.random() < 0.7, "temperature": rng.choice([0, 1])}
    extras: list[dict[str, Any]] = [{}, {}, {"json_schema": _SCHEMA}]
    if path == "/v1/responses":  # stored conversations are a cache, which would grow to its limit
        body |= {"input": text, "max_output_tokens": limit, "store": False}
    elif path == "/v1/completions":
        body |= {"prompt": text, "max_tokens": limit}
        extras += [{"n": 2}, {"echo": True, "logprobs": 2}, {"stop": ["e", "."]}]
    else:
        body |= {"messages": [{"role": "user", "content": text}], "max_tokens": limit}
    if path == "/v1/chat/completions":
        tool = {"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}
        extras += [{"n": 3}, {"logprobs": True}, {"tools": [tool], "tool_choice": "required"}]
    return path, body | rng.choice(extras)


class Soak:
    def __init__(self, url: str, server: psutil.Process) -> None:
        self.url, self.server = url, server
        self.outcomes: Counter[str] = Counter()
        self.problems: list[str] = []
        self.engine_may_fail = False

    async def get(self, path: str) -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with await asyncio.to_thread(opener.open, self.url + path, timeout=PATIENCE_SECONDS) as reply:
            return json.load(reply)

    async def wait_for(self, **wanted: Any) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not wanted.items() <= (stats := await self.get("/stats")).items():
            if time.monotonic() > deadline:
                sys.exit(f"waited in vain for {wanted}: {stats | {'expert_load': None}}")
            await asyncio.sleep(0.2)

    async def client(self, rng: random.Random, deadline: float) -> None:
        while time.monotonic() < deadline:
            path, body = good_request(rng)
            [kind] = rng.choices(["good", "leaves", "mistaken", "cut"], [14, 3, 2, 1])
            sent = json.dumps(body | rng.choice(_MISTAKES) if kind == "mistaken" else body).encode()
            connection = await Connection.open(self.url + path, sent[:-5] if kind == "cut" else sent)
            patience = rng.choice([0, 0.01, 0.1, 1, 3]) if kind == "leaves" else PATIENCE_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(connection.ended.wait(), patience)
            connection.transport.abort()
            outcome = "left" if kind == "leaves" else _outcome(connection, path, body["stream"])
            self.outcomes[outcome] += 1
            expected = {"left", "429", "answered" if kind == "good" else "400"}
            if outcome not in expected | ({"503", "error in stream"} if self.engine_may_fail else set()):
                self.problems.append(f"{kind} {path}: {outcome}, {bytes(connection.body[-200:])!r}")
            if outcome in ("429", "503"):
                await asyncio.sleep(0.5)

    async def kill_worker(self, after_seconds: float) -> None:
        await asyncio.sleep(after_seconds)
        self.engine_may_fail = True
        self.server.children(recursive=True)[-1].kill()
        await asyncio.sleep(1)
        await self.wait_for(state="ok")
        await asyncio.sleep(1)
        self.engine_may_fail = False
        self.outcomes["answered before the restart"] = self.outcomes.pop("answered", 0)

    async def watch_memory(self, seconds: float) -> dict[str, list[float]]:
        """MiB in the middle of each tenth of the run, with shared pages counted once.

        Files are left out: a process's share of a library changes as other programs start and end.
        """

        def mib(processes: list[psutil.Process]) -> float:
            kib = 0
            for process in processes:
                with suppress(FileNotFoundError, ProcessLookupError):  # the killed worker
                    sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                    kib += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", sizes)))
            return round(kib / 1024, 1)

        series: dict[str, list[float]] = {"front_end_mib": [], "workers_mib": []}
        start = time.monotonic()
        for tenth in range(10):
            await asyncio.sleep(start + (tenth + 0.5) * seconds / 10 - time.monotonic())
            series["front_end_mib"].append(await asyncio.to_thread(mib, [self.server]))
            series["workers_mib"].append(await asyncio.to_thread(mib, self.server.children(recursive=True)))
        return series

    async def run(self, seconds: float, clients: int, seed: int) -> dict[str, Any]:
        await self.wait_for(state="ok")
        deadline = time.monotonic() + seconds
        watching = asyncio.create_task(self.watch_memory(seconds))
        await asyncio.gather(
            self.kill_worker(0.5 * seconds),
            *(self.client(random.Random(f"{seed} {index}"), deadline) for index in range(clients)),
        )
        await self.wait_for(state="ok", running=0, waiting=0)
        held, memory = (await self.get("/stats"))["held_tokens"], await watching
        checks = {
            "pages are still held": held,
            "nothing was answered after the restart": not self.outcomes["answered"],
        }
        for name, mib in memory.items():
            checks[f"{name} was not measured"] = not mib[6]
            checks[f"{name} grew after the restart"] = mib[9] > mib[6] * (1 + MOST_GROWTH)
            checks[f"{name} grew over the restart"] = mib[6] > mib[4] * (1 + MOST_RESTART_GROWTH)
        self.problems += [problem for problem, failed in checks.items() if failed]
        return {"outcomes": self.outcomes, "held_tokens": held, **memory}


def _outcome(connection: Connection, path: str, streamed: bool) -> str:
    body = bytes(connection.body)
    if not connection.complete:
        return "no reply"
    if connection.status != 200:
        return str(connection.status) if json.loads(body)["error"]["message"] else "blank error"
    if not streamed:
        return "answered" if json.loads(body)["usage"] else "no usage"
    last = body.split(b"\n\n")[-2]
    if re.fullmatch(_ENDINGS[path], last):
        return "answered"
    return "error in stream" if b'"error":{' in last else "unfinished stream"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    os.environ.pop("KP_API_KEY", None)
    command = [sys.executable, "-m", "kp", "serve", options.model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            if not (url := re.search(r"http://[^;]+", first := server.stderr.readline())):
                sys.exit(first)
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            soak = Soak(url[0], psutil.Process(server.pid))
            result = asyncio.run(soak.run(60 * options.minutes, options.clients, options.seed))
        finally:
            server.terminate()
            status = server.wait()
    if status:
        soak.problems.append(f"the server ended with status {status}")
    print(json.dumps(result | {"problems": soak.problems[:20]}))
    sys.exit(bool(soak.problems))


if __name__ == "__main__":
    main()
