"""Spreads a model's routed experts over the hosts and workers at hand."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kp import models
from kp.balance import balance
from kp.checkpoint.config import Config
from kp.engine.blueprint import Blueprint, Design, threads_of
from kp.engine.load_file import read_load
from kp.engine.options import Options
from kp.errors import KpError, WorkerError
from kp.numa.topology import Seat, Topology
from kp.ops import Op, Stage
from kp.plan import Copies, Holder, Shard, Spread, in_runs
from kp.program import Program


class Machine(NamedTuple):
    topology: Topology
    seats: Sequence[Seat]

    def fit(self, config: Config, options: Options, host: int, spread: Spread) -> Blueprint:
        blueprint = Blueprint(config, options, *self, host, spread)
        blueprint.check_memory()
        return blueprint


class Router(NamedTuple):
    route: Op
    width: int  # of each expert

    @property
    def experts(self) -> int:
        return self.route.tensor("logits").width

    @property
    def top_k(self) -> int:
        return self.route.out.width // 2


def routers(whole: Program) -> dict[str, Router]:
    """The main step's, by the name of their tensors, in the order of the layers."""
    found = {}
    for op, following in zip(whole.ops, whole.ops[1:], strict=False):
        if op.kind == "route" and op.stage is Stage.MAIN:
            found[op.reads["router"]] = Router(op, following.out.width)
    return found


def routers_of(config: Config) -> dict[str, Router]:
    return routers(models.build(config).emit(Program(Shard(), "int8")))


def recorded_load(options: Options, layers: Mapping[str, Router]) -> dict[str, NDArray[np.int64]] | None:
    counts = {name: router.experts for name, router in layers.items()}
    return None if options.expert_load is None else read_load(options.expert_load, counts)


def holdings(design: Design, name: str, router: Router) -> tuple[Copies, NDArray[np.float64]]:
    """A layer's copies, and [copies, the workers of every host]: the part of each that each holds."""
    shards = [
        Shard(worker, len(threads), design.placement, host, design.spread)
        for host, threads in enumerate(design.spread.threads)
        for worker in range(len(threads))
    ]
    copies = shards[0].copies(name, router.experts)
    widths = [[len(part) for part in shard.slices(copies, router.width)] for shard in shards]
    return copies, np.array(widths).T / router.width


def first_fit[T](
    config: Config, options: Options, machines: Sequence[Machine], fit: Callable[[Spread], T]
) -> T:
    """What `fit` makes of the best spread that it does not refuse."""
    for spread in _with_drafts(config, options, machines):
        try:
            return fit(spread)
        except WorkerError:
            raise
        except KpError as error:
            refusal = error
    raise refusal


def fullest(config: Config, options: Options, machine: Machine, hosts: int) -> Blueprint:
    """Of equal hosts, the one with the most experts: in the best spread that fits, or else the smallest."""
    for spread in _with_drafts(config, options, [machine] * hosts):
        held = Counter(copy.host for copies in spread.layers.values() for copy in copies) or {0: 0}
        blueprint = Blueprint(config, options, *machine, max(held, key=held.__getitem__), spread)
        if blueprint.spare_bytes() >= 0:
            break
    return blueprint


def _with_drafts(config: Config, options: Options, machines: Sequence[Machine]) -> Iterator[Spread]:
    """From the fastest to the one that needs least memory. Unless it is asked for, the draft layer may go."""
    mtp = options.speculate in ("auto", "mtp") and models.build(config).draft is not None
    if options.speculate == "mtp" and not mtp:
        raise KpError("this model has no draft layer (num_nextn_predict_layers); leave speculate at auto.")
    tried = []
    for spread in _spreads(config, options, machines):
        tried.append(spread)
        yield replace(spread, mtp=mtp)
    yield from tried if mtp and options.speculate == "auto" else ()


def _spreads(config: Config, options: Options, machines: Sequence[Machine]) -> Iterator[Spread]:
    """With fewer and fewer copies, and then with shares by memory."""
    threads = tuple(threads_of(machine.seats) for machine in machines)
    modes = options.record_load is not None, options.uniform_routing
    if len(machines) == 1 and options.expert_load is None:
        yield Spread(threads, {}, *modes)
        return
    layers = routers_of(config)
    load = recorded_load(options, layers)

    def spread(sizes: Sequence[Sequence[float]], copies: int) -> Spread:
        holders = _holders(options, sizes)
        placed = {
            name: balance(load[name], router.route.reads["groups"], holders, copies)
            if load
            else in_runs(router.experts, holders)
            for name, router in layers.items()
        }
        return Spread(threads, placed, *modes)

    # Decoding reads every expert that a worker holds, so by default copies add at most a quarter to them.
    holders = len(_holders(options, threads))
    experts = max((router.experts for router in layers.values()), default=0)
    copies = experts // holders // 4 * holders if load else 0
    if options.expert_copies is not None:  # placing takes time as the cube of the copies
        copies = min(options.expert_copies, max(experts, holders))
    for shift in range(copies.bit_length() + 1):
        yield spread(threads, copies >> shift)
    if any(machine != machines[0] for machine in machines):
        yield spread([_memory_of(machine) for machine in machines], 0)


def _holders(options: Options, sizes: Sequence[Sequence[float]]) -> tuple[Holder, ...]:
    if options.placement_on(len(sizes)) == "sliced":
        return tuple(Holder(host, 0, sum(workers)) for host, workers in enumerate(sizes))
    return tuple(Holder(host, *item) for host, workers in enumerate(sizes) for item in enumerate(workers))


def _memory_of(machine: Machine) -> list[float]:
    """In MiB, for each worker."""
    spare = machine.topology.spare_bytes(machine.seats, [0] * len(machine.seats))
    return [max(ceil(spare / 2**20), 1)] * len(machine.seats)
