"""One request, as the engine sees it."""

import secrets
import time
from array import array
from collections.abc import Callable, Iterable

import numpy as np

from kp.engine.blueprint import STEP_OUTPUTS
from kp.errors import KpError
from kp.request import FinishReason, SamplingParams, TokenLogprob, Usage
from kp.step import Chunk, Results, Sampling

_NO_TOKEN = -2  # see kernels/sample.pxi


class Sequence:
    """The scheduler's fields, and what it takes to end. Subclasses say what is done with outputs.

    Once submitted it belongs to the engine's thread, until that calls `on_end`.
    """

    def __init__(self, prompt: Iterable[int], on_end: Callable[[], None]) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.on_end = on_end
        self.ended = False
        self.cancelled = False  # the one field that other threads may set
        self.watched = False  # somebody sees its tokens as they come
        self.error: BaseException | None = None
        self.computed = 0  # tokens whose cache is written
        self.pages = array("i")
        self.draft: list[int] = []  # guesses at the next tokens, which its next chunk verifies
        self.drafted = self.accepted = 0  # of those, so far
        self.guide: object = None  # stands for it in the engine's `Masks`, if not every token may follow
        self.finished_pages = 0
        self.prefix = 0  # the identity of the finished pages
        self.cached_tokens: int | None = None  # set at first admission

    def cancel(self) -> None:
        self.cancelled = True

    @property
    def first_output(self) -> int:
        """The first position whose logits are wanted."""
        return len(self.tokens) - 1

    @property
    def draft_room(self) -> int:
        """How many tokens are worth guessing now."""
        return 0

    def restrict(self, masks: list[bytes]) -> None:
        """Take what the engine's `Masks` gave for its guide."""

    def draft_chunk(self, draft: list[int], state: int) -> Chunk:
        """Has the draft layer guess the token after these guesses."""
        token, position = (draft or self.tokens)[-1], self.computed - 1 + len(draft)
        return Chunk(
            array("i", [token]).tobytes(), position, self.pages.tobytes(), 1, False, _GREEDY, token, state
        )

    def sampling(self) -> Sampling | None:
        return None

    def accept(self, results: Results, row: int, count: int) -> bool:
        """Take these rows of a step's results. True if the sequence is complete."""
        return True


class Scoring(Sequence):
    """Collects the logits of every position."""

    def __init__(self, prompt: Iterable[int], vocab_size: int, on_end: Callable[[], None]) -> None:
        super().__init__(prompt, on_end)
        self.logits = np.empty((self.prompt_length, vocab_size), np.float32)
        self._scored = 0

    @property
    def first_output(self) -> int:
        return self._scored

    def accept(self, results: Results, row: int, count: int) -> bool:
        logits = results["logits"][row : row + count]
        if not np.isfinite(logits).all():
            raise _not_finite()
        self.logits[self._scored : self._scored + count] = logits
        self._scored += count
        return self._scored == self.prompt_length


