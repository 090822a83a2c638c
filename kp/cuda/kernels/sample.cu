// From logits to a token, by the rules and with the draws of kp/kernels/sample.pxi. A block takes a row.

using u64 = unsigned long long;
constexpr int THREADS = 1024;
constexpr int NOT_FINITE = -1, NO_TOKEN = -2;
#define EACH(i, count) _Pragma("unroll 4") for (int i = threadIdx.x; i < (count); i += THREADS)

struct Draw {  // see kp/cuda/batch.py
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    u64 seed;
    long long top_k, prompt_length;
    int logprobs;  // alternatives to report; negative for no scores at all
    int given;     // the token to score instead of drawing one, or -1
    int mask;      // in words from the start of the step, or 0
    int bias, biases;  // the same: that many tokens, then their floats
    int wanted;
};

INLINE u64 mix(u64 x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return x ^ x >> 31;
}

// Orders tokens by logit, and the lowest first among equals.
INLINE u64 rank_of(float logit, int token) {
    const unsigned bits = __float_as_uint(logit + 0.f);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~unsigned(token);
}

__device__ int likeliest(const float* logits, int vocab, u64 below = ~0ull) {
    u64 best = 0;
    EACH(i, vocab) if (u64 rank = rank_of(logits[i], i); rank < below) best = max(best, rank);
    return ~unsigned(across_block<THREADS>(best, Max()));
}

// Weights are at most 1. In fixed point, their sums do not depend on the order of adding.
constexpr float UNIT = 1ull << 40;
INLINE u64 mass(float weight, float floor) { return weight >= floor ? u64(weight * UNIT) : 0; }

// The sum or the number of the weights of at least `floor`.
__device__ u64 tally(const float* weights, int count, float floor, bool by_number) {
    u64 total = 0;
    EACH(i, count) total += by_number ? weights[i] >= floor : mass(weights[i], floor);
    return across_block<THREADS>(total, Sum());
}

// The highest floor, from this one to 1, whose tally meets the need. Positive floats sort as their bits.
__device__ float highest_floor(const float* weights, int count, float floor, double need, bool by_number) {
    int low = __float_as_int(floor), high = __float_as_int(1);
    while (low < high) {
        const int middle = low + (high - low + 1) / 2;
        if (tally(weights, count, __int_as_float(middle), by_number) >= need) low = middle;
        else high = middle - 1;
    }
    return __int_as_float(low);
}

// Where the running sum of the weights of at least `floor` passes this share of their total.
// Each round cuts the range into a piece for each warp, and keeps one.
__device__ int draw(const float* weights, int vocab, float floor, double share) {
    __shared__ u64 pieces[32];
    int start = 0, count = vocab;
    for (u64 left = 0; count > 1;) {
        const int size = (count + 31) / 32, first = threadIdx.x / 32 * size;
        u64 sum = 0;
        for (int i = first + threadIdx.x % 32; i < min(first + size, count); i += 32) sum += mass(weights[start + i], floor);
        sum = across<32>(sum, Sum());
        __syncthreads();
        pieces[threadIdx.x / 32] = sum;
        __syncthreads();
        if (count == vocab) {
            const u64 total = across<32>(pieces[threadIdx.x % 32], Sum());
            left = min(u64(share * total), total - 1);
        }
        int piece = 0;
        while (piece < 31 && left >= pieces[piece]) left -= pieces[piece++];
        start += piece * size, count = min(size, count - piece * size);
    }
    return start;
}

// The least weight that min-p, top-k and top-p keep, of weights whose largest is 1.
__device__ float floor_of(const Draw& s, const float* weights, float* kept, int vocab) {
    float floor = max(float(s.min_p), 1e-30f), rough = 0.1f;
    const bool by_number = 0 < s.top_k && s.top_k < vocab;
    if (!by_number && s.top_p >= 1) return floor;
    // Few tokens matter: find a rough floor that keeps enough of them, and search only those.
    const double need = by_number ? s.top_k : s.top_p * tally(weights, vocab, floor, false);
    while (rough > floor && tally(weights, vocab, rough, by_number) < need) rough /= 32;
    floor = max(floor, rough);
    __shared__ int count;
    count = 0;
    __syncthreads();
    EACH(i, vocab) if (weights[i] >= floor) kept[atomicAdd(&count, 1)] = weights[i];
    __syncthreads();
    floor = highest_floor(kept, count, floor, need, by_number);
    if (by_number && s.top_p < 1) floor = highest_floor(kept, count, floor, s.top_p * tally(kept, count, floor, false), false);
    return floor;
}

