# Causal attention over the paged cache.
#
# Positions fall into spans of 256. Each span gives a query a part (its own softmax and weighted values),
# and parts merge in the order of their positions. So the result has the same bits whether one thread
# walks the spans or many share them, and however the prompt was cut into chunks.
#
# Sparse attention is the same over each row's own list of positions, which takes the context's place.

cdef enum:
    SPAN_PAGES = 4
    SPAN = SPAN_PAGES * PAGE
    SCORE_STRIDE = SPAN + 16
    QUERY_BLOCK = 192  # queries that share one reading of a span
    GATHER_AHEAD = 2  # latent rows: packing that many takes as long as memory does to answer

cpdef enum Form:
    PAGED  # the cache holds keys and values
    ABSORBED  # a latent row is the key, and its columns before the rotary ones the value
    EXPANDED  # each head's keys and values are computed from the latent rows

cdef struct Attend:
    Form form
    Cache cache
    View queries  # each head's last angles.width columns are rotary
    uintptr_t bias  # 0, or [heads][width] floats
    uintptr_t gain  # 0, or each query's RMS norm
    float epsilon
    View angles
    View out  # may overlay the queries
    float scale
    uintptr_t matrices  # EXPANDED: for each head, the latent's maps to its plain keys and to its values
    uintptr_t value_matrices
    Format format  # of those
    View parts  # room for spans that are shared out, as one row
    isize top_k  # 0, or the most positions that a row attends to. EXPANDED then leaves out rows that see more
    View chosen  # ABSORBED, with a top_k: each row's positions

cdef struct Span:
    isize start, count  # positions
    const char* keys[SPAN_PAGES]
    const char* values[SPAN_PAGES]

cdef struct Task:  # some queries of one segment that share a KV head
    const Segment* segment
    isize head
    isize first, count  # queries, numbered by row and then by head within the group
    isize end  # of the positions that they see
    isize first_span, stop_span
    float* parts  # if spans are shared out: [queries of the head][spans of the segment]

cdef struct Attention:  # one thread's state
    const Attend* op
    isize heads, group  # KV heads, and query heads for each
    Format format  # of a span's keys and values
    isize value_width  # as they are summed: whole groups in int8
    isize query_bytes
    isize part_floats  # a part is [values, padded to a strip][peak score, sum of weights, padding]
    isize block, tile_rows  # queries in a task, and in a tile
    bint split  # a task is one span, and parts are merged after all threads have met
    char* queries
    float* totals
    float* scores
    float* fresh
    char* pages  # a span of keys and values made from a latent cache
    float* row
    char* latents
    float* turned  # [UNIT_ROWS][the latents' rotary columns]
    char* staged


cdef inline float* tail_of(const Attention* a, const float* part) noexcept nogil:
    return <float*>part + a.part_floats - STRIP


cdef inline void merge(const Attention* a, float* total, const float* part, bint first) noexcept nogil:
    cdef isize i
    if first:
        memcpy(total, part, a.part_floats * sizeof(float))
        return
    cdef float* old = tail_of(a, total)
    cdef const float* new = tail_of(a, part)
    cdef vf shrink = v_exp(-v_abs(v_splat(old[0] - new[0])))
    cdef vf keep = shrink if new[0] > old[0] else v_splat(1)
    cdef vf add = v_splat(1) if new[0] > old[0] else shrink
    for i from 0 <= i < a.part_floats - STRIP by LANES:
        v_store(total + i, v_fma(v_load(part + i), add, v_load(total + i) * keep))
    old[0] = max(old[0], new[0])
    old[1] = old[1] * v_first(keep) + new[1] * v_first(add)


cdef inline isize on_page(isize positions, isize page) noexcept nogil:
    return min(positions - page * PAGE, <isize>PAGE)


