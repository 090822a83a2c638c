# Register tiles: a few rows of activations times a few strips of weights. Every product ends here or in unit.pxi.
#
# An output's arithmetic is the same in every tile shape, so it does not depend on its batch-mates.
# Shapes are constants at each call of an inline function, which lets the compiler keep tiles in registers.

cdef enum:
    PANEL = ACCUMULATORS // (TILE_ROWS * STRIP_VECTORS)  # strips in a full tile
    WIDEST = 4  # strips in a tile of few rows, which needs more sums to hide latency
    MOST_VECTORS = WIDEST * STRIP_VECTORS
    STREAMS = 4  # a core reads this many faster than one, and more no faster
    MOST_LINES = 32
    LEAPING_ROWS = 2  # a taller tile has no registers to spare for a leap to the next panel

# Weights to fetch from memory while a tile computes
cdef struct Ahead:
    const char* next
    isize lines  # at each turn of the tile's loop
    isize offsets[MOST_LINES]  # from `next`
    isize step_bytes
    const char* panel  # NULL, or the strips to which a tile that reads directly leaps from the end of its own

cdef struct Tile:
    const char* x[UNIT_ROWS]  # encoded rows; bf16 ones hold zeros up to a whole RUN
    char* staged  # room for a unit's copy of them
    bint restage  # that copy is yet to be made
    const char* strips
    isize strip_bytes
    isize depth  # a multiple of 64 for integers, else of 2
    float* out  # [rows][out_stride]
    isize out_stride
    bint accumulate  # go on from the sums in `out`; floats only
    Ahead ahead


cdef inline isize strips_at_once(isize rows) noexcept nogil:
    cdef isize fitting = ACCUMULATORS * 2 // 3 // (rows * STRIP_VECTORS)
    return max(WIDEST if fitting >= WIDEST else 2 if fitting >= 2 else 1, <isize>PANEL)


cdef inline isize vectors_held(isize vectors) noexcept nogil:
    """Of weights, at a time. A tile wider than a panel has no registers for them all."""
    return <isize>STRIP_VECTORS if vectors > PANEL * STRIP_VECTORS else vectors


cdef inline bint reads_directly(Format format, isize rows) noexcept nogil:
    """Whether one tile takes these rows through enough strips to read memory in STREAMS streams.
    If so it does best by fetching just ahead of itself."""
    return format >= INT8 and rows <= TILE_ROWS and strips_at_once(rows) >= STREAMS


cdef inline const char* fetch(const char* line, const Ahead* ahead) noexcept nogil:
    prefetch_each(line, ahead.offsets, ahead.lines)
    return line + ahead.step_bytes


cdef inline isize leap_bytes(const Tile* tile, isize rows) noexcept nogil:
    """From the end of each strip to the start of the one that is read in its place next."""
    return tile.ahead.panel - tile.strips - tile.strip_bytes if rows <= LEAPING_ROWS and tile.ahead.panel else 0


cdef inline void fetch_near(const char* w, const char* end, isize leap, isize stride, isize strips) noexcept nogil:
    """Ask for a line of each strip, just ahead of `w`. The first strip stops at `end`, and memory must not."""
    cdef isize strip
    w += NEAR_BYTES + (leap & -<isize>(w + NEAR_BYTES >= end))
    for strip in range(strips):
        prefetch_near(w + strip * stride)


cdef inline const char* lane_group(const char* words, isize stride_bytes, isize vector) noexcept nogil:
    return words + vector // STRIP_VECTORS * stride_bytes + vector % STRIP_VECTORS * LANES * 4


