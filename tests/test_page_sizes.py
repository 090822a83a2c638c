"""Arm kernels often have pages of 64 KiB, and then huge pages of 512 MiB."""

import re
from pathlib import Path

import pytest
from test_topology import machine

from kp.numa import memory
from kp.numa.health import Abilities, diagnose
from kp.numa.topology import Topology


def flags_at(address):
    """The kernel's flags of the mapping that holds an address."""
    text = Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", text, re.MULTILINE | re.DOTALL)
    return next(flags.split() for start, stop, flags in mappings if int(start, 16) <= address < int(stop, 16))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages here")
@pytest.mark.parametrize(("page_bytes", "flag"), [(4 << 10, "hg"), (64 << 10, "nh")])
def test_sparse_scratch_refuses_huge_pages_that_would_back_all_of_it(monkeypatch, page_bytes, flag):
    monkeypatch.setattr("mmap.PAGESIZE", page_bytes)
    scratch = memory.private(1 << 30)
    assert flag in flags_at(scratch.ctypes.data)


@pytest.mark.parametrize(("page_bytes", "findings"), [(4 << 10, ["huge_pages"]), (64 << 10, [])])
def test_huge_pages_are_advised_only_over_small_pages(monkeypatch, tmp_path, page_bytes, findings):
    monkeypatch.setattr("mmap.PAGESIZE", page_bytes)
    topology = Topology.read(tmp_path, machine(tmp_path, {0: (range(4), 8)}))
    found = diagnose(topology, Abilities(True, False, "neon", ["neon", "portable"]), tmp_path)
    assert [finding.name for finding in found] == findings
