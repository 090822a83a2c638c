/* AVX2, FMA and F16C, with AVX-VNNI where the build enables it. */
#include <immintrin.h>

#define LANES 8
#define ACCUMULATORS 12
#define TILE_ROWS 6
#define NEAR_BYTES 256
#define BF16_DOT 0
KP_VECTOR_TYPES

KP_INLINE vf v_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
KP_INLINE vf v_max(vf a, vf b) { return _mm256_max_ps(a, b); }
KP_INLINE vi v_round(vf v) { return (vi)_mm256_cvtps_epi32(v); }
KP_INLINE vi v_look_up(vi table, vi i) { return (vi)_mm256_shuffle_epi8((__m256i)table, (__m256i)i); }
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

KP_INLINE void v_store_run(void *p, const vi *v) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]),
                                       _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
    _mm256_storeu_si256(p, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

KP_INLINE vi dot_weights(const char *p) { return (vi)_mm256_loadu_si256((const void *)p); }

/* Products are assembly, or the compiler moves the sums about and spills the tile. */
KP_INLINE vf v_add_product(vf sum, vf a, vw b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

#ifdef __AVXVNNI__
#define OFFSET_WORDS 1
#define NARROW_DOT 0
KP_INLINE vi dot_bytes(vi sum, vi w, vw x) {
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
    return sum;
}
#else
/* There is no byte dot product: a run of 32 columns is summed in 16-bit lanes, which may wrap on the way but end
 * in range, and only then widened. A group's offsets are a word for each run, then a word of multipliers for each. */
#define OFFSET_WORDS 8
#define NARROW_DOT 1
KP_INLINE vf v_sqrt(vf v) { return _mm256_sqrt_ps(v); }

KP_INLINE vi dot_open(vi sum, const char *offsets, int64_t run) {
    return (vi)_mm256_broadcast_ss((const float *)offsets + run);
}

KP_INLINE void dot_strip(vi *part, const vi *w, vw x) {
    vi pairs;
    __asm__("vpmaddubsw %3, %4, %2\n\tvpmaddubsw %3, %5, %3\n\tvpaddw %2, %0, %0\n\tvpaddw %3, %1, %1"
            : "+x"(part[0]), "+x"(part[1]), "=&x"(pairs), "+&x"(x) : "x"(w[0]), "x"(w[1]));
}

KP_INLINE vi dot_close(vi sum, vi part, const char *offsets, int64_t run) {
    return sum + (vi)_mm256_madd_epi16((__m256i)part, (__m256i)dot_open(sum, offsets, 4 + run));
}
#endif
