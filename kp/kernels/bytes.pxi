# Cached vectors in int8. Each is rotated and rounded as a row of weights is (pack.pxi): its bytes, padded
# to DEPTH_UNIT, then a bf16 scale for each group.
#
# Keys are packed as a matrix, and meet queries in the integer tile. Values are summed over positions,
# whose scales differ, so they stay rows of bytes that a float tile widens; the scales go into the weights
# of that sum, and the sum is rotated back.

cdef enum:
    MOST_GROUPS = 16  # in a vector, by the limit on a head's width in cpu/layout.py
    BYTE_TURN = 4  # positions in a turn of the values' tile


cdef void quantize_vector(float* x, isize depth) noexcept nogil:
    """In place."""
    cdef uint16_t[MOST_GROUPS] scales
    quantize_groups(INT8, x, depth, scales, 1)
    memcpy(<char*>x + depth, scales, 2 * ceil_div(depth, GROUP))


cdef inline void unrotate_group(float* x, isize count) noexcept nogil:
    """The transform and the signs are each their own inverse, so they are only to be taken in reverse."""
    apply_gain(x, SIGNS, 1, x, count)
    rotate(x, count)
    apply_gain(x, SIGNS, 1, x, count)


cdef void unrotate(float* x, isize depth) noexcept nogil:
    cdef isize group
    for group in range(depth // GROUP):
        unrotate_group(x + group * GROUP, GROUP)
    if depth % GROUP:
        unrotate_group(x + depth - DEPTH_UNIT, DEPTH_UNIT)


cdef void restore_vector(const char* stored, isize depth, float* out) noexcept nogil:
    cdef isize k
    cdef uint32_t bits
    for k from 0 <= k < depth by GROUP:
        bits = <uint32_t>(<const uint16_t*>(stored + depth))[k // GROUP] << 16
        widen(INT8, stored + k, out + k, min(depth - k, <isize>GROUP), v_first(v_broadcast(&bits)))
    unrotate(out, depth)


cdef inline void put_scales(const char* stored, isize depth, isize groups, uint16_t* out, isize stride) noexcept nogil:
    cdef isize group
    for group in range(groups):
        out[group * stride] = (<const uint16_t*>(stored + depth))[group]


cdef inline void byte_tile(Tile* tile, const char* w, float* out, isize rows, isize vectors) noexcept nogil:
    cdef vf[TILE_ROWS][MOST_VECTORS] sums
    cdef vf[MOST_VECTORS] values
    cdef vw x
    cdef const float* weights = <const float*>tile.x[0]
    cdef const char* line = tile.ahead.next
    cdef isize r, v, i, piece, first, held = vectors_held(vectors), stride = tile.strip_bytes
    for r in range(rows):
        for v in range(vectors):
            sums[r][v] = v_load(out + r * tile.out_stride + v * LANES) if tile.accumulate else v_splat(0)
    for _ in range(tile.depth // BYTE_TURN):
        line = fetch(line, &tile.ahead)
        for i in range(BYTE_TURN):
            for piece in range(vectors // held):
                first = piece * held
                for v in range(held):
                    values[v] = v_widen(INT8, w + (first + v) * LANES)
                for r in range(rows):
                    x = v_word(weights + r * PAGE + i)
                    for v in range(held):
                        sums[r][first + v] = v_add_product(sums[r][first + v], values[v], x)
            w += stride
        weights += BYTE_TURN
    for r in range(rows):
        for v in range(vectors):
            v_store(out + r * tile.out_stride + v * LANES, sums[r][v])
    tile.ahead.next = line


cdef inline void sweep_bytes(Tile* tile, isize rows, isize columns) noexcept nogil:
    cdef isize i, wide = strips_at_once(rows) * STRIP
    for i in range(columns // wide):
        byte_tile(tile, tile.strips + i * wide, tile.out + i * wide, rows, wide // LANES)


cdef void multiply_bytes(Tile* tile, isize rows, isize columns) noexcept nogil:
    """tile.x[0], floats [rows][PAGE], times tile.depth rows of bytes that are tile.strip_bytes apart."""
    if rows == 1:
        sweep_bytes(tile, 1, columns)
    elif rows == 2:
        sweep_bytes(tile, 2, columns)
    elif rows == 3:
        sweep_bytes(tile, min(3, TILE_ROWS), columns)
    elif rows == 4:
        sweep_bytes(tile, min(4, TILE_ROWS), columns)
    elif rows == 5:
        sweep_bytes(tile, min(5, TILE_ROWS), columns)
    else:
        sweep_bytes(tile, TILE_ROWS, columns)


cdef inline isize value_scales_bytes(isize depth) noexcept nogil:
    """A page's values are bf16 scales [groups][PAGE], then bytes [PAGE][depth]."""
    return ceil_div(depth, GROUP) * PAGE * 2


cdef void sum_values(
    Tile* tile, const float* weights, isize weights_stride, isize rows, const char* values, isize depth, isize count
) noexcept nogil:
    """tile.out[:rows, :depth] = weights[:rows, :count] times a page's values, still rotated."""
    cdef float[TILE_ROWS * PAGE] scaled
    cdef float* out = tile.out
    cdef isize k, i, r
    cdef vf scales
    tile.x[0], tile.strip_bytes, tile.depth = <char*>scaled, depth, round_up(count, BYTE_TURN)
    for k from 0 <= k < depth by GROUP:
        for i from 0 <= i < count by LANES:
            scales = v_widen(BF16, values + 2 * (k // GROUP * PAGE + i))
            for r in range(rows):
                v_store(&scaled[r * PAGE + i], v_load(weights + r * weights_stride + i) * scales)
        for r in range(rows if count < tile.depth else 0):  # an unused scale may be NaN; a byte cannot
            fill(&scaled[r * PAGE], count, tile.depth, 0)
        tile.strips, tile.out = values + value_scales_bytes(depth) + k, out + k
        multiply_bytes(tile, rows, min(depth - k, <isize>GROUP))
    tile.out = out
