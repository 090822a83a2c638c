# Number formats: the rotation, rounding to int8, and the forms in which activations meet weights.
#
# int8 values are rotated in groups of 128 columns (the last may be 64): fixed random signs, then a
# Hadamard transform. Each group of a row has a scale.
#
# Without a byte dot product (NARROW_DOT), sums are fast only in 16 bits. So a run of 32 columns is seen
# as two halves, the columns 0, 1 and the columns 2, 3 modulo 4. The weights' scales keep the Euclidean
# norm of every half within WEIGHT_NORM, on every CPU, which costs them about a seventh of a bit.
# Each half of the activations is scaled to a norm within ACTIVATION_NORM, by an integer multiple of the
# group's scale. By Cauchy-Schwarz a half's products then sum to at most 207 * 158 < 2^15.

cpdef enum Format:
    FP32
    FP16
    BF16
    INT8
    INT4  # INT8 with sixteen levels
    SIGNED8  # INT8 unpacked without its +128, where the dot product takes signed weights
    W8A16  # INT8's weights, for activations that are rotated but not rounded
    TRAINED4  # a checkpoint's own 4-bit codes: unrotated, with a scale for each run, as its activations have
    TRAINED8  # the same, unpacked to bytes

cdef enum:
    GROUP = 128
    DEPTH_UNIT = 64  # contracted widths are padded with zeros to this
    GROUP_VECTORS = GROUP // LANES
    RUN = 32
    RUN_VECTORS = RUN // LANES
    GROUP_RUNS = GROUP // RUN
    WEIGHT_NORM = 207
    ACTIVATION_NORM = 158  # less the rounding, 4 * 39: one huge input, rotated to equal values, stays exact
    NORM_ROUNDING = 2  # the most that rounding adds to a half's norm
    MOST_MULTIPLIER = 4096  # a group's eight halves then sum within 31 bits

cdef float[GROUP] SIGNS  # part of the packed format
cdef float[4][16] BUTTERFLY  # [stage][lane]: -1 in the upper lane of each pair


