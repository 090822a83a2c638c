/* Any little-endian CPU, through the compiler's own 128-bit vectors. */
#include <math.h>

#define LANES 4
#define ACCUMULATORS 8
#define TILE_ROWS 2
#define NEAR_BYTES 256
#define OFFSET_WORDS 0
#define NARROW_DOT 0
#define BF16_DOT 0
KP_VECTOR_TYPES

typedef int16_t vh __attribute__((vector_size(16)));
typedef uint16_t vuh __attribute__((vector_size(16)));

KP_INLINE vf v_fma(vf a, vf b, vf c) { return a * b + c; }
KP_INLINE vf v_add_product(vf sum, vf a, vw b) { return v_fma(a, b, sum); }
KP_INLINE vf v_max(vf a, vf b) { return (vf)(((a > b) & (vi)a) | (~(a > b) & (vi)b)); }
KP_INLINE vf v_swap(vf v, int d) { return (vf){v[0 ^ d], v[1 ^ d], v[2 ^ d], v[3 ^ d]}; }

/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
KP_INLINE vi v_round(vf v) { return (vi)((vu)(v + 12582912.0f) - 0x4b400000u); }

KP_INLINE vi v_load_u16(const void *p) {
    uint16_t h[4];
    memcpy(h, p, sizeof h);
    return (vi){h[0], h[1], h[2], h[3]};
}

KP_INLINE vi v_load_i8(const void *p) {
    const int8_t *b = p;
    return (vi){b[0], b[1], b[2], b[3]};
}

static __attribute__((noinline, const)) vi v_look_up(vi table, vi indexes) {
    typedef uint8_t vb __attribute__((vector_size(16)));
    vb found;
    for (int i = 0; i < 16; i++) found[i] = ((vb)table)[((vb)indexes)[i]];
    return (vi)found;
}

KP_INLINE void v_store_run(void *p, const vi *v) {
    for (int i = 0; i < 32; i++) ((int8_t *)p)[i] = (int8_t)v[i / LANES][i % LANES];
}

KP_INLINE vf v_from_f16(vi v) {
    vi magnitude = v & 0x7fff;
    vi finite = (vi)((vf)(magnitude << 13) * 0x1p112f);
    return (vf)(finite | ((magnitude >= 0x7c00) & 0x7f800000) | (vi)((vu)(v & 0x8000) << 16));
}

KP_INLINE vi dot_weights(const char *p) {
    vu w;
    memcpy(&w, p, sizeof w);
    return (vi)(w ^ 0x80808080u);
}

/* Bytes lie within +-127, so two products fit in 16 bits. */
KP_INLINE vi dot_bytes(vi sum, vi w, vw x) {
    vh even = ((vh)((vuh)w << 8) >> 8) * ((vh)((vuh)x << 8) >> 8);
    vi pairs = (vi)((vuh)even + (vuh)(((vh)w >> 8) * ((vh)x >> 8)));
    return sum + ((vi)((vu)pairs << 16) >> 16) + (pairs >> 16);
}
