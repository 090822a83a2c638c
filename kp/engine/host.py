"""The front end's handle on one host's workers: loads a model into them, and runs steps."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.config import Config
from kp.checkpoint.formats import refuse_declared_format
from kp.checkpoint.hub import locate
from kp.checkpoint.store import stored_weights
from kp.checkpoint.tensors import Checkpoint
from kp.cpu.executor import tensor_view
from kp.cpu.load import FORMATS, advise_converting, check_tensors
from kp.engine.blueprint import Blueprint, Options
from kp.engine.worker import PACK_TICKS, RESERVE_TICKS, Load, Loaded
from kp.numa import memory
from kp.numa.group import Group
from kp.numa.topology import Topology
from kp.program import Chunk


class Host:
    """Checks everything that it can before the long work: first the config and memory, then the files."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        config: Config,
        options: Options,
        workers: int | None,
        threads: int | None,
    ) -> None:
        if not Path(model).expanduser().is_dir():  # in a folder, converters often leave a stale declaration
            refuse_declared_format(config.values)
        options = replace(options, weights=stored_weights(locate(model), options.weights))
        topology = Topology.read()
        seats = topology.seats(workers, threads)
        self.blueprint = Blueprint(config, options, topology, seats)
        self.blueprint.check_memory()
        folder = locate(model, weights=True)
        self.group = Group("kp.engine", seats)  # they start up while the files are checked
        self._results: dict[str, NDArray[Any]] = {}
        try:
            checkpoint = Checkpoint(folder)
            layout = self.blueprint.layouts[0]
            check_tensors(checkpoint, self.blueprint.whole)
            table = FORMATS[checkpoint.dtype(layout.tables[0].block.tensor)]
            if table != layout.capacity.table:
                self.blueprint = Blueprint(config, options, topology, seats, table)
                self.blueprint.check_memory()
            with advise_converting(checkpoint):
                self.loaded = self._load(
                    Load(folder.absolute(), self.blueprint.design, self.blueprint.pages, topology.l2_bytes)
                )
        except BaseException:
            self.close()
            raise
        if len(topology.nodes) > 1 and not all(report.bound for report in self.loaded):
            logging.getLogger("kp").warning(
                "kp: this system forbids binding memory to NUMA nodes, so pages are placed by first touch; "
                "in a container, add the capability SYS_NICE."
            )

    def step(self, chunks: Sequence[Chunk]) -> dict[str, NDArray[Any]]:
        """The program's results, a row for each output. They are overwritten by the next step."""
        self.group.send(chunks)
        self.group.receive()
        return self._results

    def take_profile(self) -> dict[str, float]:
        """The first worker's seconds by op since the last call. Waits for other workers are included."""
        self.group.send("profile")
        profile: dict[str, float] = self.group.receive()[0]
        return profile

    def close(self) -> None:
        self.group.close()
        self._results.clear()  # the last hold on the host's segment

    def _load(self, order: Load) -> list[Loaded]:
        _, host, *own = self.group.descriptors
        layouts = self.blueprint.layouts
        for descriptor, layout in zip(own, layouts, strict=True):
            own_bytes, host_bytes = layout.place_caches(order.pages)[1]
            memory.resize(descriptor, own_bytes)
        memory.resize(host, host_bytes)
        self.group.send(order)
        for tick in _with_progress(range(RESERVE_TICKS + PACK_TICKS)):
            if tick == RESERVE_TICKS:
                self.group.send("pack")
            self.group.receive()
        reports: list[Loaded] = self.group.receive()
        self.group.expect_progress = True
        segment = memory.attach(host)
        self.group.close_descriptors()
        for name, tensor in layouts[0].program.results.items():
            self._results[name] = tensor_view(layouts[0], tensor, segment)[:, 0]
        self._results["tokens"] = self._results["tokens"].view(np.int32)
        return reports


def _with_progress(ticks: range) -> Iterable[int]:
    if not (sys.stderr and sys.stderr.isatty()):
        return ticks
    from rich.console import Console
    from rich.progress import track

    return track(ticks, "Packing weights", console=Console(stderr=True), transient=True)
