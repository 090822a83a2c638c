from dataclasses import replace

import numpy as np
import pytest
from kernel_reference import U, assert_within, exp_error, normal
from kernel_rig import Rig, assert_same_bits
from numpy.testing import assert_array_equal

from kp.ops import Routing

V3 = Routing(8, sigmoid=True, factor=2.5, groups=8, kept_groups=4)
ROUTERS = {  # experts, routing, the mean of the bias
    "one expert": (1, Routing(1), None),
    "softmax": (32, Routing(8), None),
    "softmax, every expert": (5, Routing(5), None),
    "softmax, raw gates": (67, Routing(6, renormalize=False, factor=16.0), None),
    "sigmoid": (19, Routing(3, sigmoid=True), None),
    "sigmoid, raw gates": (19, Routing(3, sigmoid=True, renormalize=False), 0),
    "groups": (256, V3, 0),
    "odd groups": (21, replace(V3, top_k=4, groups=7, kept_groups=2), 0),
    "groups by their best": (160, Routing(6, groups=8, kept_groups=3, by_best_two=False), None),
    "negative biased scores": (64, V3, -3),  # masking with zero would choose closed groups
}


def route(core, logits, routing, bias=None, **options):
    rig = Rig(core)
    source = rig.new(logits.shape[1])
    routing = routing if bias is None else replace(routing, bias=rig.block(bias))
    [out] = rig.run({source: logits}, rig.program.route(source, routing), **options)
    return out[:, : routing.top_k].view(np.int32), out[:, routing.top_k :]


def best(ranks, count):
    """Each row's best indexes, and the least gap that decided them."""
    order = np.argsort(-ranks, axis=1, kind="stable")
    leaders = np.take_along_axis(ranks, order[:, : count + 1], axis=1)
    return order[:, :count], (-np.diff(leaders)).min(axis=1, initial=np.inf)


def reference(logits, routing, bias=None):
    """Ids, gates, the gates' relative error, and which rows have no choice closer than the scores' error."""
    logits = logits.astype(np.float64)
    rows, experts = logits.shape
    total = np.logaddexp(0, logits) if routing.sigmoid else np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores = np.exp(logits - total)
    # An exponential above and below the line, the sum below it, and the division.
    error = 2 * exp_error(min(2 * abs(logits).max(), 64)) + (3 if routing.sigmoid else experts + 2) * U
    ranks = scores if bias is None else scores + bias
    blur = error * scores.max(axis=1) + U * abs(ranks).max(axis=1)
    clear = np.ones(rows, bool)
    if routing.groups > 1:
        grouped = ranks.reshape(rows, routing.groups, -1)
        kept, gap = best(np.sort(grouped)[..., -1 - routing.by_best_two :].sum(axis=2), routing.kept_groups)
        is_open = (kept[..., None] == np.arange(routing.groups)).any(axis=1)
        ranks, clear = np.where(is_open[..., None], grouped, -np.inf).reshape(rows, -1), gap > 6 * blur
    ids, gap = best(ranks, routing.top_k)
    gates = np.take_along_axis(scores, ids, axis=1)
    if routing.renormalize:
        gates, error = gates / (gates.sum(axis=1, keepdims=True) + 1e-20), 2 * error + routing.top_k * U
    return ids, routing.factor * gates, error + 3 * U, clear & (gap > 2 * blur)


@pytest.mark.parametrize("name", ROUTERS)
def test_routers_choose_and_gate_as_in_float64(core, name, rng):
    experts, routing, mean = ROUTERS[name]
    logits = normal(rng, 200, experts)
    bias = None if mean is None else mean + normal(rng, experts) / 4
    expected_ids, expected_gates, error, clear = reference(logits, routing, bias)

    ids, gates = route(core, logits, routing, bias)

    assert clear.mean() > 0.95
    assert_array_equal(ids[clear], expected_ids[clear])
    assert_within(gates[clear], expected_gates[clear], error * expected_gates[clear])
    for actual, whole in zip(route(core, logits[-5:], routing, bias, threads=3), (ids, gates), strict=True):
        assert_same_bits(actual, whole[-5:])


def test_groups_rank_by_their_best_two_and_the_bias_only_chooses(core):
    scores = np.array([[0.9, 0.1, 0.1, 0.6, 0.5, 0.1, 0.4, 0.4, 0.4]])
    bias = np.float32([0, 0, 0, 0, 0.2, 0, 0, 0, 0])
    routing = Routing(2, sigmoid=True, renormalize=False, groups=3, kept_groups=1)

    ids, gates = route(core, np.log(scores / (1 - scores)), routing, bias)

    assert ids.tolist() == [[4, 3]]
    assert_within(gates, np.array([[0.5, 0.6]]), exp_error(1) + 4 * U)


@pytest.mark.parametrize("routing", [Routing(8), V3], ids=["softmax", "groups"])
def test_ties_go_to_the_lowest_expert_and_group(core, routing, rng):
    logits = rng.integers(0, 2, (50, 40)).astype(np.float32)
    logits[0] = 0

    assert_array_equal(route(core, logits, routing)[0], reference(logits, routing)[0])


@pytest.mark.parametrize("sigmoid", [False, True])
def test_huge_logits_give_finite_gates(core, sigmoid):
    logits = np.float32([[-1e30, 1e30, -200, -1e4, -90], [-1e4, -2e4, -1e4, 300, -3e38]])

    ids, gates = route(core, logits, Routing(2, sigmoid=sigmoid))

    assert ids[:, 0].tolist() == [1, 3]
    assert_within(gates, np.array([[1.0, 0], [1, 0]]), 4 * U)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("routing", [Routing(8), V3], ids=["softmax", "groups"])
def test_logits_that_are_not_finite_still_choose_distinct_real_experts(core, routing, value, rng):
    logits = normal(rng, 12, 40)
    clean = route(core, logits, routing)
    logits[rng.random(logits.shape) < np.linspace(0, 1, 12)[:, None]] = value

    ids, gates = route(core, logits, routing)

    assert all(len(set(row) & set(range(40))) == routing.top_k for row in ids.tolist())
    assert_same_bits(gates[0], clean[1][0])
    if np.isnan(value):
        assert np.isnan(gates[-1]).all()
