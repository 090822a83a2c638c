# What this CPU can do, and loops that measure how fast.


def runnable():
    """The instruction sets that this CPU runs, best first."""
    # Intel's bf16 dot product is slower than its FMA; AMD's is twice as fast.
    avx512 = [("avx512-bf16", CPU_HAS_AVX512_BF16), ("avx512", CPU_HAS_AVX512)]
    candidates = avx512[::-1] if CPU_IS_INTEL else avx512
    candidates += [("avx2", CPU_HAS_AVX2), ("neon", CPU_HAS_NEON_DOT), ("portable", True)]
    return [name for name, present in candidates if present]


def read_memory(uintptr_t address, isize size_bytes):
    """Read whole kilobytes as fast as one thread can, and return their sum, which keeps the loads alive."""
    cdef vf[4] sums
    cdef isize offset, line, stream, quarter = size_bytes // 1024 * 256
    cdef const char* p
    with nogil:
        for stream in range(4):
            sums[stream] = v_splat(0)
        for offset in range(0, quarter, 64):
            for stream in range(4):
                p = <char*>address + stream * quarter + offset
                prefetch(p + 2048)
                for line in range(STRIP_VECTORS):
                    sums[stream] = sums[stream] + v_load(p + line * LANES * 4)
    return v_sum(sums[0] + sums[1] + sums[2] + sums[3])


cdef inline float spin(Format format, isize count) noexcept nogil:
    cdef vi[ACCUMULATORS] sums
    cdef vi[STRIP_VECTORS] weights
    cdef vf x = v_splat(<float>1 / count), total = v_splat(0)
    cdef isize i, chains = ACCUMULATORS - (2 if format == INT8 and NARROW_DOT else 0)  # it needs a spare register
    for i in range(chains):
        sums[i], weights[i % STRIP_VECTORS] = v_bits(v_splat(i)), v_bits(x)
    for _ in range(count // chains):
        for i in range(chains):
            if format == FP32:
                sums[i] = v_bits(v_add_product(v_from_bits(sums[i]), x, x))
            elif format == BF16:
                sums[i] = v_bits(v_dot_bf16(v_from_bits(sums[i]), v_bits(x), v_bits(x)))
            elif i % STRIP_VECTORS == 0:
                dot_strip(&sums[i], weights, v_bits(x))
    for i in range(chains):
        total = total + v_from_bits(sums[i])
    return v_sum(total)


def spin_products(Format weights, isize count):
    """Multiply and add as tiles do, on registers alone. Returns (operations, a sum that keeps them alive)."""
    cdef Format format = operand_format(weights)
    cdef float total
    with nogil:
        total = spin(INT8, count) if format == INT8 else spin(BF16, count) if format == BF16 else spin(FP32, count)
    return 2 * (4 // element_bytes(format)) * LANES * count, total
