// Ops on a row at a time, which a block takes. OPERAND is what products read, and TABLE the embedding's format.

constexpr int THREADS = 512;

// Also notes each token at its place in the cache, where penalties read it.
KERNEL(THREADS) embed(
    const int* step, const Row* rows, int* history, const TABLE* table, int width, float factor, float* out
) {
    const Row row = rows[blockIdx.x];
    await_inputs();
    if (!threadIdx.x) history[place_of(step, row, row.position)] = row.token;
    for (int i = 4 * threadIdx.x; i < width; i += 4 * THREADS) {
        float x[4];
        load(x, table + size_t(row.token) * width + i);
        UNROLL for (float& value : x) value *= factor;
        store(out + size_t(blockIdx.x) * width + i, x);
    }
}

// A row gets `half` cosines, then their sines.
KERNEL(THREADS) angles(const Row* rows, const double* frequencies, int half, float factor, float* out, int width) {
    const int position = rows[blockIdx.x].position;
    await_inputs();
    out += size_t(blockIdx.x) * width;
    for (int i = threadIdx.x; i < half; i += THREADS) {
        double sine, cosine;
        sincos(position * frequencies[i], &sine, &cosine);
        out[i] = factor * cosine, out[half + i] = factor * sine;
    }
}

KERNEL(THREADS) gather(const Row* rows, const float4* x, int x_width, float4* out, int width) {
    x += size_t(rows[blockIdx.x].source) * x_width / 4, out += size_t(blockIdx.x) * width / 4;
    await_inputs();
    for (int i = threadIdx.x; i < width / 4; i += THREADS) out[i] = x[i];
}

// The RMS norm of the residual, to which the last product has added itself. `count` leaves out the padding.
KERNEL(THREADS) rms_norm(const float* x, const float* gain, int width, int count, float epsilon, OPERAND* out) {
    x += size_t(blockIdx.x) * width, out += size_t(blockIdx.x) * width;
    for (int i = 32 * threadIdx.x; i < width && !blockIdx.x; i += 32 * THREADS) prefetch(gain + i);
    await_inputs();
    float v[8], g[8], squares = 0;
    for (int i = 8 * threadIdx.x; i < width; i += 8 * THREADS) {
        load(v, x + i), load(g, gain + i);
        UNROLL for (float value : v) squares += value * value;
    }
    const float scale = rsqrtf(across_block<THREADS>(squares, Sum()) / count + epsilon);
    for (int i = 8 * threadIdx.x; i < width; i += 8 * THREADS) {
        if (width > 8 * THREADS) load(v, x + i), load(g, gain + i);  // or else they are still at hand
        UNROLL for (int k = 0; k < 8; k++) v[k] *= scale * g[k];
        store(out + i, v);
    }
}

// A row of x is `width` gates, then as many ups.
KERNEL(THREADS) gate(const OPERAND* x, int width, OPERAND* out) {
    x += size_t(blockIdx.x) * 2 * width, out += size_t(blockIdx.x) * width;
    await_inputs();
    for (int i = 8 * threadIdx.x; i < width; i += 8 * THREADS) {
        float gates[8], ups[8];
        load(gates, x + i), load(ups, x + width + i);
        UNROLL for (int k = 0; k < 8; k++) gates[k] = swiglu(gates[k], ups[k]);
        store(out + i, gates);
    }
}
