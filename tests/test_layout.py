"""Properties of the workers' memory layouts, over random model sizes. No weights are read."""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
import tiny

from kp.checkpoint.config import Config
from kp.cpu.layout import LINE_BYTES, Capacity
from kp.cpu.passes import touched
from kp.engine.blueprint import Design
from kp.ops import Buffer, Home

PAGES = 5


def random_design(seed):
    rng = random.Random(seed)
    heads = rng.randint(1, 9)
    values = tiny.CONFIGS[("llama", "granite", "deepseek", "deepseek-lite")[seed % 4]] | {
        "hidden_size": rng.randint(8, 400),
        "intermediate_size": rng.randint(8, 700),
        "moe_intermediate_size": rng.randint(8, 400),
        "num_key_value_heads": heads,
        "num_attention_heads": heads * rng.randint(1, 3),
        "head_dim": rng.choice([22, 64, 128]),
        "v_head_dim": rng.choice([27, 64, 128]),
    }
    capacity = Capacity(rng.choice([64, 512]), 16, 2560, rng.choice(["bf16", "fp32"]), "bf16")
    weights, placement = rng.choice(["int8", "bf16", "fp16", "fp32"]), rng.choice(["whole", "sliced"])
    return Design(Config(values), weights, (1, 2, 3, 6, 16)[seed % 5], placement, capacity)


@pytest.fixture(scope="module", params=range(20))
def design(request):
    return random_design(request.param)


@pytest.fixture(scope="module")
def layouts(design):
    return [design.layout(worker) for worker in range(design.workers)]


def uses(layout):
    """The ops that touch each buffer. Results are read after the last."""
    indexes = defaultdict(list)
    for index, op in enumerate(layout.ops):
        for item in (*touched(op.reads), *touched(op.writes)):
            if isinstance(item, Buffer):
                indexes[item].append(index)
    for result in layout.program.results.values():
        indexes[result.buffer].append(len(layout.ops) - 1)
    return indexes


def epochs(layout):
    """For each op, how many meetings came before it. Workers may be at any ops of the same epoch."""
    return np.cumsum([0, *layout.meets]).tolist()


def shared(arguments):
    return {item for item in touched(arguments) if item.home is not Home.LOCAL}


def test_buffers_in_use_together_never_overlap(layouts):
    for layout in layouts:
        epoch, spans = epochs(layout), []
        for buffer, indexes in uses(layout).items():
            on_host, start = layout.places[buffer]
            times = indexes if buffer.home is Home.LOCAL else [epoch[index] for index in indexes]
            stop = start + layout.buffer_bytes(buffer)
            spans.append((on_host, buffer.home, start, stop, min(times), max(times)))
        for a, b in combinations(spans, 2):
            if a[0] == b[0] and a[2] < b[3] and b[2] < a[3]:
                assert a[1] is b[1]
                assert a[5] < b[4] or b[5] < a[4]


def test_activations_weights_and_cache_are_aligned_and_apart(layouts):
    for layout in layouts:
        caches, segment_bytes = layout.place_caches(PAGES)
        spans = [(*layout.places[weight], layout.weight_bytes(weight)) for weight in layout.weights]
        spans += [
            (*layout.places[t], len(t.block.rows) * layout.table_stride_bytes(t)) for t in layout.tables
        ]
        spans += [(*place, PAGES * layout.page_bytes(cache)) for cache, place in caches.items()]
        for on_host in (False, True):
            here = sorted((start, start + size) for host, start, size in spans if host == on_host)
            edges = [(0, layout.activation_bytes[on_host]), *here, (segment_bytes[on_host], None)]
            assert all(stop <= start for (_, stop), (start, _) in pairwise(edges))
        for buffer in uses(layout):
            on_host, start = layout.places[buffer]
            assert start + layout.buffer_bytes(buffer) <= layout.activation_bytes[on_host]
        assert all(place.offset % LINE_BYTES == 0 for place in (*layout.places.values(), *caches.values()))


def test_workers_agree_on_meetings_and_on_where_shared_memory_lies(layouts):
    def outline(layout):
        caches, (_, host_bytes) = layout.place_caches(PAGES)
        places = layout.places | caches
        ops = [
            (op.kind, op.rows, op.only, op.host_wide, sorted(map(places.get, shared(op.reads | op.writes))))
            for op in layout.ops
        ]
        return ops, layout.meets, [places[table] for table in layout.tables], host_bytes

    assert all(outline(layout) == outline(layouts[0]) for layout in layouts)


def test_workers_meet_between_writing_shared_memory_and_reading_it(layouts):
    layout = layouts[0]
    epoch = epochs(layout)
    for (i, early), (j, late) in combinations(enumerate(layout.ops), 2):
        if epoch[i] == epoch[j]:
            assert not shared(early.writes) & shared(late.reads)
            assert not shared(early.reads) & shared(late.writes)
    assert layout.meets[-1]


def test_workers_together_hold_each_weight_once(layouts):
    def copies(layouts):
        counts = {}
        for weight in (weight for layout in layouts for weight in layout.weights):
            for block in (block for index in range(len(weight.sizes)) for block in weight.blocks(index)):
                shape = np.prod(block.shape[:-1]), block.shape[-1]
                count = counts.setdefault(block.tensor, np.zeros(shape, np.int8))
                count[block.rows, block.columns.start : block.columns.stop] += 1
        return counts

    for tensor, count in copies(layouts).items():
        # The keys of kv_b_proj are packed along both axes, once for each form of latent attention.
        assert set(np.unique(count)) == ({1, 2} if "kv_b_proj" in tensor else {1}), tensor


def test_workers_together_hold_exactly_one_workers_cache(design, layouts):
    def page_bytes(layouts):
        held = [(layout, cache) for layout in layouts for cache in layout.caches]
        return sum(at.page_bytes(cache) for at, cache in held if cache.home is Home.LOCAL or at is layouts[0])

    assert page_bytes(layouts) == page_bytes([replace(design, workers=1).layout(0)])


def test_activations_do_not_grow_with_depth(design):
    def activation_bytes(layers):
        config = Config(design.config.values | {"num_hidden_layers": layers})
        return replace(design, config=config).layout(0).activation_bytes

    assert activation_bytes(12) == activation_bytes(6)
