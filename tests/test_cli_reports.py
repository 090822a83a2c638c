"""`kp bench`, `info`, `plan` and `numa-test`."""

import json
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import network
import numpy as np
import pytest
from test_cli import MODEL, succeed
from test_cost import V3
from test_topology import machine, write

from kp import LLM, KpError, TokenLogprob, isa
from kp.cli.app import run
from kp.cli.output import format_cpus
from kp.engine import host
from kp.measure import agreement
from kp.numa.health import Abilities, diagnose
from kp.numa.topology import Topology

ABLE = Abilities(binds_memory=True, huge_pages=True, isa="avx512", isas=["avx512", "avx2", "portable"])


def report(*arguments: object) -> Any:
    return json.loads(succeed(*arguments, "--json")[0])


def test_bench_profiles_each_phase_in_the_memory_that_plan_predicts() -> None:
    flags = [MODEL, "--cache-tokens", 16384, "--workers", 1, "--threads", 2]
    bench = report(
        "bench", *flags, "--prompt", 70, "--generate", 2, "--batch", "1,3", "--rounds", 1, "--profile"
    )
    assert [one["batch"] for one in bench["runs"]] == [1, 3]
    for one in bench["runs"]:
        decode = one["decode"]
        step_bytes = decode["weight_bytes_per_second"] * one["batch"] / decode["tokens_per_second"]
        # A byte a weight and two for each 128, once for the batch.
        assert step_bytes == pytest.approx(134.5e6 * 130 / 128, rel=0.01)
        assert decode["share_of_ceiling"] == pytest.approx(decode["tokens_per_second"] / decode["ceiling"])
        assert {*one["profile"]["prefill"]} == {*one["profile"]["decode"]} > {"attention", "front end"}
    plan = report("plan", *flags, "--memory", 8)
    assert plan["total_bytes"] == pytest.approx(bench["memory_bytes"], rel=0.05)


def test_plan_prints_a_model_that_does_not_fit(tmp_path: Path) -> None:
    path = tmp_path / "v3.json"
    path.write_text(json.dumps(V3))
    plan = report("plan", path, "--nodes", 16, "--cores", 38, "--memory", 32)
    worker = plan["workers"][5]
    assert [worker[key] for key in ("node", "threads", "heads", "experts")] == [5, 38, 8, 256]
    assert worker["slice_widths"] == [128]
    # 671 billion weights, and a bf16 scale for each 128.
    assert sum(one["weights_bytes"] for one in plan["workers"]) == pytest.approx(671e9 * 130 / 128, rel=0.01)
    assert not plan["fits"] and plan["room_tokens"] == 0
    assert plan["shortfall_bytes_per_worker"] == pytest.approx(worker["total_bytes"] - 32 * 2**30, rel=0.01)
    assert "does not fit" in succeed("plan", MODEL, "--memory", 0.1)[0]


def test_plan_blames_a_cache_that_does_not_fit(capfd: pytest.CaptureFixture[str]) -> None:
    assert run(["plan", MODEL, "--memory", "1", "--cache-tokens", "100000"]) == 0
    assert "lower --cache-tokens" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("work", "verdict"),
    [
        (["--prompt", 100_000], "--cache-tokens 100001, which fits without the draft layer."),
        (["--context", 8000, "--batch", 64], "--cache-tokens 512000, which does not fit."),
        (["--context", 160_000, "--batch", 20_000], "--cache-tokens 20480000, which does not fit."),
    ],
)
def test_plan_says_whether_the_cache_that_the_work_needs_fits(tmp_path, work, verdict):
    path = tmp_path / "v3.json"
    path.write_text(json.dumps(V3 | {"num_nextn_predict_layers": 1, "max_position_embeddings": 163840}))
    flags = ["plan", path, "--nodes", 1, "--memory", 650, *work]
    assert verdict in succeed(*flags)[0]
    needed = report(*flags)["needed_cache"]
    taken = report(*flags, "--cache-tokens", needed["tokens"])
    assert (taken["fits"], taken["draft_layer"]) == (needed["fits"], needed["draft_layer"])


def test_plan_divides_a_machine_among_hosts_of_one_name(checkpoint):
    flags = ["plan", checkpoint("llama"), "--memory", 8, "--cores", 8, "--max-context", 64, "--hosts"]
    apart, together = report(*flags, "a,b"), report(*flags, "a,a")
    assert [plan["workers"][0]["threads"] for plan in (apart, together)] == [8, 4]
    assert together["room_tokens"] == pytest.approx(apart["room_tokens"] / 2, rel=0.02)
    assert apart["prompt"] == apart["context"] == 64


