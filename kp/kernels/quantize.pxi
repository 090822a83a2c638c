# Number formats: the rotation, rounding to int8, and the forms in which activations meet weights.
#
# int8 values are rotated in groups of 128 columns (the last may be 64): fixed random signs, then a
# Hadamard transform. Weights have a scale a row, activations a scale a group.
#
# Without a byte dot product, sums are fast only in 16 bits. So a run of 16 columns is seen as two
# octets, the columns 0, 1 and the columns 2, 3 modulo 4, and scales keep every octet's Euclidean norm
# within WEIGHT_NORM and, where NARROW_DOT, ACTIVATION_NORM. By Cauchy-Schwarz an octet's products then
# sum to at most 208 * 157 < 2^15. Rotated values are near Gaussian, so the norms seldom set the scale.

cpdef enum Format:
    FP32
    FP16
    BF16
    INT8

cdef enum:
    GROUP = 128
    DEPTH_UNIT = 64  # contracted widths are padded with zeros to this
    GROUP_BYTES = GROUP + 4 + 4 * OFFSET_WORDS  # of activations: bytes, scale, dot offsets
    GROUP_VECTORS = GROUP // LANES
    RUN_VECTORS = 16 // LANES
    WEIGHT_NORM = 208
    ACTIVATION_NORM = 157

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
    return 4 if format == FP32 else 1 if format == INT8 else 2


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


cdef inline float fit_scale(const float* x, isize count, float norm, bint pairs) noexcept nogil:
    """The least scale that keeps x / scale within 127, and each rounded octet within `norm` (0: any).

    With `pairs`, sums of neighbours also stay within 127, so that their products with w + 128 fit.
    """
    cdef vf peak = v_splat(0), squares = v_splat(0), v
    cdef vf[RUN_VECTORS] octets
    cdef isize run, i
    for run in range(0, count, 16):
        for i in range(RUN_VECTORS):
            v = v_load(x + run + i * LANES)
            peak = v_max(peak, v_abs(v))
            if pairs:
                peak = v_max(peak, v_abs(v + v_swap(v, 1)))
            octets[i] = v * v
        if norm:  # summed across distances 8, 4 and 1, in that order on every CPU
            if LANES == 4:
                v = (octets[0] + octets[8 // LANES]) + (octets[4 // LANES] + octets[12 // LANES])
            else:
                v = octets[0] + (octets[8 // LANES] if LANES == 8 else v_swap(octets[0], 8))
                v = v + v_swap(v, 4)
            squares = v_max(squares, v + v_swap(v, 1))
    cdef float scale = v_peak(peak) / <float>127, by_norm
    if norm:
        by_norm = sqrtf(v_peak(squares)) / (norm - <float>1.5)  # rounding adds at most sqrt(8) / 2
        if by_norm > scale:
            scale = by_norm
    return scale + <float>1e-20  # smaller values have squares that underflow


cdef inline void round_to_bytes(const float* x, isize count, float scale, char* out) noexcept nogil:
    cdef vf inverse = v_splat(<float>1 / scale)
    cdef isize i
    for i from 0 <= i < count by LANES:
        v_store_i8(out + i, v_round(v_load(x + i) * inverse))


cdef inline void quantize_group(float* x, isize count, char* out) noexcept nogil:
    rotate(x, count)
    cdef float scale = fit_scale(x, count, ACTIVATION_NORM if NARROW_DOT else 0, NARROW_DOT)
    round_to_bytes(x, count, scale, out)
    (<float*>(out + GROUP))[0] = scale
    dot_offsets(<int8_t*>out, count, out + GROUP + 4)


cdef inline Format operand_format(Format weights) noexcept nogil:
    """The format of the activations that multiply such weights."""
    return weights if weights == INT8 or (weights == BF16 and BF16_DOT) else FP32


cpdef inline isize encoded_bytes(Format weights, isize width) noexcept nogil:
    """The size of a row of activations, encoded for such weights."""
    if weights == INT8:
        return ceil_div(width, GROUP) * GROUP_BYTES
    return round_up(width, DEPTH_UNIT) * element_bytes(operand_format(weights))


cdef void encode(Format weights, float* x, isize width, char* out) noexcept nogil:
    """Encode x[:width] for such weights. Destroys x, which has room for the padding."""
    cdef isize k, depth = round_up(width, DEPTH_UNIT)
    fill(x, width, depth, 0)
    if weights != INT8:
        narrow(operand_format(weights), x, out, depth)
        return
    for k in range(depth // GROUP):
        quantize_group(x + k * GROUP, GROUP, out + k * GROUP_BYTES)
    if depth % GROUP:
        quantize_group(x + depth // GROUP * GROUP, DEPTH_UNIT, out + depth // GROUP * GROUP_BYTES)
