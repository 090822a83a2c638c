"""Whether two loads of one model compute the same."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.config import Config
from kp.engine.blueprint import Blueprint
from kp.engine.options import Options
from kp.engine.scheduler import EXPAND_FROM
from kp.errors import KpError
from kp.numa.topology import Seat, Topology
from kp.request import MAX_LOGPROBS, SamplingParams, TokenLogprob

if TYPE_CHECKING:
    from kp.llm import LLM

Floats = NDArray[np.float64]

# In fp32, plans differ only in the order of their sums.
MOST_RELATIVE_ERROR = 1e-4
# Other formats round differently in each plan, which then differ about as much as each does from fp32.
# A misplaced slice costs whole nats.
MOST_DIVERGENCE = 0.05

_PROMPT_TOKENS = (EXPAND_FROM + 10, 61, 23, 5)  # both forms of latent attention, and a page's edge in decode
_DECODE_STEPS = 12
CACHE_TOKENS = 1024  # holds them all at once


@dataclass(frozen=True)
class Answers:
    logits: NDArray[np.float32]  # [tokens of all prompts, vocabulary]
    decoded: list[list[TokenLogprob]]  # greedily, the prompts in one batch


@dataclass(frozen=True)
class Check:
    phase: str
    tokens: int
    measure: str
    value: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.value <= self.bound


def fits_in_fp32(config: Config, options: Options, topology: Topology, plans: Sequence[list[Seat]]) -> bool:
    with suppress(KpError):  # what else is wrong, the load reports
        for seats in plans:
            Blueprint(config, replace(options, weights="fp32"), topology, seats).check_memory()
        return True
    return False


def ask(llm: LLM) -> Answers:
    """The same random prompts on every call."""
    draw, room = random.Random(0), max(llm.max_context - 1 - _DECODE_STEPS, 1)
    prompts = [draw.choices(range(llm.vocab_size), k=min(length, room)) for length in _PROMPT_TOKENS]
    logits = np.concatenate([llm.logits(prompt) for prompt in prompts])
    params = SamplingParams(
        max_tokens=1 + _DECODE_STEPS,
        temperature=0,
        ignore_eos=True,
        logprobs=min(MAX_LOGPROBS, llm.vocab_size),
    )
    return Answers(logits, [completion.logprobs or [] for completion in llm.generate(prompts, params)])


def compare(reference: Answers, other: Answers, exact: bool) -> list[Check]:
    """By the largest error relative to the largest logit if `exact`, and otherwise by mean divergence."""
    largest = float(abs(reference.logits).max())

    def check(phase: str, pairs: Iterator[tuple[Floats, Floats]]) -> Check:
        if exact:
            errors = [float(abs(ours - theirs).max()) / largest for theirs, ours in pairs]
            return Check(phase, len(errors), "relative error", max(errors), MOST_RELATIVE_ERROR)
        nats = [divergence(*pair) for pair in pairs]
        return Check(phase, len(nats), "mean KL divergence", float(np.mean(nats)), MOST_DIVERGENCE)

    def rows(answers: Answers) -> Iterator[Floats]:
        return (row.astype(np.float64) if exact else log_softmax(row) for row in answers.logits)

    prefilled = zip(rows(reference), rows(other), strict=True)
    return [check("prefill", prefilled), check("decode", _decoded(reference, other))]


def log_softmax(logits: NDArray[np.float32]) -> Floats:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def divergence(reference: Floats, other: Floats) -> float:
    """KL(reference || other) in nats, from logprobs: in the form that also holds for part of a vocabulary."""
    p, q = np.exp(reference), np.exp(other)
    return float((p * (reference - other) - p + q).sum() / p.sum())


def _decoded(reference: Answers, other: Answers) -> Iterator[tuple[Floats, Floats]]:
    """Both logprobs of the reference's likeliest tokens, for as long as the answers have one past."""
    for answers in zip(reference.decoded, other.decoded, strict=True):
        for theirs, ours in zip(*answers, strict=True):
            wanted, listed = theirs.top, ours.top
            unlisted = min(listed.values())  # at the most
            yield np.array([*wanted.values()]), np.array([listed.get(token, unlisted) for token in wanted])
            if theirs.token_id != ours.token_id:  # a near tie, or the pair above fails
                break
