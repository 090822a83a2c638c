"""Chooses, after each step, the drafts that the next one verifies.

A draft only adds rows to a step, and a row's logits and draw depend on nothing but the tokens before it. So
an answer is the same whatever is drafted, and only its speed is at stake here.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from itertools import accumulate, islice, takewhile
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kp import isa
from kp.engine.guess import Lookup, Odds
from kp.engine.scheduler import Scheduler, Work
from kp.engine.sequence import Sequence
from kp.engine.step_cost import StepCost
from kp.step import Chunk, Results

MOST_DRAFTED = 31  # tokens for one request in one step
MTP_PRIORS = 0.8, 0.6, 0.5  # that each further token from the draft layer is right
_WORTH_A_LOOK = 0.7  # of the first extra row's cost: a draft whose first token has less chance is not weighed
_HOPELESS = 0.05
_MARGIN = 1.06  # the gain that a step must promise, for what the estimates miss


@dataclass
class _Record:
    lookup: Lookup | None
    mtp: Odds
    drafted: list[int] = field(default_factory=list)  # by the draft layer, for the step in flight
    length: int = 0  # of the tokens when it did


class _Offer(NamedTuple):
    host: int
    sequence: Sequence
    state: int | None  # for the draft layer: the row of the last step that the request's last token came from
    chances: list[float]  # that each token of the draft is accepted


class Speculation:
    def __init__(self, ngram: bool, mtp: Callable[[list[list[Chunk]]], list[Results]] | None) -> None:
        """`mtp` runs a draft step."""
        self._ngram, self._mtp, self._match = ngram, mtp, isa.core().longest_matches
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._odds = Odds(MTP_PRIORS, memory=256)  # over all requests
        self._costs: dict[int, StepCost] = defaultdict(StepCost)  # by the batch, in powers of two
        self._before = 0, 1.0, 0.0  # the last step's requests, rows for each, and seconds
        self._draft_share = 0.05  # a draft step's time over a plain step's

    def propose(self, schedulers: Many[Scheduler], works: Many[list[Work]], seconds: float) -> None:
        """Once a step of this length has been recorded."""
        self._time(works, seconds)
        batch = sum(len(scheduler.running) for scheduler in schedulers)
        least = _WORTH_A_LOOK * self._costs[batch.bit_length()].first_slope
        if not (
            offers := [offer for host, work in enumerate(works) for offer in self._offers(host, work, least)]
        ):
            return
        counts = self._choose(offers, batch, [scheduler.spare_outputs for scheduler in schedulers])
        drafts = [
            self._lookup(offer.sequence).draft(count) if count and offer.state is None else []
            for offer, count in zip(offers, counts, strict=True)
        ]
        self._run_layer(offers, counts, drafts, schedulers)
        for offer, draft in zip(offers, drafts, strict=True):
            if draft:
                offer.sequence.draft = draft[: schedulers[offer.host].make_room(offer.sequence, len(draft))]

    def _time(self, works: Many[list[Work]], seconds: float) -> None:
        items = [item for work in works for item in work]
        batch = 0 if any(item.prompt_tokens for item in items) else len(items)
        growth = 1 + sum(item.drafted for item in items) / len(items)
        if batch and batch == self._before[0] and growth != self._before[1]:
            self._costs[batch.bit_length()].learn(self._before[1], growth, seconds / self._before[2])
        self._before = batch, growth, seconds

    def _offers(self, host: int, work: list[Work], least: float) -> Iterator[_Offer]:
        row = 0
        for sequence, chunk, _ in work:
            first, row = row, row + len(chunk.tokens) // 4
            if not (room := min(sequence.draft_room, MOST_DRAFTED)):
                continue
            record = self._record(sequence)
            kinds: list[tuple[int | None, Iterable[float]]] = []
            if record.lookup and record.lookup.follow() > least:
                kinds.append((None, record.lookup.chances()))
            if self._mtp:
                self._score(record, sequence)
            if self._mtp and record.mtp.chance(0) > least:
                state = first + sequence.computed - 1 - chunk.position
                kinds.append((state, map(record.mtp.chance, range(len(MTP_PRIORS)))))
            offers = (_Offer(host, sequence, state, _accepted(chances, room)) for state, chances in kinds)
            if kinds and (best := max(offers, key=lambda offer: sum(offer.chances[:2]))).chances:
                yield best

    def _choose(self, offers: list[_Offer], batch: int, room: list[int]) -> list[int]:
        """How much of each offer to take: the likeliest tokens, as many as give the most tokens a second."""
        counts, taken = [0] * len(offers), []
        ranked = sorted(
            (-chance, depth, i)
            for i, offer in enumerate(offers)
            for depth, chance in enumerate(offer.chances)
        )
        for chance, depth, index in ranked:
            if room[offers[index].host] > 0:
                room[offers[index].host] -= 1
                taken.append((-chance, 0 if offers[index].state is None else depth + 1, index))
        if taken:
            chances, depths, indexes = zip(*taken, strict=True)
            times = self._costs[batch.bit_length()].relative(1 + np.arange(1, len(taken) + 1) / batch)
            gains = (1 + np.cumsum(chances) / batch) / (
                times + self._draft_share * np.maximum.accumulate(depths)
            )
            for index in indexes[: gains.argmax() + 1] if gains.max() > _MARGIN else ():
                counts[index] += 1
        return counts

    def _run_layer(
        self, offers: list[_Offer], counts: list[int], drafts: list[list[int]], schedulers: Many[Scheduler]
    ) -> None:
        """Fill in the drafts of the draft layer, a token at a step."""
        states = {i: offer.state for i, offer in enumerate(offers) if offer.state is not None and counts[i]}
        for i in states:
            counts[i] = schedulers[offers[i].host].make_room(offers[i].sequence, counts[i])
        while states := {i: state for i, state in states.items() if len(drafts[i]) < counts[i]}:
            assert self._mtp
            start = time.perf_counter()
            chunks: list[list[Chunk]] = [[] for _ in schedulers]
            for i, state in states.items():
                states[i] = len(chunks[offers[i].host])
                chunks[offers[i].host].append(offers[i].sequence.draft_chunk(drafts[i], state))
            results = self._mtp(chunks)
            for i, row in states.items():
                drafts[i].append(max(results[offers[i].host]["tokens"].item(row, 0), 0))
                record = self._records[offers[i].sequence]
                record.drafted, record.length = drafts[i], len(offers[i].sequence.tokens)
            if self._before[0]:
                plain = self._before[2] / self._costs[self._before[0].bit_length()].relative(
                    np.array(self._before[1:2])
                )
                self._draft_share += 0.1 * (
                    min((time.perf_counter() - start) / plain[0], 1) - self._draft_share
                )

    def _record(self, sequence: Sequence) -> _Record:
        if sequence not in self._records:
            lookup = Lookup(sequence.tokens, self._match) if self._ngram else None
            priors = [*map(self._odds.chance, range(len(MTP_PRIORS)))]
            self._records[sequence] = _Record(lookup, Odds(priors, memory=32))
        return self._records[sequence]

    def _lookup(self, sequence: Sequence) -> Lookup:
        lookup = self._records[sequence].lookup
        assert lookup
        return lookup

    def _score(self, record: _Record, sequence: Sequence) -> None:
        """A token counts only if those before it were right."""
        hits = [a == b for a, b in zip(record.drafted, sequence.tokens[record.length :], strict=False)]
        for depth in range(len(MTP_PRIORS)):
            for odds in (record.mtp, self._odds):
                odds.observe(depth, hits[depth] if depth < len(hits) and all(hits[:depth]) else None)
        record.drafted = []


def _accepted(chances: Iterable[float], most: int) -> list[float]:
    return [*takewhile(lambda chance: chance >= _HOPELESS, islice(accumulate(chances, mul), most))]
