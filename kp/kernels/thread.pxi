# What an op sees: its tensors, the rows of the step, and its own place among the threads.

cdef enum:
    # Address space, not memory: only what an op touches is backed. Lowering refuses sizes that could fill it.
    SCRATCH_BYTES = 1 << 27

cdef struct View:  # [rows, heads, width]
    uintptr_t address
    isize stride_bytes  # between rows
    isize heads
    isize pitch_bytes  # between heads
    isize width

cdef struct Sampling:
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty
    uint64_t seed
    isize top_k  # 0 keeps all
    isize logprobs  # alternatives to report; negative for no scores at all
    isize given_logprobs  # the same, in rows whose next token is given
    isize prompt_length

cdef struct Segment:  # consecutive tokens of one request
    isize row, count
    isize position  # of the first
    const int32_t* pages
    bint expanded  # the form of its latent attention
    bint sampled
    Sampling sampling
    const int32_t* history  # [pages][PAGE]: the tokens in the cache, if the request has penalties
    isize biases
    const int32_t* bias_tokens
    const float* bias_values

cdef struct Row:
    const Segment* segment
    isize position
    isize token
    isize source  # its index among all the tokens of the step; in a draft step, of the state that it reads
    isize following  # the next token, unless it is drawn
    isize drawn  # the output row that draws it, or -1
    # Of an output row, or NULL:
    const int32_t* given  # the next token, to score instead of drawing one
    const uint32_t* mask  # a bit for each token that may be drawn

cdef struct Rows:
    isize count
    const Row* row
    isize segments
    const Segment* segment
    bint visitors  # then there are no rows or segments to look at
    isize first  # visitors: the first of them. Else, how many such rows the hosts before this one have

cdef struct Crew:  # the threads of one worker
    Barrier* barrier
    Barrier* host_barrier
    Mailbox* mailbox
    isize size, workers
    isize host_first, host_size  # its place among the host's threads
    isize l2_bytes
    int64_t spin_ns
    char* spill  # SPILL_BYTES a thread, for results that cross threads within an op

cdef struct Thread:
    const Crew* crew
    char* scratch
    # Set for each op:
    const Rows* rows
    bint host_wide  # the whole host shares the op's tasks, not just this worker
    isize rank, peers
    isize scratch_used


cdef inline char* at(const View* view, isize row, isize head) noexcept nogil:
    return <char*>view.address + row * view.stride_bytes + head * view.pitch_bytes


cdef inline float* floats_at(const View* view, isize row, isize head) noexcept nogil:
    return <float*>at(view, row, head)


cdef void* allocate(isize size_bytes) except NULL:
    cdef void* memory = calloc(1, max(size_bytes, 1))
    if memory == NULL:
        raise MemoryError
    return memory


cdef inline void* take(Thread* t, isize size_bytes) noexcept nogil:
    """Scratch that is this thread's until the op ends. Not zeroed."""
    cdef char* start = t.scratch + t.scratch_used
    t.scratch_used += round_up(size_bytes, 64) + 64
    if t.scratch_used > SCRATCH_BYTES:
        abort()
    permit(start, size_bytes)
    return start


cdef inline float* take_floats(Thread* t, isize count) noexcept nogil:
    return <float*>take(t, count * sizeof(float))


cdef inline isize first_of(const Thread* t, isize units) noexcept nogil:
    """With stop_of, this thread's even share of equal units of work."""
    return units * t.rank // t.peers


cdef inline isize stop_of(const Thread* t, isize units) noexcept nogil:
    return units * (t.rank + 1) // t.peers


cdef inline isize claim(const Thread* t) noexcept nogil:
    """The next unclaimed task. A thread's first task is its rank, and its claims only rise."""
    cdef Barrier* barrier = t.crew.host_barrier if t.host_wide else t.crew.barrier
    return t.peers + atomic_add(&barrier.tickets, 1)


cdef void meet(const Thread* t, bint host_wide) noexcept nogil:
    """Wait for this worker's threads, or the host's. One thread a worker speaks for it."""
    cdef const Crew* crew = t.crew
    if arrive(crew.barrier, crew.size, crew.spin_ns):
        if host_wide and arrive(crew.host_barrier, crew.workers, crew.spin_ns):
            release(crew.host_barrier)
        release(crew.barrier)
