# The packed layout of a matrix, the same for every CPU and row count.
#
# Outputs come in strips of 16. A strip is [depth in 32-bit words][16 outputs], so one cache line
# holds a word of each: four int8 stored as w + 128, two bf16 or fp16, one fp32, or eight nibbles, of
# which the low ones are the first four columns. A strip of integers starts with its scales,
# bf16 [groups][16 outputs], padded to a cache line.
#
# Packed stores hold these bytes, so a change to them needs a new version (checkpoint/store.py).

cdef enum:
    STRIP = 16
    STRIP_VECTORS = STRIP // LANES

cdef struct Matrix:
    uintptr_t address
    isize outputs  # the last strip is padded
    isize depth  # padded to DEPTH_UNIT


cdef inline isize scale_groups(Format format, isize depth) noexcept nogil:
    """An output's scales. With depth_words, it is all that sizing and copying know of a format."""
    return ceil_div(depth, span_of(format)) if format >= INT8 else 0


cdef inline isize depth_words(Format format, isize depth) noexcept nogil:
    return depth // 8 if in_nibbles(format) else depth * element_bytes(format) // 4


cdef inline isize header_bytes(Format format, isize depth) noexcept nogil:
    return ceil_div(scale_groups(format, depth), 2) * 64


cdef inline isize strip_bytes(Format format, isize depth) noexcept nogil:
    return header_bytes(format, depth) + 64 * depth_words(format, depth)


cdef inline isize scales_bytes(isize depth) noexcept nogil:
    return header_bytes(INT8, depth)


cdef inline void scatter(const char* row, isize words, char* strip, isize output, uint32_t flip) noexcept nogil:
    """Place the words of one of a strip's outputs."""
    cdef isize i
    for i in range(words):
        (<uint32_t*>strip)[i * STRIP + output] = (<const uint32_t*>row)[i] ^ flip


def packed_bytes(Format format, isize outputs, isize width):
    """The size of a packed matrix: whole cache lines."""
    return ceil_div(outputs, STRIP) * strip_bytes(format, round_up(width, DEPTH_UNIT))


def pack_rows(Format format, uintptr_t address, isize first, Source source, uintptr_t column_scales):
    """Pack the source's rows as outputs first, first + 1, ... of a zeroed matrix.

    The scales are 0, or a float for each column. FP16 is packed only from FP16, and TRAINED4 from
    int4 in whole runs, both unscaled.
    Threads may pack different rows of one matrix at once.
    """
    cdef isize i, k, output, width = source.width, depth = round_up(width, DEPTH_UNIT)
    cdef float* x = allocate_row(width)
    cdef char* strip
    with nogil:
        for i in range(source.rows):
            strip, output = <char*>address + (first + i) // STRIP * strip_bytes(format, depth), (first + i) % STRIP
            if format == TRAINED4:
                keep_nibbles(&source, i, <char*>x, strip, output)
                continue
            if format == FP16:
                memcpy(x, <char*>source.address + i * source.stride_bytes + 2 * source.column, 2 * width)
            else:
                decode_row(&source, i, x)
                fill(x, width, depth, 0)
                for k in range(width if column_scales else 0):
                    x[k] *= (<float*>column_scales)[k]
            if format >= INT8:
                pack_rotated(format, x, depth, strip, output)
                continue
            if format == BF16:
                narrow(BF16, x, <char*>x, depth)
            scatter(<char*>x, depth_words(format, depth), strip, output, 0)
    free(x)


