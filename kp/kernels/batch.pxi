# A step's chunks (kp/step.py), as the sets of rows that ops run over.

cdef enum:
    SUBSETS = 6  # the members of Only
    ROW_SETS = 2 * SUBSETS  # of the tokens, then of the outputs


cdef class Batch:
    """Room for one step. Rows follow the order of the chunks, of which the expanded ones come last."""

    cdef Rows[ROW_SETS] sets
    cdef Row* rows[2]
    cdef Segment* segments[2]
    cdef isize[2] capacity
    cdef int32_t* cached  # [pages][PAGE]: the token at each place of the cache, so that no step resends them
    cdef object chunks  # owns the bytes that the segments point into

    def __cinit__(self, isize tokens, isize outputs, isize pages):
        self.capacity = [tokens, outputs]
        self.cached = <int32_t*>allocate(pages * PAGE * sizeof(int32_t))
        for kind in range(2):
            self.rows[kind] = <Row*>allocate(self.capacity[kind] * sizeof(Row))
            self.segments[kind] = <Segment*>allocate(self.capacity[kind] * sizeof(Segment))

    def __dealloc__(self):
        free(self.cached)
        for kind in range(2):
            free(self.rows[kind])
            free(self.segments[kind])

    def fill(self, chunks):
        """Token ids, pages and the size of masks are trusted: the front end has checked or chosen them."""
        cdef Segment segment
        cdef bytes tokens, pages
        cdef isize kind, outputs, first
        self.chunks = chunks
        for kind in range(ROW_SETS):
            self.sets[kind] = Rows(0, self.rows[kind // SUBSETS], 0, self.segments[kind // SUBSETS], False, 0)
        for tokens, position, pages, outputs, expanded, sampling, following, state in chunks:
            memset(&segment, 0, sizeof(segment))
            segment.position = position
            segment.count = len(tokens) // 4
            segment.pages = <int32_t*><char*>pages
            segment.expanded = expanded
            if len(pages) // 4 * PAGE < segment.position + segment.count or not 0 <= outputs <= segment.count:
                raise ValueError("a chunk lacks pages, or wants more outputs than it has tokens")
            if sampling is not None:
                segment.sampled = True
                segment.sampling = sampling.settings
                segment.history = self.cached if has_penalties(&segment.sampling) else NULL
                segment.bias_tokens = <int32_t*><char*><bytes?>sampling.bias_tokens
                segment.bias_values = <float*><char*><bytes?>sampling.bias_values
                segment.biases = len(sampling.bias_tokens) // 4
            if state is None:
                self.remember(&segment, <int32_t*><char*>tokens)
            first = self.sets[0].count
            self.add(0, segment, <int32_t*><char*>tokens, first if state is None else state, expanded)
            self.follow(self.rows[0] + first, segment.count, following, outputs if state is None and sampling else 0)
            if outputs:
                first += segment.count - outputs
                segment.position += segment.count - outputs
                segment.count = outputs
                self.add(1, segment, <int32_t*><char*>tokens + len(tokens) // 4 - outputs, first, expanded)
                if sampling is not None:
                    first = self.sets[SUBSETS].count - outputs
                    self.steer(self.rows[1] + first, outputs, sampling.given, sampling.masks)

    cdef void remember(self, const Segment* segment, const int32_t* tokens) noexcept:
        cdef isize i
        for i in range(segment.count):
            self.cached[place_of(segment, segment.position + i)] = tokens[i]

    cdef void follow(self, Row* rows, isize count, isize following, isize drawn) noexcept:
        """Before the chunk's outputs are added, of which `drawn` draw a token."""
        cdef isize i
        for i in range(count):
            rows[i].following = rows[i + 1].token if i + 1 < count else following
        for i in range(drawn):
            rows[count - drawn + i].drawn = self.sets[SUBSETS].count + i

    cdef int steer(self, Row* rows, isize count, bytes given, tuple masks) except -1:
        cdef isize i
        for i in range(min(count, len(given) // 4)):
            rows[i].given = <int32_t*><char*>given + i
        for i in range(min(count, len(masks))):
            rows[i].mask = <uint32_t*><char*><bytes?>masks[i] if masks[i] else NULL
        return 0

    def join(self, counts, isize host, bint early):
        """After `fill`: add the visitors, given every host's counts of tokens and of outputs."""
        cdef Rows* own
        cdef isize total, first
        for kind, rows in enumerate(zip(*counts)):
            own = &self.sets[SUBSETS * kind]
            own.first, total, first = sum(rows[:host]), sum(rows), own.count if early else 0
            own[3] = Rows(total, NULL, 0, NULL, True, 0)
            own[4] = Rows(first, NULL, 0, NULL, True, 0)
            own[5] = Rows(total - first, NULL, 0, NULL, True, first)

    cdef int add(self, isize kind, Segment segment, const int32_t* tokens, isize source, bint expanded) except -1:
        cdef Rows* whole = &self.sets[SUBSETS * kind]
        cdef Rows* absorbed = whole + 1
        cdef Rows* rest = whole + 2  # only its segments are used
        cdef Segment* stored = self.segments[kind] + whole.segments
        cdef Row* rows = self.rows[kind] + whole.count
        cdef isize i
        if not 0 < segment.count <= self.capacity[kind] - whole.count or (rest.segments and not expanded):
            raise ValueError("a step is too large, or its chunks are out of order")
        segment.row = whole.count
        stored[0] = segment
        for i in range(segment.count):
            rows[i] = Row(stored, segment.position + i, tokens[i], source + i, 0, -1, NULL, NULL)
        whole.count += segment.count
        whole.segments += 1
        if expanded:
            rest.count += segment.count
            rest.segments += 1
        else:
            absorbed[0] = whole[0]
            rest.segment = stored + 1
        return 0
