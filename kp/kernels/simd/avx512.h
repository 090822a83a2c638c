/* AVX-512 with VNNI, and with BF16 where the build enables it. */
#include <immintrin.h>

#define LANES 16
#define ACCUMULATORS 24
#define TILE_ROWS 6
#define NEAR_BYTES 768
#define OFFSET_WORDS 1
#define NARROW_DOT 0
KP_VECTOR_TYPES

KP_INLINE vf v_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
KP_INLINE vf v_max(vf a, vf b) { return _mm512_max_ps(a, b); }
KP_INLINE vi v_round(vf v) { return (vi)_mm512_cvtps_epi32(v); }
KP_INLINE vi v_look_up(vi table, vi i) { return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)i); }
KP_INLINE vi v_load_u16(const void *p) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
KP_INLINE vi v_load_i8(const void *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
KP_INLINE vf v_from_f16(vi v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v)); }

KP_INLINE void v_store_run(void *p, const vi *v) {
    for (int i = 0; i < 2; i++) _mm_storeu_si128((__m128i *)p + i, _mm512_cvtsepi32_epi8((__m512i)v[i]));
}

KP_INLINE vf v_swap(vf v, int distance) {
    return distance == 1 ? _mm512_permute_ps(v, 0xb1)
         : distance == 2 ? _mm512_permute_ps(v, 0x4e)
         : distance == 4 ? _mm512_shuffle_f32x4(v, v, 0xb1) : _mm512_shuffle_f32x4(v, v, 0x4e);
}

KP_INLINE vi dot_weights(const char *p) { return (vi)_mm512_loadu_si512(p); }

/* These two are assembly, or the compiler copies each accumulator and spills the tile. */
KP_INLINE vf v_add_product(vf sum, vf a, vw b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

KP_INLINE vi dot_bytes(vi sum, vi w, vw x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}

#ifdef __AVX512BF16__
#define BF16_DOT 1
KP_INLINE void v_store_bf16(void *p, vf v) { _mm256_storeu_si256(p, (__m256i)_mm512_cvtneps_pbh(v)); }

KP_INLINE vf v_dot_bf16(vf sum, vi a, vw b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
#define BF16_DOT 0
#endif
