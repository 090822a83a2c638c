# Sparse attention's indexer: its keys, and each row's choice of the positions to attend to.
#
# A position's score is the sum over heads of weight * max(query . key, 0). A row keeps its best positions,
# the earliest among equals. Rows are taken in waves of as many as there is room to score. The host's
# threads share a wave's pages, whichever rows they belong to; then each row is one thread's to choose for.

cdef enum:
    BLOCK = 16  # positions that share a peak
    PAGE_BLOCKS = PAGE // BLOCK
    PAGE_VECTORS = PAGE // LANES
    PAGE_WORDS = PAGE + PAGE_BLOCKS  # a row's room is a rank for each position, then the blocks' peaks
    DIGIT_BITS = 11
    DIGITS = 1 << DIGIT_BITS

cdef struct Index:
    Cache cache
    View keys
    uintptr_t gain, bias  # of a layer norm
    float epsilon
    View angles  # turn each key's first columns
    bint paired  # neighbours turn together, instead of halves

cdef struct Select:
    Cache cache
    View queries
    View weights  # [rows][a float for each head]
    View angles
    bint paired
    View out  # [rows][top_k positions, rising]; a row that sees fewer lists them all
    View scores
    isize room_pages  # of scores: enough for any one row

cdef struct Scorer:  # one thread's state
    const Select* op
    isize query_bytes
    isize row  # whose queries are loaded
    char* queries
    char* staged
    bint restage
    float* x
    float* spare
    float* products  # [UNIT_ROWS][PAGE]

cdef struct Cut:  # the best ranks are those above the floor, and the first `ties` that equal it
    uint32_t floor
    isize ties


cdef inline void turn_start(float* x, const View* angles, isize row, bint paired, float* spare) noexcept nogil:
    """Pairs are parted into halves first, in keys and queries alike, which changes no score."""
    cdef isize i, half = angles.width // 2
    if paired:
        memcpy(spare, x, angles.width * sizeof(float))
        for i in range(half):
            x[i], x[half + i] = spare[2 * i], spare[2 * i + 1]
    apply_rope(x, floats_at(angles, row, 0), angles.width)


cdef void run_index(const void* arguments, Thread* t) noexcept nogil:
    cdef const Index* op = <Index*>arguments
    cdef isize index, i, width = op.keys.width
    cdef float* x = take_floats(t, round_up(width, DEPTH_UNIT))
    cdef float* spare = take_floats(t, op.angles.width)
    cdef const float* key
    cdef const Row* row
    cdef float mean
    for index in range(first_of(t, t.rows.count), stop_of(t, t.rows.count)):
        row, key, mean = t.rows.row + index, floats_at(&op.keys, index, 0), 0
        for i in range(width):
            mean += key[i]
        mean /= width
        for i in range(width):
            x[i] = key[i] - mean
        normalize(x, width, op.gain, op.epsilon)
        for i in range(width):
            x[i] += (<float*>op.bias)[i]
        turn_start(x, &op.angles, index, op.paired, spare)
        put_key(
            op.cache.format, to_stored(op.cache.format, x, width), width,
            page_at(&op.cache, row.segment, row.position, 0), row.position % PAGE,
        )


cdef inline isize pages_to_score(const Select* op, const Row* row) noexcept nogil:
    return row.position // PAGE + 1 if row.position >= op.out.width else 0


cdef void load_index_queries(Scorer* s, isize row) noexcept nogil:
    cdef const Select* op = s.op
    cdef isize head
    for head in range(op.queries.heads):
        read_head(&op.queries, row, head, 0, s.x)
        turn_start(s.x, &op.angles, row, op.paired, s.spare)
        encode(op.cache.format, s.x, op.queries.width, s.queries + head * s.query_bytes)
    s.row, s.restage = row, True