cdef inline vf scales_at(const char* group, isize stride_bytes, isize vector) noexcept nogil:
    return v_widen(BF16, group + vector // STRIP_VECTORS * stride_bytes + vector % STRIP_VECTORS * LANES * 2)


cdef inline vf add_span(vf sums, vi exact, vf scales, const char* row_scale) noexcept nogil:
    return v_add_product(sums, v_from_int(exact) * scales, v_word(row_scale))


cdef inline void integer_tile(
    Format format, Tile* tile, const char* w, float* out, isize rows, isize vectors
) noexcept nogil:
    cdef vi[TILE_ROWS][MOST_VECTORS] total, part
    cdef vi[MOST_VECTORS] weights
    cdef vw x
    cdef vf[TILE_ROWS][MOST_VECTORS] sums
    cdef const char* row[TILE_ROWS]
    cdef vf scale
    cdef const char* scales = w
    cdef const char* line = tile.ahead.next
    cdef const char* words
    cdef const char* end = w + tile.strip_bytes
    cdef vi table = dot_weights(nibble_bytes(format))
    w += header_bytes(format, tile.depth)
    cdef isize piece, r, v, k, run, word, group = 0, span = span_of(format), per_line = 2 if in_nibbles(format) else 1
    cdef isize first, held = vectors_held(vectors), stride = tile.strip_bytes, leap = leap_bytes(tile, rows)
    for r in range(rows):
        row[r] = tile.x[r]
        for v in range(vectors):
            sums[r][v] = v_splat(0)
    for k from 0 <= k < tile.depth by span:
        for r in range(rows):
            for v in range(vectors):
                total[r][v] = dot_start(row[r] + group + span + 4)
        for run in range(min(tile.depth - k, span) // RUN if span > RUN else 1):
            line = fetch(line, &tile.ahead)
            for r in range(rows):
                for v in range(vectors):
                    part[r][v] = dot_open(total[r][v], row[r] + group + span + 4, run)
            for word in range(RUN // 4):
                if reads_directly(format, rows) and word % per_line == 0:
                    fetch_near(w + word // per_line * 64, end, leap, stride, vectors // STRIP_VECTORS)
                for piece in range(vectors // held):  # gcc unrolls a loop with a step too late, and spills
                    first = piece * held
                    for v in range(held):
                        words = lane_group(w + word // per_line * 64, stride, first + v)
                        if in_nibbles(format):
                            weights[v] = look_up(table, words, word % 2)
                        else:
                            weights[v] = v_bits(v_load(words)) if format == SIGNED8 else dot_weights(words)
                    for r in range(rows):
                        x = v_word(row[r] + group + run * RUN + word * 4)
                        for v in range(held // STRIP_VECTORS):
                            dot_strip(&part[r][first + v * STRIP_VECTORS], &weights[v * STRIP_VECTORS], x)
            for r in range(rows):
                for v in range(vectors):
                    total[r][v] = dot_close(total[r][v], part[r][v], row[r] + group + span + 4, run)
            w += RUN * STRIP // per_line
        for v in range(vectors):
            scale = scales_at(scales, stride, v)
            for r in range(rows):
                sums[r][v] = add_span(sums[r][v], total[r][v], scale, row[r] + group + span)
        scales += STRIP * 2
        group += span_bytes(span)
    for r in range(rows):
        for v in range(vectors):
            v_store(out + r * tile.out_stride + v * LANES, sums[r][v])
    tile.ahead.next = line


cdef inline void w8a16_tile(Tile* tile, const char* w, float* out, isize rows, isize vectors) noexcept nogil:
    cdef vf[TILE_ROWS][MOST_VECTORS] sums
    cdef vf[MOST_VECTORS] scales
    cdef vf weight
    cdef const char* line = tile.ahead.next
    cdef const char* words = w + scales_bytes(tile.depth)
    cdef isize r, v, k, column, member, stride = tile.strip_bytes, leap = leap_bytes(tile, rows)
    for r in range(rows):
        for v in range(vectors):
            sums[r][v] = v_splat(0)
    for k from 0 <= k < tile.depth by RUN:
        line = fetch(line, &tile.ahead)
        for v in range(vectors):
            scales[v] = scales_at(w + k // GROUP * STRIP * 2, stride, v)
        column = k
        while column < k + RUN:
            if reads_directly(W8A16, rows):
                fetch_near(words, w + stride, leap, stride, vectors // STRIP_VECTORS)
            for member in range(4):
                for v in range(vectors):
                    weight = scaled_byte(lane_group(words, stride, v), member, scales[v])
                    for r in range(rows):
                        sums[r][v] = v_add_product(sums[r][v], weight, v_word(tile.x[r] + 4 * (column + member)))
            words += 64
            column += 4
    for r in range(rows):
        for v in range(vectors):
            v_store(out + r * tile.out_stride + v * LANES, sums[r][v])
    tile.ahead.next = line


cdef inline vf pair_member(Format format, const char* p, isize second) noexcept nogil:
    """The first or the second of two consecutive columns, in each lane."""
    if format == FP32:
        return v_load(p + 64 * second)
    if format == BF16:
        return v_load(p) if BF16_DOT else v_load_bf16(p, second)
    cdef vi words = v_bits(v_load(p))
    return v_from_f16(v_shift_right(words if second else v_shift_left(words, 16), 16))


cdef inline void float_tile(
    Format format, Tile* tile, const char* w, float* out, isize rows, isize vectors
) noexcept nogil:
    cdef vf[TILE_ROWS][MOST_VECTORS] sums
    cdef vf[MOST_VECTORS] weights
    cdef vw x
    cdef const char* row[TILE_ROWS]
    cdef const char* line = tile.ahead.next
    cdef isize piece, r, v, pair, member, members = 1 if operand_format(format) == BF16 else 2
    cdef isize first, held = vectors_held(vectors), stride = tile.strip_bytes
    for r in range(rows):
        row[r] = tile.x[r]
        for v in range(vectors):
            sums[r][v] = v_load(out + r * tile.out_stride + v * LANES) if tile.accumulate else v_splat(0)
    for pair in range(tile.depth // 2):
        line = fetch(line, &tile.ahead)
        for member in range(members):
            if member and format != FP32:
                w = forget(w)  # or a word of both members is loaded once, and held in a register that the tile needs
            for piece in range(vectors // held):
                first = piece * held
                for v in range(held):
                    weights[v] = pair_member(format, lane_group(w, stride, first + v), member)
                for r in range(rows):
                    x = v_word(row[r] + 4 * (pair * members + member))
                    for v in range(held):
                        if members == 1:
                            sums[r][first + v] = v_dot_bf16(sums[r][first + v], v_bits(weights[v]), x)
                        else:
                            sums[r][first + v] = v_add_product(sums[r][first + v], weights[v], x)
        w += strip_bytes(format, 2)
    for r in range(rows):
        for v in range(vectors):
            v_store(out + r * tile.out_stride + v * LANES, sums[r][v])
    tile.ahead.next = line


cdef inline void one_tile(Format format, Tile* tile, isize rows, isize strip, isize strips) noexcept nogil:
    cdef const char* w = tile.strips + strip * tile.strip_bytes
    if format == W8A16:
        w8a16_tile(tile, w, tile.out + strip * STRIP, rows, strips * STRIP_VECTORS)
    elif format >= INT8:
        integer_tile(format, tile, w, tile.out + strip * STRIP, rows, strips * STRIP_VECTORS)
    else:
        float_tile(format, tile, w, tile.out + strip * STRIP, rows, strips * STRIP_VECTORS)


cdef inline void sweep(Format format, Tile* tile, isize rows, isize strips) noexcept nogil:
    cdef isize strip = 0, wide = strips_at_once(rows)
    while wide > 1 and strip + wide <= strips:
        one_tile(format, tile, rows, strip, wide)
        strip += wide
    while strip < strips:
        one_tile(format, tile, rows, strip, 1)
        strip += 1


cdef inline void sweep_rows(Format format, Tile* tile, isize rows, isize strips) noexcept nogil:
    if rows == 1:
        sweep(format, tile, 1, strips)
    elif rows == 2:
        sweep(format, tile, 2, strips)
    elif rows == 3:
        sweep(format, tile, min(3, TILE_ROWS), strips)
    elif rows == 4:
        sweep(format, tile, min(4, TILE_ROWS), strips)
    elif rows == 5:
        sweep(format, tile, min(5, TILE_ROWS), strips)
    else:
        sweep(format, tile, TILE_ROWS, strips)


# A function a format: one function for all would strain the register allocator.
cdef void multiply_fp32(Tile* tile, isize rows, isize strips) noexcept nogil:
    sweep_rows(FP32, tile, rows, strips)


cdef void multiply_fp16(Tile* tile, isize rows, isize strips) noexcept nogil:
    sweep_rows(FP16, tile, rows, strips)


cdef void multiply_bf16(Tile* tile, isize rows, isize strips) noexcept nogil:
    if not UNIT_ALL_BF16:
        sweep_rows(BF16, tile, rows, strips)


cdef void multiply_int8(Tile* tile, isize rows, isize strips) noexcept nogil:
    sweep_rows(INT8, tile, rows, strips)


cdef void multiply_int4(Tile* tile, isize rows, isize strips) noexcept nogil:
    sweep_rows(INT4, tile, rows, strips)


cdef void multiply_signed8(Tile* tile, isize rows, isize strips) noexcept nogil:
    if SIGNED_DOT:
        sweep_rows(SIGNED8, tile, rows, strips)


cdef void multiply_w8a16(Tile* tile, isize rows, isize strips) noexcept nogil:
    sweep_rows(W8A16, tile, rows, strips)


cdef void multiply_trained4(Tile* tile, isize rows, isize strips) noexcept nogil:
    sweep_rows(TRAINED4, tile, rows, strips)


cdef void multiply_trained8(Tile* tile, isize rows, isize strips) noexcept nogil:
    sweep_rows(TRAINED8, tile, rows, strips)


# By format, for 1 to TILE_ROWS rows. Kernels call `multiply`.
ctypedef void (*Multiply)(Tile* tile, isize rows, isize strips) noexcept nogil
cdef Multiply[9] MULTIPLY = [
    multiply_fp32, multiply_fp16, multiply_bf16, multiply_int8,
    multiply_int4, multiply_signed8, multiply_w8a16, multiply_trained4, multiply_trained8,
]


cdef inline void fetch_nothing(Ahead* ahead) noexcept nogil:
    ahead.next, ahead.lines, ahead.step_bytes, ahead.panel = NULL, 0, 0, NULL


cdef inline void plan_fetch(
    Ahead* ahead, const char** blocks, isize count, isize block_bytes, isize turns
) noexcept nogil:
    """Fetch a few blocks side by side, evenly over this many turns."""
    cdef isize lines = min(ceil_div(block_bytes, 64 * turns), MOST_LINES // count)  # of a block, in a turn
    # Scales make `lines` one more than a power of two, which five streams take with the fewest spare prefetches.
    cdef isize streams = max(min(lines, (STREAMS + 1) // count), 1)
    cdef isize block, stream, line, stream_bytes = block_bytes // streams
    lines = min(ceil_div(lines, streams), MOST_LINES // (count * streams))
    ahead.next, ahead.lines, ahead.step_bytes = blocks[0], 0, min(ceil_div(stream_bytes, turns), 64 * lines)
    ahead.panel = NULL
    for line in range(lines):
        for block in range(count):
            for stream in range(streams):
                ahead.offsets[ahead.lines] = blocks[block] - blocks[0] + stream * stream_bytes + 64 * line
                ahead.lines += 1
