"""The server as a process: who may call it, its queue, clients that leave, restarts and draining."""

import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from served import BODIES, Server, reply_of, text_model, wait_until

from kp.cli.app import run

PLACES = 8
FRIEND = "https://friend.example"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return text_model(checkpoint("llama"), tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(folder):
    flags = "--max-requests", str(PLACES), "--keep-alive", "0.02", "--allow-origin", FRIEND
    with Server(folder, *flags, "--allow-host", "kp.example") as server:
        yield server


def start_all(server, **changes):
    """A streamed and an unstreamed request in each protocol, all let in."""
    server.wait_for_open(0)
    started = {
        (path, stream): server.start(path, body | {"stream": stream} | changes)
        for path, body in BODIES.items()
        for stream in (False, True)
    }
    server.wait_for_open(len(started))
    return started


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN] == [("127.0.0.1", server.port)]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", ""], "empty"),
        (["--api-key", "k", "--no-auth"], "contradicts"),
        (["--allow-origin", "example.com"], "scheme"),
        ([], "another --host or --port"),
    ],
)
def test_a_mistaken_start_fails_before_the_model_is_looked_for(flags, words, capsys, monkeypatch):
    monkeypatch.delenv("KP_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run(["serve", "/no/such/model", "--port", str(taken.getsockname()[1]), *flags]) == 1
    assert words in capsys.readouterr().err


def test_a_model_that_cannot_load_ends_the_server(python, tmp_path):
    process = python("-m", "kp", "serve", tmp_path, "--port", 0)
    assert "config.json" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 1


def test_other_sites_are_kept_out(server):
    def status(**headers):
        return server.ask(CHAT, BODIES[CHAT], **headers).status

    assert status(Origin=server.url) == status(Host="localhost:80") == status(Host="[::1]:80") == 200
    assert status(Host="kp.example") == 200
    assert status(Origin="https://other.example") == status(Origin="null") == 403
    assert status(Origin="http://127.0.0.1:1") == 403
    assert status(Host="other.example", Origin="http://other.example") == 403

    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed = "access-control-allow-origin"
    assert server.ask(CHAT, method="OPTIONS", Origin=FRIEND, **asking).headers[allowed] == FRIEND
    assert server.ask(CHAT, BODIES[CHAT], Origin=FRIEND).headers[allowed] == FRIEND
    assert allowed not in server.ask(CHAT, method="OPTIONS", Origin="https://other.example", **asking).headers


def test_a_full_queue_answers_429_and_keeps_its_streams_alive(server):
    with server.paused():
        started = start_all(server)
        refused = [server.ask(path, body) for path, body in BODIES.items()]
        waiting = started.pop((CHAT, True)).getresponse()
        assert b": keep-alive\n" in iter(waiting.readline, b"")
    assert {(r.status, r.json["error"]["type"], r.headers["retry-after"]) for r in refused} == {
        (429, "rate_limit_error", "1")
    }
    assert waiting.read().endswith(b"data: [DONE]\n\n")
    assert {reply_of(connection).status for connection in started.values()} == {200}


def test_each_of_n_answers_takes_a_place(server):
    server.wait_for_open(0)
    with server.paused():
        first = server.start(CHAT, BODIES[CHAT] | {"n": PLACES - 1})
        server.wait_for_open(PLACES - 1)
        assert server.ask(CHAT, BODIES[CHAT] | {"n": 2}).status == 429
        assert server.ask(CHAT, BODIES[CHAT] | {"n": PLACES + 1}).status == 400  # no wait would help
    assert len(reply_of(first).json["choices"]) == PLACES - 1


def test_clients_that_leave_are_cancelled(server):
    server.wait_for_open(0)
    before = server.stats["generated_tokens"]
    with server.paused():
        for connection in start_all(server, ignore_eos=True).values():
            connection.close()
        server.wait_for_open(0)
    wait_until(lambda: not any(server.stats[name] for name in ("running", "waiting", "held_tokens")))
    assert server.stats["generated_tokens"] - before <= PLACES  # the step that was in flight


def test_a_client_that_leaves_while_sending_frees_its_place(server):
    server.wait_for_open(0)
    connection = server.start(CHAT, b"{", **{"Content-Length": "100"})
    server.wait_for_open(1)
    connection.close()
    server.wait_for_open(0)


def test_a_killed_worker_fails_open_requests_and_is_replaced(server, folder):
    body = BODIES[CHAT] | {"seed": 1}
    expected = server.ask(CHAT, body).json["choices"]
    weights = folder / "model.safetensors"
    aside = weights.rename(folder / "aside")  # so that the first restart fails
    with server.paused() as worker:
        started = start_all(server)
        worker.kill()

    for (_, stream), connection in started.items():
        reply = reply_of(connection)
        assert reply.status == (200 if stream else 503)
        last = reply.events[-1] if stream else reply.json
        assert re.search("worker 0.*killed", last.get("response", last)["error"]["message"])
        assert not re.search(r"\[DONE\]|message_stop|response.completed", reply.text)
    assert any("safetensors" in line for line in server.process.stderr)
    assert (server.state, server.ask("/health").status) == ("restarting", 503)
    assert server.ask(CHAT, body).status == 503

    aside.rename(weights)
    wait_until(lambda: server.state == "ok")
    assert server.ask(CHAT, body).json["choices"] == expected
    assert server.metrics["kp_restarts_total"] == 1


def test_sigterm_lets_open_requests_finish(folder):
    with Server(folder, "--keep-alive", "0") as server:
        with server.paused() as worker:
            started = start_all(server)
            server.process.terminate()
            wait_until(lambda: server.state == "draining")
            assert server.ask(CHAT, BODIES[CHAT]).status == 503
        for reply in map(reply_of, started.values()):
            assert reply.status == 200
            assert not re.search('"error":{|keep-alive|event: ping', reply.text)
        assert (server.process.wait(), worker.is_running()) == (0, False)


def test_requests_that_outlast_the_drain_get_an_error(folder):
    with Server(folder, "--drain", "0.1") as server, server.paused() as worker:
        started = start_all(server)
        server.process.send_signal(signal.SIGINT)
        assert all("shut down" in reply_of(connection).text for connection in started.values())
        assert (server.process.wait(), worker.is_running()) == (0, False)


@pytest.mark.parametrize("package", ["jinja2", "llguidance"])
def test_a_broken_install_does_not_start(folder, tmp_path, package):
    (tmp_path / f"{package}.py").write_text("raise ImportError('damaged')")
    done = subprocess.run(
        [sys.executable, "-m", "kp", "serve", folder, "--port", "0"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode and "damaged" in done.stderr and "listening" not in done.stderr
