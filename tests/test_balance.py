"""Placing experts by a recorded load, and what the plan says of a real cluster."""

import json
from collections import Counter

import numpy as np
import pytest
import tiny
from test_cost import V3

from kp import LLM, KpError
from kp.balance import balance
from kp.checkpoint.config import Config
from kp.engine.cost import Load
from kp.engine.load_file import add_load, read_load
from kp.engine.options import Options
from kp.engine.spreading import Machine, first_fit, holdings, routers, routers_of
from kp.engine.traffic import traffic
from kp.numa.topology import Topology
from kp.plan import Holder, in_runs


def holders(hosts, workers):
    return tuple(Holder(host, worker, 1) for host in range(hosts) for worker in range(workers))


def busiest(load, copies):
    """Over the mean. An expert's copies share its load."""
    counts, loads = Counter(copy.expert for copy in copies), Counter()
    for copy in copies:
        loads[copy[1:]] += load[copy.expert] / counts[copy.expert]
    return max(loads.values()) / np.mean([*loads.values()])


def alone(load):
    """The record of rows that choose one expert each."""
    return np.diag(load).astype(np.int64)


@pytest.mark.parametrize("seed", range(40))
def test_a_placement_holds_every_expert_and_keeps_its_limits(seed):
    rng = np.random.default_rng(seed)
    groups, hosts, workers = rng.choice([1, 4, 8]), rng.integers(1, 7), rng.integers(1, 5)
    experts, extra = groups * rng.integers(1, 20), int(rng.integers(0, 20))
    homes = tuple(h._replace(size=rng.choice([1, 3]) if seed % 2 else 1) for h in holders(hosts, workers))
    copies = balance(alone(rng.pareto(1.5, experts) * 100), groups, homes, extra)
    assert list(copies) == sorted(set(copies)) and len(copies) <= experts + extra
    assert {copy.expert for copy in copies} == set(range(experts))
    assert {copy[1:] for copy in copies} <= {home[:2] for home in homes}
    if seed % 2 == 0:
        assert max(Counter(copy[1:] for copy in copies).values()) <= len(copies) / len(homes) + 2


@pytest.mark.parametrize(("hosts", "groups"), [(2, 8), (8, 8), (4, 4)])
def test_a_routing_group_stays_on_one_host(hosts, groups):
    load = np.random.default_rng(0).pareto(2, 64) * 100
    copies = balance(alone(load), groups, holders(hosts, 2), 0)
    assert len({(copy.expert * groups // 64, copy.host) for copy in copies}) == groups


def test_a_hot_expert_is_copied_and_an_even_load_is_not():
    homes, hot = holders(1, 8), [8000] + [1000] * 31
    assert busiest(hot, in_runs(32, homes)) > 2.2
    assert busiest(hot, balance(alone(hot), 1, homes, 8)) < 1.1
    assert len(balance(alone([1000] * 8), 1, homes, 1)) == 8


def test_experts_that_are_chosen_together_go_to_different_workers():
    topics = np.random.default_rng(0).permutation(16).reshape(4, 4)
    chosen = np.eye(16, dtype=np.int64)[topics].sum(axis=1)
    copies = balance(100 * chosen.T @ chosen, 1, holders(1, 4), 0)
    assert all(len({copies[expert].worker for expert in topic}) == 4 for topic in topics)


def test_a_record_counts_every_choice_and_adds_up(checkpoint, tmp_path):
    path = tmp_path / "load.json"
    for runs in (1, 2):
        with LLM(checkpoint("granite"), workers=2, record_load=path) as llm:
            llm.logits(tiny.prompt(50))
            load = llm.expert_load()
        assert load.by_expert.sum(axis=1).tolist() == [150, 150]
        recorded = read_load(path, dict.fromkeys(routers(llm.host.blueprint.whole), 7))
        for pairs, counts in zip(recorded.values(), runs * load.by_expert, strict=True):
            assert (pairs.diagonal() == counts).all() and (pairs.sum(axis=0) == 3 * counts).all()


def test_uniform_routing_uses_every_expert_equally(checkpoint):
    with LLM(checkpoint("deepseek"), _uniform_routing=True) as llm:
        llm.logits(tiny.prompt(48))
        assert (llm.expert_load().by_expert == 12).all()


def test_polling_the_load_does_not_work_out_the_placement_again(checkpoint, monkeypatch):
    with LLM(checkpoint("granite")) as llm:
        assert not llm.expert_load().by_worker.any()
        monkeypatch.delattr("kp.engine.loop.holdings")
        llm.logits(tiny.prompt(50))
        assert llm.expert_load().by_worker.sum(axis=1).tolist() == [150, 150]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "notes"}, "not a record"),
        ({"version": 2}, "version 2"),
        ({"layers": {"a": [[1]]}}, "another model"),
        ({"layers": {"a": [[1, 0], [2]], "b": [[1]]}}, "differs at b"),
        ({"layers": {"a": [[1, -2], [1]]}}, "damaged"),
    ],
)
def test_a_wrong_record_is_refused_and_kept(tmp_path, change, message):
    tiny.edit_json(path := add_load(tmp_path / "load.json", {"a": alone([1, 2])}), **change)
    before = path.read_text()
    with pytest.raises(KpError, match=message):
        add_load(path, {"a": alone([1, 2])})
    assert path.read_text() == before


def test_a_version_1_record_opens(tmp_path):
    (path := tmp_path / "load.json").write_text(
        json.dumps({"format": "kp expert load", "version": 1, "layers": {"a": [[3, 1], [2]]}})
    )
    assert read_load(path, {"a": 2})["a"].tolist() == [[3, 1], [1, 2]]


def test_copies_at_most_double_the_experts(checkpoint, tmp_path):
    config, topology = Config.load(checkpoint("granite")), Topology.described(4, 1, 1 << 30)
    path = add_load(
        tmp_path / "load.json", dict.fromkeys(routers_of(config), alone([900, 90, 9, 1, 1, 1, 1]))
    )
    options = Options(expert_load=path, expert_copies=10**9)
    spread = first_fit(config, options, [Machine(topology, topology.seats())], lambda spread: spread)
    assert spread.layers and all(7 < len(copies) <= 14 for copies in spread.layers.values())


def test_v3_on_16_by_16_has_an_expert_on_each_worker_and_bounded_traffic():
    topology, config = Topology.described(16, 38, 32 << 30), Config(V3)
    machine = Machine(topology, topology.seats())
    blueprint = first_fit(config, Options(), [machine] * 16, lambda s: machine.fit(config, Options(), 5, s))
    for name, router in routers(blueprint.whole).items():
        assert (holdings(blueprint.design, name, router)[1] == np.eye(256)).all()
    for layout in blueprint.layouts:
        downs = {op.reads["weight"] for op in layout.ops if op.label == "experts down"}
        assert len(downs) == 58 and all(sum(map(all, down.sizes)) == 1 for down in downs)

    # A token keeps 4 groups, which lie on 8 hosts. It goes out in int8 with scales, and returns in bf16.
    moved, row_bytes = traffic(blueprint, Load(128, 512, 1, 16)), 7168 * 3
    assert moved.exchanges == 2 * 58
    assert 4 * row_bytes < moved.total_bytes / (128 * 58) < 5.5 * row_bytes * 1.1
