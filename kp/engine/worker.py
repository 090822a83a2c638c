"""A worker process: reserves its memory, packs its weights, then runs the steps that it is sent."""

from collections.abc import Iterable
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
_STRIPE_BYTES = 16 * memory.HUGE_PAGE_BYTES  # a terabyte of them stays within the kernel's limit on mappings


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
    host_page_nodes: dict[int, int]  # the same, of the pages of the host's segment that it has touched


def _reserve(member: Member, own: load.Memory, host: load.Memory) -> bool:
    """Reserve this worker's segment and its stripes of the host's. Returns whether they are bound.

    Stripes are bound one by one: the kernel's interleaving would put every huge page on the same node.
    Where binding is forbidden, pages land on the node of the pinned thread that reserves them.
    """
    worker, workers = member.worker, len(member.seats)
    node = member.seats[worker].node
    bound, jobs = memory.bind(own, node), []
    segments = (member.descriptors[worker], own, 0, 1), (member.host_descriptor, host, worker, workers)
    for descriptor, segment, first, step in segments:
        for start in range(first * _STRIPE_BYTES, len(segment), step * _STRIPE_BYTES):
            stop = min(start + _STRIPE_BYTES, len(segment))
            bound &= segment is own or memory.bind(segment[start:stop], node)
            jobs.append(partial(memory.reserve, descriptor, segment, start, stop))
    _run_jobs(member, jobs, RESERVE_TICKS)
    return bound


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
    bound = _reserve(member, own, host)
    member.channel.receive()  # every worker has reserved its share of the host's segment

    layout, checkpoint = order.design.layout(worker), Checkpoint(order.folder)
    _run_jobs(member, load.jobs(checkpoint, layout, own, host), PACK_TICKS)
    control = member.control
    cpus = [seat.cpus for seat in seats]
    meeting = control.barrier(worker), control.host_barrier, control.mailbox
    crew = Crew(cpus, *meeting, order.l2_bytes, member.spin_ns)
    executor = Executor(layout, checkpoint, order.pages, segments, host, crew)
    member.channel.send(Loaded(bound, memory.page_nodes(own), memory.page_nodes(host)))
    return executor


def serve(member: Member) -> None:
    """After `Load`, a command is a step's chunks and company, or a question."""
    executor = _load(member, member.channel.receive())
    while True:
        command = member.channel.receive()
        if command == "profile":
            member.channel.send(executor.take_profile())
        elif command == "visits":
            member.channel.send(None if member.worker else executor.visits())
        else:
            executor.run(*command)
            member.channel.send(None)
