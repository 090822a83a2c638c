"""What a loaded model takes, beside its packed weights and its cache."""

import json
import subprocess
import sys

import psutil
import pytest
from tiny import GRANITE, SMOL

from kp import LLM

# In a process of its own, whose peak no other test has raised. Peaks of resident memory count shared
# pages once for each process, so their sum is an upper bound.
PEAK = r"""
import json, os, re, sys
from kp import LLM, SamplingParams

with LLM(sys.argv[1], workers=1, threads=2, cache_tokens=4096) as llm:
    llm.generate([list(range(600))] + [[5, 6, token] for token in range(127)], SamplingParams(max_tokens=2))
    statuses = [open(f"/proc/{pid}/status").read() for pid in (os.getpid(), *llm.host.group.pids)]
    [footprint] = llm.host.blueprint.footprints()
peak = sum(1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses)
print(json.dumps([peak, footprint.weights, footprint.cache]))
"""


@pytest.mark.parametrize(
    ("name", "parameters", "embedding"), [(SMOL, 134.5e6, 28.3e6), (GRANITE, 1335e6, 50.3e6)]
)
def test_peak_memory_with_loading_is_close_to_weights_and_cache(name, parameters, embedding):
    peak, weights, cache = json.loads(subprocess.check_output([sys.executable, "-c", PEAK, name]))

    print(f"\n{name}: peak {peak / 1e6:.0f} MB, weights {weights / 1e6:.0f} MB, cache {cache / 1e6:.0f} MB")
    assert weights == pytest.approx(parameters * 130 / 128 + 2 * embedding, rel=0.01)
    assert weights + cache < peak <= 1.15 * (weights + cache) + 300e6


def test_more_workers_take_little_more_memory():
    def pss(workers):
        with LLM(GRANITE, workers=workers, cache_tokens=4096) as llm:
            llm.logits(list(range(128)))
            return sum(psutil.Process(pid).memory_full_info().pss for pid in llm.host.group.pids)

    assert pss(4) <= 1.05 * pss(1) + 3 * 60e6
