# From logits to a token: mask, bias, penalties, temperature, min-p, top-k, top-p, in vLLM's order.

cdef enum:
    SUM_BLOCK = 256  # weights summed in fp32 before the sum goes on in fp64
    NOT_FINITE = -1  # in place of a token, as engine/sequence.py reads them
    NO_TOKEN = -2

cdef struct Sample:
    View logits
    View tokens  # [rows][the token, then the likeliest tokens]
    View logprobs  # the same shape


cdef double uniform(uint64_t seed, uint64_t position) noexcept nogil:
    """A number in [0, 1) that depends on nothing else: SplitMix64's mixer, over each in turn."""
    return (mix(mix(seed) + position) >> 11) / 9007199254740992.0


cdef inline uint64_t mix(uint64_t x) noexcept nogil:
    x += 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef double tally(const float* weights, isize count, float floor, bint by_number) noexcept nogil:
    """The sum or the number of weights of at least `floor`. They are padded to whole vectors with zeros."""
    cdef double total = 0
    cdef vf v, block
    cdef isize start, i
    for start from 0 <= start < count by SUM_BLOCK:
        block = v_splat(0)
        for i from start <= i < min(start + SUM_BLOCK, count) by LANES:
            v = v_load(weights + i)
            block = block + v_zero_below(v, v_splat(floor), v_splat(1) if by_number else v)
        total += v_sum(block)
    return total


cdef float highest_floor(const float* weights, isize count, float floor, double need, bint by_number) noexcept nogil:
    """The highest floor, from this one to 1, whose tally meets the need. Positive floats sort as their bits."""
    cdef float middle = 1
    cdef int32_t low, high, bits
    memcpy(&low, &floor, 4)
    memcpy(&high, &middle, 4)
    while low < high:
        bits = low + (high - low + 1) // 2
        memcpy(&middle, &bits, 4)
        if tally(weights, count, middle, by_number) >= need:
            low = bits
        else:
            high = bits - 1
    memcpy(&floor, &low, 4)
    return floor


cdef isize compact(float* weights, int32_t* tokens, isize count, float floor) noexcept nogil:
    """Move the weights of at least `floor` to the front, noting their tokens. Returns how many."""
    cdef isize start, i, kept = 0
    cdef float weight
    for start from 0 <= start < count by LANES:
        if v_peak(v_load(weights + start)) >= floor:
            for i in range(start, start + LANES):
                weight = weights[i]
                weights[kept], tokens[kept] = weight, <int32_t>i
                kept += weight >= floor
    fill(weights, kept, round_up(kept, LANES), 0)
    return kept


cdef isize draw(const float* weights, isize count, float floor, double share) noexcept nogil:
    """Where the running sum of the weights of at least `floor` passes this share of their total."""
    cdef double block, left = share * tally(weights, count, floor, False)
    cdef isize start, i, chosen = 0
    for start from 0 <= start < count by SUM_BLOCK:
        block = tally(weights + start, min(count - start, <isize>SUM_BLOCK), floor, False)
        if block > 0:
            chosen = start
            if left < block:
                break
            left -= block
    for i in range(chosen, min(chosen + SUM_BLOCK, count)):
        if weights[i] >= floor:
            chosen = i
            left -= weights[i]
            if left < 0:
                break
    return chosen


cdef isize choose(const Sampling* s, float* weights, int32_t* tokens, isize vocab, double share) noexcept nogil:
    """Draw from weights whose largest is 1. Ties with the last token kept are kept too."""
    cdef float floor = max(<float>s.min_p, <float>1e-30), rough = 0.1
    cdef bint by_number = 0 < s.top_k < vocab
    if not by_number and s.top_p >= 1:
        return draw(weights, vocab, floor, share)
    # Few tokens matter: find a rough floor that keeps enough of them, and search only those.
    cdef double need = s.top_k if by_number else s.top_p * tally(weights, vocab, floor, False)
    while rough > floor and tally(weights, vocab, rough, by_number) < need:
        rough /= 32
    floor = max(floor, rough)
    cdef isize count = compact(weights, tokens, vocab, floor)
    floor = highest_floor(weights, count, floor, need, by_number)
    if by_number and s.top_p < 1:
        floor = highest_floor(weights, count, floor, s.top_p * tally(weights, count, floor, False), False)
    return tokens[draw(weights, count, floor, share)]


cdef inline bint has_penalties(const Sampling* s) noexcept nogil:
    return s.repetition_penalty != 1 or s.presence_penalty != 0 or s.frequency_penalty != 0


