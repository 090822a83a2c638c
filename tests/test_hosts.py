"""Several hosts against one, as ranks on this machine. Run with -s to see the errors."""

import functools
import json
import os
import re
import shutil
import signal
import time
from contextlib import ExitStack, closing

import network
import numpy as np
import psutil
import pytest
import tiny
from served import wait_until

from kp import LLM, KpError, WorkerError
from kp.checkpoint.config import Config
from kp.cluster import cluster, ranks
from kp.cluster.overlap import Overlap
from kp.engine.options import Options, host_names

FP32_BOUND = 1e-4
PROMPTS = [tiny.prompt(length) for length in (1, 70, 253, 9, 1030)]  # absorbed, expanded, and two steps


@pytest.fixture(autouse=True)
def mpich(monkeypatch):
    monkeypatch.setenv("KP_MPIEXEC", network.MPICH)


@pytest.fixture(scope="module")
def one_host(checkpoint):
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(LLM(checkpoint(name), "fp32", workers=1)))


@pytest.fixture(scope="module")
def skewed(checkpoint, tmp_path_factory):
    """The tiny DeepSeek's own load, which is far from even."""
    path = tmp_path_factory.mktemp("load") / "load.json"
    with LLM(checkpoint("deepseek"), record_load=path) as llm:
        llm.logits(PROMPTS[2])
    return path


def here(count):
    return ["localhost"] * count


def worst_error(llm, reference, prompts=PROMPTS, new_tokens=6):
    """Each prompt alone, so with fewer requests than hosts, and then all at once."""
    errors = [tiny.row_errors(llm.logits(prompt), reference.logits(prompt)) for prompt in prompts[:3]]
    for prompt, completion in zip(prompts, llm.generate(prompts, tiny.params(new_tokens)), strict=True):
        errors.append(tiny.decode_errors(completion, reference.logits(prompt + completion.token_ids)))
    return np.concatenate(errors).max()


def extra_copies(llm):
    layers = llm.host.blueprint.design.spread.layers.values()
    return sum(len(copies) - 1 - copies[-1].expert for copies in layers)


def job():
    """The launcher, its ranks and their workers."""
    launchers = [child for child in psutil.Process().children() if "mpiexec" in child.name()]
    return [*launchers, *(process for launcher in launchers for process in launcher.children(recursive=True))]


def rank(index):
    ours = (process for process in job() if process.cmdline()[3:4] == ["kp.cluster"])
    return next(process for process in ours if process.environ()["PMI_RANK"] == str(index))


def assert_all_end(processes):
    deadline = time.monotonic() + 5
    while alive := [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("hosts", "workers", "copied"),  # every pair of values
    [(2, 1, False), (2, 2, True), (3, 1, True), (3, 2, False), (4, 1, True), (4, 2, False)],
)
def test_fp32_hosts_give_one_hosts_logits(checkpoint, one_host, skewed, hosts, workers, copied):
    options = {"expert_load": skewed, "expert_copies": 6} if copied else {}
    with LLM(checkpoint("deepseek"), "fp32", workers, hosts=here(hosts), **options) as llm:
        error = worst_error(llm, one_host("deepseek"))
        assert llm.expert_load().by_worker.shape == (2, hosts * workers)
        assert bool(extra_copies(llm)) == copied
        processes = job()
    assert not [process for process in processes if process.is_running()]  # so their memory is free
    print(f"\n{hosts} hosts of {workers} workers, {extra_copies(llm)} copies: {error:.1e}")
    assert error < FP32_BOUND


@pytest.mark.parametrize(
    ("name", "placement"), [("granite-wide", "sliced"), ("granite", "whole"), ("llama", "auto")]
)
def test_other_layers_and_placements_match_too(checkpoint, one_host, name, placement):
    with LLM(checkpoint(name), "fp32", 2, 3, hosts=here(2), placement=placement) as llm:
        assert worst_error(llm, one_host(name)) < FP32_BOUND


def test_copies_on_one_host_match(checkpoint, one_host, skewed):
    with LLM(checkpoint("deepseek"), "fp32", 3, expert_load=skewed, expert_copies=5) as llm:
        assert extra_copies(llm) and worst_error(llm, one_host("deepseek")) < FP32_BOUND


