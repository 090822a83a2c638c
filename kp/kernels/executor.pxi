# The op table, and the team of threads that walks a program.

ctypedef void (*Kernel)(const void* arguments, Thread* t) noexcept nogil

cdef union Arguments:
    Angles angles
    Attend attend
    Combine combine
    Copy copy
    Dispatch dispatch
    Embed embed
    Encode encode
    Index index
    Matmul matmul
    Normalise normalise
    Reduce reduce
    Reply reply
    Route route
    Sample sample
    Select select
    Store store

cdef struct Op:
    Kernel kernel
    Arguments arguments
    isize row_set
    bint host_wide  # the host's threads share its work
    bint published  # other workers read its result, so all meet after it
    int64_t nanoseconds


cdef int set_op(Op* op, str kind, dict arguments) except -1:
    if kind == "angles":
        op.kernel, op.arguments.angles = run_angles, arguments
    elif kind == "attend":
        op.kernel, op.arguments.attend = run_attend, arguments
    elif kind == "combine":
        op.kernel, op.arguments.combine = run_combine, arguments
    elif kind == "copy":
        op.kernel, op.arguments.copy = run_copy, arguments
    elif kind == "dispatch":
        op.kernel, op.arguments.dispatch = run_dispatch, arguments
    elif kind == "embed":
        op.kernel, op.arguments.embed = run_embed, arguments
    elif kind == "encode":
        op.kernel, op.arguments.encode = run_encode, arguments
    elif kind == "index":
        op.kernel, op.arguments.index = run_index, arguments
    elif kind == "matmul":
        op.kernel, op.arguments.matmul = run_matmul, arguments
    elif kind == "normalise":
        op.kernel, op.arguments.normalise = run_normalise, arguments
    elif kind == "post":
        op.kernel = run_post
    elif kind == "reduce":
        op.kernel, op.arguments.reduce = run_reduce, arguments
    elif kind == "reply":
        op.kernel, op.arguments.reply = run_reply, arguments
    elif kind == "route":
        op.kernel, op.arguments.route = run_route, arguments
    elif kind == "sample":
        op.kernel, op.arguments.sample = run_sample, arguments
    elif kind == "select":
        op.kernel, op.arguments.select = run_select, arguments
    elif kind == "store":
        op.kernel, op.arguments.store = run_store, arguments
    elif kind == "wait":
        op.kernel = run_wait
    else:
        raise ValueError(f"no kernel for {kind}")
    return 0


cdef class Code:
    """A program with every address bound: (kind, arguments, row set, host-wide, published) for each op."""

    cdef Op* ops
    cdef readonly isize count

    def __cinit__(self, list ops):
        self.count = len(ops)
        self.ops = <Op*>allocate(self.count * sizeof(Op))
        cdef Op* op = self.ops
        for kind, arguments, op.row_set, op.host_wide, op.published in ops:
            set_op(op, kind, arguments)
            op += 1

    def __dealloc__(self):
        free(self.ops)

    def take_seconds(self):
        """Each op's time, waits included, since the last call."""
        seconds = [self.ops[i].nanoseconds * 1e-9 for i in range(self.count)]
        for i in range(self.count):
            self.ops[i].nanoseconds = 0
        return seconds


cdef class Team:
    """A worker's threads. The caller of `run` is thread 0; each other one waits inside `serve`.

    `memory` is team_bytes(size) of zeroed private memory. The barriers and the mailbox are zeroed and shared.
    """

    cdef Crew crew
    cdef char* memory
    cdef Signal start
    cdef Op* ops  # NULL tells the threads to leave
    cdef isize count
    cdef const Rows* sets

    def __init__(
        self, uintptr_t memory, uintptr_t barrier, uintptr_t host_barrier, uintptr_t mailbox, list sizes,
        isize worker, isize l2_bytes, int64_t spin_ns,
    ):
        cdef isize size = sizes[worker]
        self.memory = <char*>memory
        self.crew = Crew(
            <Barrier*>barrier, <Barrier*>host_barrier, <Mailbox*>mailbox, size, len(sizes), sum(sizes[:worker]),
            sum(sizes), l2_bytes, spin_ns, self.memory + size * SCRATCH_BYTES,
        )
        forbid(self.memory, size * SCRATCH_BYTES)

    def serve(self, isize index):
        cdef uint32_t seen = 0
        cdef int64_t spin_ns
        with nogil:
            while True:
                spin_ns = self.crew.spin_ns
                while not await_change(&self.start, seen, spin_ns):
                    spin_ns = 0
                seen += 1
                if self.ops == NULL:
                    break
                self.walk(index)

    def run(self, Code code not None, Batch batch not None, isize first, isize stop):
        """Run ops [first, stop) in one call. Every worker of the host must do the same."""
        if not 0 <= first < stop <= code.count:
            raise IndexError("no such ops")
        self.ops, self.count, self.sets = code.ops + first, stop - first, batch.sets
        with nogil:
            publish(&self.start, self.start.value + 1)
            self.walk(0)

    def dismiss(self):
        self.ops = NULL
        publish(&self.start, self.start.value + 1)

    cdef void walk(self, isize index) noexcept nogil:
        # Read once: after the last barrier, thread 0 may already be setting up the next step.
        cdef Op* op = self.ops
        cdef Op* stop = op + self.count
        cdef Thread t
        cdef int64_t end, start = now_ns()
        t.crew = &self.crew
        t.scratch = self.memory + index * SCRATCH_BYTES
        unit_open()
        while op < stop:
            t.rows = self.sets + op.row_set
            t.host_wide = op.host_wide
            t.rank = index + (self.crew.host_first if op.host_wide else 0)
            t.peers = self.crew.host_size if op.host_wide else self.crew.size
            t.scratch_used = 0
            if t.rows.count:
                op.kernel(&op.arguments, &t)
                forbid(t.scratch, t.scratch_used)
            meet(&t, op.published)
            if index == 0:
                end = now_ns()
                op.nanoseconds += end - start
                start = end
            op += 1
        unit_close()


def team_bytes(isize size):
    return size * (<isize>SCRATCH_BYTES + SPILL_BYTES)


def set_bounds(uintptr_t address, isize size_bytes, bint allowed):
    """In a checked build, say whether kernels may touch these bytes."""
    if allowed:
        permit(<void*>address, size_bytes)
    else:
        forbid(<void*>address, size_bytes)
