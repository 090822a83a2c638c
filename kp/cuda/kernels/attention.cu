// Grouped attention over a paged cache of CACHED values, with heads padded to HEAD. It gives OPERAND.
//
// The cache is [pages][KV heads][spans of a page][keys, then values], each in the order in which `multiply`
// takes them, so that every load of a warp is 512 consecutive bytes and nothing passes through shared memory.

constexpr int SPAN = 32;  // positions
constexpr int VALUES = LANE_VALUES<CACHED>;
constexpr int DEPTHS = HEAD / (4 * VALUES);  // loads across a head
constexpr int RUNS = SPAN / (4 * VALUES);    // loads along a span
constexpr int PART = HEAD + 2;               // an unfinished result: its sums, their peak and their weight
constexpr int WARPS = 4;

INLINE size_t span_at(size_t place, int kv_head, int kv_heads) {
    return ((place / PAGE * kv_heads + kv_head) * (PAGE / SPAN) + place % PAGE / SPAN) * 2 * SPAN * HEAD;
}

INLINE int key_at(int position, int column) {
    return ((position / 8 * DEPTHS + column / (4 * VALUES)) * 8 + position % 8) * 4 * VALUES + column % (4 * VALUES);
}

// Along a run, positions lie as the lanes hold their scores: 2 q and 2 q + 1 of every 8 in quarter q.
INLINE int value_at(int position, int column) {
    const int run = position / (4 * VALUES), within = position % (4 * VALUES);
    return SPAN * HEAD + ((run * HEAD + column) * 4 + within % 8 / 2) * VALUES + within / 8 * 2 + within % 2;
}

struct Heads {
    const float *x, *bias, *gain;  // the last two may be null
    int count, stride;
};

// Adds the biases; normalises and rotates queries and keys; and writes all where `attend` reads them.
// A warp takes a head, of `width` values without padding. Either the queries or the others may have none.
KERNEL(256) rotate(
    const int* step, const Row* rows, Heads queries, Heads keys, Heads values, int width, float epsilon,
    const float* angles, int angles_width, CACHED* rotated, CACHED* cache
) {
    const int lane = threadIdx.x % 32, half = width / 2;
    int head = blockIdx.y * 8 + threadIdx.x / 32;
    const bool is_query = head < queries.count, is_value = head >= queries.count + keys.count;
    const Heads from = is_query ? queries : is_value ? values : keys;
    head -= is_query ? 0 : queries.count + is_value * keys.count;
    const Row row = rows[blockIdx.x];
    const size_t place = place_of(step, row, row.position);
    await_inputs();
    if (head >= from.count) return;

    constexpr int TURNS = (HEAD + 63) / 64;
    float x[TURNS][2] = {}, turn[TURNS][2] = {}, squares = 0;
    UNROLL for (int i = 0; i < TURNS; i++)
        UNROLL for (int k = 0; k < 2; k++)
            if (const int column = k * half + 32 * i + lane; 32 * i + lane < half) {
                x[i][k] = from.x[size_t(blockIdx.x) * from.stride + head * width + column];
                turn[i][k] = angles[blockIdx.x * angles_width + column];
                if (from.bias) x[i][k] += from.bias[head * width + column];
                squares += x[i][k] * x[i][k];
            }
    const float scale = from.gain ? rsqrtf(across<32>(squares, Sum()) / width + epsilon) : 1;
    CACHED* to = is_query ? rotated + (size_t(blockIdx.x) * queries.count + head) * HEAD
                          : cache + span_at(place, head, keys.count);
    UNROLL for (int i = 0; i < TURNS; i++) {
        if (32 * i + lane >= half) break;
        float a = x[i][0], b = x[i][1];
        if (from.gain) a *= scale * from.gain[32 * i + lane], b *= scale * from.gain[half + 32 * i + lane];
        const float pair[2] = {is_value ? a : a * turn[i][0] - b * turn[i][1], is_value ? b : b * turn[i][0] + a * turn[i][1]};
        UNROLL for (int k = 0; k < 2; k++) {
            const int column = k * half + 32 * i + lane, position = place % SPAN;
            to[is_query ? column : is_value ? value_at(position, column) : key_at(position, column)] = narrow<CACHED>(pair[k]);
        }
    }
}

struct Output {
    OPERAND* out;
    float* parts;  // [rows][heads][splits][PART], if there are several splits
    int stride, heads, width, splits;
};

