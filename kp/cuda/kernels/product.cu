// A few rows of OPERAND, up to 8 * ROW_TILES, times a matrix of WEIGHTS that is read once.
//
// A block takes 16 of the matrix's rows, and its warps take turns along them.

constexpr int WARPS = 8;
constexpr int LOADS = 4;  // that a lane has in flight for each of its two rows
constexpr int COLUMNS = 4 * LANE_VALUES<WEIGHTS>;  // in a warp's load
constexpr int PIECES = sizeof(OPERAND) / sizeof(WEIGHTS);  // loads of x for one of weights
enum Finish { STORE, ADD, GATED };

INLINE uint4 load_once(const uint4* from) {
    uint4 x;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
    return x;
}

// Eight codes, exactly. A byte in the mantissa of 2^23 is quicker than a conversion.
template <class T> INLINE uint4 widen_codes(unsigned low, unsigned high) {
    float x[8];
    UNROLL for (int i = 0; i < 8; i++) {
        unsigned raised = (i < 4 ? low : high) ^ 0x80808080;
        x[i] = __uint_as_float(__byte_perm(raised, 0x4B000000, 0x7650 + i % 4)) - (8388608.f + 128);
    }
    return fragment_of<T>(x);
}

// When GATED, the matrix is `outputs` gates and then as many ups, and `out` is OPERAND. Otherwise it is fp32.
KERNEL(32 * WARPS) product(
    const uint4* weights, const bf16* scales, int outputs, int width,
    const uint4* x, int rows, void* out, Finish finish, float factor
) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, loads = width / COLUMNS;
    const int top = blockIdx.x * (finish == GATED ? 8 : 16) + lane / 4, bottom = top + (finish == GATED ? outputs : 8);
    const size_t starts[2] = {size_t(top) * loads, size_t(bottom) * loads};
    uint4 w[LOADS][2];
    bf16 scale[LOADS][2];
    auto fetch = [&](int first) {
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int i = 0; i < LOADS; i++)
                if (first + i < loads) {
                    w[i][half] = load_once(weights + 4 * (starts[half] + first + i) + lane % 4);
                    if constexpr (SAME<WEIGHTS, w8a16>) scale[i][half] = scales[starts[half] + first + i];
                }
    };
    fetch(warp * LOADS);
    await_inputs();

    float sums[ROW_TILES][4] = {};
    for (int first = warp * LOADS; first < loads; first += WARPS * LOADS) {
        uint4 b[LOADS][ROW_TILES][PIECES] = {};
        UNROLL for (int i = 0; i < LOADS; i++)
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
                if (int row = 8 * tile + lane / 4; row < rows && first + i < loads)
                    UNROLL for (int piece = 0; piece < PIECES; piece++)
                        b[i][tile][piece] = x[(4 * (row * loads + first + i) + lane % 4) * PIECES + piece];
        UNROLL for (int i = 0; i < LOADS; i++) {
            if (first + i >= loads) break;
            const uint4 u = w[i][0], v = w[i][1];
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
                if constexpr (SAME<WEIGHTS, w8a16>) {
                    float group[4] = {};
                    multiply<OPERAND>(group, widen_codes<OPERAND>(u.x, u.y), widen_codes<OPERAND>(v.x, v.y), b[i][tile][0]);
                    multiply<OPERAND>(group, widen_codes<OPERAND>(u.z, u.w), widen_codes<OPERAND>(v.z, v.w), b[i][tile][PIECES - 1]);
                    UNROLL for (int k = 0; k < 4; k++) sums[tile][k] += group[k] * widen(scale[i][k / 2]);
                } else {
                    multiply<OPERAND>(sums[tile], u, v, b[i][tile][0]);
                }
            }
        }
        fetch(first + WARPS * LOADS);
    }

    __shared__ float parts[WARPS][ROW_TILES][4][32];
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
        UNROLL for (int k = 0; k < 4; k++) parts[warp][tile][k][lane] = sums[tile][k];
    __syncthreads();
    for (int task = warp; task < 2 * ROW_TILES; task += WARPS) {
        const int tile = task / 2, k = task % 2, row = 8 * tile + 2 * (lane % 4) + k;
        if (row >= rows) continue;
        float upper = 0, lower = 0;
        UNROLL for (int i = 0; i < WARPS; i++) upper += parts[i][tile][k][lane], lower += parts[i][tile][2 + k][lane];
        const size_t at = size_t(row) * outputs + top;
        if (finish == GATED) {
            static_cast<OPERAND*>(out)[at] = narrow<OPERAND>(swiglu(upper, lower));
        } else {
            float* pair = static_cast<float*>(out) + at;
            upper *= factor, lower *= factor;
            if (finish == ADD) upper += pair[0], lower += pair[8];
            pair[0] = upper, pair[8] = lower;
        }
    }
}
