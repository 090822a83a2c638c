"""A real `kp serve` process on a free port."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import tiny
from prometheus_client.parser import text_string_to_metric_families

HELLO = [{"role": "user", "content": "Hello"}]
# The least that each endpoint takes.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4},
}


def text_model(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tiny.add_tokenizer(folder)
    return folder


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    def __init__(self, model, *flags, key=None):
        self.key = key
        environment = {name: value for name, value in os.environ.items() if name != "KP_API_KEY"}
        environment["PYTHONPATH"] = str(Path(__file__).parents[1])
        self.process = subprocess.Popen(
            [sys.executable, "-m", "kp", "serve", model, "--port", "0", "--threads", "1", *flags],
            env=environment | ({"KP_API_KEY": key} if key else {}),
            stderr=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        try:
            self.url, port = re.search(r"(http://.*:(\d+));", self.process.stderr.readline()).groups()
            self.port = int(port)
            wait_until(lambda: self.state == "ok")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()

    def start(self, path, body=None, method=None, **headers):
        """Send a request, and leave its reply unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        sent = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, sent, headers)
        return connection

    def ask(self, *arguments, **headers):
        return reply_of(self.start(*arguments, **headers))

    @property
    def state(self):
        return self.ask("/health").json["status"]

    @property
    def stats(self):
        return self.ask("/stats").json

    @property
    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        return {
            " ".join([sample.name, *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for_open(self, count):
        wait_until(lambda: self.metrics["kp_open_requests"] == count)

    @contextmanager
    def paused(self):
        """Stops the worker, so that requests stay open for as long as a test needs."""
        [worker] = psutil.Process(self.process.pid).children()
        worker.suspend()
        try:
            yield worker
        finally:
            with suppress(psutil.NoSuchProcess):
                worker.resume()


def reply_of(connection):
    """Read it whole. It gains `text`, and `json` or `events`, which are checked to be strict JSON."""

    def strict(text):
        return json.loads(text, parse_constant=lambda name: 1 / 0)

    reply = connection.getresponse()
    reply.text = reply.read().decode()
    connection.close()
    if reply.headers["content-type"] == "application/json":
        reply.json = strict(reply.text)
    reply.events = [strict(data) for data in re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)]
    return reply
