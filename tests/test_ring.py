"""Rings between two processes. KP_RING_MESSAGES sets how many messages the streams carry in all.

Run as a script, this file is the other process.
"""

import mmap
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from kp import isa
from kp.numa import memory

MESSAGES = int(os.environ.get("KP_RING_MESSAGES", 100_000))
STREAMS = [(64, 0), (4096, 0), (4096, 20_000), (65_536, 20_000)]  # capacity, spin_ns
LENGTH_BYTES = 8


def messages(count, capacity, bulk=False):
    """The same in both processes: mostly short, some empty, about the ring's size, or several times it."""
    rng = np.random.default_rng([count, capacity])
    pool = rng.bytes(5 * capacity)
    for done in range(0, count, 10_000):
        batch = min(count - done, 10_000)
        kinds = [
            rng.integers(0, min(capacity // 4, 300), batch),
            np.zeros(batch, int),
            capacity + rng.integers(-2 * LENGTH_BYTES, 2, batch),
            rng.integers(capacity, 4 * capacity, batch),
        ]
        sizes = kinds[2] if bulk else np.choose(rng.choice(4, batch, p=[0.88, 0.1, 0.01, 0.01]), kinds)
        for start, size in zip(rng.integers(0, capacity, batch).tolist(), sizes.tolist(), strict=True):
            yield pool[start : start + size]


class Ends:
    """One process's ends of two rings, each followed by bytes that nothing may touch."""

    def __init__(self, descriptor, capacity, spin_ns, check):
        core = isa.core()
        size = core.RING_HEADER_BYTES + capacity
        os.ftruncate(descriptor, 2 * (size + 128))
        halves = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(2, -1)
        self.check = check
        self.margins = halves[:, size:]
        self.down, self.up = (core.Ring(half.ctypes.data, capacity, spin_ns, check) for half in halves)
        self._up_counters = halves[1, : core.RING_HEADER_BYTES].view(np.uint32).reshape(2, -1)[:, 0]

    def unread(self):
        """Whether the upward ring's header counts more bytes written than read."""
        written, read = self._up_counters
        return written != read


@contextmanager
def connect(role, count, capacity, spin_ns):
    def check():
        if child.poll() is not None and not ends.unread():
            raise EOFError(f"the other process ended with {child.returncode}")

    descriptor = memory.create("ring-test")
    ends = Ends(descriptor, capacity, spin_ns, check)
    arguments = map(str, (os.getpid(), descriptor, count, capacity, spin_ns))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen(
        [sys.executable, __file__, role, *arguments], pass_fds=[descriptor], env=environment
    )
    try:
        yield ends
        assert child.wait(60) == 0
        assert not ends.unread()
        assert not ends.margins.any()
    finally:
        child.kill()
        child.wait()
        os.close(descriptor)


def play(role, parent, descriptor, count, capacity, spin_ns):
    def check():
        if os.getppid() != parent:
            sys.exit(1)

    ends = Ends(descriptor, capacity, spin_ns, check)
    for message in messages(count, capacity, bulk=role == "bulk"):
        ends.up.send(ends.down.receive()[::-1] if role == "mirror" else message)


@pytest.mark.parametrize(("capacity", "spin_ns"), STREAMS)
def test_messages_of_any_size_arrive_whole_and_in_order(capacity, spin_ns):
    count = MESSAGES // len(STREAMS)
    with connect("stream", count, capacity, spin_ns) as ends:
        for index, message in enumerate(messages(count, capacity)):
            assert ends.up.receive() == message, f"message {index}"


@pytest.mark.parametrize("spin_ns", [0, 20_000])
def test_each_command_gets_its_reply(spin_ns):
    count = MESSAGES // 50
    with connect("mirror", count, 256, spin_ns) as ends:
        for message in messages(count, 256):
            assert not ends.unread()
            ends.down.send(message)
            assert ends.up.receive() == message[::-1]


def test_the_byte_counters_wrap_at_four_gibibytes():
    capacity = 1 << 20
    count = 2**32 // capacity + 8
    with connect("bulk", count, capacity, 20_000) as ends:
        assert all(ends.up.receive() == message for message in messages(count, capacity, bulk=True))


def test_an_empty_message_is_unread_until_it_is_received():
    with connect("mirror", 1, 64, 0) as ends:
        assert not ends.unread()
        ends.down.send(b"")
        while not ends.unread():
            ends.check()
        assert ends.up.receive() == b""


def test_the_check_ends_a_wait_for_a_peer_that_has_gone():
    with connect("stream", 0, 64, 0) as ends:
        with pytest.raises(EOFError):
            ends.up.receive()
        with pytest.raises(EOFError):
            ends.down.send(bytes(65))


if __name__ == "__main__":
    play(sys.argv[1], *map(int, sys.argv[2:]))