__device__ void penalize(const Draw& s, const int* step, const Row& row, const int* history, float* logits, int* seen, int vocab) {
    EACH(i, vocab) seen[i] = 0;
    __syncthreads();
    EACH(i, row.position + 1) {  // 1 if it is in the prompt, and 2 for each time in the answer
        int* count = seen + history[place_of(step, row, i)];
        i < s.prompt_length ? atomicOr(count, 1) : atomicAdd(count, 2);
    }
    __syncthreads();
    EACH(i, vocab) if (const int count = __ldcg(seen + i)) {
        logits[i] *= float(logits[i] > 0 ? 1 / s.repetition_penalty : s.repetition_penalty);
        if (count > 1) logits[i] -= float(s.presence_penalty + s.frequency_penalty * (count / 2));
    }
}

// Alters the logits. Returns NO_TOKEN if the mask and the bias leave nothing to choose.
__device__ int next_token(const Draw& s, const int* step, const Row& row, const int* history, float* logits, float* spare, int vocab) {
    if (s.mask) EACH(i, vocab) if (!(step[s.mask + i / 32] >> i % 32 & 1)) logits[i] = NEGATIVE_INFINITY;
    __syncthreads();
    EACH(i, s.biases) logits[step[s.bias + i]] += __int_as_float(step[s.bias + s.biases + i]);
    __syncthreads();
    if (s.repetition_penalty != 1 || s.presence_penalty || s.frequency_penalty)
        penalize(s, step, row, history, logits, reinterpret_cast<int*>(spare), vocab);
    const int best = likeliest(logits, vocab);
    const float peak = logits[best];
    if (peak == NEGATIVE_INFINITY) return NO_TOKEN;
    if (s.temperature < 1e-6) return best;
    if (peak - peak) return NOT_FINITE;
    const float sharpness = 1 / s.temperature;
    __syncthreads();
    EACH(i, vocab) logits[i] = expf((logits[i] - peak) * sharpness);
    __syncthreads();
    return draw(logits, vocab, floor_of(s, logits, spare, vocab), (mix(mix(s.seed) + row.position) >> 11) / 9007199254740992.);
}

// `scratch` is [rows][2][width]. The results are [rows][the token, then the likeliest ones], in the host's memory.
KERNEL(THREADS) sample(
    const int* step, const Row* rows, const Draw* draws, const int* history, const float* raw, int vocab, int width,
    float* scratch, int* tokens, float* logprobs, int results
) {
    const Draw s = draws[blockIdx.x];
    const Row row = rows[blockIdx.x];
    await_inputs();
    if (!s.wanted) return;
    raw += size_t(blockIdx.x) * width, tokens += blockIdx.x * results, logprobs += blockIdx.x * results;
    float* logits = scratch + size_t(blockIdx.x) * 2 * width;
    float poison = 0;
    EACH(i, vocab) poison += (logits[i] = raw[i]) * 0;
    if (__syncthreads_or(poison != 0)) {
        tokens[0] = NOT_FINITE;
        return;
    }
    const int token = s.given >= 0 ? s.given : next_token(s, step, row, history, logits, logits + width, vocab);
    if (!threadIdx.x) tokens[0] = token;
    if (s.logprobs < 0 || token < 0) return;

    int best = likeliest(raw, vocab);
    const float peak = raw[best];
    float total = 0;
    EACH(i, vocab) total += expf(raw[i] - peak);
    total = logf(across_block<THREADS>(total, Sum()));
    if (!threadIdx.x) logprobs[0] = raw[token] - peak - total;
    for (int i = 1; i <= min(s.logprobs, vocab); i++) {
        if (i > 1) best = likeliest(raw, vocab, rank_of(raw[best], best));
        if (!threadIdx.x) tokens[i] = best, logprobs[i] = raw[best] - peak - total;
    }
}
