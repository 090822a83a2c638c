"""One request's drafts from its own tokens, and how likely its drafts of either kind are to be right."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import count

# A match of at least this many tokens goes on about this often, before the request has shown its own ways.
_MATCHES = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.65, 6: 0.75, 10: 0.85, 16: 0.9, 32: 0.95}
_LENGTHS = [*_MATCHES]
# The same if its copies go on in different ways, if there is only one, and if several agree.
_PRIORS = [chance for p in _MATCHES.values() for chance in (0.6 * p, p + 0.15 * (1 - p), p + 0.4 * (1 - p))]
_PRIOR_WEIGHT, _LUCK_WEIGHT = 6, 3  # in observations

Match = Callable[["array[int]", int], tuple[int, list[int]]]  # see kernels/ngram.pxi


class Odds:
    """The recent share of hits in each of a few cases. How the priors have fared in all corrects each."""

    def __init__(self, priors: Sequence[float], memory: int) -> None:
        self._priors, self._keep = priors, 1 - 1 / memory
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)
        self._all_hits = self._expected_hits = self._all_tries = 0.0
        self._luck = 1.0  # the odds of a hit, over those that the priors gave

    def chance(self, case: int) -> float:
        prior = self._priors[case]
        prior *= self._luck / (prior * self._luck + 1 - prior)
        return (self._hits[case] + _PRIOR_WEIGHT * prior) / (self._tries[case] + _PRIOR_WEIGHT)

    def observe(self, case: int, hit: bool | None) -> None:
        """None only forgets, so that what has failed is tried again some time."""
        keep, tried = self._keep, hit is not None
        self._hits[case] = self._hits[case] * keep + bool(hit)
        self._tries[case] = self._tries[case] * keep + tried
        self._all_hits = self._all_hits * keep + bool(hit)
        self._expected_hits = self._expected_hits * keep + tried * self._priors[case]
        self._all_tries = self._all_tries * keep + tried
        self._luck = self._odds(self._all_hits) / self._odds(self._expected_hits)

    def _odds(self, hits: float) -> float:
        return (hits + _LUCK_WEIGHT) / (self._all_tries - hits + _LUCK_WEIGHT)


class Lookup:
    """Guesses that the tokens go on as they last did. Each guess is scored, whether it was run or not."""

    def __init__(self, tokens: array[int], match: Match) -> None:
        self._tokens, self._match = tokens, match
        self._odds = Odds(_PRIORS, memory=32)
        self._seen = len(tokens)
        self._length, self._nexts = match(tokens, _LENGTHS[-1])  # where each copy goes on

    def follow(self) -> float:
        """Take in the tokens that have been added. Returns the chance that the next guess is right."""
        tokens = self._tokens
        for token in tokens[self._seen :]:
            if self._nexts:
                self._odds.observe(self._case(self._length, self._nexts), tokens[self._nexts[0]] == token)
                self._length, self._nexts = self._length + 1, self._after(self._nexts, token)
        if not self._nexts:
            self._length, self._nexts = self._match(tokens, _LENGTHS[-1])
        self._seen = len(tokens)
        return self._odds.chance(self._case(self._length, self._nexts)) if self._nexts else 0

    def chances(self) -> Iterator[float]:
        """That each token of the draft is right, if those before it are. There is no end to them."""
        nexts = self._nexts
        for length in count(self._length):
            yield self._odds.chance(self._case(length, nexts))
            nexts = self._after(nexts, self._at(nexts[0]))

    def draft(self, size: int) -> list[int]:
        return [self._at(self._nexts[0] + offset) for offset in range(size)]

    def _at(self, index: int) -> int:
        """Past the end, the draft stands for the tokens, so a copy that reaches the end repeats."""
        tokens, start = self._tokens, self._nexts[0]
        return tokens[index if index < len(tokens) else start + (index - start) % (len(tokens) - start)]

    def _after(self, nexts: list[int], token: int) -> list[int]:
        return [index + 1 for index in nexts if self._at(index) == token]

    def _case(self, length: int, nexts: list[int]) -> int:
        support = 1 if len(nexts) == 1 else 2 if len({*map(self._at, nexts)}) == 1 else 0
        return 3 * (bisect_right(_LENGTHS, length) - 1) + support
