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
KP_INLINE vf v_add_product(vf sum, vf a, vw b) { return svmla_f32_m(ALL, sum, a, b); }
KP_INLINE vf v_max(vf a, vf b) { return svmax_f32_x(ALL, a, b); }
KP_INLINE vi v_round(vf v) { return svcvt_s32_f32_x(ALL, svrintn_f32_x(ALL, v)); }
KP_INLINE vi v_load_i8(const void *p) { return svld1sb_s32(ALL, p); }
KP_INLINE vi v_load_u16(const void *p) { return svld1uh_s32(ALL, p); }
KP_INLINE vf v_from_f16(vi v) { return svcvt_f32_f16_x(ALL, svreinterpret_f16_s32(v)); }
KP_INLINE vf v_swap(vf v, int distance) { return svtbl_f32(v, sveor_n_u32_x(ALL, svindex_u32(0, 1), distance)); }
KP_INLINE vi v_look_up(vi table, vi i) { return svreinterpret_s32_s8(svtbl_s8((vb)table, (vub)i)); }

KP_INLINE void v_store_run(void *p, const vi *v) {
    for (int i = 0; i < 32 / LANES; i++) svst1b_s32(ALL, (int8_t *)p + i * LANES, v[i]);
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define OFFSET_WORDS 1
#define BF16_DOT 1
KP_INLINE svbfloat16_t halves(vi v) { return svreinterpret_bf16_s32(v); }
KP_INLINE vi dot_weights(const char *p) { return svreinterpret_s32_s8(svld1_s8(ALL, (const int8_t *)p)); }
KP_INLINE vi dot_bytes(vi sum, vi w, vw x) { return svusdot_s32(sum, (vub)w, (vb)x); }
KP_INLINE vf v_dot_bf16(vf sum, vi a, vw b) { return svbfdot_f32(sum, halves(a), halves((vi)b)); }

KP_INLINE void v_store_bf16(void *p, vf v) {
    svst1h_s32(ALL, p, svreinterpret_s32_bf16(svcvt_bf16_f32_x(ALL, v)));
}

/* For mmla.h */
KP_INLINE vi v_even_lanes(vi a, vi b) { return svtrn1_s32(a, b); }
KP_INLINE vi v_odd_lanes(vi a, vi b) { return svtrn2_s32(a, b); }
KP_INLINE vi v_quad(const char *p) { return svld1rq_s32(ALL, (const int32_t *)p); }

KP_INLINE vi v_mmla(int bytes, vi sum, vi w, vi x) {
    if (bytes) return svusmmla_s32(sum, (vub)w, (vb)x);
    return svreinterpret_s32_f32(svbfmmla_f32((vf)sum, halves(w), halves(x)));
}
#else
#define OFFSET_WORDS 0
#define BF16_DOT 0
/* The instruction takes signed bytes, so the +128 comes off as the weights load. */
KP_INLINE vi dot_weights(const char *p) {
    return svreinterpret_s32_u8(sveor_n_u8_x(ALL, svld1_u8(ALL, (const uint8_t *)p), 128));
}

KP_INLINE vi dot_bytes(vi sum, vi w, vw x) { return svdot_s32(sum, (vb)w, (vb)x); }
#endif
