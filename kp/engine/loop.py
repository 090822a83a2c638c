"""The thread that schedules, runs and records steps, for callers on any thread."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Many
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kp.engine.blueprint import Blueprint
from kp.engine.dispatcher import Dispatcher
from kp.engine.host import Question
from kp.engine.load_file import add_load
from kp.engine.pace import Pace
from kp.engine.scheduler import Scheduler
from kp.engine.sequence import Sequence
from kp.engine.speculation import Speculation
from kp.engine.spreading import holdings, routers
from kp.engine.stats import ExpertLoad, Stats
from kp.errors import KpError
from kp.ops import Only
from kp.plan import Copies
from kp.step import Chunk, Results

# For each of these guides: a mask for its next token, and one after each guess of its draft for as long as
# they are allowed; or none if its answer is over. It may not raise.
Masks = Callable[[list[Any]], list[list[bytes]]]

_IDLE_CHECK_SECONDS = 1.0


class Hosts(Protocol):
    """One host, or a cluster. Lists have an item for each host."""

    blueprint: Blueprint  # of the host with the smallest cache
    pages: list[int]

    def step(self, chunks: Many[Many[Chunk]]) -> list[Results]: ...

    def draft(self, chunks: Many[Many[Chunk]]) -> list[Results]: ...

    def ask(self, question: Question) -> list[Any]: ...

    def check_alive(self) -> None: ...

    def kill(self) -> None:
        """End a step in flight. The one method that any thread may call."""

    def close(self) -> None: ...


class Engine:
    """Owns the hosts. Whatever ends the thread ends every open request with that error, and the workers."""

    def __init__(self, hosts: Hosts, reuse: bool, masks: Masks) -> None:
        self._hosts, self._masks = hosts, masks
        blueprint, design = hosts.blueprint, hosts.blueprint.design
        latent = any(op.only is Only.EXPANDED for op in blueprint.whole.ops)
        sizes = blueprint.page_tokens, design.capacity.step_tokens, design.capacity.step_outputs
        schedulers = [Scheduler(pages, *sizes, reuse, latent) for pages in hosts.pages]
        self._dispatcher = Dispatcher(
            schedulers, [*map(sum, design.spread.threads)], design.capacity.visitors
        )
        self._pace = Pace(design.capacity.step_tokens)
        ngram, mtp = (
            blueprint.options.speculate in ("auto", "ngram"),
            hosts.draft if design.spread.mtp else None,
        )
        self._speculation = Speculation(ngram, mtp) if ngram or mtp else None
        self._changed = threading.Condition()  # guards the three fields below
        self._arrivals: list[Sequence] = []
        self._errands: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._failure: BaseException | None = None
        self._busy_seconds = 0.0
        self._thread = threading.Thread(target=self._run, name="kp-engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: Iterable[Sequence]) -> None:
        self._hand_over(lambda: self._arrivals.extend(sequences))

    def ask(self, question: Question) -> list[Any]:
        """Each host's answer, once the step in flight has ended."""
        return self._between_steps(lambda: self._hosts.ask(question))

    def take_profile(self) -> dict[str, float]:
        """The hosts' mean seconds by op since the last call. "front end" is the rest of the steps' time."""

        def take() -> dict[str, float]:
            hosts = self._hosts.ask("profile")
            profile = {op: sum(host[op] for host in hosts) / len(hosts) for op in hosts[0]}
            profile["front end"] = max(self._busy_seconds - sum(profile.values()), 0)
            self._busy_seconds = 0
            return profile

        return self._between_steps(take)

    def expert_load(self) -> ExpertLoad | None:
        if not self._holdings:
            return None
        hosts, by_expert, by_worker = self.ask("visits"), [], []
        for name, (copies, held) in self._holdings.items():
            visits = np.sum([host[name].copies for host in hosts], axis=0)
            by_expert.append(np.bincount([copy.expert for copy in copies], visits))
            by_worker.append((visits @ held).round())
        return ExpertLoad(np.array(by_expert, np.int64), np.array(by_worker, np.int64))

    def stats(self) -> Stats:
        """Read while the engine's thread runs on, so the figures may be a request apart."""
        hosts, page = self._dispatcher.schedulers, self._hosts.blueprint.page_tokens
        counts: dict[str, Any] = sum((host.counts.copy() for host in hosts), Counter[str]())
        stats = Stats(
            running=sum(len(host.running) for host in hosts),
            waiting=sum(map(len, (self._arrivals, self._dispatcher.waiting, *(h.waiting for h in hosts)))),
            cache_tokens=sum(self._hosts.pages) * page,
            held_tokens=(sum(self._hosts.pages) - sum(host.pool.available for host in hosts)) * page,
            reusable_tokens=sum(host.pool.reusable for host in hosts) * page,
            **counts,
        )
        return replace(stats, failure=str(self._failure)) if self._failure else stats

    def close(self, record_load: Path | None = None) -> None:
        """With a path, first add the experts' load to that file."""
        if not self._thread.is_alive():
            return
        try:
            if record_load and not self._failure:
                hosts = self.ask("visits")
                pairs = {
                    name: np.sum([host[name].pairs for host in hosts], axis=0)
                    for name in routers(self._hosts.blueprint.whole)
                }
                add_load(record_load, {name: p + p.T - np.diag(p.diagonal()) for name, p in pairs.items()})
        finally:
            self._stop()

    @cached_property
    def _holdings(self) -> dict[str, tuple[Copies, NDArray[np.float64]]]:
        """For a large cluster this takes a second, and the server's page asks for the load every second."""
        design, whole = self._hosts.blueprint.design, self._hosts.blueprint.whole
        return {name: holdings(design, name, router) for name, router in routers(whole).items()}

    def _stop(self) -> None:
        with self._changed:
            self._failure = self._failure or KpError("this LLM is closed; create another.")
            self._changed.notify()
        self._hosts.kill()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _between_steps[T](self, errand: Callable[[], T]) -> T:
        if threading.current_thread() is self._thread:  # as when a callback, or the collector, closes an LLM
            raise KpError("the engine cannot be asked from its own thread; ask from another.")
        future: Future[T] = Future()
        self._hand_over(lambda: self._errands.append((errand, future)))
        return future.result()

    def _hand_over(self, add: Callable[[], None]) -> None:
        if not self._thread.is_alive() and not self._failure:
            raise KpError("an LLM does not survive a fork; create it in the process that uses it.")
        with self._changed:
            if self._failure:
                raise self._failure.with_traceback(None)
            add()
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._await_work():
                while self._errands:
                    errand, future = self._errands[0]
                    future.set_result(errand())
                    del self._errands[0]
                self._step()
        except Exception as error:
            with self._changed:
                self._failure = self._failure or error
        self._hosts.close()
        self._dispatcher.waiting += self._arrivals
        self._arrivals = []
        for scheduler, sequence in self._dispatcher.drain():
            scheduler.end(sequence, self._failure)
        for _, future in self._errands:
            future.set_exception(self._failure)

    def _step(self) -> None:
        start, schedulers = time.perf_counter(), self._dispatcher.schedulers
        watched = any(sequence.watched for host in schedulers for sequence in host.running)
        most = self._pace.prompt_tokens if watched else self._hosts.blueprint.design.capacity.step_tokens
        if not any(works := self._dispatcher.schedule(most)):
            return
        results = self._hosts.step([[item.chunk for item in work] for work in works])
        for scheduler, work, result in zip(schedulers, works, results, strict=True):
            scheduler.record(work, result)
        seconds = time.perf_counter() - start
        self._pace.record(max(sum(item.prompt_tokens for item in work) for work in works), seconds)
        if self._speculation:
            self._speculation.propose(schedulers, works, seconds)
        self._restrict(schedulers)
        self._busy_seconds += time.perf_counter() - start

    def _restrict(self, schedulers: Many[Scheduler]) -> None:
        """Say what the next step may draw, for all answers at once. Each starts with its first mask."""
        guided = [
            (scheduler, sequence)
            for scheduler in schedulers
            for sequence in scheduler.running
            if sequence.guide and len(sequence.tokens) > sequence.prompt_length
        ]
        guides = [sequence.guide for _, sequence in guided]
        for (scheduler, sequence), masks in zip(guided, self._masks(guides), strict=True):
            sequence.restrict(masks)
            if not masks:
                scheduler.end(sequence)

    def _await_work(self) -> bool:
        with self._changed:
            while not (self._failure or self._arrivals or self._errands or self._dispatcher.busy):
                self._changed.wait(_IDLE_CHECK_SECONDS)
                self._hosts.check_alive()
            self._dispatcher.waiting += self._arrivals
            self._arrivals = []
            return not self._failure
