# Choosing experts, all in fp32.

cdef struct Route:
    View logits  # [rows][experts]
    View out  # [rows][top_k copies of experts, then their gates]
    uintptr_t first_copy  # an int32 for each expert, and one more
    uintptr_t visits  # 0, or a count for each copy, which rises
    uintptr_t pairs  # 0, or [experts][experts]: rises for a pair that a row chose, in either order
    bint uniform  # ignore the scores, and deal the experts out in turn: only for measuring
    uintptr_t bias  # 0, or a float for each expert that counts for choosing alone
    bint sigmoid  # else softmax
    bint renormalize
    isize groups, kept_groups
    bint by_best_two  # a group ranks by the sum of its best two, else by its best
    float factor


cdef inline isize take_best(const float* scores, char* closed, isize count) noexcept nogil:
    """Close the best open index, the first among equals. There is always one, even among NaNs."""
    cdef isize i, best = 0
    while closed[best]:
        best += 1
    cdef float top = scores[best]
    for i in range(best + 1, count):
        if (scores[i] > top) & (closed[i] == 0):
            best, top = i, scores[i]
    closed[best] = 1
    return best


cdef float group_rank(const float* scores, isize count, bint by_best_two) noexcept nogil:
    cdef float first = -INFINITY, second = -INFINITY
    cdef isize i
    for i in range(count):
        second = max(second, min(first, scores[i]))
        first = max(first, scores[i])
    return first + second if by_best_two else first


cdef inline int32_t copy_for(const Row* row, const int32_t* first) noexcept nogil:
    """One of first[0] to first[1] - 1, by the row alone: a choice by load would change the order of sums."""
    if first[1] - first[0] == 1:
        return first[0]
    return first[0] + <int32_t>(mix(mix(row.token) + row.position) % <uint64_t>(first[1] - first[0]))


cdef void run_route(const void* arguments, Thread* t) noexcept nogil:
    cdef const Route* op = <Route*>arguments
    cdef isize experts = op.logits.width, top_k = op.out.width // 2, size = experts // op.groups
    cdef float* scores = take_floats(t, round_up(experts, LANES))
    cdef float* ranks = take_floats(t, experts)
    cdef float* group_ranks = take_floats(t, op.groups)
    cdef char* closed = <char*>take(t, experts)
    cdef char* groups_closed = <char*>take(t, op.groups)
    cdef isize row, i, j, expert
    cdef int32_t* ids
    cdef float* gates
    cdef float total
    for row in range(first_of(t, t.rows.count), stop_of(t, t.rows.count)):
        memcpy(scores, at(&op.logits, row, 0), experts * sizeof(float))
        fill(scores, experts, round_up(experts, LANES), -INFINITY)
        total = 1
        if op.sigmoid:
            for i from 0 <= i < experts by LANES:
                v_store(scores + i, v_sigmoid(v_load(scores + i)))
        else:
            total = exponentiate(scores, scores, experts, peak_of(scores, experts), 1)
        for i in range(experts):
            scores[i] /= total
            ranks[i] = scores[i] + ((<float*>op.bias)[i] if op.bias else <float>0)

        memset(closed, op.kept_groups < op.groups, experts)
        if op.kept_groups < op.groups:
            memset(groups_closed, 0, op.groups)
            for i in range(op.groups):
                group_ranks[i] = group_rank(ranks + i * size, size, op.by_best_two)
            for i in range(op.kept_groups):
                memset(closed + take_best(group_ranks, groups_closed, op.groups) * size, 0, size)

        ids = <int32_t*>at(&op.out, row, 0)
        gates = <float*>ids + top_k
        total = 1e-20
        for i in range(top_k):
            ids[i] = <int32_t>take_best(ranks, closed, experts)
            total += scores[ids[i]]
            for j in range(i + 1 if op.pairs else 0):
                atomic_count(<uint64_t*>op.pairs + ids[j] * experts + ids[i])
        for i in range(top_k):
            gates[i] = scores[ids[i]] * (op.factor / total if op.renormalize else op.factor)
            expert = (t.rows.first + row + i * experts // top_k) % experts if op.uniform else ids[i]
            ids[i] = copy_for(t.rows.row + row, <int32_t*>op.first_copy + expert)
            if op.visits:
                atomic_count(<uint64_t*>op.visits + ids[i])
