"""The front end's calls to its ranks, and its watch over them."""

import logging
import secrets
import select
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from kp.cluster.launcher import Job
from kp.cluster.wire import SECRET, SILENCE_SECONDS, Broken, Notice, Pulse, authenticated
from kp.errors import KpError, WorkerError
from kp.numa.group import STALL_SECONDS, python_command, python_environment

START_SECONDS = 60  # for every rank to call in, and as long again for MPI to start
_CHECK_SECONDS = 0.25


class Ranks:
    """Deadlines count checks and not seconds, so that a suspended front end does not blame its hosts."""

    def __init__(self, hosts: Sequence[str]) -> None:
        seen = [hosts[: i + 1].count(name) for i, name in enumerate(hosts)]
        self.names = [
            f"{name} (its rank {n})" if hosts.count(name) > 1 else name
            for name, n in zip(hosts, seen, strict=True)
        ]
        self.pulses = [Pulse(0, ())] * len(hosts)
        self.interrupted = False  # any thread may set it, to end a wait
        self.loaded = False
        self._idle = False  # every rank is well and waits for a call, so it can be asked to leave
        self._starting = False  # MPI is, and keeps the ranks' heartbeats from running until all have joined
        self._held = ExitStack()
        self._sockets: dict[int, socket.socket] = {}
        self._lifelines: list[socket.socket] = []  # a rank leaves when its own ends
        self._connections: dict[int, Connection] = {}
        self._by_descriptor: dict[int, int] = {}
        self._replies: dict[int, Any] = {}
        self._noticed: set[str] = set()
        self._silent_checks = [0] * len(hosts)
        self._stuck_checks, self._checked, self._seen = 0, time.monotonic(), self.pulses.copy()
        # The second lists connections in the order in which they ended: a launcher kills the rest soon after.
        self._readable, self._hung_up = (self._held.enter_context(select.epoll()) for _ in range(2))
        secret = secrets.token_hex(32)
        with ExitStack() as stack:
            addresses = {name: _address_towards(name) for name in hosts}
            doors = {
                a: stack.enter_context(socket.create_server((a, 0), backlog=len(hosts)))
                for a in {*addresses.values()}
            }
            commands = {
                name: python_command("kp.cluster", f"{a}:{doors[a].getsockname()[1]}")
                for name, a in addresses.items()
            }
            self._job = Job(hosts, commands, python_environment() | {SECRET: secret})
            try:
                self._accept([*doors.values()], secret)
            except BaseException:
                self.close()
                raise
        self._idle = True

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Run a method of every `Rank`. The first error ends the wait, and nothing may follow it."""
        self.send(method, [arguments] * len(self.names))
        return self.receive()

    def join(self, *arguments: Any) -> list[Any]:
        """Call `Rank.join`, under the deadline of the start instead of the heartbeat's."""
        self.send("join", [(*arguments, START_SECONDS)] * len(self.names))
        self._starting, checks = True, 0
        while late := set(range(len(self.names))) - set(self._replies):
            if checks * _CHECK_SECONDS > START_SECONDS:
                self._fail(
                    f"MPI did not start within {START_SECONDS} seconds on {self._named(late)}"
                    f"{self._job.last_words()}; {_NETWORK}"
                )
            checks += self.listen(_CHECK_SECONDS)
        self._starting = False
        return self.receive()

    def send(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> None:
        self._replies, self._idle = {}, False
        for rank, given in enumerate(arguments):
            try:
                self._connections[rank].send((method, given))
            except OSError:
                self._lost(rank)

    def receive(self) -> list[Any]:
        self.wait(lambda: False)
        self._idle = True
        return [self._replies.pop(rank) for rank in range(len(self.names))]

    def wait(self, enough: Callable[[], bool]) -> None:
        """Until every rank has replied, or this is enough."""
        while len(self._replies) < len(self.names) and not enough():
            if self.interrupted:
                self._fail("this LLM is closed; create another")
            self.listen(_CHECK_SECONDS)

    def listen(self, seconds: float) -> bool:
        """Take what has come. Returns whether it was time for a check."""
        for descriptor, _ in self._readable.poll(seconds):
            rank = self._by_descriptor[descriptor]
            self._take(rank)
            while not seconds and self._connections[rank].poll():  # after a while, there are several beats
                self._take(rank)
        if due := time.monotonic() - self._checked >= _CHECK_SECONDS:
            self._check(max(round(min(time.monotonic() - self._checked, 1) / _CHECK_SECONDS), 1))
        return due

    def close(self) -> None:
        """Idle ranks leave together, once their workers have freed their memory. Others are cut off."""
        with self._held:
            for link in self._sockets.values() if self._idle else self._lifelines:
                with suppress(OSError):
                    link.shutdown(socket.SHUT_WR)
            self._job.end(leaving=self._idle)

    def _accept(self, doors: list[socket.socket], secret: str) -> None:
        stop = time.monotonic() + START_SECONDS
        while missing := set(range(len(self.names))) - set(self._connections):
            if self._job.ended or time.monotonic() > stop:
                when = "" if self._job.ended else f" within {START_SECONDS} seconds"
                self._fail(
                    f"kp did not start on {self._named(missing)}{when}{self._job.last_words()}; "
                    "every host needs ssh without a password, this Python and kp at the same paths, "
                    "and TCP to this machine"
                )
            for door in select.select(doors, [], [], _CHECK_SECONDS)[0]:
                link = door.accept()[0]
                try:
                    connection = authenticated(link, secret, front_end=True)
                    rank = connection.recv()
                except OSError, EOFError, AuthenticationError, AssertionError:  # a stranger
                    link.close()
                    continue
                if rank is None:
                    connection.close()
                    self._lifelines.append(self._held.enter_context(link))
                    continue
                self._sockets[rank] = self._held.enter_context(link)
                self._connections[rank] = self._held.enter_context(connection)
                if rank not in missing:
                    self._fail(f"the launcher started rank {rank} unasked; check KP_MPIEXEC")
                missing.remove(rank)
                self._by_descriptor[link.fileno()] = rank
                self._readable.register(link, select.EPOLLIN)
                self._hung_up.register(link, select.EPOLLRDHUP)

    def _take(self, rank: int) -> None:
        try:
            message = self._connections[rank].recv()
        except OSError, EOFError:
            self._lost(rank)
        self._silent_checks[rank] = 0
        if isinstance(message, Pulse):
            self.pulses[rank] = message
        elif isinstance(message, Notice):
            if message.kind not in self._noticed:  # once is enough, where every host says the same
                logging.getLogger("kp").warning("kp: on host %s, %s", self.names[rank], message.text)
            self._noticed.add(message.kind)
        elif isinstance(message, KpError):
            self._fail(f"on host {self.names[rank]}, {str(message).removesuffix('.')}", type(message))
        elif isinstance(message, Broken):
            if self._hung_up.poll(1):
                self._lost(rank)
            self._fail(f"the rank on host {self.names[rank]} failed with {message.cause}; {_NETWORK}")
        else:
            self._replies[rank] = message

    def _check(self, checks: int) -> None:
        self._checked = time.monotonic()
        self._silent_checks = [0 if self._starting else count + checks for count in self._silent_checks]
        if silent := {
            r for r, count in enumerate(self._silent_checks) if count * _CHECK_SECONDS > SILENCE_SECONDS
        }:
            self._silent(silent)
        # A host may wait long for another that computes, but not while every host waits.
        waiting = [pulse.awaited for rank, pulse in enumerate(self.pulses) if rank not in self._replies]
        stuck = waiting and all(waiting) and self.pulses == self._seen
        self._seen, self._stuck_checks = self.pulses.copy(), self._stuck_checks + checks if stuck else 0
        if self._stuck_checks * _CHECK_SECONDS > STALL_SECONDS:
            blame = Counter(rank for awaited in waiting for rank in awaited)
            worst = {rank for rank, count in blame.items() if count == max(blame.values())}
            self._fail(
                f"no MPI message has come from {self._named(worst)} for {STALL_SECONDS} seconds; {_NETWORK}"
            )

    def _lost(self, rank: int) -> NoReturn:
        if not (ended := self._hung_up.poll(0)):
            self._silent({rank})
        first = self._by_descriptor[ended[0][0]]
        self._fail(
            f"the rank on {self._named({first})} was killed, crashed or lost its link"
            f"{self._job.last_words()}; {'load the model again' if self.loaded else _NETWORK}"
        )

    def _silent(self, ranks: set[int]) -> NoReturn:
        self._fail(
            f"no heartbeat has come from {self._named(ranks)} for {SILENCE_SECONDS} seconds; "
            "check that it runs and that its link is up, then load the model again"
        )

    def _named(self, ranks: set[int]) -> str:
        return f"host{'s' if len(ranks) > 1 else ''} {', '.join(self.names[rank] for rank in sorted(ranks))}"

    def _fail(self, message: str, kind: type[KpError] = WorkerError) -> NoReturn:
        self._idle = False
        raise kind(f"{message}.") from None


_NETWORK = "check the network between the hosts, and name its interface in KP_MPIEXEC"


def _address_towards(host: str) -> str:
    """This machine's address on the route to a host. Nothing is sent."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not a host name"
        raise KpError(f"cannot reach host {host} ({cause}); give its name or IPv4 address.") from None
