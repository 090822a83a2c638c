"""Decides, by trying both, whether a host's own rows should run their experts while the others' travel.

That hides a slow link, but reads the experts' weights twice, which costs most when they have few rows.
Either way the results have the same bits.
"""

import math
from dataclasses import dataclass

_SURELY_FROM = 32  # rows for each expert on each host, from which arithmetic hides the second reading
_MOST_STEPS_APART = 64  # trials


@dataclass
class _Record:
    gain: float = 0.0  # the logarithm of how much quicker early steps were, fading
    steps: int = 0
    next_trial: int = 1


class Overlap:
    """A trial is the other choice, on a step with the same rows as the one before."""

    def __init__(self, rows_per_token: float) -> None:
        """`rows_per_token` is what a token of the cluster adds to one expert from one host."""
        self._rows_per_token = rows_per_token
        self._records: dict[int, _Record] = {}  # by the size of a step, in powers of two
        self._before = 0, False, 0.0  # tokens, early, seconds

    def choose(self, tokens: int) -> bool:
        if tokens * self._rows_per_token >= _SURELY_FROM:
            return True
        record = self._records.setdefault(tokens.bit_length(), _Record())
        record.steps += 1
        if record.steps > record.next_trial and tokens == self._before[0]:
            record.next_trial = record.steps + min(record.steps - 1, _MOST_STEPS_APART)
            return not self._before[1]
        return record.gain > 0

    def record(self, tokens: int, early: bool, seconds: float) -> None:
        if self._before[:2] == (tokens, not early) and (record := self._records.get(tokens.bit_length())):
            record.gain = 0.7 * record.gain + math.log(self._before[2] / seconds) * (1 if early else -1)
        self._before = tokens, early, seconds
