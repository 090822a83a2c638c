# Where a request's last tokens have come before.


def longest_match(const int32_t[::1] tokens, isize enough):
    """(index of the token that followed, length) of the latest of the longest earlier copies of the end of
    the tokens. Lengths count up to `enough`, and 0 means that the last token is new."""
    cdef const int32_t* first = &tokens[0]
    cdef isize count = tokens.shape[0], end = count - 1, length, best = 0, found = 0
    while end > 0 and best < enough:
        if first[end - 1] == first[count - 1]:
            length = 1
            while length < min(end, enough) and first[end - 1 - length] == first[count - 1 - length]:
                length += 1
            if length > best:
                best, found = length, end
        end -= 1
    return found, best