cdef inline isize place_of(const Segment* segment, isize position) noexcept nogil:
    """In the history."""
    return <isize>segment.pages[<size_t>position // PAGE] * PAGE + <size_t>position % PAGE


cdef void penalize(const Segment* segment, isize length, float* logits, int32_t* seen) noexcept nogil:
    cdef const Sampling* s = &segment.sampling
    cdef isize i, token
    for i in range(length):
        seen[segment.history[place_of(segment, i)]] = 0
    for i in range(length):  # 1 for the prompt alone, else 1 + the count in the output
        token = segment.history[place_of(segment, i)]
        seen[token] = max(seen[token], 1) + (i >= s.prompt_length)
    for i in range(length):
        token = segment.history[place_of(segment, i)]
        if seen[token]:
            logits[token] *= <float>(1 / s.repetition_penalty if logits[token] > 0 else s.repetition_penalty)
            if seen[token] > 1:
                logits[token] -= <float>(s.presence_penalty + s.frequency_penalty * (seen[token] - 1))
            seen[token] = 0


cdef void find_likeliest(const float* logits, isize vocab, isize count, int32_t* best) noexcept nogil:
    """best[:count] = the tokens with the largest logits, the lowest first among equals."""
    cdef isize start, token, place, found = 0
    for start from 0 <= start < (vocab if count else 0) by 4 * LANES:
        if found == count and peak_of(logits + start, min(vocab - start, 4 * LANES)) <= logits[best[count - 1]]:
            continue
        for token in range(start, min(start + 4 * LANES, vocab)):
            place = found
            while place and logits[token] > logits[best[place - 1]]:
                if place < count:
                    best[place] = best[place - 1]
                place -= 1
            if place < count:
                best[place] = <int32_t>token
                found = min(found + 1, count)


cdef bint copy_finite(const float* source, float* logits, isize vocab) noexcept nogil:
    cdef vf poison = v_splat(0)
    cdef isize i
    memcpy(logits, source, vocab * sizeof(float))
    fill(logits, vocab, round_up(vocab, LANES), 0)
    for i from 0 <= i < vocab by LANES:
        poison = v_from_bits(v_bits(poison) | v_bits(v_load(logits + i) - v_load(logits + i)))
    fill(logits, vocab, round_up(vocab, LANES), -INFINITY)
    return v_sum(poison) == 0


cdef void apply_mask(const uint32_t* mask, float* logits, isize vocab) noexcept nogil:
    """The logits are finite, and padded to whole vectors."""
    cdef uint32_t[LANES] lane_bits
    cdef uint32_t barred
    cdef vf bits
    cdef isize i
    for i in range(LANES):
        lane_bits[i] = 1 << i
    for i from 0 <= i < vocab by LANES:
        barred = ~mask[i >> 5] >> (i & 31)
        bits = v_from_int(v_bits(v_broadcast(&barred)) & v_bits(v_load(lane_bits)))
        v_store(logits + i, v_load(logits + i) + v_zero_below(bits, v_splat(1), v_splat(-INFINITY)))


cdef int32_t next_token(const Row* row, float* logits, float* weights, int32_t* spare, isize vocab) noexcept nogil:
    """Alters the logits. Returns NO_TOKEN if the mask and the bias leave nothing to choose."""
    cdef const Segment* segment = row.segment
    cdef const Sampling* s = &segment.sampling
    cdef int32_t best = 0
    cdef isize i
    if row.mask:
        apply_mask(row.mask, logits, vocab)
    for i in range(segment.biases):
        logits[segment.bias_tokens[i]] += segment.bias_values[i]
    if segment.history:
        penalize(segment, row.position + 1, logits, spare)
    if s.temperature < 1e-6:
        find_likeliest(logits, vocab, 1, &best)
        return NO_TOKEN if logits[best] == -INFINITY else best
    cdef float peak = peak_of(logits, vocab)
    if not isfinite(peak):
        return NO_TOKEN if peak < 0 else NOT_FINITE
    exponentiate(logits, weights, vocab, peak, <float>(1 / s.temperature))
    return <int32_t>choose(s, weights, spare, vocab, uniform(s.seed, row.position))


cdef void sample_row(
    const Sample* op, const Row* row, isize index, float* logits, float* weights, int32_t* spare
) noexcept nogil:
    cdef const Sampling* s = &row.segment.sampling
    cdef const float* raw = floats_at(&op.logits, index, 0)
    cdef int32_t* tokens = <int32_t*>at(&op.tokens, index, 0)
    cdef isize i, vocab = op.logits.width, alternatives = min(s.given_logprobs if row.given else s.logprobs, vocab)
    cdef float top = 0, log_total = 0
    tokens[0] = NOT_FINITE
    if not copy_finite(raw, logits, vocab):
        return
    if alternatives >= 0:
        top = peak_of(logits, vocab)
        exponentiate(logits, weights, vocab, top, 1)
        log_total = <float>log(tally(weights, vocab, 0, False))
        find_likeliest(logits, vocab, alternatives, tokens + 1)
    tokens[0] = row.given[0] if row.given else next_token(row, logits, weights, spare, vocab)
    for i in range(alternatives + 1 if tokens[0] >= 0 else 0):
        floats_at(&op.logprobs, index, 0)[i] = raw[tokens[i]] - top - log_total


cdef void run_sample(const void* arguments, Thread* t) noexcept nogil:
    cdef const Sample* op = <Sample*>arguments
    cdef isize padded = round_up(op.logits.width, LANES), index = t.rank
    cdef float* logits = take_floats(t, padded)
    cdef float* weights = take_floats(t, padded)
    cdef int32_t* spare = <int32_t*>take(t, padded * sizeof(int32_t))
    while index < t.rows.count:
        if t.rows.row[index].segment.sampled:
            sample_row(op, t.rows.row + index, index, logits, weights, spare)
        index = claim(t)
