/* SVE at the one vector length that the build fixes, with i8mm and bf16 where it enables them. */
#include <arm_sve.h>

#define LANES (__ARM_FEATURE_SVE_BITS / 32)
#define ACCUMULATORS 24
#define TILE_ROWS 6
#define NEAR_BYTES 768
#define NARROW_DOT 0
KP_VECTOR_TYPES

typedef int8_t vb __attribute__((vector_size(4 * LANES)));
typedef uint8_t vub __attribute__((vector_size(4 * LANES)));
#define ALL svptrue_b8()
/* ACLE's types and the compiler's own vectors of the same length and element convert implicitly. */

KP_INLINE vf v_fma(vf a, vf b, vf c) { return svmla_f32_x(ALL, c, a, b); }
KP_INLINE vf v_max(vf a, vf b) { return svmax_f32_x(ALL, a, b); }
KP_INLINE vi v_round(vf v) { return svcvt_s32_f32_x(ALL, svrintn_f32_x(ALL, v)); }
KP_INLINE vi v_load_i8(const void *p) { return svld1sb_s32(ALL, p); }
KP_INLINE vi v_load_u16(const void *p) { return svld1uh_s32(ALL, p); }
KP_INLINE vf v_from_f16(vi v) { return svcvt_f32_f16_x(ALL, svreinterpret_f16_s32(v)); }
KP_INLINE vf v_swap(vf v, int distance) { return svtbl_f32(v, sveor_n_u32_x(ALL, svindex_u32(0, 1), distance)); }
KP_INLINE vi v_look_up(vi table, vi i) { return svreinterpret_s32_s8(svtbl_s8((vb)table, (vub)i)); }

/* A load that leaves out the low halves takes no turn in a vector pipe. */
#define OWN_LOAD_BF16
KP_INLINE vf v_load_bf16(const void *p, int high) {
    if (high) return svreinterpret_f32_u16(svld1_u16(svtrn1_b16(svpfalse_b(), ALL), p));
    return svreinterpret_f32_u32(svlsl_n_u32_x(ALL, svld1_u32(ALL, p), 16));
}

KP_INLINE void v_store_run(void *p, const vi *v) {
    for (int i = 0; i < 32 / LANES; i++) svst1b_s32(ALL, (int8_t *)p + i * LANES, v[i]);
}

/* Products are assembly and volatile, as in neon.h. */
#define PRODUCT(type, instruction, sum, a, b)                                           \
    ({                                                                                  \
        type tied = sum;                                                                \
        svint32_t left = (vi)(a), right = (vi)(b);                                      \
        __asm__ volatile(instruction : "+w"(tied) : "w"(left), "w"(right), "Upl"(ALL)); \
        tied;                                                                           \
    })

#ifdef __clang__
#define WORD_AT "Q"
#else
#define WORD_AT "Uty" /* any address that ld1rw takes */
#endif

/* Left to itself, gcc loads one lane and then takes a turn in a vector pipe to copy it. */
#define OWN_WORD
KP_INLINE vw v_word(const void *p) {
    svfloat32_t word;
    __asm__("ld1rw %0.s, %1/z, %2" : "=w"(word) : "Upl"(ALL), WORD_AT(*(const float *)p));
    return word;
}

KP_INLINE vf v_add_product(vf sum, vf a, vw b) {
    return PRODUCT(svfloat32_t, "fmla %0.s, %3/m, %1.s, %2.s", sum, a, b);
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define OFFSET_WORDS 1
#define BF16_DOT 1
KP_INLINE vi dot_weights(const char *p) { return svreinterpret_s32_s8(svld1_s8(ALL, (const int8_t *)p)); }
KP_INLINE vi dot_bytes(vi sum, vi w, vw x) { return PRODUCT(svint32_t, "usdot %0.s, %1.b, %2.b", sum, w, x); }
KP_INLINE vf v_dot_bf16(vf sum, vi a, vw b) { return PRODUCT(svfloat32_t, "bfdot %0.s, %1.h, %2.h", sum, a, b); }

KP_INLINE void v_store_bf16(void *p, vf v) {
    svst1h_s32(ALL, p, svreinterpret_s32_bf16(svcvt_bf16_f32_x(ALL, v)));
}

/* For mmla.h */
KP_INLINE vi v_even_lanes(vi a, vi b) { return svtrn1_s32(a, b); }
KP_INLINE vi v_odd_lanes(vi a, vi b) { return svtrn2_s32(a, b); }
KP_INLINE vi v_quad(const char *p) { return svld1rq_s32(ALL, (const int32_t *)p); }

KP_INLINE vi v_mmla(int bytes, vi sum, vi w, vi x) {
    if (bytes) return PRODUCT(svint32_t, "usmmla %0.s, %1.b, %2.b", sum, w, x);
    return PRODUCT(svint32_t, "bfmmla %0.s, %1.h, %2.h", sum, w, x);
}
#else
#define OFFSET_WORDS 0
#define BF16_DOT 0
/* The instruction takes signed bytes, so the +128 comes off as the weights load. */
KP_INLINE vi dot_weights(const char *p) {
    svint32_t w = svreinterpret_s32_u8(svld1_u8(ALL, (const uint8_t *)p));
    __asm__("eor %0.d, %0.d, %1.d" : "+w"(w) : "w"(svdup_u8(128))); /* A64FX has one pipe for an immediate */
    return w;
}

KP_INLINE vi dot_bytes(vi sum, vi w, vw x) { return PRODUCT(svint32_t, "sdot %0.s, %1.b, %2.b", sum, w, x); }
#endif
