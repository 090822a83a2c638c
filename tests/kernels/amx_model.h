/* AVX-512 and AMX in plain C, from Intel's descriptions of the instructions: the kernels' `amx` build, for tests on
 * machines with AVX2 alone. Like the hardware, the tiles trap unless this thread has configured them. */
#include <immintrin.h>
#include <math.h>

#define LANES 16
#define ACCUMULATORS 24
#define TILE_ROWS 6
#define NEAR_BYTES 768
#define OFFSET_WORDS 1
#define NARROW_DOT 0
#define BF16_DOT 1
KP_VECTOR_TYPES

#define MODEL static __attribute__((noinline, unused))
#define EACH(i) for (int i = 0; i < 16; i++)

MODEL vf v_fma(vf a, vf b, vf c) { EACH(i) c[i] = fmaf(a[i], b[i], c[i]); return c; }
MODEL vf v_add_product(vf sum, vf a, vw b) { return v_fma(a, b, sum); }
MODEL vf v_max(vf a, vf b) { EACH(i) b[i] = a[i] > b[i] ? a[i] : b[i]; return b; }
MODEL vi v_round(vf v) { vi r; EACH(i) r[i] = _mm_cvtss_si32(_mm_set_ss(v[i])); return r; }
MODEL vi v_load_u16(const void *p) { vi r; uint16_t h[16]; memcpy(h, p, 32); EACH(i) r[i] = h[i]; return r; }
MODEL vi v_load_i8(const void *p) { vi r; EACH(i) r[i] = ((const int8_t *)p)[i]; return r; }
MODEL vf v_from_f16(vi v) { vf r; EACH(i) r[i] = _cvtsh_ss((uint16_t)v[i]); return r; }
MODEL vf v_swap(vf v, int distance) { vf r; EACH(i) r[i] = v[i ^ distance]; return r; }
MODEL vi dot_weights(const char *p) { vi r; memcpy(&r, p, 64); return r; }
MODEL vf v_dot_bf16(vf sum, vi a, vw b) { __builtin_trap(); } /* the tiles take every row count */

MODEL vi v_look_up(vi table, vi indexes) {
    vi r;
    for (int i = 0; i < 64; i++) ((char *)&r)[i] = ((char *)&table)[i / 16 * 16 + (((char *)&indexes)[i] & 15)];
    return r;
}

MODEL void v_store_run(void *p, const vi *v) {
    for (int i = 0; i < 32; i++) {
        int x = v[i / 16][i % 16];
        ((int8_t *)p)[i] = x > 127 ? 127 : x < -128 ? -128 : x;
    }
}

MODEL vi dot_bytes(vi sum, vi w, vw x) {
    EACH(i) for (int j = 4 * i; j < 4 * i + 4; j++) sum[i] += ((uint8_t *)&w)[j] * ((int8_t *)&x)[j];
    return sum;
}

MODEL void v_store_bf16(void *p, vf v) {
    uint16_t h[16];
    EACH(i) {
        uint32_t bits = ((vu)v)[i];
        h[i] = v[i] != v[i] ? bits >> 16 | 64
             : bits & 0x7f800000 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000;
    }
    memcpy(p, h, 32);
}

typedef union {
    int8_t bytes[16][64];
    uint32_t words[16][16];
    float floats[16][16];
} ModelTile;
static __thread ModelTile tiles[8];
static __thread int tiles_configured;

MODEL ModelTile *tile(int index) {
    if (!tiles_configured) __builtin_trap();
    return tiles + index;
}

MODEL void tile_configure(const void *shapes) {
    uint8_t whole[64] = {1}; /* palette 1, and eight tiles of 16 rows of 64 bytes: the only shape modelled */
    for (int t = 0; t < 8; t++) whole[16 + 2 * t] = 64, whole[48 + t] = 16;
    tiles_configured = memcmp(shapes, whole, 64) == 0;
}

MODEL void tdpbsud(ModelTile *sums, const ModelTile *x, const ModelTile *w) {
    EACH(m) EACH(k) {
        const int8_t *a = x->bytes[m] + 4 * k;
        EACH(n) {
            uint32_t b = w->words[k][n];
            sums->words[m][n] += a[0] * (b & 255) + a[1] * (b >> 8 & 255) + a[2] * (b >> 16 & 255) + a[3] * (b >> 24);
        }
    }
}

KP_INLINE float normal_or_zero(uint32_t bits) {
    union { uint32_t bits; float value; } x = {bits & 0x7f800000 ? bits : 0};
    return x.value;
}

/* Even and odd columns are summed apart, and only then added to the tile. */
MODEL void tdpbf16ps(ModelTile *sums, const ModelTile *x, const ModelTile *w) {
    EACH(m) {
        float even[16] = {0}, odd[16] = {0};
        EACH(k) EACH(n) {
            uint32_t a = x->words[m][k], b = w->words[k][n];
            even[n] = fmaf(normal_or_zero(a << 16), normal_or_zero(b << 16), even[n]);
            odd[n] = fmaf(normal_or_zero(a >> 16 << 16), normal_or_zero(b >> 16 << 16), odd[n]);
        }
        EACH(n) sums->floats[m][n] += even[n] + odd[n];
    }
}

#define tile_release() (tiles_configured = 0)
#define tile_zero(t) memset(tile(t), 0, sizeof(ModelTile))
#define tile_load(t, p, stride) EACH(row) memcpy(tile(t)->bytes[row], (p) + row * (stride), 64)
#define tile_store(t, p, stride) EACH(row) memcpy((p) + row * (stride), tile(t)->bytes[row], 64)
#define tile_dot(name, t, x, w) name(tile(t), tile(x), tile(w))
