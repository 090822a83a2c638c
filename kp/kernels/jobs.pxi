# How a product is cut into jobs, and how each thread finds its next one.

cdef enum:
    MOST_COLUMNS = 256  # in a job
    MOST_ROWS = 384
    FEWEST_ROWS = 96  # in a job of a long product: enough arithmetic to hide reading its weights again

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
    int32_t* row_of  # for each sorted choice, among the listed rows; NULL without experts
    int32_t* listed  # the rows that have a sum: of visitors, only those that chose an expert held here
    float* gate_of
    isize rows, most_rows, columns
    isize l2_bytes
    isize tile_rows
    float* sums  # of one tile
    char* panel  # room to unpack one
    char* staged  # a job's rows, in blocks for the matrix unit
    isize staged_index, staged_first  # of that job
    bint by_column  # a task is some outputs of every expert, so that one thread orders each sum
    isize lead_columns  # by_column: of each thread's first task
    isize task
    isize index, index_task  # the matrix reached, and its first task
    isize block  # by_column: the next block of that matrix's rows
    Job job


cdef void sort_choices(Walk* walk, Thread* t) noexcept nogil:
    """Group by expert the choices that fall here. Every thread does it, which is cheaper than waiting for one."""
    cdef const Matmul* op = walk.op
    cdef isize row, i, slot, top_k = op.choices.width // 2, first = t.rows.first if t.rows.visitors else 0
    cdef const int32_t* ids
    cdef bint wanted
    cdef isize* starts = <isize*>take(t, (op.count + 2) * sizeof(isize))
    walk.starts = starts
    walk.listed = <int32_t*>take(t, t.rows.count * sizeof(int32_t))
    walk.row_of = <int32_t*>take(t, t.rows.count * top_k * sizeof(int32_t))
    walk.gate_of = take_floats(t, t.rows.count * top_k)
    walk.rows = 0
    memset(starts, 0, (op.count + 2) * sizeof(isize))
    for row in range(first, first + t.rows.count):
        ids, wanted = <int32_t*>at(&op.choices, row, 0), not t.rows.visitors
        for i in range(top_k if ids[0] >= 0 else 0):
            if matrix_of(op, ids[i]).depth:
                starts[ids[i] + 2] += 1
                wanted = True
        walk.listed[walk.rows] = <int32_t>row
        walk.rows += wanted
    for i in range(op.count):
        starts[i + 2] += starts[i + 1]
    for row in range(walk.rows):
        ids = <int32_t*>at(&op.choices, walk.listed[row], 0)
        for i in range(top_k):
            if matrix_of(op, ids[i]).depth:
                slot = starts[ids[i] + 1]
                starts[ids[i] + 1] += 1
                walk.row_of[slot] = <int32_t>row
                walk.gate_of[slot] = (<float*>ids)[top_k + i]


cdef inline const Matrix* matrix_of(const Matmul* op, isize index) noexcept nogil:
    return <Matrix*>op.matrices + index * (2 if op.finish == GATED else 1)


cdef inline isize rows_of(const Walk* walk, isize index) noexcept nogil:
    """How many rows this worker multiplies by a matrix: none if it holds no part of it."""
    if walk.row_of:
        return walk.starts[index + 1] - walk.starts[index]
    return walk.rows if matrix_of(walk.op, index).depth else 0


cdef inline isize tasks_of(const Walk* walk, isize index) noexcept nogil:
    cdef isize rows = rows_of(walk, index)
    if rows == 0:
        return 0
    return ceil_div(rows, walk.most_rows) * ceil_div(matrix_of(walk.op, index).outputs, walk.columns)


cdef isize count_tasks(const Walk* walk) noexcept nogil:
    cdef isize index, total = 0
    for index in range(walk.op.count):
        total += tasks_of(walk, index)
    return total


cdef void set_job(Walk* walk, isize block, isize column, isize columns) noexcept nogil:
    cdef Job* job = &walk.job
    cdef isize rows = rows_of(walk, walk.index)
    cdef isize tiles = ceil_div(rows, walk.tile_rows), blocks = ceil_div(rows, walk.most_rows)
    cdef isize start = tiles * block // blocks * walk.tile_rows
    job.index = walk.index
    job.matrix = matrix_of(walk.op, walk.index)
    job.rows = min(tiles * (block + 1) // blocks * walk.tile_rows, rows) - start
    job.first = start + (walk.starts[walk.index] if walk.row_of else 0)
    job.column = column
    job.columns = min(columns, job.matrix.outputs - column)


cdef bint seek(Walk* walk, isize task) noexcept nogil:
    """Move forward to the job of this task. False if there is none."""
    cdef isize tasks, across
    while walk.index < walk.op.count:
        tasks = tasks_of(walk, walk.index)
        if task < walk.index_task + tasks:
            across = ceil_div(matrix_of(walk.op, walk.index).outputs, walk.columns)
            task -= walk.index_task
            set_job(walk, task // across, task % across * walk.columns, walk.columns)
            return True
        walk.index += 1
        walk.index_task += tasks
    return False


cdef bint next_job(Walk* walk, Thread* t) noexcept nogil:
    """Set walk.job to this thread's next. False when the op has no more."""
    cdef const Matmul* op = walk.op
    cdef isize column
    if not walk.by_column:
        walk.task = t.rank if walk.task < 0 else claim(t)
        return seek(walk, walk.task)
    while True:
        if walk.task < 0 or walk.index == op.count:
            walk.task = t.rank if walk.task < 0 else claim(t)
            walk.index = 0
        column = walk.task * walk.columns + min(walk.task, t.peers) * (walk.lead_columns - walk.columns)
        if column >= op.out.width:
            return False
        if walk.block * walk.most_rows < rows_of(walk, walk.index):
            set_job(walk, walk.block, column, walk.lead_columns if walk.task < t.peers else walk.columns)
            walk.block += 1
            return True
        walk.index += 1
        walk.block = 0


cdef void narrow_jobs(Walk* walk, const Thread* t, isize columns) noexcept nogil:
    """Choose jobs' width, at most `columns`: eight jobs for each thread, to even out their speeds. Less
    than a panel reads fewer streams or wastes registers, so then it is enough that threads idle under 15%."""
    cdef isize tasks, least = STRIP * (1 if walk.rows <= 2 else panel_strips())
    walk.columns = columns
    while walk.columns > least:
        tasks = ceil_div(walk.op.out.width, walk.columns) if walk.by_column else count_tasks(walk)
        if tasks >= (8 * t.peers if walk.columns > WIDEST * STRIP else 0.85 * round_up(tasks, t.peers)):
            break
        walk.columns //= 2


cdef void cut_by_column(Walk* walk, const Thread* t) noexcept nogil:
    """Each jump to another expert's weights is slow, so a thread's first task is most of its share, as far as
    the sums fit in a quarter of L2. Narrow tasks then even out the threads."""
    walk.by_column = True
    narrow_jobs(walk, t, MOST_COLUMNS)
    cdef isize most = min(walk.op.out.width // t.peers * 7 // 8, walk.l2_bytes // 4 // (4 * walk.rows))
    walk.lead_columns = max(most // walk.columns, 1) * walk.columns


cdef void shorten_jobs(Walk* walk, const Thread* t) noexcept nogil:
    """Split rows too if a matrix is so narrow that threads would idle. Few rows reread weights, so those
    are split only until every thread has a job."""
    cdef isize rows = min(walk.most_rows, walk.rows)
    while rows > walk.tile_rows and count_tasks(walk) < t.peers * (4 if rows > FEWEST_ROWS else 1):
        rows = round_up(rows // 2, walk.tile_rows)
        walk.most_rows = rows
