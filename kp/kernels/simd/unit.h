/* The contract of a matrix unit: a register tile of many rows, which Cython cannot express.
 *
 * Its header (amx.h, mmla.h, sme.h) sets
 *
 *   UNIT_ROWS      rows at once: a multiple of 4
 *   UNIT_STRIPS    strips of 16 outputs at once
 *   UNIT_WORDS     32-bit words of depth that one instruction takes: 1, 2 or 16
 *   UNIT_SPANS     separate sums along the depth in one call, for a unit that is slow to start
 *   UNIT_ALL_BF16  1 if it rounds bf16 sums unlike the vector instructions, and so must take every row count
 *
 * and defines
 *
 *   unit_open(), unit_close()
 *     Bracket a thread's use of the unit.
 *
 *   unit_stage(out, rows, offset, words)
 *     Copies words, a multiple of 8, from `offset` bytes into each of four rows, to their place in a block of
 *     [words / UNIT_WORDS][UNIT_ROWS][UNIT_WORDS]. A last part of UNIT_WORDS is filled with zeros.
 *
 *   unit_multiply(bytes, block)
 *     If `bytes`, a constant, the sums are exact int32 of signed activations and unsigned weights. Else they are
 *     fp32 of bf16 pairs, and do not depend on how the depth is cut into calls. All UNIT_ROWS rows of `x` may be
 *     read and of `sums` written, but only `strips` of their outputs. It allocates nothing and keeps no state.
 */
#pragma once

typedef struct {
    const char *x; /* staged */
    const char *w; /* the first strip's words */
    int64_t strip_bytes;
    int64_t rows, strips; /* at least 1 */
    int64_t words;        /* a multiple of UNIT_WORDS */
    int64_t span_words;   /* after each so many, at most UNIT_SPANS times in all, sums start again from zero */
    char *sums;           /* [spans][UNIT_ROWS][stride_bytes] */
    int64_t stride_bytes;
    int64_t accumulate;   /* go on from the sums; one span only */
} Block;

#ifdef KP_UNIT_HEADER
#define HAS_UNIT 1
#include KP_UNIT_HEADER
#else
#define HAS_UNIT 0
#define UNIT_ROWS TILE_ROWS
#define UNIT_STRIPS 1
#define UNIT_WORDS 1
#define UNIT_SPANS 1
#define UNIT_ALL_BF16 0
KP_INLINE void unit_open(void) {}
KP_INLINE void unit_close(void) {}
KP_INLINE void unit_stage(char *out, const char *const *rows, int64_t offset, int64_t words) { __builtin_trap(); }
KP_INLINE void unit_multiply(int bytes, const Block *block) { __builtin_trap(); }
#endif
