/* NEON with the dot product extension. */
#include <arm_neon.h>

#define LANES 4
#define ACCUMULATORS 24
#define TILE_ROWS 6
#define NEAR_BYTES 512
#define OFFSET_WORDS 0
#define NARROW_DOT 0
#define BF16_DOT 0
KP_VECTOR_TYPES

KP_INLINE vf v_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
KP_INLINE vf v_add_product(vf sum, vf a, vf b) { return v_fma(a, b, sum); }
KP_INLINE vf v_max(vf a, vf b) { return vmaxq_f32(a, b); }
KP_INLINE vi v_round(vf v) { return vcvtnq_s32_f32(v); }
KP_INLINE vi v_look_up(vi table, vi i) { return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)i); }
KP_INLINE vi v_load_u16(const void *p) { return (vi)vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }
KP_INLINE vf v_from_f16(vi v) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)v))); }
KP_INLINE vf v_swap(vf v, int distance) { return distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }

KP_INLINE vi v_load_i8(const void *p) {
    uint32_t word;
    memcpy(&word, p, 4);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))));
}

KP_INLINE void v_store_run(void *p, const vi *v) {
    for (int i = 0; i < 4; i++)
        vst1_s8((int8_t *)p + 8 * i, vqmovn_s16(vcombine_s16(vqmovn_s32(v[2 * i]), vqmovn_s32(v[2 * i + 1]))));
}

/* The instruction takes signed bytes, so the +128 comes off as the weights load. */
KP_INLINE vi dot_weights(const char *p) { return (vi)veorq_u8(vld1q_u8((const uint8_t *)p), vdupq_n_u8(128)); }
KP_INLINE vi dot_bytes(vi sum, vi w, vi x) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x); }
