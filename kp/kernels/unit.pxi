# Products of many rows on a matrix unit (simd/unit.h), and the one entry to all tiles.
#
# A unit takes its rows *staged*: interleaved and aligned, as its instructions read them. A block of rounded rows
# is each span's words, and then [spans][UNIT_ROWS] of their scales and offsets. The unit's exact sums are scaled
# as a vector tile scales them, so both give the same bits.

cdef extern from "vector.h" nogil:
    ctypedef struct Block:
        const char* x
        const char* w
        int64_t strip_bytes, rows, strips, words, span_words
        char* sums
        int64_t stride_bytes, accumulate

    void unit_open()
    void unit_close()
    void unit_stage(char* out, const char** rows, int64_t offset, int64_t words)
    void unit_multiply(bint integers, const Block* block)

cdef enum:
    UNIT_OUTPUTS = UNIT_STRIPS * STRIP
    UNIT_SUMS = UNIT_SPANS * UNIT_ROWS * UNIT_OUTPUTS
    STAGED_WORD_BYTES = 4 * UNIT_ROWS
    TAIL_BYTES = 8  # a span's scale and offset
    BF16_STRETCH = 128  # words in one call: its rows stay in L1 from one strip to the next


cdef inline isize tile_rows(Format format) noexcept nogil:
    """The most rows that `multiply` takes."""
    return <isize>UNIT_ROWS if format == INT8 or format == TRAINED8 or format == BF16 else <isize>TILE_ROWS


cdef inline bint by_unit(Format format, isize rows) noexcept nogil:
    """A vector tile's few rows wait on memory, and a unit would not make them faster."""
    return HAS_UNIT and tile_rows(format) > TILE_ROWS and (rows > TILE_ROWS or UNIT_ALL_BF16 and format == BF16)


