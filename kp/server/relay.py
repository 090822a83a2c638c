"""Carries pieces from the engine's thread to the event loop, a step's worth at a time."""

import asyncio
from collections import deque

from kp.request import Piece

# The index of a call's request, and what the engine says of it.
Letter = tuple[int, Piece | BaseException | None]
Inbox = asyncio.Queue[Letter]

# About what the engine takes to hand out a large step's tokens and start the next step. A loop that began
# to write sooner would contend with it for the GIL while every worker waited.
_GATHER_SECONDS = 0.002


class Relay:
    def __init__(self) -> None:
        self._mail: deque[tuple[Inbox, Letter]] = deque()
        self._due = False

    def post(
        self, loop: asyncio.AbstractEventLoop, inbox: Inbox, index: int, item: Piece | BaseException
    ) -> None:
        """From any thread."""
        self._mail.append((inbox, (index, item)))
        if not self._due:
            self._due = True
            loop.call_soon_threadsafe(loop.call_later, _GATHER_SECONDS, self._deliver)

    def _deliver(self) -> None:
        self._due = False  # first, so that a letter posted from now on is either seen below or wakes the loop
        while self._mail:
            inbox, letter = self._mail.popleft()
            inbox.put_nowait(letter)