def copy_rows(Format format, uintptr_t address, isize first, uintptr_t source, isize source_width, rows, columns):
    """Copy a range of outputs and columns of a packed matrix, to where pack_rows would have put them.

    The columns start at a multiple of GROUP, and end at another or with the source.
    """
    cdef isize k, done = 0, row = rows.start, step = rows.step, count = len(rows), column = columns.start
    cdef isize depth = round_up(len(columns), DEPTH_UNIT), source_depth = round_up(source_width, DEPTH_UNIT)
    cdef isize groups = scale_groups(format, depth), words = depth_words(format, depth)
    cdef isize scales_from = 2 * STRIP * scale_groups(format, column)
    cdef isize words_at = header_bytes(format, source_depth) + 64 * depth_words(format, column)
    cdef isize output, lane, taken
    cdef const char* held
    cdef char* strip
    cdef char* body
    with nogil:
        while done < count:
            held, lane = <char*>source + row // STRIP * strip_bytes(format, source_depth), row % STRIP
            strip = <char*>address + (first + done) // STRIP * strip_bytes(format, depth)
            body, output = strip + header_bytes(format, depth), (first + done) % STRIP
            taken = STRIP if step == 1 and lane == output == 0 and count - done >= STRIP else 1
            if taken == STRIP:
                memcpy(strip, held + scales_from, 2 * STRIP * groups)
                memcpy(body, held + words_at, 64 * words)
            else:
                for k in range(groups):
                    memcpy(strip + 2 * (k * STRIP + output), held + scales_from + 2 * (k * STRIP + lane), 2)
                for k in range(words):
                    memcpy(body + 4 * (k * STRIP + output), held + words_at + 4 * (k * STRIP + lane), 4)
            done, row = done + taken, row + taken * step


cdef inline uint32_t to_bf16(float x, uint32_t carry) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &x, 4)
    return (bits + carry) >> 16 << 16 if isfinite(x) else 0x7FC00000u


cdef inline uint16_t quantize_weights(float* x, isize count, char* out) noexcept nogil:
    """Round one group to bytes. Returns its scale as bf16: NaN if a value was not finite."""
    cdef float[GROUP] rounded
    cdef vf squares, largest = v_splat(0), xx = v_splat(0), xq = v_splat(0)
    cdef isize k
    rotate(x, count)
    for k from 0 <= k < count by RUN:
        squares = half_products(x + k, x + k)
        largest, xx = v_max(largest, squares), xx + squares
    cdef float scale = sqrtf(v_peak(largest)) * (<float>1 / (WEIGHT_NORM - NORM_ROUNDING))
    cdef uint32_t bits = to_bf16(max(peak_scale(x, count), scale), 0xFFFF)  # upwards, to keep the limits
    cdef vf step = v_broadcast(&bits)
    for k from 0 <= k < count by LANES:
        v_store(&rounded[k], v_from_int(v_round(v_load(x + k) * (v_splat(1) / step))))
    for k from 0 <= k < count by RUN:
        xq = xq + half_products(x + k, &rounded[k])
    round_to_bytes(x, count, step, out)
    # One large weight rotates to equal values, which all round the same way. So the scale is fitted
    # again, to leave no error along the group itself.
    scale = v_first(xq + v_swap(xq, 2))
    return (to_bf16(v_first(xx + v_swap(xx, 2)) / scale, 0x8000) if scale > 1e-15 else bits) >> 16


cdef inline uint16_t quantize_group(Format format, float* x, isize count, char* out) noexcept nogil:
    return quantize_nibbles(x, count, out) if format == INT4 else quantize_weights(x, count, out)


cdef void quantize_groups(Format format, float* x, isize depth, uint16_t* scales, isize stride) noexcept nogil:
    """Round x to bytes, in place."""
    cdef isize group, last = depth // GROUP
    for group in range(last):
        scales[group * stride] = quantize_group(format, x + group * GROUP, GROUP, <char*>x + group * GROUP)
    if depth % GROUP:
        scales[last * stride] = quantize_group(format, x + last * GROUP, DEPTH_UNIT, <char*>x + last * GROUP)


cdef void pack_rotated(Format format, float* x, isize depth, char* strip, isize output) noexcept nogil:
    """Destroys x."""
    quantize_groups(format, x, depth, <uint16_t*>strip + output, STRIP)
    if format == INT4:
        scatter_nibbles(<char*>x, depth, strip + scales_bytes(depth), output)
    else:
        scatter(<char*>x, depth // 4, strip + scales_bytes(depth), output, 0x80808080u)


DEPTH_COLUMNS = DEPTH_UNIT
STRIP_OUTPUTS = STRIP
