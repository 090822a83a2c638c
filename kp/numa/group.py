"""Starts a host's workers, talks to them, and watches them. Both ends are here."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import psutil

from kp import isa
from kp.errors import KpError, WorkerError
from kp.numa import memory
from kp.numa.control import Control
from kp.numa.topology import Seat

# A step in which no thread starts a task for this long has stalled. Tasks take milliseconds, and
# at the very longest contexts a second or two.
STALL_SECONDS = 15
_CHECK_SECONDS = 0.25  # how often a waiting ring calls its check: NAP_NS in kernels/sync.pxi
# Longer than the front end takes between steps, so that no thread sleeps while there is work.
_SPIN_NS = 2_000_000
_SHARING_SPIN_NS = 2_000  # too short to yield, which beside a busy program loses a whole time slice


class Group:
    """The front end's side. Every worker runs `python -m MODULE`, which calls `Member.main`."""

    def __init__(self, module: str, seats: Sequence[Seat], crowded: bool = False) -> None:
        """`crowded` says that other groups run on the same cores."""
        self.seats = seats
        cpus = [cpu for seat in seats for cpu in seat.cpus]
        spin_ns = _SHARING_SPIN_NS if os.environ.get("KP_SHARED_CORES") == "1" else _SPIN_NS
        self.spin_ns = 0 if crowded or len(set(cpus)) < len(cpus) else spin_ns  # a shared core has other work
        self.expect_progress = False  # whether a wait may end in a stall, or the workers may be reading disks
        self._core = isa.core()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._control: Control | None = None
        self._seen: object = None
        self._idle_checks = 0
        # The control segment, the host's, and each worker's.
        self.descriptors = [memory.create(name) for name in ("control", "host", *map(str, range(len(seats))))]
        try:
            self._control = Control(self._core, self.descriptors[0], len(seats), create=True)
            self._channels = [self._control.channel(i, True, 0, self._check_wait) for i in range(len(seats))]
            for worker in range(len(seats)):
                self._processes.append(self._start(module, worker))
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def send(self, command: Any) -> None:
        message = pickle.dumps(command)
        self._idle_checks = 0
        for channel in self._channels:
            channel.send_bytes(message)

    def receive(self) -> list[Any]:
        """One reply from every worker."""
        replies = []
        for channel in self._channels:
            if isinstance(reply := channel.receive(), KpError):
                raise reply
            replies.append(reply)
        return replies

    def hatch(self, spin_ns: int) -> Any:
        """The courier's side of the mailbox, valid until `close`."""
        assert self._control
        return self._core.Hatch(self._control.mailbox, spin_ns, self._check_wait)

    def check_alive(self) -> None:
        for worker, process in enumerate(self._processes):
            if (code := process.poll()) is None:
                continue
            if code == -signal.SIGKILL:
                self._fail(worker, "was killed; if nobody killed it, the machine ran out of memory")
            how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
            self._fail(worker, f"died ({how}); load the model again")

    def kill(self) -> None:
        """Workers hold nothing that outlives them. Any thread may call this."""
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        """No other thread may be sending or receiving: this unmaps the rings."""
        self.kill()
        for process in self._processes:
            process.wait()
        self._channels, self._control = [], None
        self.close_descriptors()

    def close_descriptors(self) -> None:
        """Once the segments are mapped, so that a forked child cannot keep them alive."""
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _start(self, module: str, worker: int) -> subprocess.Popen[bytes]:
        seats = [(seat.node, seat.cpus) for seat in self.seats]
        return subprocess.Popen(
            python_command(module, [worker, os.getpid(), self.descriptors, seats, self.spin_ns]),
            env=os.environ | python_environment() | {"KP_ISA": isa.chosen()},
            pass_fds=self.descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is the front end's to handle
        )

    def _check_wait(self) -> None:
        """Counts checks and not seconds, so that a suspended front end does not blame its workers."""
        self.check_alive()
        assert self._control
        progress = [self._core.progress(self._control.barrier(i)) for i in range(len(self.seats))]
        stopped = [
            i for i, pid in enumerate(self.pids) if psutil.Process(pid).status() == psutil.STATUS_STOPPED
        ]
        seen = progress, self._core.progress(self._control.host_barrier)
        stuck = seen == self._seen and (self.expect_progress or stopped)
        self._seen, self._idle_checks = seen, self._idle_checks + 1 if stuck else 0
        if self._idle_checks * _CHECK_SECONDS >= STALL_SECONDS:
            worker = stopped[0] if stopped else progress.index(min(progress))
            tied = progress.count(min(progress)) > 1  # at the host's barrier, where nobody is told apart
            state = "is stopped, and made" if stopped else "or one that it waits for " * tied + "made"
            self._fail(worker, f"{state} no progress for {STALL_SECONDS} seconds; load the model again")

    def _fail(self, worker: int, what: str) -> NoReturn:
        raise WorkerError(
            f"worker {worker} (NUMA node {self.seats[worker].node}, pid {self.pids[worker]}) {what}."
        )


def python_command(module: str, argument: Any) -> list[str]:
    return [sys.executable, "-P", "-m", module, json.dumps(argument, separators=(",", ":"))]


def python_environment() -> dict[str, str]:
    """Finds this process's modules, but none in the working directory, which may be a checkpoint's."""
    path = [*(path for path in sys.path if path), os.path.dirname(os.path.dirname(isa.__file__))]
    return {"PYTHONPATH": os.pathsep.join(path), "OPENBLAS_NUM_THREADS": "1"}


class Member:
    """A worker's side."""

    def __init__(self, argument: str) -> None:
        self.worker, parent, descriptors, seats, self.spin_ns = json.loads(argument)
        self.seats = [Seat(node, tuple(cpus)) for node, cpus in seats]
        os.sched_setaffinity(0, self.seats[self.worker].cpus)
        threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
        control, self.host_descriptor, *self.descriptors = descriptors
        self.control = Control(isa.core(), control, len(seats))
        self.channel = self.control.channel(self.worker, False, self.spin_ns, lambda: None)

    @classmethod
    def main(cls, serve: Callable[[Member], None]) -> None:
        member = cls(sys.argv[1])
        try:
            serve(member)
        except KpError as error:
            member.channel.send(error)
            signal.pause()  # the front end reports the error itself, not this worker's exit


def _leave_with(parent: int) -> None:
    """Polls, because the kernel's parent-death signal fires when the parent's *thread* ends."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
