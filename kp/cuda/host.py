"""The front end's handle on the GPU, which its engine's thread drives. There is no worker process."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kp.checkpoint.config import Config
from kp.checkpoint.hub import locate
from kp.checkpoint.store import read_manifest
from kp.checkpoint.tensors import Checkpoint
from kp.cuda.blueprint import GpuBlueprint, options_for_gpu
from kp.engine.blueprint import Blueprint
from kp.engine.host import Question, with_progress
from kp.engine.options import Options
from kp.engine.spreading import Machine, first_fit
from kp.errors import KpError, format_bytes
from kp.numa.topology import Topology
from kp.step import Chunk, Results
lazy from kp.cuda import driver, limits
lazy from kp.cuda.executor import Executor
lazy from kp.cuda.load import load


class GpuHost:
    """Checks everything that it can before the long work: the options and ops, the card, then the files."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        config: Config,
        options: Options,
        workers: int | None,
        threads: int | None,
        hosts: object,
    ) -> None:
        if read_manifest(locate(model)):
            raise KpError(f"{model} is packed for CPUs, and device is 'cuda'; give the original model.")
        options = options_for_gpu(config, options, workers, hosts)
        try:
            free_bytes = driver.find_card().free_bytes
        except ImportError as error:
            raise KpError(
                f"device 'cuda' needs the cuda extra ({error}); run `pip install '.[cuda]'` in kp's folder."
            ) from None
        topology = Topology.read()
        machine = Machine(topology, topology.seats(1, threads))
        expected = first_fit(
            config, options, [machine], lambda _: GpuBlueprint(config, options, *machine, free_bytes)
        )
        expected.check_memory()
        checkpoint = Checkpoint(locate(model, weights=True))
        blueprint = expected.for_files(checkpoint)
        self.blueprint: Blueprint = blueprint
        self.pages, self._seconds = [blueprint.pages], 0.0
        with driver.on_gpu():
            self._executor = Executor(blueprint.layout, blueprint.pages)
            try:
                base, threads = self._executor.memory.address, blueprint.design.capacity.threads
                load(checkpoint, blueprint.layout, base, threads, with_progress)
            except BaseException:
                self._executor.close()
                raise

    def step(self, chunks: Sequence[Sequence[Chunk]]) -> list[Results]:
        start = time.perf_counter()
        with driver.on_gpu():
            results = self._executor.run(chunks[0])
        self._seconds += time.perf_counter() - start
        return [results]

    draft = step  # never called: no dense family has a draft layer

    def ask(self, question: Question) -> list[Any]:
        if question == "profile":  # its kernels overlap, so ops have no times of their own
            seconds, self._seconds = self._seconds, 0.0
            return [{"GPU": seconds}]
        if question == "limits":
            if driver.find_card().free_bytes < limits.PROBE_BYTES:
                raise KpError(
                    f"measuring the GPU takes {format_bytes(limits.PROBE_BYTES)}; lower cache_tokens."
                )
            with driver.on_gpu():
                return [limits.measure_limits()]
        return [[]]

    def check_alive(self) -> None:
        """A fault shows in the step that meets it."""

    def kill(self) -> None:
        """A step ends by itself."""

    def close(self) -> None:
        with suppress(KpError), driver.on_gpu():  # after a fault, CUDA refuses everything
            self._executor.close()
