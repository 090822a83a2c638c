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


def spin_products(Format format, isize rounds):
    """Issue the format's multiply-adds on registers alone. Returns (operations, a sum that keeps them alive)."""
    cdef vf[ACCUMULATORS] sums
    cdef vi[ACCUMULATORS] part
    cdef vf x = v_splat(<float>1 / rounds), total = v_splat(0)
    cdef isize i, products = 4 if format == INT8 else 2 if operand_format(format) == BF16 else 1
    with nogil:
        for i in range(ACCUMULATORS):
            sums[i] = v_splat(i)
            part[i] = v_bits(sums[i])
        if format == INT8:
            for _ in range(rounds):
                for i in range(ACCUMULATORS):
                    part[i] = dot_bytes(part[i], v_bits(x), v_bits(x))
                    if NARROW_DOT and i % 4 == 0:  # one widening for every four steps
                        part[i + 1] = dot_close(part[i + 1], part[i])
        elif products == 2:
            for _ in range(rounds):
                for i in range(ACCUMULATORS):
                    sums[i] = v_dot_bf16(sums[i], v_bits(x), v_bits(x))
        else:
            for _ in range(rounds):
                for i in range(ACCUMULATORS):
                    sums[i] = v_fma(x, x, sums[i])
        for i in range(ACCUMULATORS):
            total = total + sums[i] + v_from_int(part[i])
    return 2 * products * LANES * ACCUMULATORS * rounds, v_sum(total)