class Generation(Sequence):
    """Scores the prompt if asked, then samples until an end token, the length limit, or `on_token` says so.

    `on_token` hears of every sampled token, and may not raise.
    """

    def __init__(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        end_tokens: frozenset[int],
        max_context: int,
        on_token: Callable[[int], bool] | None,
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(prompt, on_end)
        self.finish_reason: FinishReason = "length"
        self.logprobs: list[TokenLogprob] | None = None if params.logprobs is None else []
        self.prompt_logprobs: list[TokenLogprob | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )
        self._params = params
        self._end_tokens = end_tokens
        most = max_context if params.max_tokens is None else params.max_tokens
        self._longest = min(self.prompt_length + most, max_context)
        self._on_token = on_token
        self._masks: list[bytes] = []
        self._submitted = self._first = self._last = time.perf_counter()
        self._sampling = _sampling(params, self.prompt_length)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    @property
    def usage(self) -> Usage:
        counts = self.prompt_length, len(self.tokens) - self.prompt_length, self.cached_tokens or 0
        return Usage(
            *counts,
            self._first - self._submitted,
            self._last - self._first,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
        )

    @property
    def first_output(self) -> int:
        return len(self.tokens) - 1 - self._unscored

    @property
    def _unscored(self) -> int:
        """How many of the prompt's tokens still want a logprob."""
        return self.prompt_length - len(self.prompt_logprobs) if self.prompt_logprobs else 0

    @property
    def draft_room(self) -> int:
        decoding = not self.ended and self.prompt_length <= self.computed == len(self.tokens) - 1
        return self._longest - len(self.tokens) - 1 if decoding else 0

    def restrict(self, masks: list[bytes]) -> None:
        self._masks, self.draft = masks, self.draft[: len(masks[1:])]
        if not masks:
            self.finish_reason = "stop"

    def sampling(self) -> Sampling:
        sampling = self._sampling
        if given := min(self._unscored, STEP_OUTPUTS):  # no step has more output rows
            start = self.first_output + 1
            sampling = sampling._replace(given=self.tokens[start : start + given].tobytes())
        if self._masks:
            sampling = sampling._replace(masks=(b"",) * given + (*self._masks[: 1 + len(self.draft)],))
        return sampling

    def accept(self, results: Results, row: int, count: int) -> bool:
        """The rows after a wrong guess are of another text."""
        draft, self.draft = self.draft, []
        self.drafted += len(draft)
        for index in range(count):
            right = [results["tokens"].item(row + index, 0)] == draft[index : index + 1]
            self.accepted += right
            if self._accept_row(results, row + index):
                return True
            if draft and not right:
                break
        return False

    def _accept_row(self, results: Results, row: int) -> bool:
        token = results["tokens"].item(row, 0)
        if token == _NO_TOKEN:
            raise KpError("logit_bias forbids every token that the answer's format allows next; loosen one.")
        if token < 0:
            raise _not_finite()
        if self.prompt_logprobs and self._unscored:
            self.prompt_logprobs.append(_scores(results, row, self._params.prompt_logprobs or 0))
            return False
        self._last = time.perf_counter()
        if len(self.tokens) == self.prompt_length:
            self._first = self._last
        if len(self.tokens) == self._longest:  # only the prompt was wanted
            return True
        self.tokens.append(token)
        if self.logprobs is not None:
            self.logprobs.append(_scores(results, row, self._params.logprobs or 0))
        if (self._on_token and self._on_token(token)) or token in self._end_tokens:
            self.finish_reason = "stop"
            return True
        return len(self.tokens) >= self._longest


def _sampling(params: SamplingParams, prompt_length: int) -> Sampling:
    names = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
    settings = {name: float(getattr(params, name) or 0) for name in names} | {
        "seed": secrets.randbits(64) if params.seed is None else params.seed % 2**64,
        "top_k": min(max(params.top_k or 0, 0), 2**31),
        "logprobs": -1 if params.logprobs is None else params.logprobs,
        "given_logprobs": params.prompt_logprobs or 0,
        "prompt_length": prompt_length,
    }
    bias = params.logit_bias or {}
    return Sampling(settings, array("i", bias).tobytes(), array("f", bias.values()).tobytes())


_GREEDY = _sampling(SamplingParams(temperature=0).with_defaults({}), 0)


def _scores(results: Results, row: int, alternatives: int) -> TokenLogprob:
    stop = 1 + min(alternatives, results["logits"].shape[1])
    tokens, scores = (results[name][row, :stop].tolist() for name in ("tokens", "logprobs"))
    return TokenLogprob(tokens[0], scores[0], dict(zip(tokens[1:], scores[1:], strict=True)))


def _not_finite() -> KpError:
    return KpError(
        "the model's logits are not finite; its files may be damaged, or overflow fp16, in which case "
        "choose other weights."
    )
