# Waiting and signalling between threads and processes. Zeroed memory is a valid initial state.

cdef enum:
    LINE = 128  # keeps counters apart: Kunpeng's L3 line, and a pair of x86 lines
    YIELD_AFTER_NS = 5_000
    NAP_NS = 250_000_000  # the longest sleep before a waiter looks around

cdef struct Signal:
    uint32_t value
    uint32_t sleepers
    char padding[LINE - 8]

cdef struct Barrier:
    Signal passed
    uint32_t arrived
    char arrived_padding[LINE - 4]
    uint32_t tickets  # tasks claimed since the last pass
    char tickets_padding[LINE - 4]


cdef inline int64_t now_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1_000_000_000 + time.tv_nsec


cdef inline void publish(Signal* signal, uint32_t value) noexcept nogil:
    """Set the signal. Whoever sees the value also sees every write made before it."""
    atomic_set(&signal.value, value)
    atomic_fence()  # against a waiter that counts itself, then reads the old value
    if atomic_get(&signal.sleepers):
        futex_wake(&signal.value)


cdef bint await_change(Signal* signal, uint32_t seen, int64_t spin_ns) noexcept nogil:
    """Spin, then sleep for at most a nap. True if the signal no longer holds `seen`."""
    cdef int64_t start = 0, waited = 0
    while waited < spin_ns:
        for _ in range(32):
            if atomic_get(&signal.value) != seen:
                return True
            cpu_relax()
        if start == 0:
            start = now_ns()
        waited = now_ns() - start
        if waited > YIELD_AFTER_NS:  # the front end may need this core to end the wait
            sched_yield()
    sleep_on(signal, seen, NAP_NS)
    return atomic_get(&signal.value) != seen


cdef inline void sleep_on(Signal* signal, uint32_t seen, int64_t nanoseconds) noexcept nogil:
    atomic_add(&signal.sleepers, 1)
    futex_sleep(&signal.value, seen, nanoseconds)
    atomic_add(&signal.sleepers, -1)


cdef int await_checking(Signal* signal, uint32_t seen, int64_t spin_ns, check) except -1:
    """Wait for a change, and call `check` after each nap."""
    while True:
        with nogil:
            if await_change(signal, seen, spin_ns):
                return 0
        check()
        spin_ns = 0


cdef inline bint arrive(Barrier* barrier, isize parties, int64_t spin_ns) noexcept nogil:
    """True for the last to arrive, who must call release. The others return once it has.

    If a peer has died this waits for ever: the front end sees the death and ends every worker.
    """
    cdef uint32_t seen = atomic_get(&barrier.passed.value)
    if atomic_add(&barrier.arrived, 1) == parties - 1:
        return True
    while not await_change(&barrier.passed, seen, spin_ns):
        pass
    return False


cdef inline void release(Barrier* barrier) noexcept nogil:
    barrier.arrived = 0
    barrier.tickets = 0
    publish(&barrier.passed, barrier.passed.value + 1)


def progress(uintptr_t barrier):
    """(passes, tasks claimed since) of the barrier at this address, for watching from outside."""
    return atomic_get(&(<Barrier*>barrier).passed.value), atomic_get(&(<Barrier*>barrier).tickets)


BARRIER_BYTES = sizeof(Barrier)
