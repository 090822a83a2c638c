# The 4-bit formats. A nibble picks one of sixteen bytes, and from there on it is an 8-bit weight.

cdef enum:
    SCALE_TRIALS = 4

# Rotated weights are nearly normal, and these are close to the levels that suit that best (Lloyd-Max). None is
# above 51, so sixteen of them keep within WEIGHT_NORM. They are part of the packed format.
cdef float[8] LEVELS = [2, 7, 12, 17, 23, 30, 38, 51]
cdef float LEVELS_RMS = 18.4
cdef unsigned char[2][64] NIBBLE_BYTES  # of INT4, where 8 is the sign, and of TRAINED4: w + 128, four times over


cdef void set_nibble_bytes() noexcept:
    cdef int i
    for i in range(64):
        NIBBLE_BYTES[0][i] = 128 + <int>LEVELS[i % 8] * (-1 if i & 8 else 1)
        NIBBLE_BYTES[1][i] = 120 + i % 16


set_nibble_bytes()


cdef inline vi look_up(vi table, const char* words, bint high) noexcept nogil:
    """A vector of a strip's words as the bytes of their first four columns, or their last."""
    cdef vi nibbles = v_bits(v_load(words))
    return v_look_up(table, (v_shift_right(nibbles, 4) if high else nibbles) & 0x0F0F0F0F)


cdef inline const char* nibble_bytes(Format format) noexcept nogil:
    return <char*>NIBBLE_BYTES[<int>(format == TRAINED4)]


cdef inline vf nearest_level(vf size, bint as_index) noexcept nogil:
    cdef vf level = v_splat(0 if as_index else LEVELS[0])
    cdef isize i
    cdef float rise
    for i in range(1, 8):
        rise = LEVELS[i] - LEVELS[i - 1]
        level = level + v_zero_below(size, v_splat(LEVELS[i] - rise / 2), v_splat(1 if as_index else rise))
    return level


cdef inline float group_product(const float* a, const float* b, isize count) noexcept nogil:
    cdef vf total = v_splat(0)
    cdef isize k
    for k from 0 <= k < count by RUN:
        total = total + half_products(a + k, b + k)
    return v_first(total + v_swap(total, 2))


cdef inline uint16_t quantize_nibbles(float* x, isize count, char* out) noexcept nogil:
    """Round one group to a nibble in each byte, at the best of a few scales. Returns as quantize_weights does."""
    cdef float[GROUP] sizes, levels
    cdef isize k, trial
    cdef float inverse, along, fit, best_inverse = 0, best_along = 1, best_fit = 0
    rotate(x, count)
    for k from 0 <= k < count by LANES:
        v_store(&sizes[k], v_abs(v_load(x + k)))
    cdef float squares = group_product(sizes, sizes, count)
    for trial in range(SCALE_TRIALS):
        inverse = LEVELS_RMS * (<float>0.88 + <float>0.08 * trial) / (sqrtf(squares / count) + <float>1e-20)
        for k from 0 <= k < count by LANES:
            v_store(&levels[k], nearest_level(v_load(&sizes[k]) * v_splat(inverse), False))
        along = group_product(sizes, levels, count)
        fit = along / sqrtf(group_product(levels, levels, count))
        if fit > best_fit:
            best_inverse, best_along, best_fit = inverse, along, fit
    for k from 0 <= k < count by LANES:
        v_store(
            &levels[k],
            nearest_level(v_load(&sizes[k]) * v_splat(best_inverse), True)
            + v_zero_below(-v_load(x + k), v_splat(1e-30), v_splat(8)),
        )
    round_to_bytes(levels, count, v_splat(1), out)
    return to_bf16(squares / best_along, 0x8000) >> 16


cdef void scatter_nibbles(char* row, isize depth, char* body, isize output) noexcept nogil:
    """Place an output's nibbles, given one in each byte. Destroys them."""
    cdef uint32_t* words = <uint32_t*>row
    cdef isize i
    for i in range(depth // 8):
        words[i] = words[2 * i] | words[2 * i + 1] << 4
    scatter(row, depth // 8, body, output, 0)


cdef void keep_nibbles(const Source* source, isize row, char* spare, char* strip, isize output) noexcept nogil:
    """Pack a row of a checkpoint's int4 as it is. `spare` is from allocate_row."""
    cdef isize k, column, depth = round_up(source.width, DEPTH_UNIT), first = source.column // source.group
    cdef const unsigned char* codes = <unsigned char*>source.address + row * source.stride_bytes + source.column // 2
    cdef const float* scales = <float*>source.scales
    scales += row * (ceil_div(source.column + source.width, source.group) - first)
    for k in range(ceil_div(source.width, 2)):
        spare[2 * k], spare[2 * k + 1] = codes[k] & 15, codes[k] >> 4
    memset(spare + source.width, 8, depth - source.width)
    scatter_nibbles(spare, depth, strip + header_bytes(TRAINED4, depth), output)
    for k in range(ceil_div(source.width, RUN)):
        column = source.column + k * RUN
        (<uint16_t*>strip)[k * STRIP + output] = to_bf16(scales[column // source.group - first], 0x8000) >> 16
