# Fixed products through every kind of tile, by which one build of the core is checked against another.
#
# The operands have so few bits that float sums are exact, and every way of rounding activations keeps them.

cdef enum:
    SAMPLE_ROWS = 23  # a tile of one, a tile of five, then enough for both halves of a matrix unit
    SAMPLE_STRIPS = 5  # the widest tile, and one left over
    SAMPLE_DEPTH = GROUP + DEPTH_UNIT


cdef inline uint32_t next_random(uint64_t* state) noexcept nogil:
    state[0] = state[0] * 6364136223846793005u + 1442695040888963407u
    return state[0] >> 32


cdef inline uint32_t sample_weights(Format format, uint32_t bits) noexcept nogil:
    """A word of a strip: floats from 1 to 2 of either sign, any nibbles, or bytes that keep within WEIGHT_NORM."""
    if format == FP32:
        return bits & 0x80700000u | 0x3F800000u
    if format == BF16:
        return bits & 0x80708070u | 0x3F803F80u
    if format == FP16:
        return bits & 0x83808380u | 0x3C003C00u
    if in_nibbles(format):
        return bits
    return ((bits & 0x3F3F3F3Fu) + 0x60606060u) ^ (0x80808080u if format == SIGNED8 else 0u)


cdef void sample_product(Format format, char* room, float* out) noexcept nogil:
    cdef float[SAMPLE_DEPTH] x
    cdef uint64_t state = format
    cdef isize i, r, rows, span = span_of(format), done = 0, row_bytes = encoded_bytes(format, SAMPLE_DEPTH)
    cdef isize words = strip_bytes(format, SAMPLE_DEPTH) // 4, header_words = header_bytes(format, SAMPLE_DEPTH) // 4
    cdef char* row
    cdef Tile tile
    if format == SIGNED8 and not SIGNED_DOT:  # the same numbers, as this build takes them
        format = INT8
    for r in range(SAMPLE_ROWS):
        row = room + r * row_bytes
        for i in range(SAMPLE_DEPTH):
            x[i] = (1 + (r + i // GROUP) % 2) * (1 if next_random(&state) & 1 else -1)
        if operand_format(format) == INT8:
            for i in range(ceil_div(SAMPLE_DEPTH, span)):
                round_span(&x[i * span], min(SAMPLE_DEPTH - i * span, span), span, row + i * span_bytes(span))
        else:
            narrow(operand_format(format), x, row, SAMPLE_DEPTH)
    tile.staged = room + round_up(SAMPLE_ROWS * row_bytes, 64)
    cdef uint32_t* strips = <uint32_t*>(tile.staged + staged_bytes(format, SAMPLE_DEPTH))
    for r in range(SAMPLE_STRIPS):
        for i in range(words):
            strips[r * words + i] = sample_weights(BF16 if i < header_words else format, next_random(&state))
    tile.strips, tile.strip_bytes, tile.depth = <char*>strips, 4 * words, SAMPLE_DEPTH
    tile.out_stride, tile.accumulate, tile.restage = SAMPLE_STRIPS * STRIP, format < INT8, True
    fetch_nothing(&tile.ahead)
    while done < SAMPLE_ROWS:
        rows = min((1 if done == 0 else 6 if done < 6 else <isize>SAMPLE_ROWS) - done, tile_rows(format))
        for r in range(rows):
            tile.x[r] = room + (done + r) * row_bytes
        tile.out = out + done * tile.out_stride
        fill(tile.out, 0, rows * tile.out_stride, 3)
        multiply(format, &tile, rows, SAMPLE_STRIPS)
        done += rows


def sample_products():
    """fp32 [formats][rows][outputs], as bytes. Builds agree to a part in 4,000, by which AVX2 rounds its scales."""
    cdef isize index, formats = TRAINED8 + 1, floats = SAMPLE_ROWS * SAMPLE_STRIPS * STRIP
    cdef isize out_bytes = 4 * (formats * floats + UNIT_ROWS * SAMPLE_STRIPS * STRIP)
    cdef char* out = <char*>allocate(out_bytes + 4 * SAMPLE_DEPTH * (SAMPLE_ROWS + UNIT_ROWS + SAMPLE_STRIPS * STRIP))
    unit_open()
    for index in range(formats):
        sample_product(<Format>index, out + out_bytes, <float*>out + index * floats)
    unit_close()
    products = PyBytes_FromStringAndSize(out, 4 * formats * floats)
    free(out)
    return products
