# How attention is cut into tasks: by segment and KV head, then by span or by query if threads would idle.

cdef struct Cursor:  # a segment, and the tasks and parts that come before it
    const Segment* segment
    isize tasks, floats


cdef inline isize tasks_in(const Attention* a, const Segment* segment) noexcept nogil:
    return a.heads * ceil_div(segment.count * a.group, a.block) * (spans_of(segment) if a.split else 1)


cdef inline isize head_parts_floats(const Attention* a, const Segment* segment) noexcept nogil:
    return segment.count * a.group * spans_of(segment) * a.part_floats


cdef isize count_attention_tasks(const Attention* a, const Rows* rows) noexcept nogil:
    cdef isize i, total = 0
    for i in range(rows.segments):
        total += tasks_in(a, rows.segment + i)
    return total


cdef void size_tasks(Attention* a, Rows* wave, bint may_split, isize threads) noexcept nogil:
    """Make enough tasks for the threads: by span, and then by query. If the spans' parts do not all
    fit, the wave is cut to the segments whose parts do."""
    cdef isize i, fitting = 0, floats = 0, most = 0, longest = 0
    while may_split and fitting < wave.segments:
        floats += a.heads * head_parts_floats(a, wave.segment + fitting)
        if floats > a.op.parts.width:
            break
        fitting += 1
    wave.segments = fitting or wave.segments
    for i in range(wave.segments):
        most = max(most, wave.segment[i].count * a.group)
        longest = max(longest, spans_of(wave.segment + i))
    a.split = fitting > 0 and longest > 1
    if a.op.form == EXPANDED:  # each block expands the context again, so there is at most a task a thread
        a.block = most
        a.block = max(ceil_div(most, max(threads // count_attention_tasks(a, wave), 1)), 2 * TILE_ROWS)
        return
    a.block = min(most, <isize>QUERY_BLOCK)
    while a.block > max(2 * TILE_ROWS, a.tile_rows) and count_attention_tasks(a, wave) < 2 * threads - 1:
        a.block = ceil_div(a.block, 2)


cdef bint find_task(const Attention* a, const Rows* rows, Cursor* cursor, isize ticket, Task* task) noexcept nogil:
    """Move forward to the task with this ticket. False if there is none."""
    while cursor.segment < rows.segment + rows.segments and ticket >= cursor.tasks + tasks_in(a, cursor.segment):
        cursor.tasks += tasks_in(a, cursor.segment)
        cursor.floats += a.heads * head_parts_floats(a, cursor.segment)
        cursor.segment += 1
    if cursor.segment == rows.segment + rows.segments:
        return False
    cdef const Segment* segment = cursor.segment
    cdef isize spans = spans_of(segment) if a.split else 1, blocks = ceil_div(segment.count * a.group, a.block)
    ticket -= cursor.tasks
    task.segment = segment
    task.head = ticket // (spans * blocks)
    task.first = (blocks - 1 - ticket // spans % blocks) * a.block  # the latest queries cost most
    task.count = min(a.block, segment.count * a.group - task.first)
    task.end = segment.position + (task.first + task.count - 1) // a.group + 1
    task.first_span = ticket % spans
    task.stop_span = ceil_div(task.end, SPAN)
    if a.split:
        task.stop_span = min(task.stop_span, task.first_span + 1)
        task.parts = <float*>a.op.parts.address + cursor.floats + task.head * head_parts_floats(a, segment)
    return True


cdef void merge_parts(const Attention* a, const Rows* wave, const Thread* t) noexcept nogil:
    cdef const float* parts = <float*>a.op.parts.address
    cdef const Segment* segment
    cdef isize i, unit, query, span, queries
    for i in range(wave.segments):
        segment = wave.segment + i
        queries = segment.count * a.group
        for unit in range(first_of(t, a.heads * queries), stop_of(t, a.heads * queries)):
            query = unit % queries
            for span in range((segment.position + query // a.group) // SPAN + 1):
                merge(a, a.totals, parts + (unit * spans_of(segment) + span) * a.part_floats, span == 0)
            write_out(a, segment, unit // queries, query, a.totals)
        parts += a.heads * head_parts_floats(a, segment)


cdef void run_wave(const Attention* a, const Rows* wave, Thread* t) noexcept nogil:
    cdef Cursor cursor = Cursor(wave.segment, 0, 0)
    cdef Task task, following
    cdef bint more = find_task(a, wave, &cursor, t.rank, &following)
    while more:
        task = following
        # Few queries wait on memory, so the next task is claimed early and fetched. Many would hoard it.
        if a.op.form == PAGED and task.count <= 2 * TILE_ROWS:
            more = find_task(a, wave, &cursor, claim(t), &following)
            run_task(a, &task, &following if more else NULL)
        else:
            run_task(a, &task, NULL)
            more = find_task(a, wave, &cursor, claim(t), &following)
    if a.split:
        meet(t, t.host_wide)
        merge_parts(a, wave, t)


cpdef inline isize part_floats(isize value_width) noexcept nogil:
    return round_up(value_width, STRIP) + STRIP


cdef Rows sparse_rows(const Attend* op, Thread* t) noexcept nogil:
    """The segments that this form of sparse attention takes.

    Rows of expanded chunks are expanded while they see at most top_k positions. Every other row is absorbed,
    as a segment of its own whose position is the last place in its list.
    """
    cdef Segment* segments = <Segment*>take(t, t.rows.count * sizeof(Segment))
    cdef Rows taken = t.rows[0]
    cdef const Segment* whole
    cdef isize i, row, dense, count = 0
    for i in range(t.rows.segments):
        whole = t.rows.segment + i
        dense = min(max(op.top_k - whole.position, 0), whole.count) if whole.expanded else 0
        if op.form == ABSORBED:
            for row in range(dense, whole.count):
                segments[count].row, segments[count].count, segments[count].pages = whole.row + row, 1, whole.pages
                segments[count].position = min(whole.position + row, op.top_k - 1)
                count += 1
        elif dense:
            segments[count] = whole[0]
            segments[count].count = dense
            count += 1
    taken.segments, taken.segment = count, segments
    return taken


cdef void run_attend(const void* arguments, Thread* t) noexcept nogil:
    cdef const Attend* op = <Attend*>arguments
    cdef Attention a
    cdef Rows wave = sparse_rows(op, t) if op.top_k else t.rows[0]
    if op.queries.heads == 0 or wave.segments == 0:
        return
    a.op = op
    a.heads = op.queries.heads if op.form == EXPANDED else op.cache.heads
    a.group = op.queries.heads // a.heads
    a.format = BF16 if op.form == EXPANDED and op.cache.format == INT8 else op.cache.format
    a.value_width = depth_of(a.format, op.out.width)
    if a.format == INT8 and op.form == ABSORBED:  # a group that is part latent and part rotary is summed whole
        a.value_width = min(round_up(op.out.width, GROUP), depth_of(INT8, op.cache.key_width))
    a.tile_rows = <isize>TILE_ROWS if a.format == INT8 else tile_rows(a.format)  # no unit sums rows of bytes
    a.query_bytes = encoded_bytes(a.format, op.queries.width)
    a.part_floats = part_floats(a.value_width)
    cdef isize most = max(t.rows.count, 2 * TILE_ROWS) if op.form == EXPANDED else QUERY_BLOCK  # queries in a task
    a.scores = take_floats(t, UNIT_ROWS * SCORE_STRIDE)
    a.fresh = take_floats(t, UNIT_ROWS * a.part_floats)
    a.row = take_floats(t, UNIT_ROWS * row_floats(op))
    a.staged = <char*>take(t, staged_bytes(BF16, row_floats(op)))
    a.queries = <char*>take(t, most * a.query_bytes)
    a.totals = take_floats(t, most * a.part_floats)
    if op.form != PAGED:
        a.pages = <char*>take(t, SPAN_PAGES * head_page_bytes(a.format, op.queries.width, a.value_width))
        a.latents = <char*>take(t, UNIT_ROWS * encoded_bytes(op.format, op.cache.key_width))
        a.turned = take_floats(t, UNIT_ROWS * op.angles.width)

    cdef const Segment* end = wave.segment + wave.segments
    a.block, a.split = most, False
    cdef bint may_split = t.peers > 1 and count_attention_tasks(&a, &wave) < 4 * t.peers
    while True:
        size_tasks(&a, &wave, may_split, t.peers)
        run_wave(&a, &wave, t)
        wave.segment += wave.segments
        wave.segments = end - wave.segment
        if wave.segments == 0:
            return
        meet(t, t.host_wide)  # the next wave reuses the parts and the tickets


SPAN_POSITIONS = SPAN
