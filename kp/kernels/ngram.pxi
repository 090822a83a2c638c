# Where a request's last tokens have come before.

cdef enum:
    MOST_COPIES = 8


def longest_matches(const int32_t[::1] tokens, isize enough):
    """The length of the longest earlier copies of the end of the tokens, counted up to `enough`, and the index
    of the token that followed each of the latest few, the latest first. (0, []) if the last token is new."""
    cdef const int32_t* first = &tokens[0]
    cdef isize[MOST_COPIES] ends
    cdef isize count = tokens.shape[0], end = count - 1, length, best = 0, found = 0
    while end > 0 and not (best == enough and found == MOST_COPIES):
        if first[end - 1] == first[count - 1]:
            length = 1
            while length < min(end, enough) and first[end - 1 - length] == first[count - 1 - length]:
                length += 1
            if length > best:
                best, found = length, 0
            if length == best and found < MOST_COPIES:
                ends[found] = end
                found += 1
        end -= 1
    return best, [ends[i] for i in range(found)]
