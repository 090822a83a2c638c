# Products with packed weights: one matrix, one for each head, or the experts that each row chose.

cdef enum:
    SPILL_BYTES = 4 * MOST_ROWS * GROUP * 4  # gated groups are spilled when a thread has fewer than four


cdef inline void finish_row(const float* sums, float factor, float* out, isize count, bint add) noexcept nogil:
    cdef vf v
    cdef isize i, whole = count // LANES * LANES
    for i from 0 <= i < whole by LANES:
        v = v_load(sums + i) * v_splat(factor)
        v_store(out + i, v_load(out + i) + v if add else v)
    for i in range(whole, count):
        out[i] = (out[i] if add else <float>0) + sums[i] * factor


cdef inline void gate_row(const float* up, float* gate, isize count) noexcept nogil:
    cdef vf v
    cdef isize i
    for i from 0 <= i < count by LANES:
        v = v_load(gate + i)
        v_store(gate + i, v * v_sigmoid(v) * v_load(up + i))


cdef inline const char* strips_at(Format format, const Matrix* matrix, isize column) noexcept nogil:
    return <char*>matrix.address + column // STRIP * strip_bytes(format, matrix.depth)


cdef inline isize panel_columns(const Walk* walk, const Matrix* matrix, isize rows) noexcept nogil:
    """Outputs to multiply at once: up to 64, while this panel and the next stay in half of L2."""
    cdef isize fitting = walk.l2_bytes // 4 // strip_bytes(running_format(walk.op.format, rows), matrix.depth)
    if fitting >= WIDEST or reads_directly(walk.op.format, rows):
        return WIDEST * STRIP
    return max(2 if fitting >= 2 else 1, panel_strips()) * STRIP


cdef inline const char* input_row(const Walk* walk, const Job* job, isize row) noexcept nogil:
    if walk.row_of == NULL:
        return at(&walk.op.x, job.first + row, job.index)
    row += job.first
    return at(&walk.op.x, walk.listed[walk.row_of[row]] if walk.op.finish == GATED else row, 0)


cdef void run_panel(
    const Walk* walk, const Job* job, isize part, isize column, isize columns, Tile* tile, float* held
) noexcept nogil:
    """Multiply the job's rows by one panel, and finish them. `part` is 1 for the U of a gated pair.

    Gated products and experts' sums go to `held`, the others straight out.
    """
    cdef const Matmul* op = walk.op
    cdef Format format = running_format(op.format, job.rows)
    cdef isize strips = ceil_div(columns, STRIP), tall = tile_rows(format), tiles = ceil_div(job.rows, tall)
    cdef isize r, rows, slot, done = 0
    cdef const float* sums
    cdef float* out
    tile.strips = strips_at(op.format, job.matrix + part, column)
    tile.strip_bytes = strip_bytes(format, tile.depth)
    if format != op.format:
        for r in range(strips):
            unpack_strip(
                op.format, tile.strips + r * strip_bytes(op.format, tile.depth), tile.depth,
                walk.panel + r * tile.strip_bytes,
            )
        tile.strips = walk.panel
    tile.staged = walk.staged
    while tiles:
        rows = min(job.rows - done, tall)
        if tiles == 2 and not by_unit(format, rows):
            rows = (job.rows - done + 1) // 2  # 7 is 4 + 3, not 6 + 1
        for r in range(rows):
            tile.x[r] = input_row(walk, job, done + r)
        if column == job.column and part == 0:  # the job's rows are not yet in this core's cache
            for r in range(done + rows, min(done + rows + tall, job.rows)):
                expect(input_row(walk, job, r), min(op.x.pitch_bytes, 1024), False)
        for r in range(rows if held == NULL else 0):
            expect(floats_at(&op.out, job.first + done + r, job.index) + column, columns * sizeof(float), True)
        multiply(format, tile, rows, strips)
        tile.staged += staged_bytes(format, tile.depth)
        for r in range(rows):
            slot = job.first + done + r
            sums = tile.out + r * tile.out_stride
            if op.finish == GATED:
                out = held + (done + r) * GROUP + column % GROUP
                if part:
                    gate_row(sums, out, strips * STRIP)
                else:
                    finish_row(sums, 1, out, strips * STRIP, False)
            elif walk.row_of:
                out = held + walk.row_of[slot] * round_up(job.columns, STRIP) + column - job.column
                finish_row(sums, walk.gate_of[slot], out, strips * STRIP, True)
            else:
                out = floats_at(&op.out, slot, job.index) + column
                finish_row(sums, op.factor, out, columns, op.finish == ADD and not op.clear)
        done += rows
        tiles -= 1
    tile.restage = False


