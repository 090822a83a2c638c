"""Decides, from a config and a machine, how a model is laid out and how large its cache is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kp import isa, models
from kp.checkpoint.config import Config
from kp.checkpoint.tensors import Checkpoint
from kp.cpu.layout import Capacity, Layout
from kp.engine.contents import Contents, check_files
from kp.engine.options import Options
from kp.errors import KpError
from kp.numa.topology import Seat, Topology
from kp.ops import Format
from kp.plan import Placement, Shard, Spread
from kp.program import Program

STEP_OUTPUTS = 128  # requests that run at once
_ROWS_PER_EXPERT = 64  # in a full step, so that arithmetic and not memory sets a prompt's pace
_VISITORS = 8192  # tokens of a step over all hosts, for all of which every worker keeps room
_PROCESS_BYTES = 28 << 20  # a worker's Python
_THREAD_BYTES = 4 << 20  # the scratch that a thread touches


@dataclass(frozen=True)
class Design:
    """All that a worker needs to derive its own layout."""

    config: Config
    weights: Format
    workers: int
    placement: Placement
    capacity: Capacity
    host: int = 0
    spread: Spread = field(default_factory=Spread)

    def layout(self, worker: int) -> Layout:
        program = Program(Shard(worker, self.workers, self.placement, self.host, self.spread), self.weights)
        return Layout(isa.core(), models.build(self.config).emit(program), self.capacity)


@dataclass(frozen=True)
class Footprint:
    """One worker's bytes, with its share of what the host holds once."""

    weights: int
    cache: int
    working: int  # activations, scratch and Python

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working


class Blueprint:
    """Of one host."""

    def __init__(
        self,
        config: Config,
        options: Options,
        topology: Topology,
        seats: Sequence[Seat],
        host: int = 0,
        spread: Spread | None = None,
        contents: Contents | None = None,
    ) -> None:
        """Without `contents`, the config is believed."""
        self.options, self.topology, self.seats = options, topology, seats
        spread = spread or Spread((threads_of(seats),))
        decoder = models.build(config)
        self.vocab_size = decoder.vocab_size
        self.page_tokens = int(isa.core().PAGE)
        if (options.max_context or 0) > decoder.max_context:
            raise KpError(
                f"max_context is {options.max_context:,}, but the model has only {decoder.max_context:,} "
                "positions; lower it."
            )
        if (options.max_context or 0) > (options.cache_tokens or decoder.max_context):
            raise KpError(f"max_context is above cache_tokens, {options.cache_tokens:,}; lower the first.")
        self.contents = contents or Contents.expected(config, options.weights, spread.mtp)
        weights, table, mtp = self.contents
        if spread.mtp and not mtp and options.speculate == "mtp":
            raise KpError("this checkpoint lacks the tensors of its draft layer; leave speculate at auto.")
        spread = replace(spread, mtp=mtp)
        longest = options.max_context or min(decoder.max_context, options.cache_tokens or decoder.max_context)
        kv = options.kv or ("fp32" if weights == "fp32" else "bf16")
        self.whole = self.contents.whole(config)
        step = _step_tokens(self.whole, spread.hosts)
        visitors = min(spread.hosts * step, max(_VISITORS, 2 * spread.hosts * STEP_OUTPUTS))
        capacity = Capacity(step, STEP_OUTPUTS, longest, kv, table, sum(threads_of(seats)), visitors)
        placement = options.placement_on(spread.hosts)
        self.design = Design(config, weights, len(seats), placement, capacity, host, spread)
        self.cache_tokens = options.cache_tokens or self._cache_tokens(decoder.max_context)
        self.pages = -(-self.cache_tokens // self.page_tokens)
        self.max_context = min(longest, self.cache_tokens)

    def found_in(self, checkpoint: Checkpoint) -> Contents:
        return Contents.found(checkpoint, self.design.config, self.options.weights, self.whole)

    def holding(self, contents: Contents) -> Blueprint:
        """Itself, or another if these are not what the config led it to expect."""
        if contents == self.contents:
            return self
        design = self.design
        return Blueprint(
            design.config, self.options, self.topology, self.seats, design.host, design.spread, contents
        )

    def for_files(self, checkpoint: Checkpoint) -> Blueprint:
        """The one that holds what the files do. They are checked."""
        blueprint = self.holding(self.found_in(checkpoint))
        check_files(checkpoint, self.design.config, blueprint.whole)
        if blueprint is not self:
            blueprint.check_memory()
        return blueprint

    @cached_property
    def layouts(self) -> list[Layout]:
        return [self.design.layout(worker) for worker in range(len(self.seats))]

    @cached_property
    def whole_layout(self) -> Layout:
        return Layout(isa.core(), self.whole, self.design.capacity)

    def footprints(self, pages: int | None = None) -> list[Footprint]:
        def mine(sizes: Sequence[int]) -> int:
            return sizes[0] + sizes[1] // len(self.seats)

        footprints = []
        for layout, seat in zip(self.layouts, self.seats, strict=True):
            activations, fixed = mine(layout.activation_bytes), mine(layout.place_caches(0)[1])
            cache = mine(layout.place_caches(self.pages if pages is None else pages)[1]) - fixed
            working = activations + _PROCESS_BYTES + len(seat.cpus) * _THREAD_BYTES
            footprints.append(Footprint(fixed - activations, cache, working))
        return footprints

    def spare_bytes(self) -> int:
        """How much more every worker could take. Negative if the model does not fit."""
        return self.topology.spare_bytes(self.seats, [footprint.total for footprint in self.footprints()])

    def check_memory(self) -> None:
        if self.spare_bytes() < 0 and (room := self.room_tokens()):
            raise KpError(
                f"a cache of {self.cache_tokens:,} tokens does not fit beside the weights, which "
                f"leave room for {room:,}; lower cache_tokens and max_context, or free some memory."
            )
        self.topology.check_memory(self.seats, [footprint.total for footprint in self.footprints()])

    def room_tokens(self) -> int:
        """How many tokens of cache the machine has room for beside the weights."""
        one_page = self.footprints(1)
        spare = self.topology.spare_bytes(self.seats, [replace(f, cache=0).total for f in one_page])
        return max(spare, 0) // max(f.cache for f in one_page) * self.page_tokens

    def _cache_tokens(self, model_context: int) -> int:
        """16K to 32K tokens by the model's context, or an eighth of the weights' size if that is more;
        but no more than half of the memory that is left, unless max_context needs it."""
        one_page = self.footprints(1)
        by_size = sum(f.weights for f in one_page) // 8 // sum(f.cache for f in one_page) * self.page_tokens
        wanted = max(min(max(model_context, 16384), 32768), min(by_size, STEP_OUTPUTS * model_context))
        return max(min(wanted, self.room_tokens() // 2), 1024, self.options.max_context or 0)


def threads_of(seats: Sequence[Seat]) -> tuple[int, ...]:
    return tuple(len(seat.cpus) for seat in seats)


def _step_tokens(program: Program, hosts: int) -> int:
    tokens = 512
    for op in program.ops:
        if op.kind == "route":
            tokens = max(tokens, _ROWS_PER_EXPERT * op.reads["logits"].width // (op.out.width // 2) // hosts)
        elif op.kind == "attend" and op.reads["maps"]:  # every chunk expands the whole context again
            tokens = max(tokens, 1024)
    return min(tokens, 2048)
