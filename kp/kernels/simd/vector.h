/* The vector primitives that every kernel is written against.
 *
 * The build defines KP_ISA_HEADER, one of the files beside this one. That header sets
 *
 *   LANES         32-bit lanes in a vector: 4, 8 or 16
 *   ACCUMULATORS  vectors that a register tile may hold
 *   TILE_ROWS     its rows: 6 or 2
 *   NEAR_BYTES    how far ahead a tile that reads straight from memory prefetches
 *   OFFSET_WORDS  32-bit words that the dot product needs beside a group of activations
 *   NARROW_DOT    1 if byte products are summed in 16 bits (see quantize.pxi)
 *   BF16_DOT      1 if v_dot_bf16 and v_store_bf16 are instructions
 *
 * and defines the functions declared in ../vector.pxi that are missing below. A `vw` is a word that multiplies
 * every lane: a vector, unless the header sets SCALAR_WORD because its instructions take one lane instead.
 * KP_UNIT_HEADER, if defined, adds a matrix unit (unit.h).
 * No pointer needs alignment.
 */
#pragma once
#include <stdint.h>
#include <string.h>

#define KP_INLINE static inline __attribute__((always_inline, unused))
#define KP_VECTOR_TYPES                                         \
    typedef float vf __attribute__((vector_size(4 * LANES)));   \
    typedef int32_t vi __attribute__((vector_size(4 * LANES))); \
    typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
#define vw vf

#include KP_ISA_HEADER

#define SIGNED_DOT (OFFSET_WORDS == 0) /* dot_weights takes the +128 off, so that no offset need cancel it */

#if defined __clang__ || __GNUC__ >= 9
#define KP_CONVERT __builtin_convertvector
#else
#define KP_CONVERT(v, type) ({ type out = {0}; for (int i = 0; i < LANES; i++) out[i] = (v)[i]; out; })
#endif

typedef vf vf_unaligned __attribute__((aligned(1), may_alias));
typedef float float_unaligned __attribute__((aligned(1), may_alias));

KP_INLINE vf v_load(const void *p) { return *(const vf_unaligned *)p; }
KP_INLINE void v_store(void *p, vf v) { *(vf_unaligned *)p = v; }
KP_INLINE vf v_splat(float x) { return x - (vf){0}; }
KP_INLINE vf v_broadcast(const void *p) { return v_splat(*(const float_unaligned *)p); }
KP_INLINE float v_first(vf v) { return v[0]; }
KP_INLINE uint32_t v_halves(vi v) { return (uint16_t)v[0] | (uint32_t)v[2] << 16; }
KP_INLINE vi v_bits(vf v) { return (vi)v; }
KP_INLINE vf v_from_bits(vi v) { return (vf)v; }
KP_INLINE vf v_from_int(vi v) { return KP_CONVERT(v, vf); }
KP_INLINE vf v_abs(vf v) { return (vf)((vi)v & 0x7fffffff); }
KP_INLINE vi v_shift_left(vi v, int bits) { return (vi)((vu)v << bits); }
KP_INLINE vi v_shift_right(vi v, int bits) { return (vi)((vu)v >> bits); }
KP_INLINE vf v_zero_below(vf x, vf floor, vf v) { return (vf)((vi)v & ~(x < floor)); }

#ifndef OWN_LOAD_BF16
KP_INLINE vf v_load_bf16(const void *p, int high) {
    return (vf)(high ? (vu)v_load(p) & 0xffff0000u : (vu)v_load(p) << 16);
}
#endif

#ifdef SCALAR_WORD
KP_INLINE vw v_word(const void *p) { return *(const float_unaligned *)p; }
#elif !defined OWN_WORD
KP_INLINE vw v_word(const void *p) { return v_broadcast(p); }
#endif

#if !BF16_DOT
KP_INLINE vf v_dot_bf16(vf sum, vi a, vw b) { __builtin_trap(); }

KP_INLINE void v_store_bf16(void *p, vf v) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
    vu bits = (vu)v;
    bits = (bits + 0x7fff + ((bits >> 16) & 1)) | (vu)(v != v); /* or the carry turns some NaNs into zero */
    *(halves *)p = KP_CONVERT(bits >> 16, halves);
}
#endif

#if !NARROW_DOT
KP_INLINE vi dot_open(vi sum, const char *offsets, int64_t run) { return sum; }
KP_INLINE vi dot_close(vi sum, vi part, const char *offsets, int64_t run) { return part; }
KP_INLINE vf v_sqrt(vf v) { __builtin_trap(); }

KP_INLINE void dot_strip(vi *part, const vi *w, vw x) {
    for (int i = 0; i < 16 / LANES; i++) part[i] = dot_bytes(part[i], w[i], x);
}
#endif

KP_INLINE vi dot_start(const char *offsets) { return OFFSET_WORDS == 1 ? (vi)v_broadcast(offsets) : (vi){0}; }

#include "unit.h"
