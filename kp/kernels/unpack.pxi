# Weights that a tile must first widen, or change in sign. A tile of few rows does that in registers.
# For many rows a panel is unpacked once, to a format whose tile gives the same bits.


cdef inline Format unpacked(Format format) noexcept nogil:
    if format == INT8 or format == INT4:
        return SIGNED8 if SIGNED_DOT else INT8
    return TRAINED8 if format == TRAINED4 else FP32 if format == W8A16 else format


cdef inline Format running_format(Format format, isize rows) noexcept nogil:
    return unpacked(format) if rows > TILE_ROWS else format


cdef inline vf scaled_byte(const char* words, isize member, vf scale) noexcept nogil:
    """One of the four columns in a vector of a strip's words. Exact, since a scale has eight bits."""
    cdef vi byte = v_shift_right(v_bits(v_load(words)), 8 * member) & 255
    return v_fma(v_from_int(byte), scale, scale * v_splat(-128))


cdef void unpack_strip(Format format, const char* strip, isize depth, char* out) noexcept nogil:
    cdef const char* w = strip + header_bytes(format, depth)
    cdef isize word, v, member
    cdef const char* levels = nibble_bytes(format)
    cdef vi table = dot_weights(levels) if unpacked(format) == SIGNED8 else v_bits(v_load(levels))
    cdef vf scale
    if format == W8A16:
        for word in range(depth // 4):
            for v in range(STRIP_VECTORS):
                scale = v_widen(BF16, strip + (4 * word // GROUP * STRIP + v * LANES) * 2)
                for member in range(4):
                    v_store(out + member * 64 + v * 4 * LANES, scaled_byte(w + v * 4 * LANES, member, scale))
            w, out = w + 64, out + 4 * 64
        return
    memcpy(out, strip, w - strip)
    out += w - strip
    if format == INT8:
        for v from 0 <= v < depth * STRIP by 4 * LANES:
            v_store(out + v, v_from_bits(dot_weights(w + v)))
        return
    for word in range(depth // 8):
        for v from 0 <= v < 64 by 4 * LANES:
            for member in range(2):
                v_store(out + (2 * word + member) * 64 + v, v_from_bits(look_up(table, w + word * 64 + v, member)))
