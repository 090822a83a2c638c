"""Killed and stopped processes: an error that names the worker, and nothing left behind.

KP_KILL_TRIALS sets the number of kills at random moments.
"""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tiny

from kp import LLM, WorkerError
from kp.engine.worker import RESERVE_TICKS
from kp.numa import group

DEADLINE_SECONDS = 5
KILL_TRIALS = int(os.environ.get("KP_KILL_TRIALS", "4"))
ENDLESS = """
import sys
from kp import LLM, KpError, SamplingParams

try:
    llm = LLM(sys.argv[1], workers=2, prefix_cache=False)
    print("loaded", flush=True)
    while True:
        llm.generate([[1] * 300, [2]], SamplingParams(max_tokens=20))
except KpError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def model(checkpoint):
    return checkpoint("deepseek")


@pytest.fixture
def pool():
    """Runs what might hang. It is not waited for, so that a hang fails the test."""
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def wait_until(condition, seconds=DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_killing_an_idle_worker_ends_the_others_and_fails_later_requests(model, leftovers):
    with LLM(model, workers=3) as llm:
        pid = llm.host.group.pids[1]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not leftovers())
        for _ in range(2):
            with pytest.raises(WorkerError, match=rf"worker 1 \(NUMA node \d+, pid {pid}\) was killed"):
                llm.logits([1])


@pytest.mark.parametrize(("victim", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)])
def test_killing_a_worker_mid_step_fails_every_open_request(model, leftovers, pool, victim, how):
    with LLM(model, workers=2) as llm:
        pids = llm.host.group.pids
        os.kill(pids[victim], signal.SIGSTOP)  # holds the step open
        requests = [pool.submit(llm.generate, [[1] * 200] * 3), pool.submit(llm.logits, [2])]
        time.sleep(0.1)
        os.kill(pids[victim], how)
        if how != signal.SIGKILL:
            os.kill(pids[victim], signal.SIGCONT)
        for request in requests:
            with pytest.raises(WorkerError, match=f"worker {victim} "):
                request.result(DEADLINE_SECONDS)
        assert not leftovers()


@pytest.mark.parametrize(
    ("replies", "how", "report"),
    [
        (0, signal.SIGKILL, "was killed"),
        (RESERVE_TICKS - 1, signal.SIGKILL, "was killed"),
        (0, signal.SIGSTOP, "is stopped"),
    ],
    ids=["starting", "between reserving and packing", "stopped"],
)
def test_losing_a_worker_while_loading_fails_the_load(model, leftovers, monkeypatch, replies, how, report):
    receive, calls = group.Group.receive, []

    def sabotaged(workers):
        if len(calls) == replies:
            os.kill(workers.pids[1], how)
        calls.append(None)
        return receive(workers)

    monkeypatch.setattr(group.Group, "receive", sabotaged)
    monkeypatch.setattr(group, "STALL_SECONDS", 1)
    with pytest.raises(WorkerError, match=f"worker 1 .* {report}"):
        LLM(model, workers=2)
    assert not leftovers()


@pytest.mark.parametrize("trial", range(KILL_TRIALS))
def test_killing_any_process_at_a_random_moment_ends_them_all(model, python, trial):
    rng = random.Random(trial)
    started = time.monotonic()
    process = python("-c", ENDLESS, model)
    front_end = psutil.Process(process.pid)
    wait_until(lambda: len(front_end.children()) == 2, 60)
    workers = front_end.children()
    if trial % 2:
        assert process.stdout.readline() == "loaded\n"
        time.sleep(rng.uniform(0, 0.3))
    else:  # workers take about twice as long to load as the front end took to start them
        time.sleep(rng.uniform(0, 2 * (time.monotonic() - started)))

    victim = front_end if trial % 4 < 2 else rng.choice(workers)
    victim.kill()
    killed = time.monotonic()
    try:
        wait_until(lambda: all(map(has_ended, [front_end, *workers])))
    finally:
        for worker in workers:
            if not has_ended(worker):
                worker.kill()
    print(f"\nended {time.monotonic() - killed:.2f} s after the kill")
    _, errors = process.communicate()
    if victim is front_end:
        assert errors == ""
    else:
        assert process.returncode == 1
        assert f"pid {victim.pid}) was killed" in errors and errors.count("\n") == 1


def test_shared_memory_has_no_name_so_it_ends_with_the_processes(model):
    with LLM(model, workers=2) as llm:
        for pid in llm.host.group.pids:
            mappings = Path(f"/proc/{pid}/maps").read_text().splitlines()
            shared = [line for line in mappings if line.split()[1] == "rw-s"]
            assert shared and all("/memfd:kp-" in line for line in shared)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_stopped_worker_is_reported(model, leftovers, pool, monkeypatch, victim):
    with LLM(model, workers=2) as llm:
        monkeypatch.setattr(group, "STALL_SECONDS", 1)
        os.kill(llm.host.group.pids[victim], signal.SIGSTOP)
        with pytest.raises(WorkerError, match=f"worker {victim} .* is stopped, and made no progress for 1 "):
            pool.submit(llm.logits, [1]).result(DEADLINE_SECONDS)
        assert not leftovers()


@pytest.mark.parametrize(
    ("step", "report"),
    [
        ("1 / 0", r"worker 1 .* died \(exit status 1\)"),
        ("signal.pause()", "worker 0 .* or one that it waits for made no progress for 1 "),
    ],
)
def test_a_worker_that_raises_or_hangs_is_reported(model, leftovers, pool, monkeypatch, tamper, step, report):
    line = f"import signal, kp.cpu.executor as m; m.Executor.run = lambda *_: {step}"
    tamper("'kp.engine' in sys.orig_argv and sys.orig_argv[-1].startswith('[1,')", line)
    with LLM(model, workers=2) as llm:
        monkeypatch.setattr(group, "STALL_SECONDS", 1 if "pause" in step else 60)
        with pytest.raises(WorkerError, match=report):
            pool.submit(llm.logits, [1]).result(DEADLINE_SECONDS)
        assert not leftovers()


def test_a_step_longer_than_the_stall_deadline_is_not_reported(pool, monkeypatch):
    with LLM(tiny.SMOL, "fp32", workers=1, threads=1, cache_tokens=512) as llm:
        monkeypatch.setattr(group, "STALL_SECONDS", 1)
        worker = psutil.Process(llm.host.group.pids[0])
        request = pool.submit(llm.generate, [[1] * 400], tiny.params(1))  # one step
        for _ in range(10):  # slows it down on any machine
            worker.suspend()
            time.sleep(0.2)
            worker.resume()
            time.sleep(0.02)
        assert not request.done()
        assert len(request.result()[0].token_ids) == 1


@pytest.mark.parametrize("threads", [2, 4])  # with a core each they spin first
def test_an_idle_engine_sleeps(model, monkeypatch, threads):
    monkeypatch.delenv("KP_SHARED_CORES")
    with LLM(model, workers=2, threads=threads) as llm:
        cpus = [cpu for seat in llm.host.group.seats for cpu in seat.cpus]
        assert bool(llm.host.group.spin_ns) == (len({*cpus}) == threads)  # never on a core that is shared
        llm.logits([1])
        time.sleep(0.1)
        workers = [psutil.Process(pid) for pid in llm.host.group.pids]

        def cpu_seconds():
            return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)

        before = cpu_seconds()
        time.sleep(2)
        # 1% of a core, and a clock tick of rounding for each worker.
        assert cpu_seconds() - before < 0.02 + 0.01 * len(workers)
