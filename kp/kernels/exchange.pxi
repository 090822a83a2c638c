# Rows on their way between hosts (kp/visits.py). The courier moves the bytes; the core links no MPI.
#
# A message is a row's choices, then its encoded input. A visitor whose first choice is -1 is a hole:
# room for a row that did not come.

cdef enum:
    PIECE = 1024  # floats of a row that one thread sums

cdef struct Mailbox:  # the first two count exchanges, modulo 2^32
    Signal posted
    Signal done
    Signal awaited  # the exchange that the workers last waited for

cdef struct Dispatch:
    View x
    View choices
    uintptr_t hosts  # an int32 for each copy of an expert
    isize host
    View inbox  # this host's own rows lead it
    View outbox  # messages, by host and then by row
    View places  # [rows][hosts]
    View counts  # one row: the messages to each host


cdef void run_dispatch(const void* arguments, Thread* t) noexcept nogil:
    """Every thread counts all the rows, which is cheaper than waiting for one, and copies its share."""
    cdef const Dispatch* op = <Dispatch*>arguments
    cdef isize hosts = op.places.width, top_k = op.choices.width // 2
    cdef int32_t* following = <int32_t*>take(t, (hosts + 1) * sizeof(int32_t))  # each host's next message
    cdef isize* seen = <isize*>take(t, hosts * sizeof(isize))  # the last row that went there
    cdef isize row, i, host, first = first_of(t, t.rows.count), stop = stop_of(t, t.rows.count)
    cdef int32_t* places
    cdef char* message
    if first == stop:
        return
    memset(following, 0, (hosts + 1) * sizeof(int32_t))
    memset(seen, -1, hosts * sizeof(isize))
    for row in range(t.rows.count):
        for i in range(top_k):
            host = (<int32_t*>op.hosts)[(<int32_t*>at(&op.choices, row, 0))[i]]
            following[host + 1] += seen[host] != row and host != op.host
            seen[host] = row
    if first == 0:
        memcpy(at(&op.counts, 0, 0), following + 1, hosts * sizeof(int32_t))
    for host in range(hosts):
        following[host + 1] += following[host]

    memset(seen, -1, hosts * sizeof(isize))
    for row in range(stop):
        places = <int32_t*>at(&op.places, row, 0)
        if row >= first:
            memset(places, -1, hosts * sizeof(int32_t))
            (<int32_t*>at(&op.inbox, row, 0))[0] = -1
        for i in range(top_k):
            host = (<int32_t*>op.hosts)[(<int32_t*>at(&op.choices, row, 0))[i]]
            if seen[host] == row:
                continue
            seen[host] = row
            if row >= first:
                places[host] = <int32_t>row if host == op.host else following[host]
                message = at(&op.inbox if host == op.host else &op.outbox, places[host], 0)
                memcpy(message, at(&op.choices, row, 0), 4 * op.choices.width)
                memcpy(message + 4 * op.choices.width, at(&op.x, row, 0), 4 * op.x.width)
            following[host] += 1


cdef struct Reply:  # out = the sum of the workers' parts, in their order
    uintptr_t parts  # a View for each worker, written only where it holds one of the row's choices
    View choices
    uintptr_t holds  # a byte for each worker and copy of an expert
    isize copies
    Format format
    View out


cdef void run_reply(const void* arguments, Thread* t) noexcept nogil:
    cdef const Reply* op = <Reply*>arguments
    cdef const View* parts = <View*>op.parts
    cdef float* total = take_floats(t, PIECE)
    cdef isize unit, row, start, count, worker, i, pieces = ceil_div(parts.width, PIECE)
    cdef const int32_t* ids
    cdef char held
    for unit from t.rank <= unit < t.rows.count * pieces by t.peers:  # in turn, since holes come in runs
        row, start = t.rows.first + unit // pieces, unit % pieces * PIECE
        ids, count = <int32_t*>at(&op.choices, row, 0), min(parts.width - start, <isize>PIECE)
        if ids[0] < 0:
            continue
        fill(total, 0, round_up(count, LANES), 0)
        for worker in range(t.crew.workers):
            held = 0
            for i in range(op.choices.width // 2):
                held |= (<char*>op.holds)[worker * op.copies + ids[i]]
            if held:
                finish_row(floats_at(parts + worker, row, 0) + start, 1, total, count, True)
        narrow(op.format, total, <char*>total, count)
        memcpy(at(&op.out, row, 0) + start * element_bytes(op.format), total, count * element_bytes(op.format))


cdef struct Combine:  # out += each host's reply, in the order of the hosts
    View places
    View replies  # this host's
    View returns  # the others', where the outbox had the messages
    isize host
    Format format
    View out


cdef void run_combine(const void* arguments, Thread* t) noexcept nogil:
    cdef const Combine* op = <Combine*>arguments
    cdef float* part = take_floats(t, PIECE)
    cdef isize unit, row, start, count, host, place, pieces = ceil_div(op.out.width, PIECE)
    cdef const char* reply
    for unit in range(first_of(t, t.rows.count * pieces), stop_of(t, t.rows.count * pieces)):
        row, start = unit // pieces, unit % pieces * PIECE
        count = min(op.out.width - start, <isize>PIECE)
        for host in range(op.places.width):
            place = (<int32_t*>at(&op.places, row, 0))[host]
            if place >= 0:
                reply = at(&op.replies if host == op.host else &op.returns, place, 0)
                widen(op.format, reply + start * element_bytes(op.format), part, count, 1)
                finish_row(part, 1, floats_at(&op.out, row, 0) + start, count, True)


# One thread speaks for the host. The others wait for it at the next meeting.
cdef void run_post(const void* arguments, Thread* t) noexcept nogil:
    if t.rank == 0:
        publish(&t.crew.mailbox.posted, t.crew.mailbox.posted.value + 1)


cdef void run_wait(const void* arguments, Thread* t) noexcept nogil:
    cdef Mailbox* mailbox = t.crew.mailbox
    if t.rank == 0:
        publish(&mailbox.awaited, mailbox.posted.value)
        while not await_change(&mailbox.done, mailbox.posted.value - 1, t.crew.spin_ns):
            pass


cdef class Hatch:
    """The courier's side of a mailbox in zeroed memory of MAILBOX_BYTES. `check` is as for a Ring."""

    cdef Mailbox* mailbox
    cdef int64_t spin_ns
    cdef object check

    def __init__(self, uintptr_t address, int64_t spin_ns, check):
        self.mailbox, self.spin_ns, self.check = <Mailbox*>address, spin_ns, check

    def await_post(self):
        await_checking(&self.mailbox.posted, self.mailbox.done.value, self.spin_ns, self.check)

    def doze(self, int64_t nanoseconds):
        """Leave the core to the workers for this long, or until they wait. Returns whether they do."""
        cdef Signal* awaited = &self.mailbox.awaited
        cdef uint32_t seen = self.mailbox.done.value
        with nogil:
            if atomic_get(&awaited.value) == seen:
                sleep_on(awaited, seen, nanoseconds)
        return atomic_get(&awaited.value) != seen

    def finish(self):
        publish(&self.mailbox.done, self.mailbox.done.value + 1)


MAILBOX_BYTES = sizeof(Mailbox)
