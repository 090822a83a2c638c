/* NEON with the dot product extension, and with i8mm and bf16 where the build enables them. */
#include <arm_neon.h>

#define LANES 4
#define ACCUMULATORS 24
#define TILE_ROWS 6
#define NEAR_BYTES 512
#define NARROW_DOT 0
KP_VECTOR_TYPES

/* Loading a word into every lane would take a turn in a vector pipe. */
#define SCALAR_WORD
#undef vw
#define vw float

KP_INLINE vf v_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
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

/* In LLVM's model of Kunpeng 920, a shift takes twice as long. */
#define OWN_LOAD_BF16
KP_INLINE vf v_load_bf16(const void *p, int high) {
    uint16x8_t halves = (uint16x8_t)vld1q_u8(p), zero = vdupq_n_u16(0);
    return (vf)(high ? vtrn2q_u16(zero, halves) : vtrn1q_u16(zero, halves));
}

KP_INLINE void v_store_run(void *p, const vi *v) {
    for (int i = 0; i < 4; i++)
        vst1_s8((int8_t *)p + 8 * i, vqmovn_s16(vcombine_s16(vqmovn_s32(v[2 * i]), vqmovn_s32(v[2 * i + 1]))));
}

/* Products are assembly, or the compiler fills a vector with the word after all. They are volatile, or its
 * scheduler moves loads far ahead of them and spills the tile. */
KP_INLINE vf v_add_product(vf sum, vf a, vw b) {
    __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define OFFSET_WORDS 1
#define BF16_DOT 1
#define BYTE_DOT "usdot"
KP_INLINE vi dot_weights(const char *p) { return (vi)vld1q_u8((const uint8_t *)p); }
KP_INLINE void v_store_bf16(void *p, vf v) { vst1_u8(p, vreinterpret_u8_bf16(vcvt_bf16_f32(v))); }

KP_INLINE vf v_dot_bf16(vf sum, vi a, vw b) {
    __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

/* For mmla.h */
KP_INLINE vi v_even_lanes(vi a, vi b) { return vtrn1q_s32(a, b); }
KP_INLINE vi v_odd_lanes(vi a, vi b) { return vtrn2q_s32(a, b); }
KP_INLINE vi v_quad(const char *p) { return vld1q_s32((const int32_t *)p); }

KP_INLINE vi v_mmla(int bytes, vi sum, vi w, vi x) {
    if (bytes) __asm__ volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
    else __asm__ volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
}
#else
#define OFFSET_WORDS 0
#define BF16_DOT 0
#define BYTE_DOT "sdot"
/* The instruction takes signed bytes, so the +128 comes off as the weights load. */
KP_INLINE vi dot_weights(const char *p) { return (vi)veorq_u8(vld1q_u8((const uint8_t *)p), vdupq_n_u8(128)); }
#endif

KP_INLINE vi dot_bytes(vi sum, vi w, vw x) {
    __asm__ volatile(BYTE_DOT " %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
}
