"""A rank: its host's front end in all but text and scheduling. Its main thread is the courier."""

import json
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from kp import isa
from kp.checkpoint.config import Config
from kp.checkpoint.hub import locate
from kp.cluster import identity
from kp.cluster.wire import (
    BEAT_SECONDS,
    SECRET,
    SILENCE_SECONDS,
    Broken,
    Notice,
    Pulse,
    authenticated,
    await_loss,
)
from kp.engine.contents import Contents
from kp.engine.host import Host, Question
from kp.engine.options import Options
from kp.engine.spreading import Machine
from kp.errors import KpError, WorkerError
from kp.numa import memory
from kp.numa.topology import Topology
from kp.plan import Spread
from kp.step import Chunk, Company, Results

if TYPE_CHECKING:
    from kp.cluster.courier import Courier

_RANK_VARIABLES = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"
_GREETING_BYTES = 1 << 18  # large enough to take MPI's path for large messages
_SPARES_A_CORE_FROM = 16  # cores, with which a host loses less by giving the courier one than by waking it


class Rank(logging.Handler):
    """The front end calls the public methods, in their order here."""

    def __init__(self, index: int, address: str) -> None:
        super().__init__()
        self._index, self._ticks = index, 0
        self._courier: Courier | None = None
        self._host: Host | None = None
        name, port = address.split(":")
        door, secret = (name, int(port)), os.environ.pop(SECRET)
        lifeline = socket.create_connection(door, SILENCE_SECONDS)
        with authenticated(lifeline, secret, front_end=False) as connection:
            connection.send(None)
        with socket.create_connection(door, SILENCE_SECONDS) as link:
            self._connection = authenticated(link, secret, front_end=False)
        self._sending = threading.Lock()
        self._send(index)
        logging.getLogger("kp").addHandler(self)
        threading.Thread(target=self._beat, daemon=True).start()
        threading.Thread(target=self._watch, args=(lifeline,), daemon=True).start()

    def introduce(self) -> tuple[str, list[str]]:
        return identity.kp_digest(), isa.available()

    def join(
        self, hosts: int, chosen: str, workers: int | None, threads: int | None, seconds: int
    ) -> Machine:
        """Start MPI, greet every other rank, and take this rank's share of its machine."""
        os.environ["KP_ISA"] = chosen
        signal.alarm(2 * seconds)  # no other thread runs while MPI starts, so none sees the front end go
        try:
            import mpi4py

            mpi4py.rc.thread_level = "funneled"
            from kp.cluster.courier import Courier
        except (ImportError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise WorkerError(
                f"MPI did not load ({cause}); every host needs the launcher's libmpi.so.12 or libmpi.so.40 "
                "on LD_LIBRARY_PATH. Debian's MPICH calls it libmpich.so.12, so needs a link."
            ) from None
        signal.alarm(0)
        self._courier = courier = Courier(self._check_workers)
        if (courier.rank, courier.size) != (self._index, hosts):
            raise WorkerError(
                f"MPI sees {courier.size} rank(s) and not {hosts}: its library is not the launcher's; "
                "set KP_MPIEXEC and MPI4PY_LIBMPI to one installation."
            )
        topology, self._crowded = self._share_of_machine(courier)
        seats = topology.seats(workers, threads)
        taken = sum(len(seat.cpus) for seat in seats)
        if threads is None and taken >= max(_SPARES_A_CORE_FROM, len(seats) + 1):
            seats = topology.seats(workers, taken - 1)
        self._machine = Machine(topology, seats)
        return self._machine

    def fit(self, config: Config, options: Options, spread: Spread) -> str | None:
        """Returns why it does not fit, after which another spread may be tried."""
        try:
            self._blueprint = self._machine.fit(config, options, self._index, spread)
        except KpError as refusal:
            return str(refusal)
        return None

    def find(self, model: str) -> dict[str, str]:
        self._folder = locate(model, weights=True)
        return identity.checkpoint_digests(self._folder)

    def load(self) -> tuple[int, Contents]:
        """Returns what the files may have changed: the cache's tokens, and what is held."""
        assert self._courier
        self._host = host = Host(self._folder, self._blueprint, self._count, self._crowded)
        free = {cpu for node in self._machine.topology.nodes for cpu in node.cores}
        free -= {cpu for seat in self._machine.seats for cpu in seat.cpus}
        spin_ns = host.group.spin_ns if free else 0
        os.sched_setaffinity(0, free or {cpu for seat in self._machine.seats for cpu in seat.cpus})
        self._courier.attach(host.blueprint.layouts[0], host.segment, host.group.hatch(spin_ns), spin_ns)
        return host.blueprint.cache_tokens, host.blueprint.contents

    def step(self, chunks: Sequence[Chunk], company: Company | None) -> Results:
        """A draft step has no company."""
        assert self._host and self._courier
        if not (chunks or company):
            return {}
        self._host.begin(chunks, company)
        if company:
            self._courier.serve(company)
        rows = sum(chunk.outputs for chunk in chunks)
        results = {name: values[:rows] for name, values in self._host.finish().items()}
        if all(chunk.sampling or not chunk.outputs for chunk in chunks):
            results["logits"] = results["logits"][:0]  # nobody reads them, and they are large
        return results

    def ask(self, question: Question) -> Any:
        assert self._host
        return self._host.ask(question)[0]

    def serve(self) -> NoReturn:
        """After a failure it stays, so that the front end blames the first host to go and not this one."""
        try:
            while True:
                while not self._connection.poll(1):
                    self._check_workers()
                method, arguments = self._connection.recv()
                self._send(getattr(self, method)(*arguments))
        except EOFError:
            self._leave(together=True)
        except KpError as error:
            self._send(error)
        except Exception as error:
            traceback.print_exc()
            self._send(Broken(" ".join(repr(error).split())[:200]))
        with suppress(EOFError, OSError):
            while True:
                self._connection.recv()
        self._leave()

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Notice(str(record.msg), record.getMessage().removeprefix("kp: ")))

    def _share_of_machine(self, courier: Courier) -> tuple[Topology, bool]:
        """And whether its cores are other ranks' too. Neither equal names nor different ones say that
        ranks share a machine, so each shows a segment, and looks for the others'."""
        topology, token = Topology.read(), secrets.token_hex(16)
        cores = [cpu for node in topology.nodes for cpu in node.cores]
        descriptor = memory.create(token)
        greeting = json.dumps([f"/proc/{os.getpid()}/fd/{descriptor}", token, cores]).encode()
        here = {}
        for rank, other in enumerate(courier.swap(greeting.ljust(_GREETING_BYTES))):
            path, their_token, their_cores = json.loads(other)
            with suppress(OSError):
                if their_token in os.readlink(path):
                    here[rank] = their_cores
        courier.swap(b" ")  # every rank has looked
        os.close(descriptor)
        if len(cores) == 1 < (psutil.cpu_count(logical=False) or 1) // len(here):
            logging.getLogger("kp").warning(
                "the launcher has bound kp to one core; remove any --bind-to from KP_MPIEXEC and MPI's "
                "settings, and under Slurm allocate with --exclusive and set SLURM_CPU_BIND=none."
            )
        alike = all(others == cores for others in here.values())  # else the launcher has divided them
        return topology.part([*here].index(self._index), len(here), alike), alike and len(here) > len(cores)

    def _count(self, ticks: range) -> Iterator[int]:
        for tick in ticks:
            yield tick
            self._ticks = tick + 1

    def _check_workers(self) -> None:
        if self._host:
            self._host.check_alive()

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            courier = self._courier
            progress = self._ticks + (courier.transfers if courier and self._host else 0)
            self._send(Pulse(progress, courier.awaited if courier else ()))

    def _watch(self, lifeline: socket.socket) -> None:
        await_loss(lifeline)
        self._leave()

    def _send(self, message: Any) -> None:
        try:
            with self._sending:
                self._connection.send(message)
        except OSError:
            self._leave()

    def _leave(self, together: bool = False) -> NoReturn:
        """A rank that leaves alone has the launcher kill the others, whose workers then take a moment."""
        if self._host:
            self._host.kill()
        if together and self._courier:
            signal.alarm(SILENCE_SECONDS)
            if self._host:
                self._host.close()
            self._courier.close()
        os._exit(0 if together else 1)


def main() -> None:
    index = next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), None)
    if index is None:
        sys.exit("kp: a rank is started by mpiexec; run kp with --hosts.")
    Rank(index, json.loads(sys.argv[1])).serve()