// A warp attends with 16 queries to one in every `splits` spans of their context.
//
// In a prompt, `tiles` gives the first and the count of up to 16 rows, and the queries are one head of those.
// In decoding there are no tiles, and they are the heads of one row that share a KV head.
KERNEL(32 * WARPS) attend(
    const int* step, const Row* rows, const int2* tiles, int count, const uint4* rotated,
    const CACHED* cache, int kv_heads, float scale, Output output
) {
    const int lane = threadIdx.x % 32, quarter = lane % 4, group = output.heads / kv_heads, splits = output.splits;
    const int task = count * splits - 1 - int(blockIdx.y * WARPS + threadIdx.x / 32);  // the longest first
    if (task < 0) return;
    const int2 tile = tiles ? tiles[task / splits] : int2{task / splits, 1};
    const int split = task % splits, kv_head = blockIdx.x % kv_heads, member = blockIdx.x / kv_heads;
    const Row last = rows[tile.x + tile.y - 1];
    auto span_from = [&](int start) { return cache + span_at(place_of(step, last, start), kv_head, kv_heads); };
    auto announce = [&](int start) {
        if (tiles || start > last.position) return;  // the tiles of a prompt fetch for each other
        const CACHED* span = span_from(start);
        for (int i = 8 * VALUES * lane; i < 2 * SPAN * HEAD; i += 8 * VALUES * 32) prefetch(span + i);
    };
    if (split * SPAN > last.position) return;  // at once, which makes room for those with work
    announce(split * SPAN);
    await_inputs();

    int row[2], head[2], position[2];  // of this lane's two queries. One that is absent has head -1
    uint4 q[2][DEPTHS] = {};
    UNROLL for (int k = 0; k < 2; k++) {
        const int slot = lane / 4 + 8 * k, of_group = tiles ? member : 16 * member + slot;
        row[k] = tile.x + min(slot, tile.y - 1), position[k] = last.position - (tile.x + tile.y - 1 - row[k]);
        head[k] = (tiles ? slot < tile.y : of_group < group) ? kv_head * group + of_group : -1;
        if (head[k] >= 0)
            UNROLL for (int d = 0; d < DEPTHS; d++)
                q[k][d] = rotated[((size_t(row[k]) * output.heads + head[k]) * DEPTHS + d) * 4 + quarter];
    }

    float sums[HEAD / 8][4] = {}, peak[2] = {-1e30f, -1e30f}, weight[2] = {};
    scale *= 1.44269504f;  // for powers of two
    for (int start = split * SPAN; start <= last.position; start += splits * SPAN) {
        const uint4* keys = reinterpret_cast<const uint4*>(span_from(start)) + lane;
        const uint4* values = keys + SPAN * HEAD / VALUES;
        announce(start + splits * SPAN);
        float scores[SPAN / 8][4] = {};
        UNROLL for (int d = 0; d < DEPTHS; d++)
            UNROLL for (int j = 0; j < SPAN / 8; j++)
                multiply<CACHED>(scores[j], q[0][d], q[1][d], keys[(j * DEPTHS + d) * 32]);

        float p[2][SPAN / 4], fade[2];
        UNROLL for (int k = 0; k < 2; k++) {
            float top = peak[k];
            UNROLL for (int i = 0; i < SPAN / 4; i++) {
                const bool seen = start + i / 2 * 8 + 2 * quarter + i % 2 <= position[k];
                p[k][i] = seen ? scores[i / 2][2 * k + i % 2] * scale : NEGATIVE_INFINITY;
                top = max(top, p[k][i]);
            }
            top = across<4>(top, Max());
            fade[k] = exp2f(peak[k] - top), peak[k] = top, weight[k] *= fade[k];
            UNROLL for (float& value : p[k]) weight[k] += value = exp2f(value - top);
        }
        if (__any_sync(WARP, fade[0] != 1 || fade[1] != 1))
            UNROLL for (int d = 0; d < HEAD / 8; d++)
                UNROLL for (int k = 0; k < 4; k++) sums[d][k] *= fade[k / 2];

        auto add_values = [&](bool partial) {
            UNROLL for (int run = 0; run < RUNS; run++) {
                // Past the end lies what another request left, and zero times that may be no number.
                unsigned kept[4] = {};
                UNROLL for (int i = 0; i < VALUES; i++)
                    if (!partial || start + run * 4 * VALUES + i / 2 * 8 + 2 * quarter + i % 2 <= last.position)
                        kept[4 * i / VALUES] |= VALUES == 4 ? ~0u : 0xFFFFu << i % 2 * 16;
                const uint4 top = fragment_of<CACHED>(p[0] + run * VALUES), bottom = fragment_of<CACHED>(p[1] + run * VALUES);
                UNROLL for (int d = 0; d < HEAD / 8; d++) {
                    const uint4 v = values[(run * HEAD / 8 + d) * 32];
                    multiply<CACHED>(sums[d], top, bottom, {v.x & kept[0], v.y & kept[1], v.z & kept[2], v.w & kept[3]});
                }
            }
        };
        start + SPAN - 1 > last.position ? add_values(true) : add_values(false);
    }

    UNROLL for (int k = 0; k < 2; k++) {
        const float total = across<4>(weight[k], Sum()), share = 1 / total;
        if (head[k] < 0) continue;
        float* part = output.parts + ((size_t(row[k]) * output.heads + head[k]) * splits + split) * PART;
        OPERAND* out = output.out + size_t(row[k]) * output.stride + head[k] * output.width;
        if (splits > 1) store(part + HEAD, {peak[k], total});
        UNROLL for (int d = 0; d < HEAD / 8; d++) {
            const int column = 8 * d + 2 * quarter;
            if (splits > 1) store(part + column, {sums[d][2 * k], sums[d][2 * k + 1]});
            else if (column < output.width) store(out + column, {sums[d][2 * k] * share, sums[d][2 * k + 1] * share});
        }
    }
}

// A block joins the parts of one row's head, a thread for each column.
KERNEL(HEAD) merge(const Row* rows, Output output) {
    const int used = min(rows[blockIdx.x].position / SPAN + 1, output.splits);
    const float* parts = output.parts + (size_t(blockIdx.x) * output.heads + blockIdx.y) * output.splits * PART;
    await_inputs();
    constexpr int AT_ONCE = 16;  // loads in flight, since their latency is all of the time
    float peak = -1e30f, weight = 0, sum = 0;
    for (int first = 0; first < used; first += AT_ONCE) {
        float sums[AT_ONCE], sizes[AT_ONCE][2];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const float* part = parts + min(first + i, used - 1) * PART;
            sums[i] = part[threadIdx.x], load(sizes[i], part + HEAD);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const float top = max(peak, sizes[i][0]), fade = exp2f(peak - top);
            const float share = first + i < used ? exp2f(sizes[i][0] - top) : 0;
            peak = top, sum = sum * fade + sums[i] * share, weight = weight * fade + sizes[i][1] * share;
        }
    }
    if (threadIdx.x < output.width)
        output.out[size_t(blockIdx.x) * output.stride + blockIdx.y * output.width + threadIdx.x] = narrow<OPERAND>(sum / weight);
}
