"""A worker process: reserves its memory, packs its weights, then runs the steps that it is sent."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kp.checkpoint.tensors import Checkpoint
from kp.cpu import load
from kp.cpu.executor import Crew, Executor
from kp.engine.blueprint import Design
from kp.numa import memory
from kp.numa.group import Member

# A worker replies this often while it reserves, waits for a command, replies this often while it packs,
# and then with a Loaded.
RESERVE_TICKS, PACK_TICKS = 20, 80
_RESERVE_BYTES = 16 * memory.HUGE_PAGE_BYTES


@dataclass(frozen=True)
class Load:
    """The first command."""

    folder: Path
    design: Design
    pages: int
    l2_bytes: int


@dataclass(frozen=True)
class Loaded:
    bound: bool  # whether the system let the worker bind its memory
    page_nodes: dict[int, int]  # a sample of its pages, counted by node


def _reserve_jobs(descriptor: int, segment: load.Memory, first: int = 0, step: int = 1) -> Iterator[load.Job]:
    for start in range(first * _RESERVE_BYTES, len(segment), step * _RESERVE_BYTES):
        yield partial(memory.reserve, descriptor, segment, start, min(start + _RESERVE_BYTES, len(segment)))


def _run_jobs(member: Member, jobs: Iterable[load.Job], ticks: int) -> None:
    jobs = list(jobs)
    with ThreadPoolExecutor(len(set(member.seats[member.worker].cpus))) as pool:
        results = pool.map(lambda job: job(), jobs)
        for tick in range(ticks):
            for _ in range(len(jobs) * tick // ticks, len(jobs) * (tick + 1) // ticks):
                next(results)
            member.channel.send(None)


def _load(member: Member, order: Load) -> Executor:
    worker, seats = member.worker, member.seats
    segments = [memory.attach(descriptor) for descriptor in member.descriptors]
    own, host = segments[worker], memory.attach(member.host_descriptor)
    # Where binding is forbidden, pages land on the node of the pinned thread that reserves them.
    bound = memory.bind(own, [seats[worker].node]) & memory.bind(host, {seat.node for seat in seats})
    reserving = [
        *_reserve_jobs(member.descriptors[worker], own),
        *_reserve_jobs(member.host_descriptor, host, worker, len(seats)),
    ]
    _run_jobs(member, reserving, RESERVE_TICKS)
    member.channel.receive()  # every worker has reserved its share of the host's segment

    layout, checkpoint = order.design.layout(worker), Checkpoint(order.folder)
    _run_jobs(member, load.jobs(checkpoint, layout, own, host), PACK_TICKS)
    control = member.control
    cpus = [seat.cpus for seat in seats]
    crew = Crew(cpus, control.barrier(worker), control.host_barrier, order.l2_bytes, member.spin_ns)
    executor = Executor(layout, checkpoint, order.pages, segments, host, crew)
    member.channel.send(Loaded(bound, memory.page_nodes(own)))
    return executor


def serve(member: Member) -> None:
    """After `Load`, a command is a step's chunks, or "profile"."""
    executor = _load(member, member.channel.receive())
    while True:
        command = member.channel.receive()
        if command == "profile":
            member.channel.send(executor.take_profile())
        else:
            executor.run(command)
            member.channel.send(None)
