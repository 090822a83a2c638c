"""Offsets that 32 bits cannot hold, in memory that is backed only where it is touched."""

import kernel_rig
import numpy as np
import pytest
from kernel_reference import normal
from numpy.testing import assert_array_equal
from test_kernel_attention import SHAPES, Layer

from kp.checkpoint.tensors import Rectangle
from kp.numa import memory


@pytest.mark.parametrize("name", ["multi-head", "absorbed", "expanded"])
def test_cache_pages_past_four_gib(core, name, rng, monkeypatch):
    def sparse(size_bytes, word):
        region = memory.private(size_bytes // 4 * 4 + 4)
        region[: 1 << 24].view(np.uint32)[:] = word  # all but the far page
        return region

    monkeypatch.setattr(kernel_rig, "_memory", sparse)
    layer = Layer(core, rng, SHAPES[name], "fp32", [core.PAGE + 5])
    # Wrapped, the first page's offset would be that of the second, or overlap it.
    far = 2**32 // (4 * core.PAGE * layer.shape.key_width * layer.shape.kv_heads)
    layer.pages[0] = np.array([far + 1, 1])
    layer.check(layer.run([[(0, 0, core.PAGE + 4)], [(0, core.PAGE + 4, core.PAGE + 5)]])[0])


def test_weights_are_packed_past_four_gib(core, rng):
    format, source = core.Format.INT8, Rectangle("fp32", normal(rng, 16, 4096), range(4096))
    start, size = (core.packed_bytes(format, outputs, 4096) for outputs in (2**20, 16))
    near, far = memory.private(size), memory.private(start + size)
    for region, first in ((near, 0), (far, 2**20)):
        core.pack_rows(format, region.ctypes.data, first, source.source(core), 0)
    assert start > 2**32 and near.any()
    assert_array_equal(far[start:], near)