def test_256_experts_run_on_4_hosts_of_4_workers(tmp_path):
    sizes = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    folder = tiny.write(tmp_path, "deepseek", moe_intermediate_size=16, **sizes)
    prompts = [tiny.prompt(5, seed) for seed in range(128)]
    with LLM(folder, "fp32", workers=1) as llm:
        expected = llm.generate(prompts, tiny.params(3))
    with LLM(folder, "fp32", 4, hosts=here(4), prefix_cache=False) as llm:
        for batch in (32, 64, 128):
            for ours, theirs in zip(llm.generate(prompts[:batch], tiny.params(3)), expected, strict=False):
                assert ours.token_ids == theirs.token_ids
                assert ours.logprobs[-1].logprob == pytest.approx(theirs.logprobs[-1].logprob, abs=FP32_BOUND)
        assert llm.expert_load().by_worker.shape == (2, 16) and llm.expert_load().by_worker.any(axis=0).all()


def test_int8_bits_depend_on_neither_the_host_nor_the_overlap(checkpoint, one_host, skewed, monkeypatch):
    options = {"expert_load": skewed, "expert_copies": 4, "prefix_cache": False}
    with LLM(checkpoint("deepseek"), "int8", 2, hosts=here(3), **options) as llm:
        errors = tiny.row_errors(llm.logits(PROMPTS[2]), one_host("deepseek").logits(PROMPTS[2]))
        assert np.median(errors) < tiny.INT8_BOUND
        alone = [llm.generate([prompt], tiny.params(8))[0] for prompt in PROMPTS]  # each on the first host
        for early in (False, True):
            monkeypatch.setattr(Overlap, "choose", lambda *_, early=early: early)
            assert llm.generate(PROMPTS * 2, tiny.params(8)) == alone * 2


def test_a_chat_returns_to_the_host_that_has_its_prefix(checkpoint):
    prompts = [tiny.prompt(640, seed) for seed in range(3)]
    with LLM(checkpoint("granite"), hosts=here(3)) as llm:
        llm.generate(prompts, tiny.params(1))
        again = llm.generate([[*prompt, 1] for prompt in reversed(prompts)], tiny.params(1))
        assert [completion.usage.cached_tokens for completion in again] == [640] * 3

        # So does one that was cancelled, which has ended on every host.
        prompts = [tiny.prompt(128, seed) for seed in range(3)]
        streams = [llm.stream(prompt, tiny.params(None)) for prompt in prompts]
        for stream in streams:
            next(stream)
        for stream in streams:
            stream.close()
        again = llm.generate([[*prompt, 1] for prompt in reversed(prompts)], tiny.params(1))
        assert [completion.usage.cached_tokens for completion in again] == [128] * 3
        wait_until(lambda: not llm.stats().held_tokens)
        assert llm.stats().generated_tokens < 2000  # less than one of them would have run to


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("victim", ["rank", "worker"])
def test_a_killed_process_is_named_by_its_host_and_nothing_is_left(checkpoint, victim, busy):
    with LLM(checkpoint("granite"), hosts=["localhost", "127.0.0.1", "127.0.0.1"]) as llm:
        processes, process = job(), rank(1) if victim == "rank" else rank(1).children()[0]
        requests = []
        if busy:
            requests.append(llm.stream([1], tiny.params(2000)))
            next(requests[0])
        process.kill()
        with pytest.raises(WorkerError, match=r"host 127.0.0.1 \(its rank 1\)(, worker 0 .*)? was killed"):
            list(requests[0]) if busy else llm.generate([[1]], tiny.params(2000))
        assert_all_end(processes)


def test_a_stopped_rank_is_named_and_nothing_is_left(checkpoint, monkeypatch):
    monkeypatch.setattr(ranks, "SILENCE_SECONDS", 3)
    with LLM(checkpoint("granite"), hosts=["localhost", "127.0.0.1"]) as llm:
        processes = job()
        rank(1).send_signal(signal.SIGSTOP)
        with pytest.raises(WorkerError, match=r"no heartbeat has come from host 127\.0\.0\.1 for 3 seconds"):
            llm.generate([[1]], tiny.params(5))
        assert_all_end(processes)


def test_ranks_leave_with_a_killed_front_end(checkpoint, python):
    script = "import kp, sys, time; llm = kp.LLM(sys.argv[1], hosts=['localhost'] * 2); "
    script += "print(flush=True); time.sleep(99)"
    front_end = python("-c", script, checkpoint("granite"))
    assert front_end.stdout.readline()
    processes = psutil.Process(front_end.pid).children(recursive=True)
    front_end.kill()
    assert len(processes) >= 5
    assert_all_end(processes)


