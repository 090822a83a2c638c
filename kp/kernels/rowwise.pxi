# Ops that treat each row by itself: embedding, norms, rotary angles, copies, and sums over workers.

cdef struct Embed:
    View table
    Format format
    float factor
    View drawn  # width 0, or the step's tokens: then each row takes the token that follows it
    View out


cdef inline isize token_of(const Embed* op, const Row* row) noexcept nogil:
    if op.drawn.width == 0:
        return row.token
    return row.following if row.drawn < 0 else max((<int32_t*>at(&op.drawn, row.drawn, 0))[0], 0)


cdef void run_embed(const void* arguments, Thread* t) noexcept nogil:
    cdef const Embed* op = <Embed*>arguments
    cdef isize row
    cdef const char* held
    cdef float scale = 1
    for row in range(first_of(t, t.rows.count), stop_of(t, t.rows.count)):
        held = at(&op.table, token_of(op, t.rows.row + row), 0)
        if op.format == INT8:  # a row ends with its scale
            memcpy(&scale, held + op.out.width, sizeof(float))
        widen(op.format, held, floats_at(&op.out, row, 0), op.out.width, op.factor * scale)


cdef float inverse_rms(const float* x, isize width, float epsilon) noexcept nogil:
    cdef vf[4] squares
    cdef isize i, j, whole = width // (4 * LANES) * 4 * LANES
    for j in range(4):
        squares[j] = v_splat(0)
    for i from 0 <= i < whole by 4 * LANES:
        for j in range(4):
            squares[j] = v_fma(v_load(x + i + j * LANES), v_load(x + i + j * LANES), squares[j])
    cdef float total = v_sum((squares[0] + squares[1]) + (squares[2] + squares[3]))
    for i in range(whole, width):
        total += x[i] * x[i]
    # An overflow must not pass for a row of zeros.
    return <float>1 / sqrtf(total / width + epsilon) + total * 0


cdef inline void apply_gain(const float* x, const float* gain, float factor, float* out, isize count) noexcept nogil:
    cdef isize i
    for i in range(count):
        out[i] = x[i] * factor * gain[i]


cdef struct Normalise:  # an RMS norm that stays in floats
    View x
    bint by_source  # x's rows are found as in Row.source
    uintptr_t gain
    float epsilon
    View out


cdef void run_normalise(const void* arguments, Thread* t) noexcept nogil:
    cdef const Normalise* op = <Normalise*>arguments
    cdef const float* x
    cdef isize row
    for row in range(first_of(t, t.rows.count), stop_of(t, t.rows.count)):
        x = floats_at(&op.x, t.rows.row[row].source if op.by_source else row, 0)
        apply_gain(x, <float*>op.gain, inverse_rms(x, op.x.width, op.epsilon), floats_at(&op.out, row, 0), op.x.width)


cdef struct Encode:  # each head of x, RMS-normalised if there is a gain, encoded for one or two products
    View x
    uintptr_t gain
    float epsilon
    View out
    Format out_format
    View second  # width 0 if there is none
    Format second_format


cdef void run_encode(const void* arguments, Thread* t) noexcept nogil:
    cdef const Encode* op = <Encode*>arguments
    cdef isize vectors = t.rows.count * op.x.heads, groups = ceil_div(op.x.width, GROUP)
    cdef isize unit, row, head, k, count, stop = stop_of(t, vectors * groups)
    cdef float* y = take_floats(t, GROUP)
    cdef float* copy = take_floats(t, GROUP)
    cdef const float* x
    cdef float factor = 1
    unit = first_of(t, vectors * groups)  # a single long row is still shared out
    while unit < stop:
        row, head = unit // groups // op.x.heads, unit // groups % op.x.heads
        x = floats_at(&op.x, row, head)
        if op.gain:
            factor = inverse_rms(x, op.x.width, op.epsilon)
        k = unit % groups * GROUP
        while k < op.x.width and unit < stop:
            count = min(op.x.width - k, <isize>GROUP)
            if row + 1 < t.rows.count:
                expect(floats_at(&op.x, row + 1, head) + k, count * sizeof(float), False)
                expect(at(&op.out, row + 1, head) + encoded_bytes(op.out_format, k), span_bytes(GROUP), True)
            if op.gain:
                apply_gain(x + k, <float*>op.gain + k, factor, y, count)
            else:
                memcpy(y, x + k, count * sizeof(float))
            if op.second.width:
                memcpy(copy, y, count * sizeof(float))
                encode(op.second_format, copy, count, at(&op.second, row, head) + encoded_bytes(op.second_format, k))
            encode(op.out_format, y, count, at(&op.out, row, head) + encoded_bytes(op.out_format, k))
            k += GROUP
            unit += 1


