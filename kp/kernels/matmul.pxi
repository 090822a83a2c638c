# Products with packed weights: one matrix, one for each head, or the experts that each row chose.

cdef enum:
    MOST_ROWS = 384  # in a job
    FEWEST_ROWS = 96  # in a job of a long product: enough arithmetic to hide reading its weights again
    SPILL_BYTES = 4 * MOST_ROWS * GROUP * 4  # a thread has fewer than four gated blocks when they are spilled

cpdef enum Finish:
    STORE  # out = factor * x W'
    ADD  # out += the same; for experts, times each one's gate, in the order of the experts
    GATED  # out = silu(x G') * (x U'), encoded; matrices come in pairs G, U

cdef struct Matmul:
    View x  # encoded. With experts and ADD it has a row for each choice, as GATED leaves them
    View out
    View choices  # [rows][expert ids, then as many gates]; width 0 without experts
    uintptr_t matrices
    isize count  # of heads or experts, else 1
    Format format
    Format out_format  # GATED: of the weights that come next
    Finish finish
    bint clear  # ADD: start from zero
    float factor

cdef struct Job:  # some rows times some outputs of one head or expert
    isize index
    const Matrix* matrix
    isize first, rows  # in the order of choices sorted by expert; without experts, plain rows
    isize column, columns

cdef struct Walk:  # one thread's way through the jobs of an op
    const Matmul* op
    isize* starts  # [count + 1]: where each expert's choices begin
    int32_t* row_of  # for each sorted choice; NULL without experts
    float* gate_of
    isize rows, most_rows, columns
    bint by_column  # a task is some outputs of every expert, so that one thread orders each sum
    isize task
    isize index, index_task  # the matrix reached, and its first task
    isize block  # by_column: the next block of that matrix's rows
    Job job


cdef void sort_choices(Walk* walk, Thread* t) noexcept nogil:
    """Group the rows' choices by expert. Every thread does it, which is cheaper than waiting for one."""
    cdef const Matmul* op = walk.op
    cdef isize row, i, slot, top_k = op.choices.width // 2
    cdef const int32_t* ids
    cdef isize* starts = <isize*>take(t, (op.count + 2) * sizeof(isize))
    walk.starts = starts
    walk.row_of = <int32_t*>take(t, walk.rows * top_k * sizeof(int32_t))
    walk.gate_of = take_floats(t, walk.rows * top_k)
    memset(starts, 0, (op.count + 2) * sizeof(isize))
    for row in range(walk.rows):
        ids = <int32_t*>at(&op.choices, row, 0)
        for i in range(top_k):
            starts[ids[i] + 2] += 1
    for i in range(op.count):
        starts[i + 2] += starts[i + 1]
    for row in range(walk.rows):
        ids = <int32_t*>at(&op.choices, row, 0)
        for i in range(top_k):
            slot = starts[ids[i] + 1]
            starts[ids[i] + 1] += 1
            walk.row_of[slot] = <int32_t>row
            walk.gate_of[slot] = (<float*>ids)[top_k + i]


cdef inline const Matrix* matrix_of(const Matmul* op, isize index) noexcept nogil:
    return <Matrix*>op.matrices + index * (2 if op.finish == GATED else 1)


cdef inline isize rows_of(const Walk* walk, isize index) noexcept nogil:
    """How many rows this worker multiplies by a matrix: none if it holds no part of it."""
    if matrix_of(walk.op, index).depth == 0:
        return 0
    return walk.starts[index + 1] - walk.starts[index] if walk.row_of else walk.rows


cdef inline isize tasks_of(const Walk* walk, isize index) noexcept nogil:
    cdef isize rows = rows_of(walk, index)
    if rows == 0:
        return 0
    return ceil_div(rows, walk.most_rows) * ceil_div(matrix_of(walk.op, index).outputs, walk.columns)


cdef isize count_tasks(const Walk* walk) noexcept nogil:
    cdef isize index, total = 0
    if walk.by_column:
        return ceil_div(walk.op.out.width, walk.columns)
    for index in range(walk.op.count):
        total += tasks_of(walk, index)
    return total


