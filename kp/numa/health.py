"""What about this machine's set-up slows a model down, and the remedy for each."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kp import isa
from kp.errors import format_bytes
from kp.numa import memory
from kp.numa.topology import Topology, _counters, _id_list, _read


@dataclass(frozen=True)
class Finding:
    name: str
    problem: str
    remedy: str


@dataclass(frozen=True)
class Abilities:
    """What no file tells, and only trying does."""

    binds_memory: bool
    huge_pages: bool
    isa: str
    isas: Sequence[str]  # best first
    unused_isas: Sequence[str] = ()  # that the CPU has, and that are better still

    @classmethod
    def probe(cls, node: int) -> Abilities:
        """Reserves a small segment as a worker would."""
        descriptor = memory.create("probe")
        try:
            memory.resize(descriptor, memory.HUGE_PAGE_BYTES)
            segment, before = memory.attach(descriptor), _huge_shared_bytes()
            bound = memory.bind(segment, node)
            memory.reserve(descriptor, segment, 0, len(segment))
            better = isa.supported()[: isa.supported().index(isa.available()[0])]
            return cls(bound, _huge_shared_bytes() > before, isa.chosen(), isa.available(), better)
        finally:
            os.close(descriptor)


def diagnose(topology: Topology, abilities: Abilities, root: Path = Path("/")) -> list[Finding]:
    return [*_memory(topology, abilities, root), *_cores(topology, root), *_kernels(abilities)]


def _huge_shared_bytes() -> int:
    return _counters(Path("/proc/self/smaps_rollup"))["ShmemPmdMapped"]


def _memory(topology: Topology, abilities: Abilities, root: Path) -> Iterator[Finding]:
    nodes = sorted(topology.nodes, key=lambda node: node.available_bytes)
    if len(nodes) > 1 and not abilities.binds_memory:
        yield Finding(
            "binding",
            "binding memory to a node is forbidden, so pages are placed by first touch",
            "in a container, add the capability SYS_NICE",
        )
    if len(nodes) > 1 and _read(root / "proc/sys/kernel/numa_balancing") not in ("", "0"):
        yield Finding(
            "numa_balancing",
            "automatic NUMA balancing is on, and interrupts workers to look for pages to move",
            "run `sysctl kernel.numa_balancing=0`",
        )
    if not abilities.huge_pages and memory.wants_huge_pages():
        yield Finding(
            "huge_pages",
            "shared memory gets no huge pages, so reading weights misses the TLB more often",
            "write `within_size` to /sys/kernel/mm/transparent_hugepage/shmem_enabled; "
            "if it says so already, write 1 to /proc/sys/vm/compact_memory",
        )
    least, most = nodes[0], nodes[-1]
    if least.available_bytes < most.available_bytes / 2:
        yield Finding(
            "unequal_memory",
            f"node {least.id} has {format_bytes(least.available_bytes)} available and node {most.id} "
            f"{format_bytes(most.available_bytes)}, but workers take equal parts of a model",
            f"stop what fills node {least.id} (`numastat -m` shows it), or fit the nodes with equal memory",
        )
    limit, available = topology.memory_limit_bytes, sum(node.available_bytes for node in nodes)
    if limit is not None and limit < available / 2:
        yield Finding(
            "memory_limit",
            f"the cgroup's limit leaves {format_bytes(limit)} of the {format_bytes(available)} available",
            "for larger models, raise it (`docker run --memory`)",
        )


def _cores(topology: Topology, root: Path) -> Iterator[Finding]:
    folder = root / "sys/devices/system/cpu"
    cores = [cpu for node in topology.nodes for cpu in node.cores]
    online = Topology.read(root, _id_list(_read(folder / "online")) or set(cores))
    if len(cores) < (present := sum(len(node.cores) for node in online.nodes)):
        yield Finding(
            "affinity",
            f"this process may run on {len(cores)} of {present} cores",
            "start it without taskset or numactl, or widen its cpuset (`docker run --cpuset-cpus`)",
        )
    if topology.cpu_quota is not None and topology.cpu_quota < len(cores):
        yield Finding(
            "cpu_quota",
            f"a CPU quota allows {topology.cpu_quota} of {len(cores)} cores",
            "raise it (`docker run --cpus`, or the pod's CPU limit)",
        )
    if slow := sum(_read(folder / f"cpu{cpu}/cpufreq/scaling_governor") == "powersave" for cpu in cores):
        yield Finding(
            "governor",
            f"{slow} of {len(cores)} cores have the powersave governor",
            "run `cpupower frequency-set --governor performance`",
        )


def _kernels(abilities: Abilities) -> Iterator[Finding]:
    if abilities.isa != (best := abilities.isas[0]):
        yield Finding("isa", f"KP_ISA chooses {abilities.isa}, and this CPU runs {best}", "unset KP_ISA")
    elif abilities.unused_isas:
        unused = abilities.unused_isas[0]
        remedy = "see the warning about it" if isa.is_built(unused) else "build again with a newer compiler"
        yield Finding("isa", f"this CPU has {unused}, and kp uses only {best}", remedy)
    elif best == "portable":
        yield Finding(
            "isa",
            "only the portable kernels run here, and they are several times slower",
            "in a virtual machine, pass the host's CPU features through",
        )