def test_one_host_never_imports_mpi(checkpoint, python):
    script = "import kp, sys; kp.LLM(sys.argv[1]).logits([1]); "
    script += "print([m for m in sys.modules if 'cluster' in m or 'mpi4py' in m])"
    assert python("-c", script, checkpoint("granite")).communicate()[0] == "[]\n"


@pytest.fixture
def odd_rank(tamper):
    """Runs a line of Python in the second rank before kp starts."""
    return functools.partial(tamper, "os.environ.get('PMI_RANK') == '1' and 'kp.cluster' in sys.orig_argv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import kp.cluster.identity as m; m.kp_digest = str", "host 127.0.0.1 has another kp"),
        ("sys.exit('no kp here')", "kp did not start on host 127.0.0.1.*no kp here"),
        (
            "import kp.numa.topology as m; m.Topology.read = lambda: m.Topology.described(1, 1, 1 << 20)",
            "on host 127.0.0.1, the model needs",
        ),
        (
            "import kp.checkpoint.hub as m; m.locate = lambda *_, **__: m.Path(os.environ['TUNED'])",
            "host 127.0.0.1 has another checkpoint than host localhost: model.safetensors",
        ),
    ],
    ids=["kp", "start", "memory", "checkpoint"],
)
def test_the_host_that_differs_is_named_before_loading(
    checkpoint, odd_rank, tmp_path, monkeypatch, line, message
):
    tuned = shutil.copytree(checkpoint("granite"), tmp_path / "tuned")
    tiny.edit_tensors(tuned, lambda tensors: [tensor.mul_(1.01) for tensor in tensors.values()])
    monkeypatch.setenv("TUNED", str(tuned))
    monkeypatch.setattr(ranks, "START_SECONDS", 5 if "no kp" in line else 60)
    odd_rank(line)
    with pytest.raises(KpError, match=message):
        LLM(checkpoint("granite"), hosts=["localhost", "127.0.0.1"])
    assert not job()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "[os.environ.pop(key) for key in [*os.environ] if key[:4] == 'PMI_' and key != 'PMI_RANK']",
            r"on host 127.0.0.1, MPI sees 1 rank\(s\) and not 2",
        ),
        (
            "import time, kp.cluster.rank as m; m.Rank._share_of_machine = lambda *_: time.sleep(99)",
            "MPI did not start within 2 seconds on .*127.0.0.1.*name its interface",
        ),
    ],
    ids=["another library", "no message arrives"],
)
def test_mpi_is_tried_before_loading(checkpoint, odd_rank, monkeypatch, line, message):
    def hurried(*arguments, join=ranks.Ranks.join):
        monkeypatch.setattr(ranks, "START_SECONDS", 2 if "sleep" in line else 60)
        return join(*arguments)

    monkeypatch.setattr(ranks.Ranks, "join", hurried)
    odd_rank(line)
    with pytest.raises(WorkerError, match=message):
        LLM(checkpoint("granite"), hosts=["localhost", "127.0.0.1"])
    assert not job()


def test_a_rank_that_is_bound_to_a_core_warns_and_one_that_raises_is_named(checkpoint, odd_rank, caplog):
    odd_rank(
        "import psutil, kp.cluster.rank as m; psutil.cpu_count = lambda logical: 64; "
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); m.Rank.step = lambda *_: 1 / 0"
    )
    with LLM(checkpoint("granite"), hosts=["localhost", "127.0.0.1"]) as llm:
        assert re.search(r"on host 127\.0\.0\.1, .* one core; remove any --bind-to", caplog.text)
        processes = job()
        with pytest.raises(WorkerError, match=r"host 127\.0\.0\.1 failed with ZeroDivisionError"):
            llm.logits([1])
        assert_all_end(processes)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there are no cores to divide")
def test_ranks_divide_a_machine_only_if_they_see_each_others_memory(checkpoint, odd_rank):
    """Their names say nothing: the first pair has two, and the second has one."""

    def cpus(hosts):
        with LLM(checkpoint("granite"), hosts=hosts) as llm:
            return [{cpu for worker in host for cpu in worker.cpus} for host in llm.describe_workers()]

    first, second = cpus(["localhost", "127.0.0.1"])
    assert not first & second
    odd_rank("read = os.readlink; os.readlink = lambda p: read(p) * (f'/{os.getpid()}/' in str(p))")
    assert cpus(here(2))[1] == first | second


