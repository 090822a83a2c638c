# What this CPU can do, and loops that measure how fast.

cdef extern from "cpu.h":
    ctypedef struct Features:
        bint intel, avx2, avx_vnni, avx512, avx512_bf16, amx
        bint dot, i8mm_bf16, sve_i8mm_bf16, sme
        int sve_bits

    Features cpu_features()
    bint request_tiles()

cdef enum:
    SPIN_WORDS = 128


def runnable():
    """The instruction sets that this CPU has, best first."""
    cdef Features has = cpu_features()
    # Intel's bf16 dot product is slower than its FMA; AMD's is twice as fast.
    avx512 = [("avx512-bf16", has.avx512_bf16), ("avx512", has.avx512)]
    candidates = [
        ("amx", has.amx),
        *(avx512[::-1] if has.intel else avx512),
        ("avx-vnni", has.avx_vnni),
        ("avx2", has.avx2),
        ("sve512-sme", has.sme and has.sve_bits == 512 and has.sve_i8mm_bf16),
        ("sme", has.sme),
        ("sve512", has.sve_bits == 512),
        ("sve256", has.sve_bits == 256 and has.sve_i8mm_bf16),
        ("neon-i8mm", has.i8mm_bf16),
        ("neon", has.dot),
        ("portable", True),
    ]
    return [name for name, present in candidates if present]


def may_use_amx():
    """Ask Linux to keep this process's tile registers."""
    return request_tiles()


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
    cdef float small = <float>1 / rounds
    cdef vf x = v_splat(small), total = v_splat(0)
    cdef vw word = v_word(&small)
    cdef isize i
    for i in range(ACCUMULATORS):
        sums[i] = v_splat(i)
    for _ in range(rounds):
        for i in range(ACCUMULATORS):
            sums[i] = v_dot_bf16(sums[i], v_bits(x), word) if paired else v_add_product(sums[i], x, word)
    for i in range(ACCUMULATORS):
        total = total + sums[i]
    return v_sum(total)


cdef float spin_bytes(isize rounds) noexcept nogil:
    cdef vi[ACCUMULATORS] sums
    cdef vi[STRIP_VECTORS] weights
    cdef vf total = v_splat(0)
    cdef vw x = v_word(&rounds)
    cdef isize i, _turn, _word
    for i in range(ACCUMULATORS):
        sums[i], weights[i % STRIP_VECTORS] = v_bits(v_splat(i)), v_bits(v_splat(rounds))
    for _turn in range(rounds // 8):
        for _word in range(8):  # unrolled, so that the compiler's copies between turns hardly count
            for i in range(ACCUMULATORS // STRIP_VECTORS):  # 16-bit additions are quick, and AVX2 has few registers
                dot_strip(&sums[(i % 3 if NARROW_DOT else i) * STRIP_VECTORS], weights, x)
    for i in range(ACCUMULATORS):
        total = total + v_from_int(sums[i])
    return v_sum(total)


cdef isize spin_unit(bint integers, isize rounds) noexcept nogil:
    """On operands in L1. Returns how many pairs of words it multiplied."""
    cdef char[64 + SPIN_WORDS * (STAGED_WORD_BYTES + 64) + 4 * UNIT_SUMS] room
    cdef char* x = <char*>round_up(<isize>room, 64)
    cdef char* w = x + SPIN_WORDS * STAGED_WORD_BYTES
    cdef Block block = Block(
        x, w, -64, UNIT_ROWS, UNIT_STRIPS, SPIN_WORDS, SPIN_WORDS, w + SPIN_WORDS * 64, 4 * UNIT_OUTPUTS, False
    )  # a second strip overlaps the first
    memset(room, 0x3C, sizeof(room))
    unit_open()
    for _ in range(rounds // SPIN_WORDS):
        if integers:
            unit_multiply(True, &block)
        else:
            unit_multiply(False, &block)
    unit_close()
    return rounds // SPIN_WORDS * SPIN_WORDS * UNIT_ROWS * UNIT_OUTPUTS


def spin_products(Format weights, isize rounds):
    """Multiply and add as tiles do, with nothing to wait for. Returns (operations, a sum that keeps them alive)."""
    cdef Format format = operand_format(weights)
    cdef isize words = LANES * ACCUMULATORS * rounds
    cdef float total = 0
    with nogil:
        if by_unit(format, UNIT_ROWS):
            words = spin_unit(format == INT8, rounds // UNIT_STRIPS)
        elif format == INT8:
            total = spin_bytes(rounds)
        else:
            total = spin_floats(True, rounds) if format == BF16 else spin_floats(False, rounds)
    return 2 * (4 // element_bytes(format)) * words, total
