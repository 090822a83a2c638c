"""Decides, from a config and a machine, how a model is laid out and how large its cache is."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Integral
from typing import get_args

from kp import isa, models
from kp.checkpoint.config import Config
from kp.checkpoint.tensors import Checkpoint
from kp.cpu.layout import Capacity, Layout
from kp.cpu.load import FORMATS, check_tensors, keeps_4_bits
from kp.errors import KpError
from kp.numa.topology import Seat, Topology
from kp.ops import Format, Precision
from kp.plan import Placement, Shard, Spread
from kp.program import Program
from kp.request import check_number

STEP_OUTPUTS = 128  # requests that run at once
_ROWS_PER_EXPERT = 64  # in a full step, so that arithmetic and not memory sets a prompt's pace
_VISITORS = 8192  # tokens of a step over all hosts, for all of which every worker keeps room
_PROCESS_BYTES = 28 << 20  # a worker's Python
_THREAD_BYTES = 4 << 20  # the scratch that a thread touches
_CHOICES = {
    "weights": get_args(Precision),
    "kv": ("bf16", "int8", "fp32"),
    "speculate": ("auto", "off", "mtp", "ngram"),
    "placement": ("auto", *get_args(Placement)),
}
_LEAST = {"max_context": 2, "cache_tokens": 2, "expert_copies": 0}


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise KpError(f"{name} is {value!r}; choose from {', '.join(choices)}.")


@dataclass(frozen=True)
class Options:
    """The options of `LLM` that shape memory. None is chosen by `Blueprint`."""

    weights: Precision | None = None
    kv: Format | None = None
    placement: str | None = None
    max_context: int | None = None
    cache_tokens: int | None = None
    expert_load: str | os.PathLike[str] | None = None
    expert_copies: int | None = None
    record_load: str | os.PathLike[str] | None = None
    uniform_routing: bool = False
    speculate: str = "auto"

    def __post_init__(self) -> None:
        for name in (option.name for option in fields(self)):
            if (value := getattr(self, name)) is None:
                continue
            if name in _CHOICES:
                check_choice(name, value, _CHOICES[name])
            elif name in _LEAST:
                check_number(name, value, Integral, _LEAST[name], 2**31 - 1)
                object.__setattr__(self, name, int(value))  # a NumPy integer would overflow
        if self.expert_copies and self.expert_load is None:
            raise KpError("expert_copies needs expert_load, which says what to copy; give both.")

    def placement_on(self, hosts: int) -> Placement:
        """Slices keep every worker's memory busy even when one request chooses the experts. Whole experts
        suit the many requests of a cluster, and are what a recorded load moves."""
        whole = hosts > 1 or self.expert_load is not None
        return "whole" if self.placement == "whole" or (whole and self.placement != "sliced") else "sliced"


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
        table: Format = "bf16",
        host: int = 0,
        spread: Spread | None = None,
        trained: bool = True,
    ) -> None:
        """`table` and `trained` are what only the files can settle: see Capacity and choose_format."""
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
        weights = models.choose_format(config, options.weights, trained)
        table = "int8" if weights == "int4" else table
        longest = options.max_context or min(decoder.max_context, options.cache_tokens or decoder.max_context)
        kv = options.kv or ("fp32" if weights == "fp32" else "bf16")
        self.whole = decoder.emit(
            Program(Shard(spread=Spread(mtp=spread.mtp)), weights)
        )  # as one worker would run it
        step = _step_tokens(self.whole, spread.hosts)
        visitors = min(spread.hosts * step, max(_VISITORS, 2 * spread.hosts * STEP_OUTPUTS))
        capacity = Capacity(step, STEP_OUTPUTS, longest, kv, table, sum(threads_of(seats)), visitors)
        placement = options.placement_on(spread.hosts)
        self.design = Design(config, weights, len(seats), placement, capacity, host, spread)
        tokens = options.cache_tokens or max(
            self._cache_tokens(decoder.max_context), options.max_context or 0
        )
        self.cache_tokens = tokens
        self.pages = -(-tokens // self.page_tokens)
        self.max_context = min(longest, tokens)

    def for_files(self, checkpoint: Checkpoint) -> "Blueprint":
        """Itself, or another if the files are not what the config led it to expect. They are checked."""
        design, options = self.design, self.options
        whole = held_program(checkpoint, design.config, options.weights, design.spread.mtp)
        if options.speculate == "mtp" and not whole.shard.spread.mtp:
            raise KpError(
                f"{checkpoint.folder} lacks the tensors of its draft layer; leave speculate at auto."
            )
        weights = whole.format
        table = FORMATS[checkpoint.dtype(whole.ops[0].reads["table"].block.tensor)]
        spread = replace(design.spread, mtp=whole.shard.spread.mtp)
        if (weights, spread.mtp) == (design.weights, design.spread.mtp) and design.capacity.table in (
            table,
            "int8",
        ):
            return self
        trained = weights == "trained4"
        blueprint = Blueprint(
            design.config, options, self.topology, self.seats, table, design.host, spread, trained
        )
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
        but no more than half of the memory that is left."""
        one_page = self.footprints(1)
        by_size = sum(f.weights for f in one_page) // 8 // sum(f.cache for f in one_page) * self.page_tokens
        wanted = max(min(max(model_context, 16384), 32768), min(by_size, STEP_OUTPUTS * model_context))
        return max(min(wanted, self.room_tokens() // 2), 1024)


def held_program(checkpoint: Checkpoint, config: Config, weights: Precision | None, mtp: bool) -> Program:
    """The whole model as these files can serve it, checked: configs often declare a draft layer that was left
    out, or 4 bits that were widened."""
    decoder = models.build(config)
    mtp = bool(mtp and decoder.draft and decoder.draft.token_gain.tensor in checkpoint)
    for trained in (True, False):
        whole = decoder.emit(
            Program(Shard(spread=Spread(mtp=mtp)), models.choose_format(config, weights, trained))
        )
        if whole.format != "trained4" or keeps_4_bits(checkpoint, whole):
            break
    check_tensors(checkpoint, whole)
    return whole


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
