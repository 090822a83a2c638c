# The packed layout of a matrix, the same for every CPU and row count.
#
# Outputs come in strips of 16. A strip is [depth in 32-bit words][16 outputs], so one cache line
# holds a word of each: four int8 stored as w + 128, two bf16 or fp16, or one fp32. int8 strips are
# followed by a float scale for each output.

cdef enum:
    STRIP = 16
    STRIP_VECTORS = STRIP // LANES

cdef struct Matrix:
    uintptr_t address
    isize outputs  # the last strip is padded
    isize depth  # padded to DEPTH_UNIT


cdef inline isize strip_bytes(Format format, isize depth) noexcept nogil:
    return STRIP * depth * element_bytes(format)


cdef inline float* scales_of(const Matrix* matrix) noexcept nogil:
    return <float*>(matrix.address + round_up(matrix.outputs, STRIP) * matrix.depth)


cdef inline void scatter(const char* row, isize words, char* strips, isize output, uint32_t flip) noexcept nogil:
    """Place one output's words in strips of this depth."""
    cdef uint32_t* out = <uint32_t*>strips + output // STRIP * STRIP * words + output % STRIP
    cdef isize i
    for i in range(words):
        out[i * STRIP] = (<const uint32_t*>row)[i] ^ flip


def packed_bytes(Format format, isize outputs, isize width):
    """The size of a packed matrix: whole cache lines."""
    cdef isize row_bytes = round_up(width, DEPTH_UNIT) * element_bytes(format)
    return round_up(outputs, STRIP) * (row_bytes + (sizeof(float) if format == INT8 else 0))


def pack_rows(
    Format format,
    uintptr_t address,
    isize outputs,
    isize first,
    Format source_format,
    uintptr_t source,
    isize source_stride_bytes,
    isize count,
    isize width,
    uintptr_t source_scales,
    uintptr_t column_scales=0,
):
    """Pack `count` source rows as outputs first, first + 1, ... of a zeroed matrix.

    The scales are 0, or a float for each row and each column. FP16 is packed only from FP16, unscaled.
    Threads may pack different rows of one matrix at once.
    """
    cdef Matrix matrix = Matrix(address, outputs, round_up(width, DEPTH_UNIT))
    cdef float* x = <float*>calloc(matrix.depth, sizeof(float))
    cdef const char* row
    cdef isize i, k
    if x == NULL:
        raise MemoryError
    with nogil:
        for i in range(count):
            row = <char*>source + i * source_stride_bytes
            if format == FP16:
                memcpy(x, row, 2 * width)
            else:
                widen(source_format, row, x, width, (<float*>source_scales)[i] if source_scales else 1)
                fill(x, width, matrix.depth, 0)
                for k in range(width if column_scales else 0):
                    x[k] *= (<float*>column_scales)[k]
                if format == INT8:
                    scales_of(&matrix)[first + i] = quantize_weights(x, matrix.depth)
                elif format == BF16:
                    narrow(BF16, x, <char*>x, matrix.depth)
            scatter(
                <char*>x, matrix.depth * element_bytes(format) // 4, <char*>address, first + i,
                0x80808080u if format == INT8 else 0,
            )
    free(x)


cdef float quantize_weights(float* x, isize depth) noexcept nogil:
    """Turn a row into bytes in place, and return its scale: NaN if a value was not finite."""
    cdef float poison = 0
    cdef isize k
    for k from 0 <= k < depth by GROUP:
        if depth - k >= GROUP:
            rotate(x + k, GROUP)
        else:
            rotate(x + k, DEPTH_UNIT)
        poison += x[k] * 0
    cdef float scale = fit_scale(x, depth, WEIGHT_NORM, False)
    round_to_bytes(x, depth, scale, <char*>x)
    return scale + poison


DEPTH_COLUMNS = DEPTH_UNIT
