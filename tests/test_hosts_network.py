"""Hosts that really talk over TCP. Run with -s to see the byte counts."""

import json
import subprocess
import sys
import time

import network
import numpy as np
import pytest
import tiny

from kp import LLM

pytestmark = pytest.mark.skipif(not network.possible(), reason="network namespaces need root and iproute2")
launchers = pytest.mark.parametrize(
    "mpiexec",
    [
        pytest.param(network.MPICH, id="mpich"),
        pytest.param(
            network.OPEN_MPI,
            id="openmpi",
            marks=pytest.mark.skipif(not network.OPEN_MPI, reason="no Open MPI"),
        ),
    ],
)

# Answers each line of token ids with their answers' logprobs, or with the error.
FRONT_END = """
import json, sys, kp.cluster.ranks
kp.cluster.ranks.STALL_SECONDS = 3
with kp.LLM(sys.argv[1], "fp32", hosts=sys.argv[2].split(","), prefix_cache=False) as llm:
    print("loaded", flush=True)
    for line in sys.stdin:
        try:
            prompts = json.loads(line)
            params = kp.SamplingParams(max_tokens=16, temperature=0, logprobs=0, ignore_eos=True)
            completions = llm.generate(prompts, params)
            print(json.dumps([[one.logprob for one in c.logprobs] for c in completions]), flush=True)
        except kp.WorkerError as error:
            print(error, flush=True)
"""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows long enough to outweigh the packets' headers and the front end's commands."""
    return tiny.write(tmp_path_factory.mktemp("wide"), "deepseek", hidden_size=1024, n_routed_experts=32)


def start(net, mpiexec, folder, hosts=None):
    command = net.on(1, sys.executable, "-c", FRONT_END, folder, ",".join(hosts or net.hosts))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, env=net.environment(mpiexec), **pipes)
    assert process.stdout.readline() == "loaded\n"
    return process


def ask(process, prompts):
    print(json.dumps(prompts), file=process.stdin, flush=True)
    return process.stdout.readline()


@launchers
def test_tcp_gives_one_hosts_answers_with_the_planned_traffic(wide, tmp_path, python, mpiexec):
    prompts = [tiny.prompt(24, seed) for seed in range(32)]
    with LLM(wide, "fp32") as llm:
        expected = [
            [one.logprob for one in c.logprobs] for c in llm.generate(prompts, tiny.params(16, temperature=0))
        ]
    hosts = "10.77.0.2", "localhost"  # ranks must keep this order, though the launcher's own host is last
    with network.network(tmp_path) as net, start(net, mpiexec, wide, hosts) as process:
        before = net.moved_bytes(2)
        answers = json.loads(ask(process, prompts))
        moved = net.moved_bytes(2) - before
    np.testing.assert_allclose(answers, expected, atol=1e-4)

    flags = "--hosts", 2, "--weights", "fp32", "--prompt", 24, "--batch", 32, "--nodes", 1, "--json"
    plan = json.loads(python("-m", "kp", "plan", wide, *flags).communicate()[0])
    planned = 32 * plan["prefill_traffic"]["total_bytes"] + 15 * plan["decode_traffic"]["total_bytes"]
    print(f"\n{moved:,} bytes crossed the link, {moved / planned:.3f} times the plan")
    assert moved == pytest.approx(planned, rel=0.15)


def test_a_cut_link_is_named_and_every_host_ends(wide, tmp_path):
    with network.network(tmp_path, 3) as net:
        with start(net, network.MPICH, wide) as process:
            network.run(*net.on(0, "ip", "link", "set", "dev", "port3", "down"))
            assert "no heartbeat has come from host 10.77.0.3 for 10 seconds" in ask(process, [[1]])
        deadline = time.monotonic() + 10
        while net.processes():
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_hosts_that_cannot_reach_each_other_are_named(wide, tmp_path):
    """Both still reach the front end, so their heartbeats go on."""
    with network.network(tmp_path, 3) as net, start(net, network.MPICH, wide) as process:
        for port in ("port2", "port3"):
            network.run(*net.on(0, "bridge", "link", "set", "dev", port, "isolated", "on"))
        answer = ask(process, [[1, 2]] * 3)
    assert answer.startswith("no MPI message has come from hosts 10.77.0.2, 10.77.0.3 for 3 seconds")
