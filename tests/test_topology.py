"""Topology against generated sysfs trees, and seats against layouts worked out by hand."""

import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from kp.errors import KpError
from kp.numa.topology import Node, Seat, Topology

GIB = 2**30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def meminfo(gib, prefix=""):
    """A quarter is free, a quarter is reclaimable, and the shared memory among the file pages is not."""
    sixteenths = {"MemTotal": 16, "MemFree": 4, "Active(file)": 1, "Inactive(file)": 2, "SReclaimable": 1}
    sixteenths |= {"Active(anon)": 8, "FilePages": 7, "Shmem": 4}
    return "\n".join(f"{prefix}{name}:   {n * gib << 16} kB" for name, n in sixteenths.items())


def machine(root, nodes, sibling_offset=None, l2="2048K", mems="0-1023"):
    """Write nodes, id -> (range of cores, GiB), and return every logical CPU."""
    files, cpus = {"proc/self/status": f"Name:\tpython\nMems_allowed:\tff\nMems_allowed_list:\t{mems}"}, set()
    offsets = [0, sibling_offset] if sibling_offset else [0]
    for node, (cores, gib) in nodes.items():
        spans = [f"{cores[0] + offset}-{cores[-1] + offset}" for offset in offsets if cores]
        files[f"sys/devices/system/node/node{node}/cpulist"] = ",".join(spans)
        files[f"sys/devices/system/node/node{node}/meminfo"] = meminfo(gib, f"Node {node} ")
        for core in cores:
            group = [core + offset for offset in offsets]
            cpus.update(group)
            for cpu in group:
                path = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
                files[path] = ",".join(map(str, group))
    for index, (level, size) in enumerate([(1, "48K"), (1, "32K"), (2, l2), (3, "65536K")]):
        files[f"sys/devices/system/cpu/cpu0/cache/index{index}/level"] = level
        files[f"sys/devices/system/cpu/cpu0/cache/index{index}/size"] = size
    write(root, files)
    return cpus


def span(start, stop):
    return tuple(range(start, stop))


def test_xeon_with_sub_numa_nodes_gets_a_thread_a_physical_core(tmp_path):
    edges = [0, 43, 86, 128, 171, 214, 256]
    cpus = machine(tmp_path, {i: (range(edges[i], edges[i + 1]), 128) for i in range(6)}, sibling_offset=256)
    topology = Topology.read(tmp_path, cpus)

    nodes = tuple(Node(i, span(edges[i], edges[i + 1]), 64 * GIB, 128 * GIB) for i in range(6))
    assert topology == Topology(nodes, None, None, smt=True, l2_bytes=2 << 20, skipped=())
    assert topology.seats(None, None) == [Seat(node.id, node.cores) for node in nodes]
    assert [len(seat.cpus) for seat in topology.seats(None, 255)] == [43, 43, 42, 43, 42, 42]


def test_a_core_counts_when_only_its_second_thread_is_allowed(tmp_path):
    machine(tmp_path, {0: (range(4), 8)}, sibling_offset=4)
    assert Topology.read(tmp_path, {0, 4, 5}).nodes[0].cores == (0, 5)


def test_kunpeng_with_an_empty_memory_channel_skips_that_node(tmp_path):
    sizes = [64, 0, 64, 64]
    cpus = machine(tmp_path, {i: (range(32 * i, 32 * i + 32), sizes[i]) for i in range(4)}, l2="512K")
    topology = Topology.read(tmp_path, cpus)

    assert (topology.smt, topology.l2_bytes) == (False, 512 << 10)
    assert topology.skipped == ("node 1: it has no memory",)
    assert topology.seats(None, None) == [Seat(0, span(0, 32)), Seat(2, span(64, 96)), Seat(3, span(96, 128))]


