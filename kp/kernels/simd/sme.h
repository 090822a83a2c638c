/* Arm's SME, at any streaming vector length. A line of a strip is one side of an outer product as it lies.
 *
 * Four tiles hold two halves of the rows by two strips. Vectors longer than a line are used in part; with shorter
 * ones, each tile covers its 16 x 16 sums in several passes. All that runs in streaming mode is one piece of
 * assembly, so any compiler will do whose assembler knows SME. */
#include <arm_neon.h>

#define UNIT_ROWS 32
#define UNIT_STRIPS 2
#define UNIT_WORDS 1
#define UNIT_SPANS 4    /* 512 outer products between two changes of mode */
#define UNIT_ALL_BF16 0 /* BFMOPA is defined as a BFDOT in each element */

KP_INLINE void unit_open(void) {}
KP_INLINE void unit_close(void) {}

KP_INLINE void unit_stage(char *out, const char *const *rows, int64_t offset, int64_t words) {
    const char *row[4] = {rows[0] + offset, rows[1] + offset, rows[2] + offset, rows[3] + offset};
    for (int64_t k = 0; k < 4 * words; k += 16, out += 16 * UNIT_ROWS) {
        uint32x4_t in[4];
        for (int r = 0; r < 4; r++) in[r] = (uint32x4_t)vld1q_u8((const uint8_t *)row[r] + k);
        uint32x4x2_t even = vzipq_u32(in[0], in[2]), odd = vzipq_u32(in[1], in[3]);
        for (int half = 0; half < 2; half++) {
            uint32x4x2_t word = vzipq_u32(even.val[half], odd.val[half]);
            for (int i = 0; i < 2; i++) vst1q_u32((uint32_t *)out + (2 * half + i) * UNIT_ROWS, word.val[i]);
        }
    }
}

/* Loads or stores the tiles, a row of each at a time. p1 is empty if there is one strip. */
#define SME_ROWS(move, zeroing)                                    \
    "mov x11, x10\n"                                               \
    "mov w12, #0\n"                                                \
    "0: add x13, x11, %[stride], lsl #4\n"                         \
    move " {za0h.s[w12, 0]}, p0" zeroing ", [x11]\n"               \
    move " {za1h.s[w12, 0]}, p1" zeroing ", [x11, x2, lsl #2]\n"   \
    move " {za2h.s[w12, 0]}, p0" zeroing ", [x13]\n"               \
    move " {za3h.s[w12, 0]}, p1" zeroing ", [x13, x2, lsl #2]\n"   \
    "add x11, x11, %[stride]\n"                                    \
    "add w12, w12, #1\n"                                           \
    "cmp x12, x3\n"                                                \
    "b.lo 0b\n"

#ifdef __ARM_FEATURE_SVE
#define SME_PREDICATES \
    , "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9", "p10", "p11", "p12", "p13", "p14", "p15"
#else
#define SME_PREDICATES
#endif

/* x2 is 16 and x3 the lanes in use. x4 and x5 are a pass's first row and output, x6 and x7 its operands,
 * x8 and x9 the words left in all and in the span, and x10 its sums. A change of mode clears every vector. */
#define SME_MULTIPLY(outer_product, size)                                                                    \
    __asm__ volatile(                                                                                        \
        ".arch_extension sme\n"                                                                              \
        "smstart\n"                                                                                          \
        "mov x2, #16\n"                                                                                      \
        "cntw x3\n"                                                                                          \
        "cmp x3, x2\n"                                                                                       \
        "csel x3, x3, x2, lo\n"                                                                              \
        "lsl x4, x3, #2\n"                                                                                   \
        "whilelo p0.b, xzr, x4\n"                                                                            \
        "cmp %[second], #0\n"                                                                                \
        "csel x4, x4, xzr, ne\n"                                                                             \
        "whilelo p1.b, xzr, x4\n"                                                                            \
        "mov x4, #0\n"                                                                                       \
        "1: mov x5, #0\n"                                                                                    \
        "2: add x6, %[x], x4, lsl #2\n"                                                                      \
        "add x7, %[w], x5, lsl #2\n"                                                                         \
        "madd x10, x4, %[stride], %[sums]\n"                                                                 \
        "add x10, x10, x5, lsl #2\n"                                                                         \
        "mov x8, %[words]\n"                                                                                 \
        "3: zero {za}\n"                                                                                     \
        "cbz %[accumulate], 4f\n"                                                                            \
        SME_ROWS("ld1w", "/z")                                                                               \
        "4: cmp x8, %[span]\n"                                                                               \
        "csel x9, x8, %[span], lo\n"                                                                         \
        "sub x8, x8, x9\n"                                                                                   \
        "5: ld1w {z0.s}, p0/z, [x6]\n"                                                                       \
        "ld1w {z1.s}, p0/z, [x6, x2, lsl #2]\n"                                                              \
        "ld1w {z2.s}, p0/z, [x7]\n"                                                                          \
        "ld1w {z3.s}, p1/z, [x7, %[second], lsl #2]\n"                                                       \
        outer_product " za0.s, p0/m, p0/m, z0." size ", z2." size "\n"                                       \
        outer_product " za1.s, p0/m, p1/m, z0." size ", z3." size "\n"                                       \
        outer_product " za2.s, p0/m, p0/m, z1." size ", z2." size "\n"                                       \
        outer_product " za3.s, p0/m, p1/m, z1." size ", z3." size "\n"                                       \
        "add x6, x6, #128\n"                                                                                 \
        "add x7, x7, #64\n"                                                                                  \
        "subs x9, x9, #1\n"                                                                                  \
        "b.ne 5b\n"                                                                                          \
        SME_ROWS("st1w", "")                                                                                 \
        "add x10, x10, %[stride], lsl #5\n"                                                                  \
        "cbnz x8, 3b\n"                                                                                      \
        "add x5, x5, x3\n"                                                                                   \
        "cmp x5, x2\n"                                                                                       \
        "b.lo 2b\n"                                                                                          \
        "add x4, x4, x3\n"                                                                                   \
        "cmp x4, %[rows]\n"                                                                                  \
        "b.lo 1b\n"                                                                                          \
        "smstop"                                                                                             \
        :                                                                                                    \
        : [x] "r"(b->x), [w] "r"(b->w), [second] "r"(b->strips > 1 ? b->strip_bytes / 4 : 0),                \
          [rows] "r"(b->rows < 16 ? b->rows : 16), [words] "r"(b->words), [span] "r"(b->span_words),         \
          [sums] "r"(b->sums), [stride] "r"(b->stride_bytes), [accumulate] "r"(b->accumulate)                \
        : "memory", "cc", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",        \
          "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14",     \
          "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28",  \
          "v29", "v30", "v31" SME_PREDICATES)

static __attribute__((noinline, unused)) void unit_multiply(int bytes, const Block *b) {
    if (bytes) SME_MULTIPLY("sumopa", "b");
    else SME_MULTIPLY("bfmopa", "h");
}