cdef struct Angles:  # out = factor * [cosines, sines] of each row's position times the frequencies
    uintptr_t frequencies  # doubles: in fp32, angles at distant positions are off by milliradians
    double factor
    View out


cdef void run_angles(const void* arguments, Thread* t) noexcept nogil:
    cdef const Angles* op = <Angles*>arguments
    cdef isize row, i, half = op.out.width // 2
    cdef double angle
    for row in range(first_of(t, t.rows.count), stop_of(t, t.rows.count)):
        for i in range(half):
            angle = t.rows.row[row].position * (<double*>op.frequencies)[i]
            floats_at(&op.out, row, 0)[i] = <float>(op.factor * cos(angle))
            floats_at(&op.out, row, 0)[half + i] = <float>(op.factor * sin(angle))


cdef inline void apply_rope(float* x, const float* angles, isize width) noexcept nogil:
    """Turn columns i and i + width / 2 by the row's angles."""
    cdef isize i, half = width // 2
    cdef float first, second
    for i in range(half):
        first, second = x[i], x[half + i]
        x[i] = first * angles[i] - second * angles[half + i]
        x[half + i] = second * angles[i] + first * angles[half + i]


cdef inline void read_head(const View* x, isize row, isize head, uintptr_t bias, float* out) noexcept nogil:
    """`bias` is 0, or [heads][width] floats to add."""
    cdef const float* source = floats_at(x, row, head)
    cdef isize i
    if not bias:
        memcpy(out, source, x.width * sizeof(float))
        return
    for i in range(x.width):
        out[i] = source[i] + (<float*>bias)[head * x.width + i]


cdef inline void normalize(float* x, isize width, uintptr_t gain, float epsilon) noexcept nogil:
    """RMS norm in place, if there is a gain."""
    if gain:
        apply_gain(x, <float*>gain, inverse_rms(x, width, epsilon), x, width)


cdef struct Copy:
    View x
    View out
    bint from_tokens  # x has a row for every token, out only for some


cdef void run_copy(const void* arguments, Thread* t) noexcept nogil:
    cdef const Copy* op = <Copy*>arguments
    cdef isize unit, row, head, units = t.rows.count * op.x.heads
    for unit in range(first_of(t, units), stop_of(t, units)):
        row, head = unit // op.x.heads, unit % op.x.heads
        memcpy(
            at(&op.out, row, head), at(&op.x, t.rows.row[row].source if op.from_tokens else row, head),
            op.x.width * sizeof(float),
        )


cdef struct Reduce:  # out += every worker's part, in the order of the workers
    uintptr_t parts  # a View for each worker
    View out


cdef void run_reduce(const void* arguments, Thread* t) noexcept nogil:
    """The host's threads each sum a different piece. The ops that follow read the whole in place."""
    cdef const Reduce* op = <Reduce*>arguments
    cdef isize pieces = ceil_div(op.out.width, GROUP)
    cdef isize unit = first_of(t, t.rows.count * pieces), last = stop_of(t, t.rows.count * pieces)
    cdef isize row, worker, i, start, stop
    cdef float* out
    cdef const float* part
    while unit < last:
        row = unit // pieces
        start, stop = unit % pieces * GROUP, min((last - row * pieces) * GROUP, op.out.width)
        out = floats_at(&op.out, row, 0)
        for worker in range(t.crew.workers):
            part = floats_at(<View*>op.parts + worker, row, 0)
            for i in range(start, stop):
                out[i] += part[i]
        unit = (row + 1) * pieces
