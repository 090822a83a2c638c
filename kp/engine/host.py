"""The front end's handle on one host's workers: loads a model into them, and runs steps."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
lazy from rich.console import Console
lazy from rich.progress import track

from kp.checkpoint.config import Config
from kp.checkpoint.hub import locate
from kp.checkpoint.tensors import Checkpoint
from kp.cpu.executor import tensor_view
from kp.cpu.load import advise_converting
from kp.engine.blueprint import Blueprint
from kp.engine.cost import measure_limits
from kp.engine.options import Options
from kp.engine.spreading import Machine, first_fit
from kp.engine.worker import PACK_TICKS, RESERVE_TICKS, Load, Loaded
from kp.numa import memory
from kp.numa.group import Group
from kp.numa.topology import Seat, Topology
from kp.step import Chunk, Company, Results

LOAD_TICKS = range(RESERVE_TICKS + PACK_TICKS)
_LOG_SECONDS = 30
Question = Literal["profile", "visits", "limits", "workers"]


@dataclass(frozen=True)
class WorkerReport(Loaded, Seat):
    planned_bytes: int
    pss_bytes: int  # processes divide the pages that they share, so these add up


class Host:
    """Checks everything that it can before the long work: first the config and memory, then the files."""

    @classmethod
    def alone(
        cls,
        model: str | os.PathLike[str],
        config: Config,
        options: Options,
        workers: int | None,
        threads: int | None,
    ) -> Host:
        topology = Topology.read()
        machine = Machine(topology, topology.seats(workers, threads))
        blueprint = first_fit(config, options, [machine], partial(machine.fit, config, options, 0))
        return cls(locate(model, weights=True), blueprint, with_progress)

    def __init__(
        self,
        folder: Path,
        blueprint: Blueprint,
        watch: Callable[[range], Iterable[int]],
        crowded: bool = False,
    ) -> None:
        """`watch` passes on the ticks of the load."""
        self.blueprint, topology = blueprint, blueprint.topology
        self.group = Group("kp.engine", blueprint.seats, crowded)  # they start up while the files are checked
        self._results: Results = {}
        try:
            checkpoint = Checkpoint(folder)
            self.blueprint = blueprint.for_files(checkpoint)
            self.pages = [self.blueprint.pages]
            order = Load(folder.absolute(), self.blueprint.design, self.blueprint.pages, topology.l2_bytes)
            with advise_converting(checkpoint):
                self._loaded = self._load(order, watch)
        except BaseException:
            self.close()
            raise
        if len(topology.nodes) > 1 and not all(report.bound for report in self._loaded):
            logging.getLogger("kp").warning(
                "kp: this system forbids binding memory to NUMA nodes, so pages are placed by first touch; "
                "in a container, add the capability SYS_NICE."
            )

    def step(self, chunks: Sequence[Sequence[Chunk]]) -> list[Results]:
        self.begin(chunks[0])
        return [self.finish()]

    draft = step  # the chunks say which it is

    def begin(self, chunks: Sequence[Chunk], company: Company | None = None) -> None:
        self.group.send((chunks, company))

    def finish(self) -> Results:
        """The next step overwrites them."""
        self.group.receive()
        return self._results

    def ask(self, question: Question) -> list[Any]:
        if question == "limits":
            return [measure_limits([cpu for seat in self.group.seats for cpu in seat.cpus])]
        if question == "workers":
            facts = self.group.seats, self._loaded, self.blueprint.footprints(), self.group.pids
            return [
                [
                    WorkerReport(
                        **vars(seat), **vars(loaded), planned_bytes=plan.total, pss_bytes=pss_bytes(pid)
                    )
                    for seat, loaded, plan, pid in zip(*facts, strict=True)
                ]
            ]
        self.group.send(question)
        return self.group.receive()[:1]  # the first worker's profile includes its waits for the others

    def check_alive(self) -> None:
        self.group.check_alive()

    def kill(self) -> None:
        self.group.kill()

    def close(self) -> None:
        self.group.close()
        self._results.clear()  # with the next, the last holds on the host's segment
        self.segment = np.empty(0, np.uint8)

    def _load(self, order: Load, watch: Callable[[range], Iterable[int]]) -> list[Loaded]:
        _, host, *own = self.group.descriptors
        layouts = self.blueprint.layouts
        for descriptor, layout in zip(own, layouts, strict=True):
            own_bytes, host_bytes = layout.place_caches(order.pages)[1]
            memory.resize(descriptor, own_bytes)
        memory.resize(host, host_bytes)
        self.group.send(order)
        for tick in watch(LOAD_TICKS):
            if tick == RESERVE_TICKS:
                self.group.send("pack")
            self.group.receive()
        reports: list[Loaded] = self.group.receive()
        self.group.expect_progress = True
        self.segment = segment = memory.attach(host)
        self.group.close_descriptors()
        for name, tensor in layouts[0].program.results.items():
            self._results[name] = tensor_view(layouts[0], tensor, segment)[:, 0]
        self._results["tokens"] = self._results["tokens"].view(np.int32)
        return reports


def pss_bytes(pid: int) -> int:
    return psutil.Process(pid).memory_full_info().pss


def with_progress(ticks: range) -> Iterable[int]:
    if not (sys.stderr and sys.stderr.isatty()):
        return _logged(ticks)
    return track(ticks, "Packing weights", console=Console(stderr=True), transient=True)


def _logged(ticks: range) -> Iterator[int]:
    """For a server's log, which a large model would leave silent for many minutes."""
    logged = time.monotonic()
    for tick in ticks:
        if time.monotonic() - logged >= _LOG_SECONDS:
            logging.getLogger("kp").info("kp: loading, %d%% done.", 100 * tick // len(ticks))
            logged = time.monotonic()
        yield tick
