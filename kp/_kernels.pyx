# cython: language_level=3, cdivision=True, auto_pickle=False, binding=False
"""kp's nogil core. It is compiled once for each instruction set; kp.isa chooses one."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.math cimport INFINITY, cos, isfinite, log, sin, sqrtf
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport abort, calloc, free
from libc.string cimport memcpy, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "<sched.h>" nogil:
    int sched_yield()

ctypedef Py_ssize_t isize  # every size, offset and index, so that no product overflows

include "kernels/vector.pxi"
include "kernels/sync.pxi"
include "kernels/ring.pxi"
include "kernels/thread.pxi"
include "kernels/quantize.pxi"
include "kernels/decode.pxi"
include "kernels/pack.pxi"
include "kernels/nibbles.pxi"
include "kernels/unpack.pxi"
include "kernels/tile.pxi"
include "kernels/unit.pxi"
include "kernels/jobs.pxi"
include "kernels/matmul.pxi"
include "kernels/rowwise.pxi"
include "kernels/route.pxi"
include "kernels/exchange.pxi"
include "kernels/cache.pxi"
include "kernels/bytes.pxi"
include "kernels/attention.pxi"
include "kernels/attention_tasks.pxi"
include "kernels/indexer.pxi"
include "kernels/sample.pxi"
include "kernels/ngram.pxi"
include "kernels/batch.pxi"
include "kernels/executor.pxi"
include "kernels/probe.pxi"
include "kernels/sample_products.pxi"

IS_CHECKED = bool(CHECKED)
SOURCES = KP_SOURCES
