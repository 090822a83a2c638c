/* AVX2, FMA and F16C. There is no byte dot product: a run of 16 columns is summed in 16-bit lanes,
 * which may wrap on the way but end in range, and only then widened. */
#include <immintrin.h>

#define LANES 8
#define ACCUMULATORS 12
#define TILE_ROWS 6
#define OFFSET_WORDS 8
#define NARROW_DOT 1
#define BF16_DOT 0
KP_VECTOR_TYPES

KP_INLINE vf v_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
KP_INLINE vf v_max(vf a, vf b) { return _mm256_max_ps(a, b); }
KP_INLINE vi v_round(vf v) { return (vi)_mm256_cvtps_epi32(v); }
KP_INLINE vi v_load_u16(const void *p) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
KP_INLINE vi v_load_i8(const void *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }

KP_INLINE vf v_swap(vf v, int distance) {
    return distance == 1 ? _mm256_permute_ps(v, 0xb1)
         : distance == 2 ? _mm256_permute_ps(v, 0x4e) : _mm256_permute2f128_ps(v, v, 1);
}

KP_INLINE vf v_from_f16(vi v) {
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
}

KP_INLINE void v_store_i8(void *p, vi v) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64(p, _mm_packs_epi16(halves, halves));
}

/* For each run, what the weights' +128 adds to its two 16-bit lanes, negated. */
KP_INLINE void dot_offsets(const int8_t *x, int64_t count, char *offsets) {
    for (int64_t run = 0; run < count / 16; run++) {
        __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8(-128), _mm_loadu_si128((const void *)(x + 16 * run)));
        sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
        sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
        int32_t word = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
        memcpy(offsets + 4 * run, &word, 4);
    }
}

KP_INLINE vi dot_start(const char *offsets) { return (vi){0}; }
KP_INLINE vi dot_weights(const char *p) { return (vi)_mm256_loadu_si256((const void *)p); }

KP_INLINE vi dot_open(vi sum, const char *offsets, int64_t run) {
    return (vi)_mm256_broadcast_ss((const float *)offsets + run);
}

/* Assembly, or the compiler reorders the sums and spills the tile. */
KP_INLINE vi dot_bytes(vi run, vi w, vi x) {
    vi pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(run), "=&x"(pairs) : "x"(w), "x"(x));
    return run;
}

KP_INLINE vi dot_close(vi sum, vi run) { return sum + (vi)_mm256_madd_epi16((__m256i)run, _mm256_set1_epi16(1)); }
