# The vector primitives of simd/, and the few functions built straight on them.

cdef extern from "vector.h" nogil:
    # Vectors of LANES floats and int32. Cython takes them for scalars, so C's operators apply by lane.
    ctypedef float vf
    ctypedef int vi
    ctypedef float vw  # one 32-bit word, for every lane of a product
    enum: LANES, ACCUMULATORS, TILE_ROWS, NEAR_BYTES, OFFSET_WORDS, NARROW_DOT, BF16_DOT, SIGNED_DOT
    enum: HAS_UNIT, UNIT_ROWS, UNIT_STRIPS, UNIT_WORDS, UNIT_SPANS, UNIT_ALL_BF16

    vf v_load(const void* p)
    vi v_load_u16(const void* p)
    vf v_load_bf16(const void* p, bint high)  # the low or the high half of each lane's word
    vi v_load_i8(const void* p)
    vf v_broadcast(const void* p)  # one 32-bit word in every lane
    vw v_word(const void* p)
    vf v_splat(float x)
    void v_store(void* p, vf v)
    void v_store_bf16(void* p, vf v)  # to nearest even
    void v_store_run(void* p, const vi* v)  # 32 lanes, as bytes
    float v_first(vf v)
    uint32_t v_halves(vi v)  # the low 16 bits of lanes 0 and 2

    vi v_bits(vf v)
    vf v_from_bits(vi v)
    vf v_from_int(vi v)
    vf v_from_f16(vi v)  # each lane holds one half, zero-extended
    vi v_round(vf v)  # to nearest even
    vi v_shift_left(vi v, int bits)
    vi v_shift_right(vi v, int bits)  # logical

    vf v_fma(vf a, vf b, vf c)  # a * b + c
    vf v_add_product(vf total, vf a, vw b)  # the same, in total's register
    vf v_max(vf a, vf b)  # NaN where b is
    vf v_abs(vf v)
    vf v_sqrt(vf v)  # only where NARROW_DOT
    vf v_swap(vf v, int distance)  # lane i takes lane i ^ distance, a constant power of two
    vf v_zero_below(vf x, vf floor, vf v)  # 0 where x < floor, else v
    vi v_look_up(vi table, vi indexes)  # by byte, from 0 to 15; every 16 bytes of the table are the same
    vf v_dot_bf16(vf total, vi a, vw b)  # only where BF16_DOT

    # The exact sum over one group of activations and weights stored as w + 128 is:
    #   total = dot_start(offsets)
    #   for each run of 32 columns:
    #       part = dot_open(total, offsets, run)
    #       eight times: dot_strip(part, dot_weights(w), a word of four activations)
    #       total = dot_close(total, part, offsets, run)
    vi dot_start(const char* offsets)
    vi dot_open(vi total, const char* offsets, int64_t run)
    vi dot_weights(const char* p)
    void dot_strip(vi* part, const vi* w, vw x)  # on the vectors of 16 outputs
    vi dot_close(vi total, vi part, const char* offsets, int64_t run)

cdef extern from "system.h" nogil:
    enum: CHECKED
    const uint32_t KP_SOURCES
    uint32_t atomic_get(const uint32_t* word)  # acquire
    void atomic_set(uint32_t* word, uint32_t value)  # release
    uint32_t atomic_add(uint32_t* word, int amount)  # returns the value before
    void atomic_count(uint64_t* count)  # adds one, in no order
    void atomic_fence()
    void futex_sleep(uint32_t* word, uint32_t seen, int64_t nanoseconds)
    void futex_wake(uint32_t* word)
    void cpu_relax()
    void prefetch(const void* p)  # into L2
    void prefetch_each(const char* p, const isize* offsets, isize count)
    void prefetch_near(const void* p)  # into L1
    void prefetch_to_write(const void* p)
    const char* forget(const char* p)  # p, of which the compiler then knows nothing
    void forbid(const void* p, size_t size)  # in a checked build, touching these bytes is an error
    void permit(const void* p, size_t size)


cdef inline isize ceil_div(isize a, isize b) noexcept nogil:
    return (a + b - 1) // b


cdef inline isize round_up(isize a, isize b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline void expect(const void* start, isize size_bytes, bint to_write) noexcept nogil:
    """Ask early for lines that another core probably holds."""
    cdef isize offset
    for offset from 0 <= offset < size_bytes by 64:
        if to_write:
            prefetch_to_write(<char*>start + offset)
        else:
            prefetch(<char*>start + offset)


cdef inline float v_sum(vf v) noexcept nogil:
    if LANES > 8:
        v = v + v_swap(v, 8)
    if LANES > 4:
        v = v + v_swap(v, 4)
    v = v + v_swap(v, 2)
    return v_first(v + v_swap(v, 1))


cdef inline float v_peak(vf v) noexcept nogil:
    if LANES > 8:
        v = v_max(v, v_swap(v, 8))
    if LANES > 4:
        v = v_max(v, v_swap(v, 4))
    v = v_max(v, v_swap(v, 2))
    return v_first(v_max(v, v_swap(v, 1)))


cdef inline vf v_exp(vf x) noexcept nogil:
    """e^x for x up to 64, within 3e-7 + 1e-7 |x| of itself. NaN stays NaN.

    Below -64 it is exactly 0: masks are exact, and no product of it is a slow subnormal.
    """
    # The constant rounds x / ln 2 to an integer n, and leaves n + 127 in the sum's low bits.
    cdef vf shifted = v_fma(x, v_splat(1.44269504), v_splat(12583039.0))
    cdef vf r = v_fma(shifted - v_splat(12583039.0), v_splat(-0.69314718), x)
    cdef vf p = v_fma(r, v_splat(0.008290315), v_splat(0.04189793))
    p = v_fma(r, p, v_splat(0.16667636))
    p = v_fma(r, p, v_splat(0.4999915))
    p = v_fma(r, p, v_splat(0.9999997))
    p = v_fma(r, p, v_splat(1))
    return v_zero_below(x, v_splat(-64), p * v_from_bits(v_shift_left(v_bits(shifted), 23)))


cdef inline vf v_sigmoid(vf x) noexcept nogil:
    return v_splat(1) / (v_splat(1) + v_exp(-v_max(v_splat(-64), x)))


cdef inline float peak_of(const float* x, isize count) noexcept nogil:
    """The largest of x[:count], which is padded to whole vectors."""
    cdef vf even = v_load(x), odd = v_load(x + round_up(count, LANES) - LANES)
    cdef isize i
    for i in range(count // (2 * LANES)):  # two chains hide the instruction's latency
        even = v_max(even, v_load(x + 2 * LANES * i))
        odd = v_max(odd, v_load(x + 2 * LANES * i + LANES))
    if count % (2 * LANES) > LANES:
        even = v_max(even, v_load(x + count // (2 * LANES) * 2 * LANES))
    return v_peak(v_max(even, odd))


cdef inline float exponentiate(const float* x, float* out, isize count, float peak, float factor) noexcept nogil:
    """out = e^((x - peak) * factor), and its sum. x is padded to whole vectors with minus infinity."""
    cdef vf v, total = v_splat(0)
    cdef isize i
    for i in range(ceil_div(count, LANES)):
        v = v_exp((v_load(x + i * LANES) - v_splat(peak)) * v_splat(factor))
        v_store(out + i * LANES, v)
        total = total + v
    return v_sum(total)


cdef inline void fill(float* x, isize start, isize stop, float value) noexcept nogil:
    cdef isize i
    for i in range(start, stop):
        x[i] = value
