# Messages from one producer to one consumer, through shared memory.

cdef struct RingHeader:  # both count bytes, modulo 2^32
    Signal written
    Signal read


cdef class Ring:
    """One end of a ring in zeroed memory of RING_HEADER_BYTES + capacity, a power of two.

    A message is its length and its bytes; one larger than the ring streams through it. `check` is
    called a few times a second during a long wait, and ends the wait by raising.
    """

    cdef RingHeader* header
    cdef char* data
    cdef uint32_t capacity
    cdef uint32_t count  # bytes that this end has moved; published only when the other end needs to know
    cdef int64_t spin_ns
    cdef object check

    def __init__(self, uintptr_t address, uint32_t capacity, int64_t spin_ns, check):
        self.header = <RingHeader*>address
        self.data = <char*>address + sizeof(RingHeader)
        self.capacity = capacity
        self.spin_ns = spin_ns
        self.check = check

    def send(self, bytes message not None):
        cdef int64_t size = len(message)
        self.move(<char*>&size, sizeof(size), True)
        self.move(message, size, True)
        publish(&self.header.written, self.count)

    def receive(self):
        cdef int64_t size = 0
        self.move(<char*>&size, sizeof(size), False)
        cdef bytes message = PyBytes_FromStringAndSize(NULL, size)
        self.move(message, size, False)
        publish(&self.header.read, self.count)
        return message

    cdef int move(self, char* outside, int64_t size, bint sending) except -1:
        cdef Signal* mine = &self.header.written if sending else &self.header.read
        cdef Signal* theirs = &self.header.read if sending else &self.header.written
        cdef uint32_t seen, room, offset
        while size:
            seen = atomic_get(&theirs.value)
            room = seen - self.count + (self.capacity if sending else 0)
            if room == 0:
                publish(mine, self.count)
                await_checking(theirs, seen, self.spin_ns, self.check)
                continue
            offset = self.count & (self.capacity - 1)
            room = <uint32_t>min(size, <int64_t>min(room, self.capacity - offset))
            if sending:
                memcpy(self.data + offset, outside, room)
            else:
                memcpy(outside, self.data + offset, room)
            self.count += room
            outside += room
            size -= room
        return 0


RING_HEADER_BYTES = sizeof(RingHeader)
