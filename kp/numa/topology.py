"""The cores and memory that this process may use, and how workers are seated on them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from numbers import Integral
from pathlib import Path

from kp.errors import KpError, format_bytes
from kp.request import check_number

# For virtual machines and Arm firmware that give no cache sizes: the smallest in current servers.
_DEFAULT_L2_BYTES = 512 << 10
_UNLIMITED_BYTES = 1 << 62  # cgroup v1 writes "no limit" as a number just under 2**63
_MAX_THREADS = 8192  # the most CPUs that Linux supports


@dataclass(frozen=True)
class Node:
    id: int
    cores: tuple[int, ...]  # one usable logical CPU of each physical core
    available_bytes: int  # free, or cache that the kernel can reclaim
    total_bytes: int


@dataclass(frozen=True)
class Seat:
    """One worker: the node that holds its memory, and the CPU that each of its threads is pinned to."""

    node: int
    cpus: tuple[int, ...]


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]  # those with both cores and memory that this process may use
    cpu_quota: int | None = None  # whole CPUs
    memory_limit_bytes: int | None = None  # what the cgroup has left, with reclaimable cache counted as free
    smt: bool = False
    l2_bytes: int = _DEFAULT_L2_BYTES
    skipped: tuple[str, ...] = ()  # the nodes left out, and why

    @classmethod
    def read(cls, root: Path = Path("/"), affinity: set[int] | None = None) -> Topology:
        """This machine as this process sees it, from the sys and proc trees under root."""
        cpus = sorted(os.sched_getaffinity(0) if affinity is None else affinity)
        folder = root / "sys/devices/system/cpu"
        siblings = {cpu: _id_list(_read(folder / f"cpu{cpu}/topology/thread_siblings_list")) for cpu in cpus}
        allowed = set(cpus)
        cores = [cpu for cpu in cpus if cpu == min(siblings[cpu] & allowed, default=cpu)]
        nodes, skipped = _usable_nodes(root, cores)
        return cls(
            nodes=tuple(nodes),
            cpu_quota=min(_cpu_quotas(root), default=None),
            memory_limit_bytes=min(_memory_left(root), default=None),
            smt=any(len(group) > 1 for group in siblings.values()),
            l2_bytes=_l2_bytes(folder / f"cpu{cpus[0]}/cache", len(siblings[cpus[0]])),
            skipped=tuple(skipped),
        )

    @classmethod
    def described(cls, nodes: int, cores_per_node: int, bytes_per_node: int) -> Topology:
        """An idle machine of equal nodes, for planning."""
        check_number("nodes", nodes, Integral, 1, _MAX_THREADS)
        check_number("cores per node", cores_per_node, Integral, 1, _MAX_THREADS)
        check_number("bytes per node", bytes_per_node, Integral, 1)
        spans = (range(i * cores_per_node, (i + 1) * cores_per_node) for i in range(nodes))
        return cls(
            tuple(Node(i, tuple(span), bytes_per_node, bytes_per_node) for i, span in enumerate(spans))
        )

    def part(self, index: int, parts: int, with_cores: bool) -> Topology:
        """The share of one of several hosts that are really this machine: whole nodes if they divide."""
        nodes, each = self.nodes, len(self.nodes) // parts
        if with_cores and len(nodes) % parts == 0:
            nodes = nodes[index * each : (index + 1) * each]
        else:
            nodes = tuple(
                Node(n.id, _share(n.cores, index, parts) if with_cores else n.cores, *sizes)
                for n in nodes
                for sizes in [(n.available_bytes // parts, n.total_bytes // parts)]
            )
        quota, limit = (
            total and max(total // parts, 1) for total in (self.cpu_quota, self.memory_limit_bytes)
        )
        return replace(self, nodes=nodes, cpu_quota=quota, memory_limit_bytes=limit)

    def seats(self, workers: int | None = None, threads: int | None = None) -> list[Seat]:
        """By default a worker a node and a thread a core, within the quota. threads is the host's total.

        Fewer workers than nodes take the largest nodes; more share them round-robin.
        """
        for name, value in (("workers", workers), ("threads", threads)):
            if value is not None:
                check_number(name, value, Integral, 1, _MAX_THREADS)
        budget = threads or self.cpu_quota or _MAX_THREADS
        workers = workers or min(len(self.nodes), budget)
        largest = sorted(self.nodes, key=lambda node: -len(node.cores))[:workers]
        nodes = [node for node in self.nodes if node in largest]
        homes = [nodes[worker % len(nodes)] for worker in range(workers)]
        shares = [_share(home.cores, i // len(nodes), homes.count(home)) for i, home in enumerate(homes)]
        threads = threads or min(budget, sum(map(len, shares)))

        # Threads are dealt in turn: on a worker's own cores, then on nodes without a worker, then doubled up.
        turns = range(max(map(len, shares)))
        deal = [(i, share[turn]) for turn in turns for i, share in enumerate(shares) if turn < len(share)]
        idle = (cpu for node in self.nodes if node not in nodes for cpu in node.cores)
        deal += zip(cycle(range(workers)), idle)
        cpus: list[list[int]] = [[] for _ in homes]
        for worker, cpu in islice(cycle(deal), max(threads, workers)):
            cpus[worker].append(cpu)
        return [Seat(home.id, tuple(pinned)) for home, pinned in zip(homes, cpus, strict=True)]

    def check_memory(self, seats: Sequence[Seat], needs: Sequence[int]) -> None:
        """Refuse a plan in which the workers' needs, in bytes, exceed a node or the cgroup."""
        for node, needed, available, _ in self._pools(seats, needs):
            if needed <= available:
                continue
            need, have, short = map(format_bytes, (needed, available, max(needed - available, 1 << 20)))
            if node is None:
                raise KpError(
                    f"the model needs {need}, but this container's (cgroup's) memory limit leaves {have}; "
                    f"raise the limit by {short}, or choose a smaller model or weight format."
                )
            raise KpError(
                f"the model needs {need} on NUMA node {node}, which has {have} available; "
                f"free {short} there, spread it over more nodes, or choose a smaller model or weight format."
            )

    def spare_bytes(self, seats: Sequence[Seat], needs: Sequence[int]) -> int:
        """How much more every worker could take. Negative if the needs do not fit."""
        return min((available - needed) // users for _, needed, available, users in self._pools(seats, needs))

    def _pools(
        self, seats: Sequence[Seat], needs: Sequence[int]
    ) -> Iterator[tuple[int | None, int, int, int]]:
        """(node id, bytes needed, bytes available, workers) for the cgroup, as None, and each node in use."""
        if self.memory_limit_bytes is not None:
            yield None, sum(needs), self.memory_limit_bytes, len(seats)
        for node in self.nodes:
            if here := [need for seat, need in zip(seats, needs, strict=True) if seat.node == node.id]:
                yield node.id, sum(here), node.available_bytes, len(here)


def _share(cores: tuple[int, ...], index: int, parts: int) -> tuple[int, ...]:
    """One of several workers' part of a node: neighbouring cores, and at least one."""
    if parts > len(cores):
        return (cores[index % len(cores)],)
    return cores[index * len(cores) // parts : (index + 1) * len(cores) // parts]


def _read(path: Path) -> str:
    """Empty if this kernel or sandbox does not offer the file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _id_list(text: str) -> set[int]:
    """The kernel's list format: 0-3,8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {i for first, last in spans for i in range(int(first), int(last or first) + 1)}


def _counters(path: Path) -> Counter[str]:
    """The lines of a meminfo or memory.stat file, in bytes."""
    lines = re.findall(r"([\w()]+):? +(\d+)( kB)?$", _read(path), re.MULTILINE)
    return Counter({name: int(value) * (1024 if unit else 1) for name, value, unit in lines})


def _node(node_id: int, cores: Sequence[int], meminfo: Path) -> Node:
    memory = _counters(meminfo)
    available = sum(memory[name] for name in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable"))
    return Node(node_id, tuple(cores), available, memory["MemTotal"])


def _usable_nodes(root: Path, cores: list[int]) -> tuple[list[Node], list[str]]:
    """The nodes that can seat a worker, and why each of the others cannot."""
    folders = {int(path.name[4:]): path for path in root.glob("sys/devices/system/node/node[0-9]*")}
    listed = re.search(r"Mems_allowed_list:(.*)", _read(root / "proc/self/status"))
    allowed = _id_list(listed[1]) if listed else set(folders)
    with_memory, skipped = [], {}
    for node_id, folder in sorted(folders.items()):
        cpus = _id_list(_read(folder / "cpulist"))
        node = _node(node_id, [cpu for cpu in cores if cpu in cpus], folder / "meminfo")
        if not node.total_bytes:
            skipped[node_id] = "it has no memory"
        elif node_id not in allowed:
            skipped[node_id] = "its memory is outside this process's cpuset"
        else:
            with_memory.append(node)
            if not node.cores:
                skipped[node_id] = (
                    "its cores are outside this process's affinity" if cpus else "it has no cores"
                )
    nodes = [node for node in with_memory if node.cores]
    if not with_memory:  # a kernel without NUMA
        nodes, skipped = [_node(0, cores, root / "proc/meminfo")], {}
    elif not nodes:  # cores on one node and memory on another: slow, but what the user arranged
        nodes = [replace(max(with_memory, key=lambda node: node.available_bytes), cores=tuple(cores))]
        del skipped[nodes[0].id]
    return nodes, [f"node {node_id}: {why}" for node_id, why in skipped.items()]


def _l2_bytes(caches: Path, threads_per_core: int) -> int:
    """One core's share: twelve cores of an A64FX have one L2, and so have four of Intel's small cores."""
    for cache in caches.glob("index*"):
        if _read(cache / "level") == "2" and (size := re.fullmatch(r"([1-9]\d*)K", _read(cache / "size"))):
            cores = len(_id_list(_read(cache / "shared_cpu_list"))) // max(threads_per_core, 1)
            return (int(size[1]) << 10) // max(cores, 1)
    return _DEFAULT_L2_BYTES


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, in v1's controller and in v2."""
    lines = (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    groups = {name: Path(path) for _, names, path in lines for name in names.split(",")}  # v2's name is ""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            group = groups.get("" if kind == "cgroup2" else controller, Path(top))
            # A container's mount shows only the part of the hierarchy below top.
            inner = group.relative_to(top) if group.is_relative_to(top) else Path()
            yield from (root / mount.lstrip("/") / level for level in (inner, *inner.parents))


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "cpu"):
        v1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or v1).partition(" ")
        if quota.isdigit():  # not "max" or -1
            yield max(1, int(quota) // int(period))


def _memory_left(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = _read(group / limit_file)
            if limit.isdigit() and int(limit) < _UNLIMITED_BYTES:
                stat = _counters(group / "memory.stat")
                cache = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
                yield max(0, int(limit) - max(0, int(_read(group / usage_file) or 0) - cache))
