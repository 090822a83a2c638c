"""Keeps one model loaded, and counts the requests that are let in to it."""

import ctypes
import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, NoReturn

from kp.errors import KpError
from kp.server.settings import HttpError

if TYPE_CHECKING:
    from kp.llm import LLM

State = Literal["loading", "ok", "restarting", "draining"]

_POLL_SECONDS = 0.1
_LAST_REPLIES_SECONDS = 1  # for failed requests to send their errors, and let go of the model
# The pause before a restart doubles up to this. An engine that has lasted this long is restarted at once.
_LONGEST_PAUSE_SECONDS = 60
_log = logging.getLogger("kp")


class Service:
    """One thread runs `supervise` and then `drain`. The event loop uses the rest."""

    def __init__(self, load: Callable[[], LLM], max_requests: int) -> None:
        self.llm: LLM | None = None
        self.open_requests = 0  # each of a call's answers is one
        self.restarts = 0
        self._load, self._max_requests = load, max_requests
        self._phase: State = "loading"

    @property
    def state(self) -> State:
        phase, llm = self._phase, self.llm
        return "restarting" if phase == "ok" and (not llm or llm.stats().failure) else phase

    def ready(self) -> LLM:
        llm = self.llm
        if (state := self.state) != "ok" or not llm:
            raise HttpError(503, f"the server is {state}; try again shortly.")
        return llm

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold this many places in the queue."""
        if self.open_requests + count > self._max_requests:
            raise HttpError(
                429,
                f"the queue of {self._max_requests:,} requests is full; try again, or raise --max-requests.",
            )
        self.open_requests += count
        try:
            yield
        finally:
            self.open_requests -= count

    def supervise(self) -> NoReturn:
        """Only the first load's failure is raised: that one is for the operator to mend."""
        self.llm = self._load()
        pause = 0
        while True:
            self._phase, since = "ok", time.monotonic()
            _log.info("kp: ready.")
            while not (failure := self.llm.stats().failure):
                time.sleep(_POLL_SECONDS)
            self._phase = "restarting"
            self.restarts += 1
            self._close()
            self._await_requests(_LAST_REPLIES_SECONDS)
            gc.collect()  # the failure's traceback ties the old model into cycles
            ctypes.CDLL(None).malloc_trim(0)  # or the heap keeps the old tokenizer's pages
            if time.monotonic() - since > _LONGEST_PAUSE_SECONDS:
                pause = 0
            while failure:
                _log.error("kp: %s Restarting the engine in %d s.", failure, pause)
                time.sleep(pause)
                pause = min(2 * pause or 1, _LONGEST_PAUSE_SECONDS)
                try:
                    self.llm, failure = self._load(), None
                except (KpError, OSError) as error:
                    failure = str(error)

    def drain(self, seconds: float) -> None:
        """Let open requests finish. Those that outlast the time, or an interruption, get an error."""
        self._phase = "draining"
        try:
            if self.open_requests:
                _log.info("kp: waiting up to %g s for open requests; signal again to end them.", seconds)
            self._await_requests(seconds)
        finally:
            self._close()

    def _await_requests(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.open_requests and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _close(self) -> None:
        if self.llm:
            self.llm.close()
        self.llm = None
