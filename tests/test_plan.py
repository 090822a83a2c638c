"""Properties of the workers' shares, over random sizes."""

import random

import pytest

from kp.plan import ROTATION_BLOCK, Shard

WORKERS = [*range(1, 9), 16, 17, 40]


def shards(workers, placement="sliced"):
    return [Shard(worker, workers, placement) for worker in range(workers)]


def slices(shard, count, width):
    return shard.slices(shard.copies("router", count), width)


def sizes(seed, most):
    rng = random.Random(seed)
    return [1, 127, 128, 129, 2048, *(rng.randint(1, most) for _ in range(30))]


def assert_partition(parts, total):
    assert sorted(index for part in parts for index in part) == list(range(total))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("unit", [1, 16, ROTATION_BLOCK])
def test_shares_partition_a_width_evenly_in_whole_units(workers, unit):
    for turn, total in enumerate(sizes(workers, 6000)):
        parts = [shard.share(total, unit, turn) for shard in shards(workers)]
        assert_partition(parts, total)
        assert all(part.start % unit == 0 for part in parts if part)
        units = [-(-len(part) // unit) for part in parts]
        assert max(units) - min(units) <= 1


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("width", [27, 64, 80, 128, 192, 512])
def test_heads_are_shared_out_in_order_without_cutting_a_block(workers, width):
    for count in sizes(workers, 128):
        parts = [shard.heads(count, width) for shard in shards(workers)]
        assert [head for part in parts for head in part] == list(range(count))
        assert all(part.start * width % ROTATION_BLOCK == 0 for part in parts if part)
        assert {shard.splits_by_head(count, width) for shard in shards(workers)} == {all(parts)}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("placement", ["whole", "sliced"])
def test_every_expert_column_has_one_holder(workers, placement):
    for count, width in enumerate(sizes(workers, 3000), 1):
        held = [slices(shard, count, width) for shard in shards(workers, placement)]
        assert len(held[0]) == count
        for parts in zip(*held, strict=True):
            assert_partition(parts, width)
            assert all(part.start % ROTATION_BLOCK == 0 for part in parts if part)
            assert placement == "sliced" or sum(map(bool, parts)) == 1


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("placement", ["whole", "sliced"])
def test_uneven_slices_even_out_over_the_experts(workers, placement):
    for width in sizes(workers, 3000):
        totals = {sum(map(len, slices(shard, 2 * workers, width))) for shard in shards(workers, placement)}
        assert totals == {2 * width}