cdef void attend_tile(
    const Attention* a, const Span* span, const char* queries, const isize* visible, isize rows, const Span* ahead
) noexcept nogil:
    """Write a.fresh[:rows]: the parts of queries that see this many of the span's positions, rising.

    Meanwhile, fetch the span `ahead` from memory.
    """
    cdef Format format = a.format
    cdef isize reach = visible[rows - 1], pages = ceil_div(reach, PAGE)
    cdef isize key_depth = depth_of(format, a.op.queries.width), value_strips = a.part_floats // STRIP - 1
    cdef isize r, page, strips, count, padded = round_up(reach, RUN if by_unit(format, rows) else LANES)
    cdef isize wide = strips_at_once(rows) if rows <= 2 else 1  # a wide tile takes no longer than a narrow one
    cdef float* scores
    cdef float* tail
    cdef Tile tile
    fetch_nothing(&tile.ahead)
    if ahead.count:
        count = pages * turns_of(format, rows, PAGE // STRIP, key_depth)
        if format == INT8:
            count += turns_of(FP32, rows, value_strips, 2 * ceil_div(reach, BYTE_TURN))
        else:
            count += turns_of(format, rows, value_strips, round_up(reach, 2))
        plan_fetch(
            &tile.ahead, <const char**>ahead.keys, ceil_div(ahead.count, PAGE),
            head_page_bytes(format, key_depth, a.value_width), count,
        )

    for r in range(rows):
        tile.x[r] = queries + r * a.query_bytes
    tile.depth = key_depth
    tile.strip_bytes = strip_bytes(format, key_depth)
    tile.out_stride = SCORE_STRIDE
    tile.accumulate, tile.staged = False, a.staged
    for page in range(pages):
        tile.strips, tile.restage = span.keys[page], page == 0
        tile.out = a.scores + page * PAGE
        strips = round_up(ceil_div(on_page(reach, page), STRIP), wide)
        multiply(format, &tile, rows, strips)

    for r in range(rows):
        scores, tail, count = a.scores + r * SCORE_STRIDE, tail_of(a, a.fresh + r * a.part_floats), visible[r]
        # Scores past the end came from slots that may hold anything: they are replaced, never used.
        fill(scores, count, round_up(count, LANES), -INFINITY)
        tail[0] = peak_of(scores, count)
        tail[1] = exponentiate(scores, scores, count, tail[0], 1)
        fill(scores, round_up(count, LANES), padded, 0)
        if operand_format(format) == BF16:
            narrow(BF16, scores, <char*>scores, padded)

    tile.strip_bytes = strip_bytes(format, PAGE)
    tile.out = a.fresh
    tile.out_stride, tile.restage = a.part_floats, True
    for page in range(pages):
        tile.accumulate, count = page > 0, on_page(reach, page)
        if format == INT8:
            sum_values(&tile, a.scores + page * PAGE, SCORE_STRIDE, rows, span.values[page], a.value_width, count)
            continue
        for r in range(rows):
            tile.x[r] = <char*>(a.scores + r * SCORE_STRIDE) + page * PAGE * element_bytes(operand_format(format))
        tile.strips = span.values[page]
        tile.depth = round_up(count, 2)
        multiply(format, &tile, rows, value_strips)


cdef void project(const Attention* a, const Matrix* matrix, isize rows, isize stride) noexcept nogil:
    """a.row[:rows] = the encoded a.latents[:rows] times the matrix."""
    cdef Format format = a.op.format
    cdef Tile tile
    cdef isize r
    for r in range(rows):
        tile.x[r] = a.latents + r * encoded_bytes(format, matrix.depth)
    tile.strips = <char*>matrix.address
    tile.depth = matrix.depth
    tile.strip_bytes = strip_bytes(format, matrix.depth)
    tile.out = a.row
    tile.out_stride = stride
    tile.accumulate, tile.staged, tile.restage = False, a.staged, True
    fetch_nothing(&tile.ahead)
    multiply(format, &tile, rows, ceil_div(matrix.outputs, STRIP))


cdef void expand(const Attention* a, const Task* task, const Span* span, isize slot, isize rows) noexcept nogil:
    """Compute the task's head's keys and values at a few positions of the span."""
    cdef const Attend* op = a.op
    cdef Format format = a.format
    cdef isize rotary = op.angles.width, rank = op.cache.key_width - rotary, plain = op.queries.width - rotary
    cdef isize r, stride = row_floats(op)
    cdef float* row
    for r in range(rows):
        from_stored(op.cache.format, latent_at(&op.cache, task.segment, span.start + slot + r), rank + rotary, a.row)
        memcpy(a.turned + r * rotary, a.row + rank, rotary * sizeof(float))
        encode(op.format, a.row, rank, a.latents + r * encoded_bytes(op.format, rank))
    project(a, <Matrix*>op.matrices + task.head, rows, stride)
    for r in range(rows):
        row = a.row + r * stride
        memcpy(row + plain, a.turned + r * rotary, rotary * sizeof(float))
        put_key(
            format, to_stored(format, row, op.queries.width), op.queries.width,
            <char*>span.keys[(slot + r) // PAGE], (slot + r) % PAGE,
        )
    project(a, <Matrix*>op.value_matrices + task.head, rows, stride)
    for r in range(rows):
        put_value(
            format, to_stored(format, a.row + r * stride, op.out.width), op.out.width, op.out.width,
            <char*>span.values[(slot + r) // PAGE], (slot + r) % PAGE,
        )


cdef inline const char* attended_at(const Attend* op, const Segment* segment, isize index) noexcept nogil:
    return latent_at(&op.cache, segment, (<int32_t*>at(&op.chosen, segment.row, 0))[index] if op.top_k else index)


cdef void gather(const Attention* a, const Task* task, const Span* span) noexcept nogil:
    """Pack the span's latent rows as keys, and again as values."""
    cdef const Attend* op = a.op
    cdef isize slot, width = op.queries.width, size = latent_bytes(&op.cache)
    for slot in range(span.count):
        if slot + GATHER_AHEAD < span.count:
            expect(attended_at(op, task.segment, span.start + slot + GATHER_AHEAD), size + 63, False)
        memcpy(a.row, attended_at(op, task.segment, span.start + slot), size)
        put_key(a.format, <char*>a.row, width, <char*>span.keys[slot // PAGE], slot % PAGE)
        put_value(a.format, <char*>a.row, width, a.value_width, <char*>span.values[slot // PAGE], slot % PAGE)


cdef void open_span(const Attention* a, const Task* task, Span* span, isize index) noexcept nogil:
    """Point the span at packed keys and values, making them first if the cache is latent."""
    cdef const Attend* op = a.op
    cdef Format format = a.format
    cdef isize page, slot, width = op.queries.width
    cdef isize page_bytes = head_page_bytes(format, width, a.value_width)
    span.start = index * SPAN
    span.count = min(task.end - span.start, <isize>SPAN)
    for page in range(ceil_div(span.count, PAGE)):
        if op.form == PAGED:
            span.keys[page] = page_at(&op.cache, task.segment, span.start + page * PAGE, task.head)
        else:
            span.keys[page] = a.pages + page * page_bytes
        span.values[page] = span.keys[page] + keys_bytes(format, width)
    if op.form == ABSORBED:
        gather(a, task, span)
    elif op.form == EXPANDED:
        for slot from 0 <= slot < span.count by tile_rows(op.format):
            expand(a, task, span, slot, min(span.count - slot, tile_rows(op.format)))


cdef inline isize row_floats(const Attend* op) noexcept nogil:
    return round_up(max(op.cache.key_width, op.queries.width, op.out.width), DEPTH_UNIT)


cdef inline isize spans_of(const Segment* segment) noexcept nogil:
    return ceil_div(segment.position + segment.count, SPAN)


cdef void load_queries(const Attention* a, const Task* task) noexcept nogil:
    cdef const Attend* op = a.op
    cdef isize i, row, width = op.queries.width
    for i in range(task.count):
        row = task.segment.row + (task.first + i) // a.group
        read_head(&op.queries, row, task.head * a.group + (task.first + i) % a.group, op.bias, a.row)
        normalize(a.row, width, op.gain, op.epsilon)
        apply_rope(a.row + width - op.angles.width, floats_at(&op.angles, row, 0), op.angles.width)
        widen(FP32, <char*>a.row, a.row, width, op.scale)
        encode(a.format, a.row, width, a.queries + i * a.query_bytes)


cdef inline void write_out(
    const Attention* a, const Segment* segment, isize head, isize query, float* total
) noexcept nogil:
    """Destroys the total."""
    cdef float* out = floats_at(&a.op.out, segment.row + query // a.group, head * a.group + query % a.group)
    if a.format == INT8:
        unrotate(total, a.value_width)
    widen(FP32, <char*>total, out, a.op.out.width, <float>1 / tail_of(a, total)[1])


cdef void run_task(const Attention* a, const Task* task, const Task* following) noexcept nogil:
    """`following` is NULL, or the task whose first span to fetch meanwhile."""
    cdef isize position = task.segment.position
    cdef isize[UNIT_ROWS] visible
    cdef isize index, i, r, rows, first, query
    cdef Span span, ahead
    load_queries(a, task)
    for index in range(task.first_span, task.stop_span):
        open_span(a, task, &span, index)
        ahead.count = 0
        if a.op.form == PAGED and index + 1 < task.stop_span:
            open_span(a, task, &ahead, index + 1)
        elif following and following.first_span < following.stop_span:
            open_span(a, following, &ahead, following.first_span)
        first = max((span.start - position) * a.group - task.first, 0)  # earlier queries see none of it
        for i from first <= i < task.count by a.tile_rows:
            rows = min(task.count - i, a.tile_rows)
            for r in range(rows):
                visible[r] = min(position + (task.first + i + r) // a.group + 1 - span.start, <isize>SPAN)
            attend_tile(a, &span, a.queries + i * a.query_bytes, visible, rows, &ahead)
            ahead.count = 0
            for r in range(rows):
                if a.split:
                    query = (task.first + i + r) * spans_of(task.segment) + index
                    merge(a, task.parts + query * a.part_floats, a.fresh + r * a.part_floats, True)
                else:
                    merge(a, a.totals + (i + r) * a.part_floats, a.fresh + r * a.part_floats, index == 0)
    for i in range(0 if a.split else task.count):
        write_out(a, task.segment, task.head, task.first + i, a.totals + i * a.part_floats)
