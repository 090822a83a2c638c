# A checkpoint's rows as floats. Each value is its code times its scale, rounded once, on every CPU.

cpdef enum Stored:  # the first four are also Formats
    STORED_FP32 = <int>FP32
    STORED_FP16 = <int>FP16
    STORED_BF16 = <int>BF16
    STORED_INT8 = <int>INT8
    STORED_FP8 = 100  # e4m3, without infinities
    STORED_INT4  # w + 8, the even column in a byte's low half

cdef struct Source:  # a Rectangle (checkpoint/tensors.py)
    Stored format
    uintptr_t address  # of column 0 of the first row
    isize stride_bytes
    isize rows
    isize column  # the first that is wanted
    isize width
    uintptr_t scales  # float [rows][the groups that the wanted columns touch], or 0
    isize group  # columns under one scale, counted from column 0


cdef float* allocate_row(isize width) except NULL:
    """Zeros, for decode_row: the floats, padded, and then room for the codes at twice their size."""
    return <float*>allocate(6 * round_up(width, DEPTH_UNIT) + 8 * LANES)


cdef inline vi v_doubled(Stored format, vi x) noexcept nogil:
    """Each lane's two bytes as four: FP8 as the fp16 of a 256th of its value, and int4 as int8."""
    cdef vi magnitudes, nans
    x = (x | v_shift_left(x, 8)) & 0x00FF00FF
    if format == STORED_INT4:
        x = ((x | v_shift_left(x, 4)) & 0x0F0F0F0F) + 0x38383838  # w + 64, so that no byte borrows
        return x & 0x3F3F3F3F | v_shift_left(x & 0x30303030, 2)
    magnitudes = x & 0x007F007F
    nans = (magnitudes + 0x00010001) & 0x00800080
    return v_shift_left(magnitudes | nans, 7) | v_shift_left(x ^ magnitudes, 8)


cdef inline void double_codes(Stored format, const char* codes, char* out, isize size_bytes) noexcept nogil:
    """Reads nothing beyond the codes, but writes whole vectors."""
    cdef char[2 * LANES] tail
    cdef isize i, whole = size_bytes // (2 * LANES) * (2 * LANES)
    for i from 0 <= i < whole by 2 * LANES:
        v_store(out + 2 * i, v_from_bits(v_doubled(format, v_load_u16(codes + i))))
    if whole < size_bytes:
        memset(tail, 0, sizeof(tail))
        memcpy(tail, codes + whole, size_bytes - whole)
        v_store(out + 2 * whole, v_from_bits(v_doubled(format, v_load_u16(tail))))


cdef void decode_row(const Source* source, isize row, float* x) noexcept nogil:
    """x[:width] = the wanted columns of a row. x is from allocate_row."""
    cdef isize start = source.column, stop = start + source.width, group = source.group
    cdef const char* codes = <char*>source.address + row * source.stride_bytes
    cdef char* doubled = <char*>(x + round_up(source.width, DEPTH_UNIT))
    cdef Format format
    cdef float factor = 1
    if source.format == STORED_FP8:
        double_codes(STORED_FP8, codes + start, doubled, source.width)
        format, codes, factor = FP16, doubled, 256
    elif source.format == STORED_INT4:
        double_codes(STORED_INT4, codes + start // 2, doubled, ceil_div(stop, 2) - start // 2)
        format, codes = INT8, doubled + start % 2
    else:
        format = <Format>source.format
        codes += start * element_bytes(format)
    if not source.scales:
        widen(format, codes, x, source.width, factor)
        return
    cdef isize i, count, groups = ceil_div(stop, group) - start // group, edge = start // group * group
    cdef const float* scales = <float*>source.scales + row * groups
    for i in range(groups):
        edge += group
        count = min(edge, stop) - start
        widen(format, codes, x, count, factor * scales[i])
        start, codes, x = start + count, codes + count * element_bytes(format), x + count


cdef inline float round_channel(const float* x, isize count, char* out) noexcept nogil:
    """Round whole runs to bytes under one scale, which is returned: NaN if a value was not finite."""
    cdef float scale = peak_scale(x, count)
    cdef vf spoiled = v_splat(0)
    cdef isize i
    for i from 0 <= i < count by LANES:
        spoiled = spoiled + v_load(x + i) * v_splat(0)
    round_to_bytes(x, count, v_splat(scale), out)
    return scale + v_sum(spoiled)


def decode_rows(Source source, Format format, uintptr_t out, uintptr_t out_scales=0):
    """Write [rows][width] as FP32 or BF16, or as INT8 with a float scale for each row."""
    cdef isize row, size_bytes = source.width * element_bytes(format), depth = round_up(source.width, DEPTH_UNIT)
    cdef float* x = allocate_row(source.width)
    with nogil:
        for row in range(source.rows):
            decode_row(&source, row, x)
            fill(x, source.width, depth, 0)
            if format == INT8:
                (<float*>out_scales)[row] = round_channel(x, depth, <char*>x)
            elif format == BF16:
                narrow(BF16, x, <char*>x, depth)
            memcpy(<char*>out + row * size_bytes, x, size_bytes)
    free(x)
