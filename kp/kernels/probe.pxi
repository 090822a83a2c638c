# What this CPU can do, and loops that measure how fast.


def runnable():
    """The instruction sets that this CPU runs, best first."""
    # Intel's bf16 dot product is slower than its FMA; AMD's is twice as fast.
    avx512 = [("avx512-bf16", CPU_HAS_AVX512_BF16), ("avx512", CPU_HAS_AVX512)]
    candidates = avx512[::-1] if CPU_IS_INTEL else avx512
    candidates += [("avx2", CPU_HAS_AVX2), ("neon", CPU_HAS_NEON_DOT), ("portable", True)]
    return [name for name, present in candidates if present]


def read_memory(uintptr_t address, isize size_bytes):
    """Read as fast as one thread can, in several streams. Returns (bytes, a sum that keeps the loads alive)."""
    cdef vf[STREAMS] sums
    cdef isize block, offset, line, stream, length = 65 << 10  # not a power of two, so that streams do not collide
    cdef const char* p
    with nogil:
        for stream in range(STREAMS):
            sums[stream] = v_splat(0)
        for block in range(size_bytes // (STREAMS * length)):
            for offset in range(0, length, 64):
                for stream in range(STREAMS):
                    p = <char*>address + (block * STREAMS + stream) * length + offset
                    prefetch_near(p + NEAR_BYTES)
                    for line in range(STRIP_VECTORS):
                        sums[stream] = sums[stream] + v_load(p + line * LANES * 4)
        for stream in range(1, STREAMS):
            sums[0] = sums[0] + sums[stream]
    return size_bytes - size_bytes % (STREAMS * length), v_sum(sums[0])


cdef inline float spin_floats(bint paired, isize rounds) noexcept nogil:
    cdef vf[ACCUMULATORS] sums
    cdef vf x = v_splat(<float>1 / rounds), total = v_splat(0)
    cdef isize i
    for i in range(ACCUMULATORS):
        sums[i] = v_splat(i)
    for _ in range(rounds):
        for i in range(ACCUMULATORS):
            sums[i] = v_dot_bf16(sums[i], v_bits(x), v_bits(x)) if paired else v_add_product(sums[i], x, x)
    for i in range(ACCUMULATORS):
        total = total + sums[i]
    return v_sum(total)


cdef float spin_bytes(isize rounds) noexcept nogil:
    cdef vi[ACCUMULATORS] sums
    cdef vi[STRIP_VECTORS] weights
    cdef vf total = v_splat(0)
    cdef isize i, _turn, _word
    for i in range(ACCUMULATORS):
        sums[i], weights[i % STRIP_VECTORS] = v_bits(v_splat(i)), v_bits(v_splat(rounds))
    for _turn in range(rounds // 8):
        for _word in range(8):  # unrolled, so that the compiler's copies between turns hardly count
            for i in range(ACCUMULATORS // STRIP_VECTORS):
                dot_strip(&sums[i * STRIP_VECTORS], weights, weights[0])
    for i in range(ACCUMULATORS):
        total = total + v_from_int(sums[i])
    return v_sum(total)


def spin_products(Format weights, isize rounds):
    """Multiply and add as tiles do, on registers alone. Returns (operations, a sum that keeps them alive)."""
    cdef Format format = operand_format(weights)
    cdef float total
    with nogil:
        if format == INT8:
            total = spin_bytes(rounds)
        else:
            total = spin_floats(True, rounds) if format == BF16 else spin_floats(False, rounds)
    return 2 * (4 // element_bytes(format)) * LANES * ACCUMULATORS * rounds, total