@pytest.mark.parametrize(
    ("size", "sharing", "sibling_offset", "expected"),
    [("8192K", "0-11", None, (8 << 20) // 12), ("2048K", "0,12", 12, 2 << 20), ("", "0", None, 512 << 10)],
    ids=["shared by cores", "shared by one core's threads", "no size"],
)
def test_a_core_counts_on_its_share_of_l2(tmp_path, size, sharing, sibling_offset, expected):
    cpus = machine(tmp_path, {0: (range(12), 8)}, sibling_offset, size)
    write(tmp_path, {"sys/devices/system/cpu/cpu0/cache/index2/shared_cpu_list": sharing})
    assert Topology.read(tmp_path, cpus).l2_bytes == expected


def test_memory_only_nodes_seat_nobody(tmp_path):
    nodes = {i: (range(38 * i, 38 * i + 38), 32) for i in range(16)} | dict.fromkeys(range(16, 32), ((), 4))
    topology = Topology.read(tmp_path, machine(tmp_path, nodes))

    assert topology.seats(None, None) == [Seat(i, span(38 * i, 38 * i + 38)) for i in range(16)]
    assert topology.seats(None, None) == Topology.described(16, 38, 32 * GIB).seats(None, None)
    assert topology.skipped == tuple(f"node {i}: it has no cores" for i in range(16, 32))


def test_container_stays_within_its_cpuset_and_the_limits_of_its_ancestors(tmp_path):
    machine(
        tmp_path, {node: (range(8 * i, 8 * i + 8), 64) for i, node in enumerate([0, 2, 8, 10])}, mems="0-8"
    )
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/pod/cpu.max": "550000 100000",
        "sys/fs/cgroup/pod/memory.max": 16 * GIB,
        "sys/fs/cgroup/pod/memory.current": 10 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"file {6 * GIB}\ninactive_file {3 * GIB}\nactive_file {GIB}",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": 14 * GIB,
        "sys/fs/cgroup/pod/app/memory.current": GIB,
    }
    write(tmp_path, files)
    topology = Topology.read(tmp_path, {6, 7, *range(16, 32)})

    assert (topology.cpu_quota, topology.memory_limit_bytes) == (5, 10 * GIB)
    assert topology.seats(None, None) == [Seat(0, (6, 7)), Seat(8, (16, 17, 18))]
    assert topology.skipped == (
        "node 2: its cores are outside this process's affinity",
        "node 10: its memory is outside this process's cpuset",
    )


@pytest.mark.parametrize(
    ("quota", "limit", "expected"), [(50000, 8 * GIB, (1, 5 * GIB)), (-1, 2**63 - 4096, (None, None))]
)
def test_cgroup_v1_mounted_from_the_middle_of_its_hierarchy(tmp_path, quota, limit, expected):
    files = {
        "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/",
        "proc/self/mountinfo": "1 0 0:1 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup x rw,cpu,cpuacct\n"
        "2 0 0:2 /docker/a /sys/fs/cgroup/memory ro master:1 - cgroup cgroup rw,memory",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": limit,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
    }
    write(tmp_path, files)
    topology = Topology.read(tmp_path, machine(tmp_path, {0: (range(4), 64)}))
    assert (topology.cpu_quota, topology.memory_limit_bytes) == expected


def test_kernel_without_numa_is_one_node(tmp_path):
    write(tmp_path, {"proc/meminfo": meminfo(8)})
    assert Topology.read(tmp_path, {0, 1, 3}).nodes == (Node(0, (0, 1, 3), 4 * GIB, 8 * GIB),)


def test_cores_and_memory_confined_to_different_nodes_still_run(tmp_path):
    machine(tmp_path, {0: (range(2), 8), 1: (range(2, 4), 8)}, mems="1")
    assert Topology.read(tmp_path, {0, 1}).seats(None, None) == [Seat(1, (0, 1))]


def test_this_machine_agrees_with_psutil():
    topology = Topology.read(Path("/"))
    cores = [cpu for node in topology.nodes for cpu in node.cores]
    assert cores and set(cores) <= os.sched_getaffinity(0)
    assert 0 < sum(node.available_bytes for node in topology.nodes) <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("workers", "threads", "quota", "expected"),
    [
        (None, 1, None, [(0, (0,))]),
        (None, None, 1, [(0, (0,))]),
        (None, 5, None, [(0, (0, 1, 2)), (1, (4, 5))]),
        (None, 4, 1, [(0, (0, 1)), (1, (4, 5))]),  # what is asked for outranks the quota
        (None, 10, None, [(0, (0, 1, 2, 3, 0)), (1, (4, 5, 6, 7, 4))]),
        (1, None, None, [(0, (0, 1, 2, 3))]),
        (1, 6, None, [(0, (0, 1, 2, 3, 4, 5))]),  # idle cores before shared ones
        (3, None, None, [(0, (0, 1)), (1, (4, 5, 6, 7)), (0, (2, 3))]),
        (3, 1, None, [(0, (0,)), (1, (4,)), (0, (2,))]),
        (4, None, 2, [(0, (0,)), (1, (4,)), (0, (2,)), (1, (6,))]),
        (10, None, None, [(i % 2, (cpu,)) for i, cpu in enumerate([0, 4, 1, 5, 2, 6, 3, 7, 0, 4])]),
    ],
)
def test_seats_on_two_nodes_of_four_cores(workers, threads, quota, expected):
    topology = replace(Topology.described(2, 4, GIB), cpu_quota=quota)
    assert topology.seats(workers, threads) == [Seat(*seat) for seat in expected]


@pytest.mark.parametrize(("workers", "threads"), [(0, None), (None, -1), (1.5, None), (None, True)])
def test_senseless_counts_are_refused(workers, threads):
    with pytest.raises(KpError, match="whole number"):
        Topology.described(2, 4, GIB).seats(workers, threads)


def test_memory_is_checked_and_shared_by_node_and_by_cgroup():
    topology = Topology.described(2, 4, 10 * GIB)
    seats = topology.seats(3, None)  # on nodes 0, 1 and 0

    topology.check_memory(seats, [5 * GIB, 10 * GIB, 5 * GIB])
    assert topology.spare_bytes(seats, [2 * GIB, 5 * GIB, 2 * GIB]) == 3 * GIB
    assert topology.spare_bytes(seats, [7 * GIB, GIB, 7 * GIB]) == -2 * GIB
    with pytest.raises(KpError, match=r"14\.0 GiB on NUMA node 0, which has 10\.0 GiB available; free 4\.0"):
        topology.check_memory(seats, [7 * GIB, GIB, 7 * GIB])

    limited = replace(topology, memory_limit_bytes=6 * GIB)
    assert limited.spare_bytes(seats, [GIB] * 3) == GIB
    with pytest.raises(KpError, match=r"needs 9\.0 GiB.*leaves 6\.0 GiB; raise the limit by 3\.0 GiB"):
        limited.check_memory(seats, [3 * GIB] * 3)
