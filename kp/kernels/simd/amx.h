/* Intel's AMX. Sixteen words of a strip are a tile as they lie. Tiles 0 to 3 hold sums, 4 and 5 rows, 6 and 7 weights. */
#define UNIT_ROWS 32
#define UNIT_STRIPS 2
#define UNIT_WORDS 16
#define UNIT_SPANS 1
#define UNIT_ALL_BF16 1

/* Assembly, since gcc's intrinsics do not tell it which memory they touch. The tests supply a model instead. */
#ifndef tile_load
#define tile_configure(p) __asm__ volatile("ldtilecfg (%0)" : : "r"(p) : "memory")
#define tile_release() __asm__ volatile("tilerelease")
#define tile_zero(t) __asm__ volatile("tilezero %%tmm" #t : :)
#define tile_load(t, p, stride) \
    __asm__ volatile("tileloadd (%0,%1), %%tmm" #t : : "r"(p), "r"((int64_t)(stride)) : "memory")
#define tile_store(t, p, stride) \
    __asm__ volatile("tilestored %%tmm" #t ", (%0,%1)" : : "r"(p), "r"((int64_t)(stride)) : "memory")
#define tile_dot(name, t, x, w) __asm__ volatile(#name " %%tmm" #w ", %%tmm" #x ", %%tmm" #t : :)
#endif

KP_INLINE void unit_open(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    tile_configure(&shapes);
}

/* Lets an idle core sleep deeply, and spares the kernel from saving 8 KiB at each switch. */
KP_INLINE void unit_close(void) { tile_release(); }

KP_INLINE void unit_stage(char *out, const char *const *rows, int64_t offset, int64_t words) {
    for (int r = 0; r < 4; r++) {
        const char *in = rows[r] + offset;
        char *line = out + 64 * r;
        for (int64_t k = 0; k + 16 <= words; k += 16, in += 64, line += 64 * UNIT_ROWS) memcpy(line, in, 64);
        if (words % 16) memset((char *)memcpy(line, in, 32) + 32, 0, 32);
    }
}

#define TILE_DOT(t, x, w) \
    do { if (bytes) tile_dot(tdpbsud, t, x, w); else tile_dot(tdpbf16ps, t, x, w); } while (0)
#define TILE_START(t, p) \
    do { if (b.accumulate) tile_load(t, p, b.stride_bytes); else tile_zero(t); } while (0)

KP_INLINE void amx_tiles(int bytes, Block b, int tall, int wide) {
    char *lower = b.sums + 16 * b.stride_bytes;
    TILE_START(0, b.sums);
    if (wide) TILE_START(1, b.sums + 64);
    if (tall) TILE_START(2, lower);
    if (tall && wide) TILE_START(3, lower + 64);
    for (const char *end = b.w + 64 * b.words; b.w < end; b.w += 1024, b.x += 2048) {
        tile_load(4, b.x, 64);
        tile_load(6, b.w, 64);
        TILE_DOT(0, 4, 6);
        if (wide) tile_load(7, b.w + b.strip_bytes, 64);
        if (wide) TILE_DOT(1, 4, 7);
        if (tall) tile_load(5, b.x + 1024, 64);
        if (tall) TILE_DOT(2, 5, 6);
        if (tall && wide) TILE_DOT(3, 5, 7);
    }
    tile_store(0, b.sums, b.stride_bytes);
    if (wide) tile_store(1, b.sums + 64, b.stride_bytes);
    if (tall) tile_store(2, lower, b.stride_bytes);
    if (tall && wide) tile_store(3, lower + 64, b.stride_bytes);
}

KP_INLINE void unit_multiply(int bytes, const Block *block) {
    if (block->rows > 16 && block->strips > 1) amx_tiles(bytes, *block, 1, 1);
    else if (block->rows > 16) amx_tiles(bytes, *block, 1, 0);
    else if (block->strips > 1) amx_tiles(bytes, *block, 0, 1);
    else amx_tiles(bytes, *block, 0, 0);
}