cdef void set_rotation() noexcept:
    cdef uint64_t[2] bits = [0x243F6A8885A308D3, 0x13198A2E03707344]  # pi's fraction
    cdef int i, stage
    for i in range(GROUP):
        SIGNS[i] = -1 if bits[i // 64] >> (i % 64) & 1 else 1
    for stage in range(4):
        for i in range(16):
            BUTTERFLY[stage][i] = -1 if i >> stage & 1 else 1


set_rotation()


cdef inline isize element_bytes(Format format) noexcept nogil:
    return 4 if format == FP32 else 1 if format >= INT8 else 2


cdef inline bint in_nibbles(Format format) noexcept nogil:
    return format == INT4 or format == TRAINED4


cdef inline isize span_of(Format format) noexcept nogil:
    """The columns under one scale."""
    return <isize>RUN if format >= TRAINED4 else <isize>GROUP


cdef inline isize span_bytes(isize span) noexcept nogil:
    """Of rounded activations: bytes, scale, dot offsets."""
    return span + 4 + 4 * OFFSET_WORDS


cdef void widen(Format format, const char* source, float* out, isize count, float factor) noexcept nogil:
    """out[:count] = factor * source. Touches nothing beyond either."""
    cdef float[LANES] tail
    cdef isize i, size = element_bytes(format), whole = count // LANES * LANES
    for i from 0 <= i < whole by LANES:
        v_store(out + i, v_widen(format, source + i * size) * v_splat(factor))
    if whole < count:
        memset(tail, 0, sizeof(tail))
        memcpy(tail, source + whole * size, (count - whole) * size)
        v_store(tail, v_widen(format, <char*>tail) * v_splat(factor))
        memcpy(out + whole, tail, (count - whole) * sizeof(float))


cdef inline vf v_widen(Format format, const char* p) noexcept nogil:
    if format == BF16:
        return v_from_bits(v_shift_left(v_load_u16(p), 16))
    if format == INT8:
        return v_from_int(v_load_i8(p))
    if format == FP16:
        return v_from_f16(v_load_u16(p))
    return v_load(p)


cdef inline void narrow(Format format, const float* x, char* out, isize count) noexcept nogil:
    """Write x as BF16 or FP32, in whole vectors. `out` may be x."""
    cdef isize i
    for i from 0 <= i < count by LANES:
        if format == BF16:
            v_store_bf16(out + 2 * i, v_load(x + i))
        else:
            v_store(out + 4 * i, v_load(x + i))


cdef inline void rotate(float* x, isize count) noexcept nogil:
    """Rotate a group in place; count is a constant. The order of sums is the same on every CPU."""
    cdef vf[GROUP_VECTORS] v
    cdef vf a
    cdef isize i, stage, distance
    for i in range(count // LANES):
        a = v_load(x + i * LANES) * v_load(&SIGNS[i * LANES])
        a = v_fma(a, v_load(BUTTERFLY[0]), v_swap(a, 1))
        a = v_fma(a, v_load(BUTTERFLY[1]), v_swap(a, 2))
        if LANES > 4:
            a = v_fma(a, v_load(BUTTERFLY[2]), v_swap(a, 4))
        if LANES > 8:
            a = v_fma(a, v_load(BUTTERFLY[3]), v_swap(a, 8))
        v[i] = a
    for stage in range(5):
        distance = 1 << stage
        for i in range(count // LANES):
            if i & distance:
                a = v[i - distance]
                v[i - distance] = a + v[i]
                v[i] = a - v[i]
    for i in range(count // LANES):
        v_store(x + i * LANES, v[i] * v_splat(0.125 if count == 64 else 0.08838834764831845))


cdef inline vf half_sums(vf v) noexcept nogil:
    if LANES > 8:
        v = v + v_swap(v, 8)
    if LANES > 4:
        v = v + v_swap(v, 4)
    return v + v_swap(v, 1)


cdef inline vf half_products(const float* a, const float* b) noexcept nogil:
    """In each lane, the dot product of its halves of two runs. The order of sums is the same on every CPU."""
    cdef vf[RUN_VECTORS] v
    cdef isize i, fold
    for i in range(RUN_VECTORS):
        v[i] = v_load(a + i * LANES) * v_load(b + i * LANES)
    for fold in range(1, 4):
        for i in range(RUN_VECTORS >> fold):
            v[i] = v[i] + v[i + (RUN_VECTORS >> fold)]
    return half_sums(v[0])


cdef inline float peak_scale(const float* x, isize count) noexcept nogil:
    """The least scale that keeps x / scale within 127. It is never so small that squares underflow."""
    cdef vf even = v_splat(0), odd = v_splat(0)
    cdef isize i
    for i from 0 <= i < count by 2 * LANES:
        even, odd = v_max(even, v_abs(v_load(x + i))), v_max(odd, v_abs(v_load(x + i + LANES)))
    return v_peak(v_max(even, odd)) / <float>127 + <float>1e-20


cdef inline vi round_to_bytes(const float* x, isize count, vf scale, char* out) noexcept nogil:
    """Whole runs. Returns the bytes' sum in each lane."""
    cdef vf inverse = v_splat(1) / scale
    cdef vi[RUN_VECTORS] rounded
    cdef vi total = v_bits(v_splat(0))
    cdef isize k, i
    for k from 0 <= k < count by RUN:
        for i in range(RUN_VECTORS):
            rounded[i] = v_round(v_load(x + k + i * LANES) * inverse)
            total = total + rounded[i]
        v_store_run(out + k, rounded)
    return total


cdef inline vf half_scales(const float* run) noexcept nogil:
    """In each lane, the least scale for its half. Sums of neighbours stay within 127 too, since the
    instruction adds their products with w + 128 in 16 bits, and saturates."""
    cdef vf v, peak = v_splat(0)
    cdef isize i
    for i in range(RUN_VECTORS):
        v = v_load(run + i * LANES)
        peak = v_max(peak, v_max(v_abs(v), v_abs(v + v_swap(v, 1))))
    if LANES > 4:
        peak = v_max(peak, v_swap(peak, 4))
    peak = v_max(peak, v_swap(peak, 1)) * v_splat(<float>1 / 127)
    return v_max(peak, v_sqrt(half_products(run, run)) * v_splat(<float>1 / (ACTIVATION_NORM - NORM_ROUNDING)))


cdef inline float round_halves(const float* x, isize count, char* out, uint32_t* words) noexcept nogil:
    cdef vf[GROUP_RUNS] scales
    cdef vf largest = v_splat(0)
    cdef vi multipliers, sums
    cdef isize run
    for run in range(count // RUN):
        scales[run] = half_scales(x + run * RUN) + v_splat(1e-20)
        largest = v_max(largest, scales[run])
    cdef float scale = v_peak(largest) * (<float>1 / MOST_MULTIPLIER)
    for run in range(count // RUN):
        multipliers = v_round(v_fma(scales[run], v_splat(<float>1 / scale), v_splat(0.51)))  # upwards
        sums = round_to_bytes(x + run * RUN, RUN, v_from_int(multipliers) * v_splat(scale), out + run * RUN)
        words[run] = v_halves(v_round(half_sums(v_from_int(sums)) * v_splat(-128)))
        words[GROUP_RUNS + run] = v_halves(multipliers)
    return scale


cdef inline void round_span(const float* x, isize count, isize span, char* out) noexcept nogil:
    """Writes the bytes, their scale, and offsets that cancel what the weights' +128 adds to a sum."""
    cdef float scale
    cdef vi sums
    if NARROW_DOT:
        scale = round_halves(x, count, out, <uint32_t*>(out + span + 4))
    else:
        scale = peak_scale(x, count)
        sums = round_to_bytes(x, count, v_splat(scale), out)
        if OFFSET_WORDS:
            (<int32_t*>(out + span + 4))[0] = <int32_t>(-128 * v_sum(v_from_int(sums)))
    (<float*>(out + span))[0] = scale


cpdef inline Format encoding_for(Format weights) noexcept nogil:
    """One format for all those that take the same activations."""
    return INT8 if weights == INT4 else TRAINED4 if weights == TRAINED8 else weights


cdef inline Format operand_format(Format weights) noexcept nogil:
    """The type of the activations that multiply such weights."""
    if weights >= INT8 and weights != W8A16:
        return INT8
    return BF16 if weights == BF16 and BF16_DOT else FP32


cpdef inline isize encoded_bytes(Format weights, isize width) noexcept nogil:
    """The size of a row of activations, encoded for such weights."""
    if operand_format(weights) == INT8:
        return ceil_div(round_up(width, DEPTH_UNIT), span_of(weights)) * span_bytes(span_of(weights))
    return round_up(width, DEPTH_UNIT) * element_bytes(operand_format(weights))


cdef inline void encode_group(Format weights, float* x, isize count, char* out) noexcept nogil:
    rotate(x, count)
    if weights == W8A16:
        memcpy(out, x, count * sizeof(float))
    else:
        round_span(x, count, GROUP, out)


cdef void encode(Format weights, float* x, isize width, char* out) noexcept nogil:
    """Encode x[:width] for such weights. Destroys x, which has room for the padding."""
    cdef isize k, depth = round_up(width, DEPTH_UNIT), whole = depth // GROUP * GROUP
    fill(x, width, depth, 0)
    if weights < INT8:
        narrow(operand_format(weights), x, out, depth)
    elif span_of(weights) == RUN:
        for k in range(depth // RUN):
            round_span(x + k * RUN, RUN, RUN, out + k * span_bytes(RUN))
    else:
        for k from 0 <= k < whole by GROUP:
            encode_group(weights, x + k, GROUP, out + encoded_bytes(weights, k))
        if whole < depth:
            encode_group(weights, x + whole, DEPTH_UNIT, out + encoded_bytes(weights, whole))
