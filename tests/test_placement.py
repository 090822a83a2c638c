"""Where a real worker's threads and memory are, and what happens when the system will not have them there."""

import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import tiny

from kp import LLM, KpError
from kp.numa.topology import Topology

WORKER = "'kp.engine' in sys.orig_argv"


def assert_placed(llm):
    """Threads are pinned, and every page is there already, on the worker's node."""
    [reports] = llm.describe_workers()
    for report, pid in zip(reports, llm.host.group.pids, strict=True):
        pins = [os.sched_getaffinity(thread.id) for thread in psutil.Process(pid).threads()]
        assert all({cpu} in pins for cpu in report.cpus) and set().union(*pins) == {*report.cpus}
        assert report.page_nodes == {report.node: 1024} or not report.page_nodes  # some systems will not say
        segments = [link.stat() for link in Path(f"/proc/{pid}/fd").iterdir() if "kp-" in os.readlink(link)]
        assert len(segments) == 2 + len(reports)
        assert all(512 * segment.st_blocks == segment.st_size for segment in segments)
    return reports


def test_weights_are_copied_into_memory_that_is_reserved_and_bound(checkpoint):
    with LLM(checkpoint("granite"), "fp32", workers=1) as llm:  # fp32 could be read from the file's pages
        llm.logits([1])
        [report], [pid] = assert_placed(llm), llm.host.group.pids
        assert not [
            one for one in psutil.Process(pid).memory_maps() if ".safetensors" in one.path and one.rss
        ]
        if report.bound:
            assert f"bind:{report.node} file=/memfd:kp-0" in Path(f"/proc/{pid}/numa_maps").read_text()


def test_where_binding_is_forbidden_kp_warns_once_and_places_by_touch(
    checkpoint, tamper, monkeypatch, caplog
):
    topology = Topology.read()
    monkeypatch.setattr(Topology, "read", lambda: replace(topology, nodes=topology.nodes[:1] * 2))
    tamper(WORKER, "import kp.numa.memory as m; m._MBIND = -1")  # the system call fails
    with LLM(checkpoint("granite")) as llm:
        assert len(llm.generate([[1]], tiny.params(2))[0].token_ids) == 2
        assert [report.bound for report in assert_placed(llm)] == [False, False]
    assert ["SYS_NICE" in message for message in caplog.messages] == [True]


def test_too_little_shared_memory_fails_the_load_with_the_remedy(checkpoint, tamper, leftovers):
    tamper(WORKER, "os.posix_fallocate = lambda *_: os.write(os.open('/dev/full', os.O_WRONLY), b' ')")
    with pytest.raises(KpError, match=r"cannot reserve .* MiB of shared .*No space.*; .* lower cache_tokens"):
        LLM(checkpoint("granite"), workers=2)
    assert not leftovers()
