"""The thread that schedules, runs and records steps, for callers on any thread."""

import threading
import time
from collections.abc import Iterable

from kp.engine.host import Host
from kp.engine.scheduler import Scheduler
from kp.engine.sequence import Sequence
from kp.errors import KpError
from kp.program import Only

_IDLE_CHECK_SECONDS = 1.0


class Engine:
    """Owns the host. Whatever ends the thread ends every open request with that error, and the workers."""

    def __init__(self, host: Host, reuse: bool) -> None:
        self.host = host
        blueprint, capacity = host.blueprint, host.blueprint.design.capacity
        latent = any(op.only is Only.EXPANDED for op in blueprint.whole.ops)
        sizes = blueprint.pages, blueprint.page_tokens, capacity.step_tokens, capacity.step_outputs
        self._scheduler = Scheduler(*sizes, reuse, latent)
        self._changed = threading.Condition()  # guards the two fields below
        self._arrivals: list[Sequence] = []
        self._failure: BaseException | None = None
        self._stepping = threading.Lock()  # held while the workers are spoken to
        self._busy_seconds = 0.0
        self._thread = threading.Thread(target=self._run, name="kp-engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: Iterable[Sequence]) -> None:
        if not self._thread.is_alive() and not self._failure:
            raise KpError("an LLM does not survive a fork; create it in the process that uses it.")
        with self._changed:
            if self._failure:
                raise self._failure.with_traceback(None)
            self._arrivals += sequences
            self._changed.notify()

    def take_profile(self) -> dict[str, float]:
        """Seconds by op since the last call. "front end" is the rest of the steps' time."""
        with self._stepping:
            self.submit(())
            profile = self.host.take_profile()
            profile["front end"] = max(self._busy_seconds - sum(profile.values()), 0)
            self._busy_seconds = 0
        return profile

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        with self._changed:
            self._failure = self._failure or KpError("this LLM is closed; create another.")
            self._changed.notify()
        self.host.group.kill()  # ends a step in flight
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        scheduler = self._scheduler
        try:
            while self._await_work():
                with self._stepping:
                    start = time.perf_counter()
                    if work := scheduler.schedule():
                        scheduler.record(work, self.host.step([item.chunk for item in work]))
                    self._busy_seconds += time.perf_counter() - start
        except Exception as error:
            with self._changed:
                self._failure = self._failure or error
        with self._stepping:
            self.host.close()
        for sequence in (*scheduler.running, *scheduler.waiting, *self._arrivals):
            scheduler.end(sequence, self._failure)

    def _await_work(self) -> bool:
        scheduler = self._scheduler
        with self._changed:
            while not (self._failure or self._arrivals or scheduler.running or scheduler.waiting):
                self._changed.wait(_IDLE_CHECK_SECONDS)
                self.host.group.check_alive()
            scheduler.waiting += self._arrivals
            self._arrivals = []
            return not self._failure