cdef inline isize staged_span_words(Format format) noexcept nogil:
    return round_up(span_of(format) // 4, UNIT_WORDS)


cdef inline isize staged_bytes(Format format, isize depth) noexcept nogil:
    """Of a block of rows. BF16's are at least INT8's."""
    if not by_unit(format, UNIT_ROWS):
        return 0
    if format == BF16:
        return round_up(depth, DEPTH_UNIT) // 2 * STAGED_WORD_BYTES
    return ceil_div(depth, span_of(format)) * (staged_span_words(format) * STAGED_WORD_BYTES + UNIT_ROWS * TAIL_BYTES)


cdef inline char* staged_tails(Format format, const Tile* tile) noexcept nogil:
    return tile.staged + ceil_div(tile.depth, span_of(format)) * staged_span_words(format) * STAGED_WORD_BYTES


cdef inline void stage(Format format, const Tile* tile, isize rows) noexcept nogil:
    cdef const char* four[4]
    cdef isize first, r, index, span = span_of(format), depth = tile.depth
    cdef char* tails = staged_tails(format, tile)
    cdef char* out
    for first from 0 <= first < rows by 4:
        for r in range(4):
            four[r] = tile.x[min(first + r, rows - 1)]
        out = tile.staged + first * UNIT_WORDS * 4
        if format == BF16:
            unit_stage(out, four, 0, round_up(depth, RUN) // 2)
            continue
        for index in range(ceil_div(depth, span)):
            unit_stage(out, four, index * span_bytes(span), min(depth - index * span, span) // 4)
            out += staged_span_words(format) * STAGED_WORD_BYTES
            for r in range(4):
                memcpy(
                    tails + (index * UNIT_ROWS + first + r) * TAIL_BYTES, four[r] + index * span_bytes(span) + span,
                    TAIL_BYTES,
                )


cdef inline void fetch_turns(Ahead* ahead, isize turns) noexcept nogil:
    for _ in range(turns):
        ahead.next = fetch(ahead.next, ahead)


cdef inline void scale_sums(
    Format format, const Tile* tile, const int32_t* exact, isize rows, isize first, isize spans, isize strip
) noexcept nogil:
    """Add a strip's sums over the spans from `first` to tile.out."""
    cdef vf[UNIT_SPANS][STRIP_VECTORS] scales
    cdef vf[STRIP_VECTORS] sums
    cdef const char* tails = staged_tails(format, tile) + first * UNIT_ROWS * TAIL_BYTES
    cdef const char* tail
    cdef float* out = tile.out + strip * STRIP
    cdef isize r, v, index, stride = tile.out_stride
    cdef vi total
    for index in range(spans):
        for v in range(STRIP_VECTORS):
            scales[index][v] = scales_at(tile.strips + strip * tile.strip_bytes + (first + index) * STRIP * 2, 0, v)
    for r in range(rows):
        for v in range(STRIP_VECTORS):
            sums[v] = v_load(out + v * LANES) if first else v_splat(0)
        for index in range(spans):
            tail = tails + (index * UNIT_ROWS + r) * TAIL_BYTES
            for v in range(STRIP_VECTORS):
                total = v_bits(v_load(exact + (index * UNIT_ROWS + r) * UNIT_OUTPUTS + v * LANES))
                sums[v] = add_span(sums[v], total + dot_start(tail + 4), scales[index][v], tail)
        for v in range(STRIP_VECTORS):
            v_store(out + v * LANES, sums[v])
        out += stride


cdef inline void unit_integers(Format format, Tile* tile, isize rows, isize strips) noexcept nogil:
    """Each call's sums are scaled after the next call has begun, so that the unit and the vectors overlap.

    A span narrower than UNIT_WORDS is multiplied with the weights after it, by zeros.
    """
    cdef int32_t[2 * UNIT_SUMS + STRIP] room
    cdef int32_t* exact = <int32_t*>round_up(<isize>room, 64)
    cdef isize span = span_of(format), spans = ceil_div(tile.depth, span), header = header_bytes(format, tile.depth)
    cdef isize i, columns, turn = 0, first = 0, strip = 0, held_first = 0, held_strip = 0, held_strips = 0
    cdef Block block
    block.strip_bytes, block.rows, block.span_words = tile.strip_bytes, rows, staged_span_words(format)
    block.stride_bytes, block.accumulate = 4 * UNIT_OUTPUTS, False
    if tile.restage:
        stage(format, tile, rows)
    while held_first < spans:
        if first < spans:
            columns = min(tile.depth - first * span, UNIT_SPANS * span)
            block.x = tile.staged + first * staged_span_words(format) * STAGED_WORD_BYTES
            block.w = tile.strips + strip * tile.strip_bytes + header + first * span * STRIP
            block.strips, block.words = min(strips - strip, <isize>UNIT_STRIPS), round_up(columns // 4, UNIT_WORDS)
            block.sums = <char*>(exact + turn * UNIT_SUMS)
            unit_multiply(True, &block)
            fetch_turns(&tile.ahead, columns // RUN)
        turn ^= 1
        for i in range(held_strips):
            scale_sums(
                format, tile, exact + turn * UNIT_SUMS + i * STRIP, rows, held_first,
                min(spans - held_first, <isize>UNIT_SPANS) if UNIT_SPANS > 1 else 1, held_strip + i,
            )
        held_first, held_strip, held_strips = first, strip, block.strips
        strip += UNIT_STRIPS
        if strip >= strips:
            first, strip = first + UNIT_SPANS, 0


cdef void unit_int8(Tile* tile, isize rows, isize strips) noexcept nogil:
    unit_integers(INT8, tile, rows, strips)


cdef void unit_trained8(Tile* tile, isize rows, isize strips) noexcept nogil:
    unit_integers(TRAINED8, tile, rows, strips)


cdef void unit_bf16(Tile* tile, isize rows, isize strips) noexcept nogil:
    """What follows the depth in a strip may be NaN, so a last part of UNIT_WORDS is copied and padded."""
    cdef char[UNIT_STRIPS][UNIT_WORDS * 64] padded
    cdef isize i, strip, k = 0, words = tile.depth // 2, whole = words // UNIT_WORDS * UNIT_WORDS
    cdef Block block
    block.rows, block.stride_bytes = rows, 4 * tile.out_stride
    if tile.restage:
        stage(BF16, tile, rows)
    while k < words:
        block.words = block.span_words = min(whole - k, <isize>BF16_STRETCH) if k < whole else <isize>UNIT_WORDS
        block.x, block.accumulate = tile.staged + k * STAGED_WORD_BYTES, tile.accumulate or k > 0
        for strip from 0 <= strip < strips by UNIT_STRIPS:
            block.w, block.strip_bytes = tile.strips + strip * tile.strip_bytes + 64 * k, tile.strip_bytes
            block.strips, block.sums = min(strips - strip, <isize>UNIT_STRIPS), <char*>(tile.out + strip * STRIP)
            if k == whole:
                memset(padded, 0, sizeof(padded))
                for i in range(block.strips):
                    memcpy(padded[i], block.w + i * tile.strip_bytes, 64 * (words - whole))
                block.w, block.strip_bytes = padded[0], UNIT_WORDS * 64
            unit_multiply(False, &block)
            fetch_turns(&tile.ahead, 2 * block.words // RUN)
        k += block.words


cdef inline void multiply(Format format, Tile* tile, isize rows, isize strips) noexcept nogil:
    """Write tile.out[:rows, :16 * strips], for 1 to tile_rows(format) rows. It needs room for that many."""
    if not by_unit(format, rows):
        MULTIPLY[<int>format](tile, rows, strips)
    elif format == BF16:
        unit_bf16(tile, rows, strips)
    elif format == INT8:
        unit_int8(tile, rows, strips)
    else:
        unit_trained8(tile, rows, strips)


cdef inline isize turns_of(Format format, isize rows, isize strips, isize depth) noexcept nogil:
    """How often one multiplication of this shape prefetches."""
    if by_unit(format, rows):
        return ceil_div(strips, UNIT_STRIPS) * ceil_div(depth, RUN)
    cdef isize wide = strips_at_once(rows)
    return (strips // wide + strips % wide) * (depth // (RUN if format >= INT8 else 2))


cdef inline isize panel_strips() noexcept nogil:
    """The fewest that fill a tile of many rows."""
    return max(<isize>PANEL, <isize>UNIT_STRIPS)