cdef void score_page(Scorer* s, const char* keys, const char* ahead, float* scores) noexcept nogil:
    """Write scores[:PAGE] for the loaded row. Meanwhile, fetch the page `ahead` from memory."""
    cdef const Select* op = s.op
    cdef Format format = op.cache.format
    cdef const float* weights = floats_at(&op.weights, s.row, 0)
    cdef isize first, r, rows, v, heads = op.queries.heads, tall = tile_rows(format)
    cdef vf[PAGE_VECTORS] sums
    cdef Tile tile
    tile.depth = depth_of(format, op.queries.width)
    tile.strips, tile.strip_bytes = keys, strip_bytes(format, tile.depth)
    tile.out, tile.out_stride, tile.accumulate = s.products, PAGE, False
    tile.staged, tile.restage, s.restage = s.staged, s.restage, False
    plan_fetch(
        &tile.ahead, &ahead, 1, keys_bytes(format, op.queries.width),
        ceil_div(heads, tall) * turns_of(format, tall, PAGE // STRIP, tile.depth),
    )
    for v in range(PAGE_VECTORS):
        sums[v] = v_splat(0)
    for first from 0 <= first < heads by tall:
        rows = min(heads - first, tall)
        for r in range(rows):
            tile.x[r] = s.queries + (first + r) * s.query_bytes
        multiply(format, &tile, rows, PAGE // STRIP)
        tile.staged += staged_bytes(format, tile.depth)
        for r in range(rows):
            for v in range(PAGE_VECTORS):
                sums[v] = v_fma(
                    v_max(v_splat(0), v_load(s.products + r * PAGE + v * LANES)), v_splat(weights[first + r]), sums[v]
                )
    for v in range(PAGE_VECTORS):
        v_store(scores + v * LANES, sums[v])


cdef inline void rank_page(uint32_t* ranks, isize count, uint32_t* peaks) noexcept nogil:
    """Turn scores into integers of the same order, which NaN has too. Unused slots' scores are replaced."""
    cdef isize i, block
    cdef uint32_t peak
    for i in range(PAGE):
        ranks[i] ^= <uint32_t>(<int32_t>ranks[i] >> 31) | 0x80000000u
    for i in range(count, PAGE):
        ranks[i] = 0
    for block in range(PAGE_BLOCKS):
        peak = 0
        for i in range(BLOCK):
            peak = max(peak, ranks[block * BLOCK + i])
        peaks[block] = peak


cdef void score_wave(Scorer* s, const Thread* t, isize index, isize total) noexcept nogil:
    """Rank `total` pages, of the rows from this one on."""
    cdef const Select* op = s.op
    cdef isize piece = ceil_div(total, 16 * t.peers), task = t.rank
    cdef isize unit, page, before = 0, pages = pages_to_score(op, t.rows.row + index)
    cdef const Row* row
    cdef uint32_t* ranks
    while task * piece < total:
        for unit in range(task * piece, min((task + 1) * piece, total)):
            while unit >= before + pages:
                before, index = before + pages, index + 1
                pages = pages_to_score(op, t.rows.row + index)
            if s.row != index:
                load_index_queries(s, index)
            row, page, ranks = t.rows.row + index, unit - before, <uint32_t*>op.scores.address + before * PAGE_WORDS
            score_page(
                s, page_at(&op.cache, row.segment, page * PAGE, 0),
                page_at(&op.cache, row.segment, (page + 1) % pages * PAGE, 0), <float*>ranks + page * PAGE,
            )
            rank_page(ranks + page * PAGE, on_page(row.position + 1, page), ranks + pages * PAGE + page * PAGE_BLOCKS)
        task = claim(t)


cdef Cut find_cut(const uint32_t* ranks, isize count, isize wanted) noexcept nogil:
    """Of the best `wanted` of `count` ranks: a digit at a time, in three passes whatever the ranks are."""
    cdef uint32_t[DIGITS] tally
    cdef uint32_t floor = 0, known = 0
    cdef isize i, digit, shift
    for shift from 2 * DIGIT_BITS >= shift >= 0 by DIGIT_BITS:
        memset(tally, 0, sizeof(tally))
        for i in range(count):
            tally[(ranks[i] >> shift) & (DIGITS - 1)] += (ranks[i] & known) == floor
        digit = DIGITS - 1
        while tally[digit] < wanted:
            wanted -= tally[digit]
            digit -= 1
        floor |= <uint32_t>digit << shift
        known |= <uint32_t>(DIGITS - 1) << shift
    return Cut(floor, wanted)


cdef void keep_best(uint32_t* ranks, isize count, int32_t* out, isize top_k, int32_t* positions) noexcept nogil:
    """Destroys the ranks. The best top_k peaks are that many ranks, so no rank below them is a candidate:
    at long contexts most blocks are never read."""
    cdef const uint32_t* peaks = ranks + round_up(count, PAGE)
    cdef isize block, i, candidates = 0, taken = 0, blocks = ceil_div(count, BLOCK)
    cdef uint32_t rank, least = find_cut(peaks, blocks, top_k).floor if blocks >= top_k else 0
    for block in range(blocks):
        if peaks[block] >= least:
            for i in range(block * BLOCK, min((block + 1) * BLOCK, count)):
                rank = ranks[i]
                ranks[candidates], positions[candidates] = rank, <int32_t>i
                candidates += rank >= least
    cdef Cut cut = find_cut(ranks, candidates, top_k)
    i = 0
    while taken < top_k:
        out[taken] = positions[i]
        taken += (ranks[i] > cut.floor) | ((ranks[i] == cut.floor) & (cut.ties > 0))
        cut.ties -= ranks[i] == cut.floor
        i += 1


cdef void run_select(const void* arguments, Thread* t) noexcept nogil:
    cdef const Select* op = <Select*>arguments
    cdef const Row* rows = t.rows.row
    cdef isize index, i, total, first, stop = 0, longest = 0
    cdef int32_t* out
    cdef Scorer s
    s.op, s.row, s.query_bytes = op, -1, encoded_bytes(op.cache.format, op.queries.width)
    s.queries = <char*>take(t, op.queries.heads * s.query_bytes)
    s.x = take_floats(t, round_up(op.queries.width, DEPTH_UNIT))
    s.spare = take_floats(t, op.angles.width)
    s.products = take_floats(t, UNIT_ROWS * PAGE)
    s.staged = <char*>take(t, ceil_div(op.queries.heads, UNIT_ROWS) * staged_bytes(op.cache.format, op.queries.width))
    for index in range(t.rows.count):
        longest = max(longest, rows[index].position + 1)
    cdef int32_t* positions = <int32_t*>take(t, longest * sizeof(int32_t))

    while stop < t.rows.count:
        if stop:
            meet(t, t.host_wide)  # this wave reuses the room
        first, total = stop, 0
        while stop < t.rows.count and total + pages_to_score(op, rows + stop) <= op.room_pages:
            total += pages_to_score(op, rows + stop)
            stop += 1
        if stop == first:  # a row past the longest context, which the front end never sends
            abort()
        if total:
            score_wave(&s, t, first, total)
            meet(t, t.host_wide)
        total = 0
        for index in range(first, stop):
            if index % t.peers == t.rank:
                out = <int32_t*>at(&op.out, index, 0)
                if pages_to_score(op, rows + index):
                    keep_best(
                        <uint32_t*>op.scores.address + total * PAGE_WORDS, rows[index].position + 1, out,
                        op.out.width, positions,
                    )
                else:
                    for i in range(rows[index].position + 1):
                        out[i] = <int32_t>i
            total += pages_to_score(op, rows + index)


SCORE_PAGE_WORDS = PAGE_WORDS