cdef void set_job(Walk* walk, isize block, isize column) noexcept nogil:
    cdef Job* job = &walk.job
    cdef isize rows = rows_of(walk, walk.index)
    cdef isize tiles = ceil_div(rows, TILE_ROWS), blocks = ceil_div(rows, walk.most_rows)
    cdef isize start = tiles * block // blocks * TILE_ROWS
    job.index = walk.index
    job.matrix = matrix_of(walk.op, walk.index)
    job.rows = min(tiles * (block + 1) // blocks * TILE_ROWS, rows) - start
    job.first = start + (walk.starts[walk.index] if walk.row_of else 0)
    job.column = column
    job.columns = min(walk.columns, job.matrix.outputs - column)


cdef bint seek(Walk* walk, isize task) noexcept nogil:
    """Move forward to the job of this task. False if there is none."""
    cdef isize tasks, across
    while walk.index < walk.op.count:
        tasks = tasks_of(walk, walk.index)
        if task < walk.index_task + tasks:
            across = ceil_div(matrix_of(walk.op, walk.index).outputs, walk.columns)
            task -= walk.index_task
            set_job(walk, task // across, task % across * walk.columns)
            return True
        walk.index += 1
        walk.index_task += tasks
    return False


cdef bint next_job(Walk* walk, Thread* t) noexcept nogil:
    """Set walk.job to this thread's next. False when the op has no more."""
    cdef const Matmul* op = walk.op
    cdef isize row, column
    if not walk.by_column:
        walk.task = t.rank if walk.task < 0 else claim(t)
        return seek(walk, walk.task)
    while True:
        if walk.task < 0 or walk.index == op.count:
            walk.task = t.rank if walk.task < 0 else claim(t)
            walk.index = 0
            column = walk.task * walk.columns
            if column >= op.out.width:
                return False
            for row in range(walk.rows if op.clear else 0):
                fill(floats_at(&op.out, row, 0), column, min(column + walk.columns, op.out.width), 0)
        if walk.block * walk.most_rows < rows_of(walk, walk.index):
            set_job(walk, walk.block, walk.task * walk.columns)
            walk.block += 1
            return True
        walk.index += 1
        walk.block = 0


cdef inline void finish_row(
    const float* sums, const float* scales, float factor, float* out, isize count, bint add
) noexcept nogil:
    cdef vf v
    cdef isize i, whole = count // LANES * LANES
    for i from 0 <= i < whole by LANES:
        v = v_load(sums + i) * (v_load(scales + i) * v_splat(factor))
        v_store(out + i, v_load(out + i) + v if add else v)
    for i in range(whole, count):
        out[i] = (out[i] if add else <float>0) + sums[i] * (scales[i] * factor)


cdef inline void gate_row(const float* sums, const float* scales, float* gate, isize count) noexcept nogil:
    cdef vf v
    cdef isize i
    for i from 0 <= i < count by LANES:
        v = v_load(gate + i)
        v_store(gate + i, v * v_sigmoid(v) * (v_load(sums + i) * v_load(scales + i)))


cdef float[STRIP * WIDEST] ONES
fill(ONES, 0, STRIP * WIDEST, 1)


cdef inline const float* scales_at(Format format, const Matrix* matrix, isize column) noexcept nogil:
    """What sums from this column on still need multiplying by, for one panel."""
    return scales_of(matrix) + column if format == INT8 else ONES


cdef inline const char* strips_at(Format format, const Matrix* matrix, isize column) noexcept nogil:
    return <char*>matrix.address + column // STRIP * strip_bytes(format, matrix.depth)


cdef inline isize panel_columns(Format format, isize rows) noexcept nogil:
    """Outputs to multiply at once. With one tile of int8 rows, memory sets the pace: read it in order."""
    return STRIP * (1 if format == INT8 and rows <= 2 else strips_at_once(format, min(rows, <isize>TILE_ROWS)))


cdef void run_panel(
    const Walk* walk, const Job* job, isize part, isize column, isize columns, Tile* tile, float* gated
) noexcept nogil:
    """Multiply the job's rows by one panel, and finish them. `part` is 1 for the U of a gated pair."""
    cdef const Matmul* op = walk.op
    cdef const float* scales = scales_at(op.format, job.matrix + part, column)
    cdef isize strips = ceil_div(columns, STRIP), tiles = ceil_div(job.rows, TILE_ROWS)
    cdef isize head = 0 if walk.row_of else job.index
    cdef isize r, rows, slot, done = 0
    cdef const float* sums
    cdef float* out
    tile.strips = strips_at(op.format, job.matrix + part, column)
    while tiles:
        rows = TILE_ROWS if tiles > 2 else (job.rows - done + tiles - 1) >> (tiles - 1)  # 7 is 4 + 3, not 6 + 1
        for r in range(rows):
            slot = job.first + done + r
            tile.x[r] = at(&op.x, walk.row_of[slot] if walk.row_of and op.finish == GATED else slot, head)
        MULTIPLY[<int>op.format](tile, rows, strips)
        for r in range(rows):
            slot = job.first + done + r
            sums = tile.out + r * tile.out_stride
            if op.finish == GATED:
                out = gated + (done + r) * GROUP + column % GROUP
                if part:
                    gate_row(sums, scales, out, strips * STRIP)
                else:
                    finish_row(sums, scales, 1, out, strips * STRIP, False)
            elif walk.row_of:
                out = floats_at(&op.out, walk.row_of[slot], 0) + column
                finish_row(sums, scales, op.factor * walk.gate_of[slot], out, columns, True)
            else:
                out = floats_at(&op.out, slot, head) + column
                finish_row(sums, scales, op.factor, out, columns, op.finish == ADD and not op.clear)
        done += rows
        tiles -= 1


cdef bint run_job(Walk* walk, Thread* t, float* gated) noexcept nogil:
    """Run walk.job and move to the next, whose first weights arrive during this one's last panel."""
    cdef const Matmul* op = walk.op
    cdef Job job = walk.job
    cdef float[TILE_ROWS * STRIP * WIDEST] sums
    cdef Tile tile
    cdef isize part, columns, parts = 2 if op.finish == GATED else 1
    cdef isize width = panel_columns(op.format, job.rows), stop = job.column + job.columns
    cdef isize column, ahead_columns
    cdef const Matrix* ahead
    cdef isize ahead_column
    cdef bint more = True
    tile.depth = job.matrix.depth
    tile.strip_bytes = strip_bytes(op.format, tile.depth)
    tile.out = sums
    tile.out_stride = STRIP * WIDEST
    tile.accumulate = False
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
                ahead_columns = min(panel_columns(op.format, walk.job.rows), walk.job.columns) if more else 0
            plan_fetch(
                &tile, op.format, min(job.rows, <isize>TILE_ROWS), ceil_div(columns, STRIP),
                ceil_div(job.rows, TILE_ROWS), strips_at(op.format, ahead, ahead_column),
                ceil_div(ahead_columns, STRIP) * strip_bytes(op.format, ahead.depth),
            )
            if op.format == INT8:
                prefetch(scales_of(ahead) + ahead_column)
            run_panel(walk, &job, part, column, columns, &tile, gated)
            column += width
    return more


cdef void encode_gated(const Matmul* op, const Job* job, float* gated) noexcept nogil:
    cdef isize r, offset = encoded_bytes(op.out_format, job.column)
    for r in range(job.rows):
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
    cdef isize first, block_floats = min(walk.rows, <isize>MOST_ROWS) * GROUP
    walk.columns = STRIP * (1 if walk.rows <= 2 else PANEL)
    more = next_job(walk, t)
    task = 0
    while more:
        job = walk.job
        while seek(&whole, task) and not (
            whole.job.index == job.index and whole.job.first == job.first
            and whole.job.column == job.column // GROUP * GROUP
        ):
            task += 1
        more = run_job(walk, t, <float*>t.crew.spill + task * block_floats)
    meet(t, False)
    whole.index = whole.index_task = 0
    first = first_of(t, groups)
    for task in range(first, stop_of(t, groups)):
        seek(&whole, task)
        encode_gated(op, &whole.job, <float*>t.crew.spill + task * block_floats)


cdef void run_matmul(const void* arguments, Thread* t) noexcept nogil:
    cdef const Matmul* op = <Matmul*>arguments
    cdef Walk walk
    memset(&walk, 0, sizeof(walk))
    walk.op = op
    walk.task = -1
    walk.rows = t.rows.count
    if op.choices.width:
        sort_choices(&walk, t)
    # A job's rows are read again for each panel, so they should stay in half of L2.
    cdef isize fitting = t.crew.l2_bytes // 2 // max(op.x.pitch_bytes, 1) // TILE_ROWS * TILE_ROWS
    walk.most_rows = min(max(fitting, <isize>FEWEST_ROWS), <isize>MOST_ROWS)
    if op.finish == GATED:
        run_gated(&walk, t)
        return
    walk.by_column = walk.row_of != NULL or (op.finish == ADD and matrix_of(op, 0).depth == 0)
    walk.columns = 256
    while walk.columns > STRIP * (1 if walk.rows <= 2 else PANEL) and count_tasks(&walk) < 8 * t.peers:
        walk.columns //= 2
    cdef bint more = next_job(&walk, t)
    while more:
        more = run_job(&walk, t, NULL)
