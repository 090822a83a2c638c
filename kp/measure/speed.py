"""Prefill and decode speed on random tokens, beside what the machine's limits allow."""

import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, Literal

from kp.engine import cost
from kp.errors import KpError
from kp.request import SamplingParams, Usage

if TYPE_CHECKING:
    from kp.llm import LLM

Phase = Literal["prefill", "decode"]

WARM_UP_TOKENS = 512  # enough to touch every expert and the largest buffers, and so pay for page faults


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    ceiling: float
    share_of_ceiling: float
    weight_bytes_per_second: float  # if routing is uniform, and a step reads each weight once


@dataclass(frozen=True)
class Round:
    limits: cost.Limits
    speeds: dict[Phase, Speed]
    profiles: dict[Phase, dict[str, float]]  # seconds by op, of all the prefill and of one decode step
    drafted_tokens: float
    accepted_tokens: float


def warm_up(llm: LLM, lengths: Sequence[int]) -> None:
    _generate(llm, _random_prompts(llm, [min(length, WARM_UP_TOKENS) for length in lengths]), steps=1)


def measure(llm: LLM, lengths: Sequence[int], steps: int, apart: bool = False) -> Round:
    """Prefill new prompts of these lengths together, decode `steps` tokens for each, and measure the limits.

    `apart` keeps the phases from sharing steps, as a profile needs, and a batch of long prompts: decoding
    then resumes from each prompt's last whole page, so the prefix cache must be on.
    """
    prompts = _random_prompts(llm, lengths)
    profiles: dict[Phase, dict[str, float]] = {}
    llm.take_profile()
    prefilled = decoded = _generate(llm, prompts, 0 if apart else steps)
    if apart:
        profiles["prefill"] = llm.take_profile()
        page = llm.host.blueprint.page_tokens
        prompts = [[*prompt[: len(prompt) // page * page], prompt[-1]] for prompt in prompts]
        decoded = _generate(llm, prompts, steps)
        if any(usage.cached_tokens != usage.prompt_tokens - 1 for usage in decoded):
            raise KpError(f"the cache did not keep {len(prompts)} prompts; raise cache_tokens.")
        taken = 1 + steps - min(usage.accepted_tokens for usage in decoded)
        profiles["decode"] = {op: seconds / taken for op, seconds in llm.take_profile().items()}
    limits, batch = llm.measure_limits(), len(lengths)

    def speed(rate: float, load: cost.Load) -> Speed:
        ceiling = llm.ceiling(limits, *load[:3])
        load = load._replace(hosts=llm.host.blueprint.design.spread.hosts)
        read = cost.weight_bytes_read(llm.host.blueprint.whole_layout, load)
        return Speed(rate, ceiling, rate / ceiling, rate * read / (batch * load.new_tokens))

    rate = sum(lengths) / max(usage.first_token_seconds for usage in prefilled)
    speeds: dict[Phase, Speed] = {"prefill": speed(rate, cost.Load(batch, 0, sum(lengths) // batch))}
    if steps:
        context = sum(map(len, prompts)) // batch + steps // 2
        speeds["decode"] = speed(decode_speed(decoded), cost.Load(batch, context, 1))
    return Round(
        limits,
        speeds,
        profiles,
        sum(u.drafted_tokens for u in decoded),
        sum(u.accepted_tokens for u in decoded),
    )


def medians(rounds: Sequence[Round]) -> Round:
    """Figure by figure, so that a share sets a speed against the limits of its own round."""
    return Round(
        cost.Limits(*_medians([astuple(one.limits) for one in rounds])),
        {
            phase: Speed(*_medians([astuple(one.speeds[phase]) for one in rounds]))
            for phase in rounds[0].speeds
        },
        {
            phase: {op: median(one.profiles[phase][op] for one in rounds) for op in profile}
            for phase, profile in rounds[0].profiles.items()
        },
        *_medians([(one.drafted_tokens, one.accepted_tokens) for one in rounds]),
    )


def decode_speed(usages: list[Usage]) -> float:
    """Tokens a second from the last request's first token until any request ends.

    Requests that are prefilled sooner decode during the others' prefill, and then end sooner too, in
    waves a step apart. Each wave after the first is a step of the last request's outside this span.
    """
    if any(usage.accepted_tokens for usage in usages):  # they end apart, so all their time counts
        return overall_speed(usages)
    start = max(usage.first_token_seconds for usage in usages)
    ends = sorted(usage.first_token_seconds + usage.decode_seconds for usage in usages)
    steps = usages[0].completion_tokens - 1
    if ends[0] <= start:
        raise KpError(f"kp did not run {len(usages)} requests at once; raise cache_tokens.")
    shortest_step = (ends[0] - start) / steps / len(usages)  # no step is quicker than one token's share
    steps -= sum(later - earlier > shortest_step for earlier, later in pairwise(ends))
    return len(usages) * steps / (ends[0] - start)


def overall_speed(usages: list[Usage]) -> float:
    """Tokens a second from any request's first token until all have ended."""
    start = min(usage.first_token_seconds for usage in usages)
    end = max(usage.first_token_seconds + usage.decode_seconds for usage in usages)
    return sum(usage.completion_tokens - 1 for usage in usages) / (end - start)


def _medians(rows: Sequence[Sequence[float]]) -> list[float]:
    return [median(column) for column in zip(*rows, strict=True)]


def _random_prompts(llm: LLM, lengths: Sequence[int]) -> list[list[int]]:
    return [random.choices(range(llm.vocab_size), k=length) for length in lengths]


def _generate(llm: LLM, prompts: list[list[int]], steps: int) -> list[Usage]:
    if (needed := max(map(len, prompts)) + 1 + steps) > llm.max_context:
        raise KpError(
            f"the run needs a context of {needed:,} tokens, and has {llm.max_context:,}; "
            "shorten it, or raise max_context."
        )
    params = SamplingParams(max_tokens=1 + steps, temperature=1.0, ignore_eos=True)
    return [completion.usage for completion in llm.generate(prompts, params)]