def test_a_slow_start_of_mpi_and_a_reply_that_waits_are_no_failures(checkpoint, odd_rank, monkeypatch):
    """The first stills the other rank's heartbeat. The second is what a suspended front end leaves."""
    monkeypatch.setattr(ranks, "SILENCE_SECONDS", 1.5)
    odd_rank(
        "import time, kp.cluster.wire as w, kp.cluster.rank as m; w.SILENCE_SECONDS = 1; join = m.Rank.join; "
        "m.Rank.join = lambda *given: time.sleep(2.5) or join(*given); m.Rank.ask = lambda *_: bytes(1 << 25)"
    )
    hosts = cluster.Cluster(
        checkpoint("granite"), Config.load(checkpoint("granite")), Options(), 1, 1, here(2)
    )
    with closing(hosts):
        monkeypatch.setattr(ranks, "SILENCE_SECONDS", 10)
        hosts._ranks.send("ask", [("profile",)] * 2)
        time.sleep(2)
        assert len(hosts._ranks.receive()[1]) == 1 << 25


def test_a_refusal_does_not_wait_for_the_other_hosts_load(checkpoint, tmp_path, odd_rank):
    odd_rank("import time, kp.cluster.rank as m; m.Rank.find = lambda *_: time.sleep(9999)")
    folder = shutil.copytree(
        checkpoint("granite"), tmp_path / "model", ignore=shutil.ignore_patterns("model*")
    )
    with pytest.raises(KpError, match=r"on host localhost, .* has no \.safetensors"):
        LLM(folder, hosts=["localhost", "127.0.0.1"])
    assert not job()


def test_hosts_of_different_sizes_and_cpus_share_by_size(checkpoint, one_host, odd_rank, caplog):
    cores = f"({min(os.sched_getaffinity(0))},)"
    odd_rank(
        "import kp.numa.topology as m, kp.isa; kp.isa.available = lambda: ['portable']; "
        f"m.Topology.seats = lambda *_: [m.Seat(0, {cores} * 2), m.Seat(0, {cores})]"
    )
    with LLM(checkpoint("deepseek"), "fp32", 1, 1, hosts=here(2)) as llm:
        copies = next(iter(llm.host.blueprint.design.spread.layers.values()))
        assert [copy[1:] for copy in copies] == [(0, 0)] * 3 + [(1, 0)] * 6 + [(1, 1)] * 3
        assert worst_error(llm, one_host("deepseek"), PROMPTS[:3]) < FP32_BOUND
    assert "all of them use portable" in caplog.text


@pytest.mark.parametrize("hosts", [[], ["a b"], ["-oProxyCommand=x"], "a,,b", "16", [1], 2, ["a"] * 2000])
def test_bad_hosts_are_refused(hosts):
    with pytest.raises(KpError, match="host"):
        host_names(hosts)


def test_a_missing_or_foreign_launcher_is_named(checkpoint, monkeypatch):
    for launcher, message in (("no-such-mpiexec", "need MPI"), ("true", "is not the mpiexec of")):
        monkeypatch.setenv("KP_MPIEXEC", launcher)
        with pytest.raises(KpError, match=message):
            LLM(checkpoint("granite"), hosts=here(2))


def test_bench_runs_across_hosts_and_labels_uniform_routing(checkpoint, python, monkeypatch):
    monkeypatch.setenv("KP_HOSTS", "localhost,localhost")
    flags = "--prompt", 8, "--generate", 4, "--batch", 4, "--rounds", 1, "--uniform-routing", "--json"
    out, errors = python("-m", "kp", "bench", checkpoint("granite"), *flags).communicate()
    assert out, errors
    report = json.loads(out)
    assert (report["hosts"], report["uniform_routing"]) == (2, True)
    assert report["runs"][0]["decode"]["tokens_per_second"] > 0


@pytest.mark.parametrize("early_takes", [0.8, 1.3])
def test_overlap_settles_on_what_measures_faster(early_takes):
    overlap, rng, choices = Overlap(0.01), np.random.default_rng(0), []
    for _ in range(400):
        choices.append(early := overlap.choose(100))
        overlap.record(100, early, (early_takes if early else 1) * rng.uniform(0.95, 1.05))
    assert choices[10:].count(early_takes < 1) > 380
    assert overlap.choose(4000)
