"""One request's drafts from its own tokens, and how likely its drafts of either kind are to be right."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

# A match of at least this many tokens goes on about this often, before the request has shown its own ways.
_MATCHES = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.65, 6: 0.75, 10: 0.85, 16: 0.9, 32: 0.95}
_LENGTHS = [*_MATCHES]
_TRUSTED_FROM = 6  # tokens, from which a match that goes on is followed without looking for a longer one
_PRIOR_WEIGHT = 6  # in observations

Match = Callable[["array[int]", int], tuple[int, int]]  # see kernels/ngram.pxi


class Odds:
    """The recent share of hits in each of a few cases."""

    def __init__(self, priors: Sequence[float], memory: int) -> None:
        self._priors, self._keep = priors, 1 - 1 / memory
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)

    def chance(self, case: int) -> float:
        return (self._hits[case] + _PRIOR_WEIGHT * self._priors[case]) / (self._tries[case] + _PRIOR_WEIGHT)

    def observe(self, case: int, hit: bool | None) -> None:
        """None only forgets, so that what has failed is tried again some time."""
        self._hits[case] = self._hits[case] * self._keep + bool(hit)
        self._tries[case] = self._tries[case] * self._keep + (hit is not None)


class Lookup:
    """Guesses that the tokens go on as they did before. Each guess is scored, whether it was run or not."""

    def __init__(self, tokens: "array[int]", match: Match) -> None:
        self._tokens, self._match = tokens, match
        self._odds = Odds([*_MATCHES.values()], memory=32)
        self._seen = len(tokens)
        self._next, self._length = match(tokens, _LENGTHS[-1])

    def follow(self) -> float:
        """Take in the tokens that have been added. Returns the chance that the next guess is right."""
        tokens = self._tokens
        for index in range(self._seen, len(tokens)):
            if self._length:
                self._odds.observe(_case(self._length), hit := tokens[self._next] == tokens[index])
                self._next, self._length = self._next + 1, self._length + 1 if hit else 0
        if self._seen < len(tokens) and self._length < _TRUSTED_FROM:
            self._next, self._length = self._match(tokens, _LENGTHS[-1])
        self._seen = len(tokens)
        return self._odds.chance(_case(self._length)) if self._length else 0

    def chances(self) -> Iterator[float]:
        """That each token of the draft is right, if those before it are. There is no end to them."""
        length = self._length
        while length:
            yield self._odds.chance(_case(length))
            length += 1

    def draft(self, count: int) -> list[int]:
        """A match that reaches the end of the tokens repeats."""
        period = self._tokens[self._next : self._next + count].tolist()
        return (period * count)[:count]


def _case(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1