cdef inline void fetch_panel(
    Tile* tile, Format format, const Job* job, isize columns, const Matrix* ahead, isize column, isize ahead_columns
) noexcept nogil:
    """Have the next panel arrive while the job multiplies these columns."""
    cdef const char* start = strips_at(format, ahead, column)
    cdef isize strip, line, strips = ceil_div(ahead_columns, STRIP), size = strip_bytes(format, ahead.depth)
    if reads_directly(format, job.rows):  # its tiles fetch just ahead of themselves
        fetch_nothing(&tile.ahead)
        if job.rows <= LEAPING_ROWS:
            tile.ahead.panel = start if strips else NULL
            return
        for line from 0 <= line < NEAR_BYTES by 64:
            for strip in range(strips):
                prefetch(start + strip * size + line)
        return
    format = running_format(format, job.rows)
    cdef isize turns = turns_of(format, job.rows, ceil_div(columns, STRIP), tile.depth)
    plan_fetch(&tile.ahead, &start, 1, strips * size, ceil_div(job.rows, tile_rows(format)) * turns)


cdef bint run_job(Walk* walk, Thread* t, float* held) noexcept nogil:
    """Run walk.job and move to the next, whose first weights arrive during this one's last panel."""
    cdef const Matmul* op = walk.op
    cdef Job job = walk.job
    cdef Tile tile
    cdef isize part, columns, parts = 2 if op.finish == GATED else 1
    cdef isize width = panel_columns(walk, job.matrix, job.rows), stop = job.column + job.columns
    cdef isize column, ahead_column, ahead_columns
    cdef const Matrix* ahead
    cdef bint more = True
    tile.depth = job.matrix.depth
    tile.out = walk.sums
    tile.out_stride = WIDEST * STRIP
    tile.accumulate = False
    tile.restage = job.index != walk.staged_index or job.first != walk.staged_first
    walk.staged_index, walk.staged_first = job.index, job.first
    for part in range(parts):
        column = job.column
        while column < stop:
            columns = min(width, stop - column)
            if column + width < stop:
                ahead, ahead_column = job.matrix + part, column + width
                ahead_columns = min(width, stop - ahead_column)
            elif part + 1 < parts:
                ahead, ahead_column, ahead_columns = job.matrix + 1, job.column, min(width, job.columns)
            else:
                more = next_job(walk, t)
                ahead, ahead_column = walk.job.matrix, walk.job.column
                ahead_columns = min(panel_columns(walk, ahead, walk.job.rows), walk.job.columns) if more else 0
            fetch_panel(&tile, op.format, &job, columns, ahead, ahead_column, ahead_columns)
            run_panel(walk, &job, part, column, columns, &tile, held)
            column += width
    return more


cdef void encode_gated(const Matmul* op, const Job* job, float* gated) noexcept nogil:
    cdef isize r, offset = encoded_bytes(op.out_format, job.column)
    for r in range(job.rows):
        expect(at(&op.out, job.first + min(r + 2, job.rows - 1), 0) + offset, span_bytes(GROUP) + 63, True)
        encode(op.out_format, gated + r * GROUP, job.columns, at(&op.out, job.first + r, 0) + offset)


