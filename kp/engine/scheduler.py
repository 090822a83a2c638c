"""Continuous batching with chunked prefill: picks each step's tokens, and keeps their pages."""

from array import array
from collections import Counter, deque
from typing import NamedTuple

from kp.engine.pages import PagePool
from kp.engine.sequence import Sequence
from kp.errors import KpError
from kp.step import Chunk, Results

# Prompts this long expand a latent cache, which then costs less than attending to it absorbed. Nothing
# but the prompt's length decides, so that neither load nor cache hits change a request's results.
EXPAND_FROM = 170


class Work(NamedTuple):
    sequence: Sequence
    chunk: Chunk
    drafted: int  # of its tokens, the last

    @property
    def prompt_tokens(self) -> int:
        """Those beyond what decoding takes."""
        return len(self.chunk.tokens) // 4 - 1 - self.drafted


class Scheduler:
    """The oldest requests go first. When pages run out, the newest gives its own up and starts again."""

    def __init__(
        self, pages: int, page_tokens: int, step_tokens: int, step_outputs: int, reuse: bool, latent: bool
    ) -> None:
        self.pool = PagePool(pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._page_tokens, self._step_tokens, self._step_outputs = page_tokens, step_tokens, step_outputs
        self._reuse, self._latent = reuse, latent
        self.counts: Counter[str] = Counter()  # the counters of Stats

    @property
    def has_room(self) -> bool:
        return len(self.running) + len(self.waiting) < self._step_outputs

    @property
    def has_prompts(self) -> bool:
        return bool(self.waiting) or any(len(one.tokens) - one.computed > 1 for one in self.running)

    @property
    def decode_tokens(self) -> int:
        return sum(1 + len(sequence.draft) for sequence in self.running)

    @property
    def spare_outputs(self) -> int:
        """The rows that drafts may take, leaving one for each request and for one that may arrive.

        While there are prompts, which may want the logits of every position, they take only half.
        """
        return (self._step_outputs - len(self.running) - len(self.waiting) - 1) // (1 + self.has_prompts)

    def make_room(self, sequence: Sequence, drafted: int) -> int:
        """How much of a draft the request has pages for. It gets more only if they are plentiful."""
        self._grow(sequence, spare=len(self.running), ahead=drafted)
        return min(drafted, max(len(sequence.pages) * self._page_tokens - len(sequence.tokens), 0))

    def cached_tokens(self, sequence: Sequence) -> int:
        """How much of a new request's prompt the prefix cache has."""
        prefix, start = PagePool.ROOTS[self._expands(sequence)], 0
        while found := self.pool.find(prefix, sequence.tokens[start : start + self._page_tokens].tobytes()):
            prefix, start = found[1], start + self._page_tokens
        return start

    def schedule(self, prompt_tokens: int) -> list[Work]:
        """The next step, in the order that the program needs; empty only if nothing is left to do.

        It has a token and the draft of each running request, and at most this many more.
        """
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self.end(sequence)
        index = 0
        while index < len(self.running):
            if self._grow(self.running[index]):
                index += 1
            else:
                self._release(self.running[-1])
                self.waiting.appendleft(self.running.pop())
                self.counts["preemptions"] += 1

        work: list[Work] = []
        tokens, outputs = min(self.decode_tokens + prompt_tokens, self._step_tokens), self._step_outputs
        # Those with one token to go come first, so that prompts never hold up an answer.
        queue = deque(sorted(self.running, key=lambda sequence: len(sequence.tokens) - sequence.computed > 1))
        while tokens and outputs and (chosen := queue.popleft() if queue else self._admit()):
            chunk = self._cut(chosen, tokens, outputs)
            work.append(Work(chosen, chunk, len(chosen.draft)))
            # A layer writes the cache for all rows before any attends, so this step's own may share pages.
            self._offer_pages(chosen, chunk.position + len(chunk.tokens) // 4 - len(chosen.draft))
            tokens -= len(chunk.tokens) // 4
            outputs -= chunk.outputs
        return sorted(work, key=lambda item: item.chunk.expanded)

    def record(self, work: list[Work], results: Results) -> None:
        row = 0
        for sequence, chunk, drafted in work:
            length, accepted, failure = len(sequence.tokens), sequence.accepted, None
            try:
                done = chunk.outputs and sequence.accept(results, row, chunk.outputs)
            except KpError as error:
                done, failure = True, error
            accepted = sequence.accepted - accepted
            self.counts["generated_tokens"] += len(sequence.tokens) - length
            self.counts["drafted_tokens"] += drafted
            self.counts["accepted_tokens"] += accepted
            sequence.computed += len(chunk.tokens) // 4 - drafted + accepted
            if failure:
                for page in sequence.pages:
                    self.pool.forget(page)
            elif accepted:
                self._offer_pages(sequence, sequence.computed)
            if done:
                self.end(sequence, failure)
            row += chunk.outputs

    def end(self, sequence: Sequence, error: BaseException | None = None) -> None:
        if sequence.pages:
            self._release(sequence)
            self.running.remove(sequence)
        sequence.ended, sequence.error = True, error
        sequence.on_end()

    def _admit(self) -> Sequence | None:
        """Start the first in line, if there are pages for its tokens, and some for the others to grow."""
        while self.waiting and self.waiting[0].cancelled:
            self.end(self.waiting.popleft())
        if not self.waiting or len(self.running) == self._step_outputs:
            return None
        sequence = self.waiting[0]
        sequence.prefix = PagePool.ROOTS[self._expands(sequence)]
        while self._reuse and sequence.computed + self._page_tokens <= sequence.first_output:
            if not (found := self.pool.reuse(sequence.prefix, self._next_page_tokens(sequence))):
                break
            page, sequence.prefix = found
            sequence.pages.append(page)
            sequence.finished_pages += 1
            sequence.computed += self._page_tokens
        if not self._grow(sequence, spare=len(self.running) // 2):
            self._release(sequence)
            return None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.counts.update(prompt_tokens=sequence.prompt_length, cached_tokens=sequence.computed)
        self.running.append(self.waiting.popleft())
        return sequence

    def _offer_pages(self, sequence: Sequence, computed: int) -> None:
        """Only to requests that would compute them in the same form."""
        offered = min(computed, sequence.prompt_length) if self._expands(sequence) else computed
        while self._reuse and sequence.finished_pages < offered // self._page_tokens:
            page = sequence.pages[sequence.finished_pages]
            sequence.prefix = self.pool.finish(page, sequence.prefix, self._next_page_tokens(sequence))
            sequence.finished_pages += 1

    def _expands(self, sequence: Sequence) -> bool:
        return self._latent and sequence.prompt_length >= EXPAND_FROM

    def _grow(self, sequence: Sequence, spare: int = 0, ahead: int = 0) -> bool:
        needed = -(-(len(sequence.tokens) + ahead) // self._page_tokens) - len(sequence.pages)
        if needed > 0 and needed + spare > self.pool.available:
            return False
        for _ in range(needed):
            sequence.pages.append(self.pool.allocate())
        return True

    def _cut(self, sequence: Sequence, tokens: int, outputs: int) -> Chunk:
        start, prompt = sequence.computed, sequence.prompt_length
        expanded = start < prompt and self._expands(sequence)
        first = sequence.first_output
        stop = min(prompt if expanded else len(sequence.tokens), start + tokens, first + outputs)
        if len(sequence.draft) >= min(tokens, outputs):
            sequence.draft = []
        wanted = max(stop - first, 0) + len(sequence.draft)
        return Chunk(
            (sequence.tokens[start:stop] + array("i", sequence.draft)).tobytes(),
            start,
            sequence.pages.tobytes(),
            wanted,
            expanded,
            sequence.sampling() if wanted else None,
            sequence.tokens[min(stop, len(sequence.tokens) - 1)],
        )

    def _next_page_tokens(self, sequence: Sequence) -> bytes:
        start = sequence.finished_pages * self._page_tokens
        return sequence.tokens[start : start + self._page_tokens].tobytes()

    def _release(self, sequence: Sequence) -> None:
        while sequence.pages:  # last first, so that a prefix outlasts what follows it
            self.pool.release(sequence.pages.pop())
        sequence.computed, sequence.finished_pages, sequence.draft = 0, 0, []
