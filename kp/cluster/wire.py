"""What a front end and its ranks say over TCP, beside MPI. Both prove that they know the job's secret."""

import os
import socket
import struct
from contextlib import suppress
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

SECRET = "KP_JOB_SECRET"  # the variable that carries it
BEAT_SECONDS = 0.5
SILENCE_SECONDS = 10  # after which the other end counts as lost


class Pulse(NamedTuple):
    """A rank's heartbeat."""

    progress: int  # ticks of the load, and then exchanges
    awaited: tuple[int, ...]  # the hosts that its exchange in flight is waiting for


class Notice(NamedTuple):
    """A warning for the user."""

    kind: str
    text: str


class Broken(NamedTuple):
    """A rank's exception: most likely from MPI, because another rank has died."""

    cause: str


def authenticated(link: socket.socket, secret: str, front_end: bool) -> Connection:
    """At the front end, no read or write on it blocks for longer than the silence allowed."""
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO) if front_end else ():
        link.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE_SECONDS, 0))
    connection = Connection(os.dup(link.fileno()))
    for prove in (deliver_challenge, answer_challenge)[:: 1 if front_end else -1]:
        prove(connection, secret.encode())
    return connection


def await_loss(lifeline: socket.socket) -> None:
    """Returns once the front end has closed this connection, or its host has stopped answering.

    It carries nothing, and the kernel answers probes for a process that is suspended or busy. A timeout on
    the connection that carries replies would also end a rank whose reply merely waits to be read.
    """
    lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probing = {socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: SILENCE_SECONDS}
    for option, value in probing.items():
        lifeline.setsockopt(socket.IPPROTO_TCP, option, value)
    with suppress(OSError):
        lifeline.recv(1)