@pytest.mark.parametrize("damage", ["truncated", "layers", "generation"])
def test_plan_names_what_a_load_refuses(checkpoint, tmp_path, damage):
    shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    assert report("plan", tmp_path, "--memory", 8)["refusal"] is None
    if damage == "truncated":
        os.truncate(weights := next(tmp_path.glob("*.safetensors")), weights.stat().st_size - 100)
    elif damage == "layers":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 9}))
    else:
        (tmp_path / "generation_config.json").write_text('{"top_p": 5}')
    with pytest.raises(KpError) as refusal:
        LLM(tmp_path)
    assert str(refusal.value) in succeed("plan", tmp_path, "--memory", 8)[1]


def test_a_long_load_logs_its_progress(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    caplog.set_level(logging.INFO, "kp")
    assert [*host.with_progress(range(2))] == [0, 1] and not caplog.messages
    monkeypatch.setattr(host, "_LOG_SECONDS", 0)
    assert [*host.with_progress(range(2))] == [0, 1] and caplog.messages[-1] == "kp: loading, 50% done."


def test_info_reports_this_machine(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("KP_ISA", "portable")
    info = report("info")
    assert [tuple(node["cores"]) for node in info["nodes"]] == [node.cores for node in Topology.read().nodes]
    assert (info["isa"], info["isas"]) == ("portable", isa.available())
    assert "isa" in [finding["name"] for finding in info["findings"]]
    assert format_cpus([8, 0, 1, 2, 3, 3]) == "0-3,8"


def test_a_well_set_machine_has_no_findings(tmp_path: Path) -> None:
    cpus = machine(tmp_path, {0: (range(4), 64), 1: (range(4, 8), 48)}, sibling_offset=8)
    write(tmp_path, {"sys/devices/system/cpu/online": "0-15", "proc/sys/kernel/numa_balancing": 0})
    assert diagnose(Topology.read(tmp_path, cpus), ABLE, tmp_path) == []
    assert diagnose(Topology.read(tmp_path, set(range(8))), ABLE, tmp_path) == []  # every core, if not thread


def test_each_misconfiguration_is_found(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("mmap.PAGESIZE", 4 << 10)
    machine(tmp_path, {0: (range(4), 64), 1: (range(4, 8), 16)})
    write(
        tmp_path / "sys/devices/system/cpu", {"online": "0-7", "cpu5/cpufreq/scaling_governor": "powersave"}
    )
    write(tmp_path, {"proc/sys/kernel/numa_balancing": 1})
    topology = replace(Topology.read(tmp_path, set(range(6))), cpu_quota=3, memory_limit_bytes=2**30)
    findings = diagnose(topology, Abilities(False, False, "avx2", ABLE.isas), tmp_path)
    expected = {
        "binding": "forbidden",
        "numa_balancing": "is on",
        "huge_pages": "no huge pages",
        "unequal_memory": "node 1 has 8.0 GiB",
        "memory_limit": "1.0 GiB of the 40.0 GiB",
        "affinity": "6 of 8 cores",
        "cpu_quota": "3 of 6 cores",
        "governor": "1 of 6 cores",
        "isa": "runs avx512",
    }
    assert [finding.name for finding in findings] == [*expected]
    assert all(expected[finding.name] in finding.problem for finding in findings)


def test_numa_test_checks_the_model_of_model_path(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("MODEL_PATH", MODEL)
    count = len(Topology.read().nodes) + 1
    result = report("numa-test", "--workers", count)
    assert (result["model"], result["weights"], len(result["workers"])) == (MODEL, "fp32", count)
    assert result["simulated"] and result["passed"]
    assert [(check["phase"], check["bound"]) for check in result["checks"]] == [
        ("prefill", 1e-4),
        ("decode", 1e-4),
    ]


def test_numa_test_counts_the_nodes_of_its_hosts(
    checkpoint: Any, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    count = max(2, len(Topology.read().nodes))
    monkeypatch.setenv("KP_MPIEXEC", network.MPICH)
    monkeypatch.setattr(Topology, "read", lambda: Topology.described(count + 3, 1, 1 << 30))  # not the rank's
    assert run(["numa-test", str(checkpoint("granite")), "--hosts", "localhost", "--json"]) == 0
    assert len(json.loads(capfd.readouterr().out)["workers"]) == count


def test_numa_test_fails_on_a_mismatch(
    monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    def answers(logits: list[float], top: dict[int, float]) -> agreement.Answers:
        token = TokenLogprob(0, np.log(top[0]), {token: np.log(p) for token, p in top.items()})
        return agreement.Answers(np.array([logits], np.float32), [[token]])

    loads = iter([answers([1, 2], {0: 0.5, 1: 0.5}), answers([1, 2], {0: 0.8, 1: 0.2})])
    monkeypatch.setattr(agreement, "ask", lambda _: next(loads))
    assert run(["numa-test", MODEL, "--workers", "2", "--weights", "int8"]) == 1
    out, err = capfd.readouterr()
    assert "prefill, 1 tokens: mean KL divergence 0, bound 0.05: ok" in out
    assert "divergence 0.22, bound 0.05: MISMATCH" in out  # (ln(5/8) + ln(5/2)) / 2
    assert "kp: 2 workers disagree" in err
