# The paged cache, and the op that writes it.
#
# A page holds 64 positions. For each KV head it has two packed matrices (pack.pxi), so that attention is
# two products: keys with an output for each position, then values with a column for each position.
# A latent cache has plain rows instead: its keys are also its values, and are stored once. The indexer's cache
# has packed keys alone. bytes.pxi says how int8 differs.

cpdef enum:
    PAGE = 64

cdef struct Cache:
    uintptr_t address
    Format format  # INT8, BF16 or FP32
    isize heads
    isize key_width
    isize value_width  # 0 in a latent cache, and in the indexer's


cdef inline isize depth_of(Format format, isize width) noexcept nogil:
    return round_up(width, DEPTH_UNIT) if format == INT8 else width


cdef inline isize keys_bytes(Format format, isize key_width) noexcept nogil:
    return PAGE // STRIP * strip_bytes(format, depth_of(format, key_width))


cdef inline isize latent_bytes(const Cache* cache) noexcept nogil:
    return keys_bytes(cache.format, cache.key_width) // PAGE


cpdef inline isize head_page_bytes(Format format, isize key_width, isize value_width) noexcept nogil:
    cdef isize depth = depth_of(format, value_width)
    if format == INT8:
        return keys_bytes(format, key_width) + value_scales_bytes(depth) + PAGE * depth
    return keys_bytes(format, key_width + round_up(value_width, STRIP))


cdef inline char* page_at(const Cache* cache, const Segment* segment, isize position, isize head) noexcept nogil:
    cdef isize index = segment.pages[position // PAGE] * cache.heads + head
    return <char*>cache.address + index * head_page_bytes(cache.format, cache.key_width, cache.value_width)


cdef inline char* latent_at(const Cache* cache, const Segment* segment, isize position) noexcept nogil:
    return page_at(cache, segment, position, 0) + position % PAGE * latent_bytes(cache)


cdef inline void put_key(Format format, const char* key, isize width, char* keys, isize slot) noexcept nogil:
    cdef isize depth = depth_of(format, width)
    keys += slot // STRIP * strip_bytes(format, depth)
    if format == INT8:
        put_scales(key, depth, ceil_div(depth, GROUP), <uint16_t*>keys + slot % STRIP, STRIP)
        scatter(key, depth // 4, keys + scales_bytes(depth), slot % STRIP, 0x80808080u)
    else:
        scatter(key, width * element_bytes(format) // 4, keys, slot % STRIP, 0)


cdef inline void put_value(
    Format format, const char* value, isize stored_width, isize width, char* values, isize slot
) noexcept nogil:
    """The first `width` columns of a stored vector, which can be read to a whole strip. Products take float
    slots in pairs, so an even slot clears the next, which could hold anything; write them in order."""
    cdef isize i
    cdef char* out
    cdef vi halves
    if format == INT8:
        width = depth_of(format, width)
        put_scales(value, depth_of(format, stored_width), ceil_div(width, GROUP), <uint16_t*>values + slot, PAGE)
        memcpy(values + value_scales_bytes(width) + slot * width, value, width)
        return
    for i from 0 <= i < round_up(width, STRIP) by LANES:
        out = values + i // STRIP * strip_bytes(format, PAGE) + i % STRIP * 4
        if format == FP32:
            v_store(out + slot * 64, v_load(value + 4 * i))
            if slot % 2 == 0:
                v_store(out + slot * 64 + 64, v_splat(0))
        else:
            out += slot // 2 * 64
            halves = v_load_u16(value + 2 * i)
            if slot % 2:
                halves = v_shift_left(halves, 16) | v_shift_right(v_shift_left(v_bits(v_load(out)), 16), 16)
            v_store(out, v_from_bits(halves))


cdef inline char* to_stored(Format format, float* x, isize width) noexcept nogil:
    """Round x to the cache's format in place. x has room for a whole DEPTH_UNIT."""
    cdef isize padded = round_up(depth_of(format, width), STRIP)
    fill(x, width, padded, 0)
    if format == INT8:
        quantize_vector(x, padded)
    else:
        narrow(format, x, <char*>x, padded)
    return <char*>x


cdef inline void from_stored(Format format, const char* stored, isize width, float* out) noexcept nogil:
    """`out` has room for a whole DEPTH_UNIT."""
    if format == INT8:
        restore_vector(stored, depth_of(format, width), out)
    else:
        widen(format, stored, out, width, 1)


cdef struct Store:
    Cache cache
    View keys  # each head's last angles.width columns are rotary
    View values  # unused for a latent cache
    View angles
    uintptr_t bias, value_bias  # 0, or [heads][width] floats
    uintptr_t gain  # 0, or each key's RMS norm, which leaves out the rotary columns of a latent
    float epsilon


cdef void store_row(const Store* op, const Row* row, isize index, isize head, float* x) noexcept nogil:
    cdef const Cache* cache = &op.cache
    cdef isize plain = cache.key_width - op.angles.width
    cdef char* page = page_at(cache, row.segment, row.position, head)
    read_head(&op.keys, index, head, op.bias, x)
    normalize(x, cache.key_width if cache.value_width else plain, op.gain, op.epsilon)
    apply_rope(x + plain, floats_at(&op.angles, index, 0), op.angles.width)
    to_stored(cache.format, x, cache.key_width)
    if cache.value_width == 0:
        memcpy(latent_at(cache, row.segment, row.position), x, latent_bytes(cache))
        return
    put_key(cache.format, <char*>x, cache.key_width, page, row.position % PAGE)
    read_head(&op.values, index, head, op.value_bias, x)
    put_value(
        cache.format, to_stored(cache.format, x, cache.value_width), cache.value_width, cache.value_width,
        page + keys_bytes(cache.format, cache.key_width), row.position % PAGE,
    )


cdef inline void expect_key(const Cache* cache, const Row* row, isize head) noexcept nogil:
    """A key has a word on every line of its strip, which a request's first row finds in memory."""
    cdef isize size = strip_bytes(cache.format, depth_of(cache.format, cache.key_width))
    expect(page_at(cache, row.segment, row.position, head) + row.position % PAGE // STRIP * size, size, True)


cdef void run_store(const void* arguments, Thread* t) noexcept nogil:
    cdef const Store* op = <Store*>arguments
    cdef float* x = take_floats(t, round_up(max(op.cache.key_width, op.cache.value_width), DEPTH_UNIT))
    cdef isize unit, head, index, count = t.rows.count
    cdef const Row* row
    for unit in range(first_of(t, op.cache.heads * count), stop_of(t, op.cache.heads * count)):
        head, index = unit // count, unit % count
        row = t.rows.row + index
        if index + 1 < count and row[1].segment != row.segment and op.cache.value_width:
            expect_key(&op.cache, row + 1, head)
        # The two positions of a pair share words, so the thread that has the first writes both.
        if row.position % 2 == 0 or index == row.segment.row:
            store_row(op, row, index, head, x)
            if row.position % 2 == 0 and index + 1 < row.segment.row + row.segment.count:
                store_row(op, row + 1, index + 1, head, x)
