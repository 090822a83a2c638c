/* Arm's i8mm and bf16 matrix instructions, in NEON or SVE. In every 128 bits they multiply two outputs by two rows,
 * two words deep. Transposing two lines of a strip gives those pairs of words, for its even and its odd outputs;
 * the same transposition turns rows of sums into 2 x 2 blocks, and back. */
#include <arm_neon.h>

#define UNIT_ROWS 24 /* 24 registers of sums, over which two transpositions are spread */
#define UNIT_STRIPS 1
#define UNIT_WORDS 2
#define UNIT_SPANS 1
#define UNIT_ALL_BF16 0 /* BFMMLA is defined as two BFDOTs */

KP_INLINE void unit_open(void) {}
KP_INLINE void unit_close(void) {}

KP_INLINE void unit_stage(char *out, const char *const *rows, int64_t offset, int64_t words) {
    for (int r = 0; r < 4; r += 2) {
        const uint8_t *upper = (const uint8_t *)rows[r] + offset, *lower = (const uint8_t *)rows[r + 1] + offset;
        uint8_t *pair = (uint8_t *)out + 8 * r;
        for (int64_t k = 0; k < 4 * words; k += 16, pair += 16 * UNIT_ROWS) {
            uint64x2_t a = (uint64x2_t)vld1q_u8(upper + k), b = (uint64x2_t)vld1q_u8(lower + k);
            vst1q_u8(pair, (uint8x16_t)vzip1q_u64(a, b));
            vst1q_u8(pair + 8 * UNIT_ROWS, (uint8x16_t)vzip2q_u64(a, b));
        }
    }
}

/* One vector of outputs, which begins `lane` bytes into a strip's lines. */
KP_INLINE void mmla_tile(int bytes, Block b, int64_t lane, int pairs) {
    vi even[UNIT_ROWS / 2], odd[UNIT_ROWS / 2];
    b.sums += lane, b.w += lane;
#pragma GCC unroll 12
    for (int p = 0; p < pairs; p++) {
        even[p] = odd[p] = (vi){0};
        if (b.accumulate) {
            vi upper = (vi)v_load(b.sums + 2 * p * b.stride_bytes);
            vi lower = (vi)v_load(b.sums + (2 * p + 1) * b.stride_bytes);
            even[p] = v_even_lanes(upper, lower), odd[p] = v_odd_lanes(upper, lower);
        }
    }
    const char *end = b.w + 64 * b.words;
    do {
        vi first = (vi)v_load(b.w), second = (vi)v_load(b.w + 64);
        vi even_outputs = v_even_lanes(first, second), odd_outputs = v_odd_lanes(first, second);
#pragma GCC unroll 12
        for (int p = 0; p < pairs; p++) {
            vi x = v_quad(b.x + 16 * p);
            even[p] = v_mmla(bytes, even[p], even_outputs, x);
            odd[p] = v_mmla(bytes, odd[p], odd_outputs, x);
        }
        b.w += 128, b.x += 8 * UNIT_ROWS;
    } while (b.w < end);
#pragma GCC unroll 12
    for (int p = 0; p < pairs; p++) {
        v_store(b.sums + 2 * p * b.stride_bytes, (vf)v_even_lanes(even[p], odd[p]));
        v_store(b.sums + (2 * p + 1) * b.stride_bytes, (vf)v_odd_lanes(even[p], odd[p]));
    }
}

KP_INLINE void unit_multiply(int bytes, const Block *block) {
    for (int64_t lane = 0; lane < 64; lane += 4 * LANES) {
        if (block->rows > 20) mmla_tile(bytes, *block, lane, 12);
        else if (block->rows > 16) mmla_tile(bytes, *block, lane, 10);
        else if (block->rows > 12) mmla_tile(bytes, *block, lane, 8);
        else if (block->rows > 8) mmla_tile(bytes, *block, lane, 6);
        else mmla_tile(bytes, *block, lane, 4);
    }
}
