"""Runs a few ops in this process, in memory where whatever they have not written is NaN."""

import mmap
import os
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from kp.checkpoint.tensors import Checkpoint
from kp.cpu import load
from kp.cpu.executor import Crew, Executor
from kp.cpu.layout import Capacity, Layout, round_up, stride_bytes
from kp.ops import Block, Home, Only, Rows, Tensor
from kp.plan import Shard
from kp.program import Program
from kp.step import Chunk

POISON = 0x7FC07FC0  # NaN as one fp32, and as two bf16 or fp16
THREADS = [1, 2, 3, 7]


def sized(usual, emulated):
    """An emulator takes some 20 ns for each float product, so the largest cases shrink under one."""
    return emulated if os.environ.get("KP_EMULATED") == "1" else usual


def chunk(core, count, position=0, *, tokens=None, pages=None, outputs=0, expanded=False, sampling=None):
    tokens = np.zeros(count) if tokens is None else tokens
    pages = np.zeros((position + count) // core.PAGE + 1) if pages is None else pages
    return Chunk(int32_bytes(tokens), position, int32_bytes(pages), outputs, expanded, sampling)


def int32_bytes(values):
    return np.asarray(values, np.int32).tobytes()


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def _memory(size_bytes, word):
    memory = np.frombuffer(mmap.mmap(-1, round_up(size_bytes + 1, 4), flags=mmap.MAP_PRIVATE), np.uint8)
    memory.view(np.uint32)[:] = word
    return memory


class Machine:
    """The memory and the barriers of a host's workers."""

    def __init__(self, core, workers, threads, worker_bytes, host_bytes, l2_bytes=512 << 10):
        self.segments = [_memory(worker_bytes, POISON) for _ in range(workers)]
        self.host = _memory(host_bytes, POISON)
        self._barriers = [_memory(core.BARRIER_BYTES, 0) for _ in range(workers + 1)]
        self._cpus = [np.resize(sorted(os.sched_getaffinity(0)), threads).tolist()] * workers
        self._l2_bytes = l2_bytes

    def crew(self, worker):
        own, shared = (self._barriers[index].ctypes.data for index in (worker, -1))
        return Crew(self._cpus, own, shared, 0, self._l2_bytes, 0)  # no spinning: threads outnumber cores


class Rig:
    """A program under construction, with the checkpoint that it reads."""

    def __init__(self, core, format="fp32", worker=0, workers=1):
        self.core = core
        self.program = Program(Shard(worker, workers), format)
        self._tensors = {}
        self._kept = []

    def block(self, values, scales=None):
        name = f"t{len(self._tensors)}.weight"
        self._tensors[name] = np.ascontiguousarray(values)
        if scales is not None:
            self._tensors[f"{name}_scale"] = scales
        return Block(name, values.shape, range(len(np.atleast_2d(values))), range(values.shape[-1]))

    def weight(self, *matrices, format=None):
        return self.program.weight([[self.block(matrix)] for matrix in matrices], format)

    def new(self, width, rows=Rows.TOKENS, home=Home.LOCAL):
        return self.keep(self.program.new(width, rows, home))

    def keep(self, tensor):
        """Give a tensor memory of its own, so that a test may write it before a step and read it after."""
        self._kept.append(tensor.buffer)
        return tensor

    @contextmanager
    def start(
        self, tokens, *, outputs=1, threads=1, pages=0, kv="fp32", table="fp32", machine=None, **options
    ):
        """Yield an executor. On leaving, check that nothing was written beside the kept tensors."""
        layout = self._lay_out(Capacity(tokens, outputs, max(pages, 1) * self.core.PAGE, kv, table, threads))
        machine = machine or Machine(self.core, 1, threads, *layout.place_caches(pages)[1], **options)
        worker = self.program.shard.worker
        self.layout, self._own = layout, machine.segments[worker]
        affinity = os.sched_getaffinity(0)
        with TemporaryDirectory() as folder:
            save_file(self._tensors or {"none": np.zeros(1, np.float32)}, f"{folder}/model.safetensors")
            checkpoint = Checkpoint(folder)
            for weight in layout.weights:
                self.packed(weight)[:] = 0
            for job in load.jobs(checkpoint, layout, self._own, machine.host):
                job()
            crew = machine.crew(worker)
            executor = Executor(layout, checkpoint, pages, machine.segments, machine.host, crew)
        try:
            yield executor
            for buffer in self._kept:
                margin = executor.view(Tensor(buffer, stride_bytes(buffer) // 4))[..., buffer.width :]
                assert (margin.view(np.uint32) == POISON).all(), "an op wrote past the end of a row"
        finally:
            executor.close()
            os.sched_setaffinity(0, affinity)

    def run(self, inputs, *results, chunks=None, **options):
        """One step over {tensor: rows}. Returns a copy of each result, as [rows, heads * width]."""
        chunks = chunks or [chunk(self.core, len(next(iter(inputs.values()))))]
        tokens, outputs = sum(len(c.tokens) // 4 for c in chunks), sum(c.outputs for c in chunks)
        for result in results:
            self.keep(result)
        with self.start(tokens, outputs=max(outputs, 1), **options) as executor:
            for tensor, values in inputs.items():
                write(executor, tensor, values)
            executor.run(chunks)
            return [np.array(view).reshape(len(view), -1) for view in map(executor.view, results)]

    def packed(self, weight):
        start = self.layout.places[weight].offset
        return self._own[start : start + self.layout.weight_bytes(weight)]

    def _lay_out(self, capacity):
        # A buffer lives from its first op to its last: here from an empty copy to the end of the step.
        program = Program(self.program.shard, self.program.format)
        for index, buffer in enumerate(dict.fromkeys(self._kept)):
            program.copy(nothing := Tensor(buffer, 0), nothing, Only.ALL)
            program.results[f"kept {index}"] = nothing
        program.ops += self.program.ops
        program.results |= self.program.results
        return Layout(self.core, program, capacity)


def write(executor, tensor, values):
    executor.view(tensor)[: len(values)] = values.reshape(len(values), tensor.heads, tensor.width)


def multiply(core, format, x, w, **options):
    """x times w transposed, by the kernels."""
    rig = Rig(core, format)
    source = rig.new(x.shape[1])
    return rig.run({source: x}, rig.program.linear("product", source, [rig.block(w)]), **options)[0]


def pack(core, format, make_blocks):
    """The packed bytes of the blocks that make_blocks(rig) stacks."""
    rig = Rig(core, format)
    blocks = make_blocks(rig)
    rig.program.linear("product", rig.new(blocks[0].size[1]), blocks)
    with rig.start(1):
        return rig.packed(rig.layout.weights[0]).copy()
