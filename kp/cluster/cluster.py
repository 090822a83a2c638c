"""The front end's handle on several hosts: checks them, loads a model into them, and runs steps."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kp import isa
from kp.checkpoint.config import Config
from kp.cluster.identity import config_digest, kp_digest
from kp.cluster.overlap import Overlap
from kp.cluster.ranks import Ranks
from kp.engine.blueprint import Blueprint
from kp.engine.host import LOAD_TICKS, Question, with_progress
from kp.engine.options import Options, host_names
from kp.engine.spreading import first_fit, recorded_load, routers, routers_of
from kp.errors import KpError, WorkerError
from kp.numa.topology import Topology
from kp.plan import Spread
from kp.step import Chunk, Company, Results


class Cluster:
    """Checks kp, MPI, memory and then the files on every host, before any of them loads."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        config: Config,
        options: Options,
        workers: int | None,
        threads: int | None,
        hosts: object,
    ) -> None:
        names = host_names(hosts)
        # What can be refused before any rank starts:
        Topology.read().seats(workers, threads)
        recorded_load(options, routers_of(config))
        self._ranks = ranks = Ranks(names)
        try:
            chosen = self._instruction_set()
            machines = ranks.join(len(names), chosen, workers, threads)

            def fit(spread: Spread) -> Spread:
                refusals = ranks.call("fit", config, options, spread)
                for name, refusal in zip(ranks.names, refusals, strict=True):
                    if refusal:
                        raise KpError(f"on host {name}, {refusal}")
                return spread

            spread = first_fit(config, options, machines, fit)
            folder = Path(model).expanduser()
            self._compare(config, ranks.call("find", str(folder.absolute() if folder.is_dir() else model)))
            ranks.send("load", [()] * len(names))
            for tick in with_progress(LOAD_TICKS):
                ranks.wait(lambda: min(pulse.progress for pulse in ranks.pulses) > tick)  # noqa: B023
            (tokens, contents), ranks.loaded = zip(*ranks.receive(), strict=True), True
            smallest = tokens.index(min(tokens))
            options = replace(options, cache_tokens=tokens[smallest])
            topology, seats = machines[smallest]
            self.blueprint = Blueprint(config, options, topology, seats, smallest, spread, contents[smallest])
        except BaseException:
            self.close()
            raise
        self.pages = [-(-count // self.blueprint.page_tokens) for count in tokens]
        shares = (router.top_k / router.experts for router in routers(self.blueprint.whole).values())
        self._overlap = Overlap(min(shares, default=1) / len(names))

    def step(self, chunks: Sequence[Sequence[Chunk]]) -> list[Results]:
        rows = [(sum(len(c.tokens) for c in own) // 4, sum(c.outputs for c in own)) for own in chunks]
        tokens, start = sum(count for count, _ in rows), time.perf_counter()
        company = Company(rows, self._overlap.choose(tokens))
        self._ranks.send("step", ((own, company) for own in chunks))
        results: list[Results] = self._ranks.receive()
        self._overlap.record(tokens, company.early, time.perf_counter() - start)
        return results

    def draft(self, chunks: Sequence[Sequence[Chunk]]) -> list[Results]:
        self._ranks.send("step", ((own, None) for own in chunks))
        results: list[Results] = self._ranks.receive()
        return results

    def ask(self, question: Question) -> list[Any]:
        return self._ranks.call("ask", question)

    def check_alive(self) -> None:
        self._ranks.listen(0)

    def kill(self) -> None:
        self._ranks.interrupted = True

    def close(self) -> None:
        self._ranks.close()

    def _instruction_set(self) -> str:
        """The best that every host runs: rows travel in the form that it gives them."""
        digests, offers = zip(*self._ranks.call("introduce"), strict=True)
        ours = kp_digest()
        for name, digest in zip(self._ranks.names, digests, strict=True):
            if digest != ours:
                raise WorkerError(f"host {name} has another kp than this machine; update and build it there.")
        wanted = isa.chosen() if os.environ.get("KP_ISA") else None
        common = [one for one in offers[0] if all(one in offer for offer in offers) and wanted in (None, one)]
        if not common:
            raise KpError(f"KP_ISA is {wanted!r}, which not every host runs; unset it.")
        if not wanted and len({offer[0] for offer in offers}) > 1:
            logging.getLogger("kp").warning("kp: the hosts' CPUs differ, so all of them use %s.", common[0])
        return str(common[0])

    def _compare(self, config: Config, digests: list[dict[str, str]]) -> None:
        usual = max(digests, key=digests.count)
        for name, own in zip(self._ranks.names, digests, strict=True):
            if differing := sorted({file for file, _ in own.items() ^ usual.items()}):
                other = self._ranks.names[digests.index(usual)]
                raise KpError(
                    f"host {name} has another checkpoint than host {other}: {differing[0]} differs; "
                    "copy it again."
                )
        if usual["config.json"] != config_digest(config):  # its config and tokenizer are the ones in use
            raise KpError(
                "this machine has another checkpoint than the hosts: config.json differs; copy it again."
            )