cdef void run_gated(Walk* walk, Thread* t) noexcept nogil:
    """A group of 128 outputs is encoded together. If groups are too few to share out, they are
    computed in parts, spilled, and encoded once all threads have met."""
    cdef const Matmul* op = walk.op
    cdef float* gated = take_floats(t, MOST_ROWS * GROUP)
    cdef Job job
    cdef isize task, groups
    cdef bint more
    walk.columns = GROUP
    groups = count_tasks(walk)
    if groups >= 4 * t.peers or t.peers == 1:
        more = next_job(walk, t)
        while more:
            job = walk.job
            more = run_job(walk, t, gated)
            encode_gated(op, &job, gated)
        return

    cdef Walk whole = walk[0]
    cdef isize block_floats = min(walk.rows, <isize>MOST_ROWS) * GROUP
    narrow_jobs(walk, t, GROUP // 2)
    more = next_job(walk, t)
    task = 0
    while more:
        job = walk.job  # find the group that it is part of
        while seek(&whole, task) and not (
            whole.job.index == job.index and whole.job.first == job.first
            and whole.job.column == job.column // GROUP * GROUP
        ):
            task += 1
        more = run_job(walk, t, <float*>t.crew.spill + task * block_floats)
    meet(t, False)
    whole.index = whole.index_task = 0
    for task in range(first_of(t, groups), stop_of(t, groups)):
        seek(&whole, task)
        encode_gated(op, &whole.job, <float*>t.crew.spill + task * block_floats)


cdef void run_experts(Walk* walk, Thread* t) noexcept nogil:
    """A thread sums some outputs over all the experts, in scratch, where no other core contends for them."""
    cdef const Matmul* op = walk.op
    cut_by_column(walk, t)
    cdef float* sums = take_floats(t, walk.rows * walk.lead_columns)
    cdef bint more = next_job(walk, t)
    cdef isize row, column, columns
    cdef float* out
    while more:
        column, columns = walk.job.column, walk.job.columns
        fill(sums, 0, walk.rows * round_up(columns, STRIP), 0)
        while more and walk.job.column == column:
            more = run_job(walk, t, sums)
        for row in range(walk.rows):
            out = floats_at(&op.out, walk.listed[min(row + 4, walk.rows - 1)], 0) + column
            expect(out, columns * sizeof(float), True)
            out = floats_at(&op.out, walk.listed[row], 0) + column
            finish_row(sums + row * round_up(columns, STRIP), op.factor, out, columns, not op.clear)


cdef void run_matmul(const void* arguments, Thread* t) noexcept nogil:
    cdef const Matmul* op = <Matmul*>arguments
    cdef Walk walk
    memset(&walk, 0, sizeof(walk))
    walk.op = op
    walk.task = walk.staged_index = -1
    walk.l2_bytes = t.crew.l2_bytes
    walk.rows = t.rows.count
    if op.choices.width:
        sort_choices(&walk, t)
    # A job's rows are read again for each panel, so they should stay in half of L2.
    cdef Format format = running_format(op.format, walk.rows)
    walk.tile_rows = tile_rows(format)
    cdef isize fitting = t.crew.l2_bytes // 2 // max(op.x.pitch_bytes, 1) // walk.tile_rows * walk.tile_rows
    walk.most_rows = min(max(fitting, <isize>FEWEST_ROWS), <isize>MOST_ROWS)
    walk.columns = MOST_COLUMNS
    cdef isize row, depth = 0
    cdef bint more
    for row in range(op.count if format != op.format or by_unit(format, walk.rows) else 0):
        depth = max(depth, matrix_of(op, row).depth)
    walk.sums = take_floats(t, UNIT_ROWS * WIDEST * STRIP)
    walk.panel = <char*>take(t, WIDEST * strip_bytes(format, depth) + 64 * UNIT_WORDS if format != op.format else 0)
    walk.staged = <char*>take(t, ceil_div(min(walk.rows, walk.most_rows), UNIT_ROWS) * staged_bytes(format, depth))
    if op.finish == GATED:
        run_gated(&walk, t)
    elif count_tasks(&walk) == 0:  # this worker holds nothing that the rows need
        for row in range(first_of(t, walk.rows), stop_of(t, walk.rows) if op.clear else 0):
            fill(floats_at(&op.out, row, 0), 0, op.out.width, 0)
    elif walk.row_of:
        run_experts(&walk, t)
    else:
        narrow_jobs(&walk, t, MOST_COLUMNS)
        shorten_jobs(&walk, t)
        more = next_job(&walk, t)
        while more:
            more = run_job(&walk, t, NULL)
