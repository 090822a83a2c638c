// Values from one format to another, PAD at a time by 8 lanes: from the files, and from int8 for cuBLAS.

// `count` is a multiple of PAD. Only w8a16 has scales. `from` may be pinned memory of the host's.
KERNEL(256) convert(const FROM* from, TO* to, bf16* scales, long long count) {
    const long long at = 8 * (blockIdx.x * 256ll + threadIdx.x);
    await_inputs();
    float x[8] = {};
    if (at < count) load(x, from + at);
    float factor = 1;
    if constexpr (SAME<TO, w8a16>) {
        float peak = 0;
        UNROLL for (float value : x) peak = value == value ? max(peak, fabsf(value)) : -NEGATIVE_INFINITY;
        const bf16 scale = narrow<bf16>(across<8>(peak, Max()) / 127);
        if (at < count) scales[at / PAD] = scale;
        factor = widen(scale) > 0 ? 1 / widen(scale) : 0;
    }
    if (at >= count) return;
    if constexpr (SAME<FROM, w8a16>) factor = widen(scales[at / PAD]);
    UNROLL for (float& value : x) value *= factor;
    store(to + at, x);
}
