"""What a caller asks for, and what comes back."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, Protocol

from kp.errors import KpError

if TYPE_CHECKING:
    from kp.text.grammar import Grammar
    from kp.text.parser import Syntax

MAX_LOGPROBS = 20
LEAST_LOGPROB = -9999.0  # in JSON, which has no infinity; it is OpenAI's too
MAX_LOGIT_BIAS = 1024
MAX_STOPS, MAX_STOP_LENGTH = 256, 4096  # each is looked for after every token
MAX_REGEX = 1 << 16

_SURROGATE = re.compile("[\ud800-\udfff]")

FinishReason = Literal["stop", "length", "tool_calls"]
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

# name -> (type, lowest, highest)
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "thinking_token_budget": (Integral, 1, math.inf),
    "temperature": (Real, 0, 1e6),
    "top_k": (Integral, -1, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}
# What applies when neither the caller nor generation_config.json says.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    """Refuse anything but a number of this kind from low to high."""
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= number <= high:
        noun = "a whole number" if kind is Integral else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise KpError(f"{name} is {value!r}; give {noun} {bounds}.")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise KpError(f"{name} is {value!r}; choose from {', '.join(choices)}.")


def bias_from_json(bias: Mapping[str, Any]) -> dict[int, Any]:
    try:
        return {int(token): add for token, add in bias.items()}
    except ValueError:
        raise KpError('logit_bias has a key that is no token id; give it as {"42": -1.5}.') from None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. What is None comes from the model's generation_config.json."""

    max_tokens: int | None = None  # None: until the context is full
    thinking_token_budget: int | None = None  # reasoning is closed after this many of them
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 and -1 keep every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # counts the prompt and the output
    presence_penalty: float = 0.0  # these two count the output alone
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each chosen token
    prompt_logprobs: int | None = None  # the same for the prompt's tokens; max_tokens may then be 0
    skip_special_tokens: bool = True
    json_schema: Mapping[str, Any] | None = None  # the answer is JSON that fits it
    regex: str | None = None  # the whole answer matches it

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.prompt_logprobs is None:
            check_number("max_tokens", self.max_tokens, Integral, 1)
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, *limits)
                plain = int if limits[0] is Integral else float  # not NumPy's
                object.__setattr__(self, name, plain(value))
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise KpError(f"stop is {self.stop!r}; give a string or a list of non-empty strings.")
        if len(self.stop_strings) > MAX_STOPS or any(
            len(text) > MAX_STOP_LENGTH for text in self.stop_strings
        ):
            raise KpError(f"stop is too large; give at most {MAX_STOPS} of {MAX_STOP_LENGTH:,} characters.")
        if not isinstance(self.stop_token_ids, Sequence | None):
            raise KpError(f"stop_token_ids is {self.stop_token_ids!r}; give a list of token ids.")
        bias = {} if self.logit_bias is None else self.logit_bias
        if not isinstance(bias, Mapping) or len(bias) > MAX_LOGIT_BIAS:
            raise KpError(f"logit_bias must map at most {MAX_LOGIT_BIAS} token ids to numbers.")
        if self.logit_bias is not None:  # the kernels trust what is checked, so it must not change later
            object.__setattr__(self, "logit_bias", dict(bias))
        for token, value in bias.items():
            check_number(f"logit_bias[{token!r}]", value, Real, -math.inf, 1e6)
        if not isinstance(self.json_schema, Mapping | None):
            raise KpError(f"json_schema is {type(self.json_schema).__name__}; give the schema as a dict.")
        if not isinstance(self.regex, str | None):
            raise KpError(f"regex is {type(self.regex).__name__}; give the pattern as a string.")
        if self.regex is not None and (len(self.regex) > MAX_REGEX or _SURROGATE.search(self.regex)):
            raise KpError(f"regex is not usable; give valid Unicode of at most {MAX_REGEX:,} characters.")
        if self.json_schema is not None and self.regex is not None:
            raise KpError("json_schema and regex are both set; give one of them.")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def with_defaults(self, generation: Mapping[str, Any]) -> SamplingParams:
        """Fill what is unset from a generation_config.json."""
        defaults = _NEUTRAL | {
            name: generation[name] for name in _NEUTRAL if generation.get(name) is not None
        }
        if generation.get("do_sample") is False:
            defaults["temperature"] = 0.0
        unset: dict[str, Any] = {
            name: value for name, value in defaults.items() if getattr(self, name) is None
        }
        return replace(self, **unset)


@dataclass(frozen=True)
class Request:
    """What `LLM.prepare` makes of a prompt. That LLM takes it any number of times."""

    token_ids: tuple[int, ...]
    params: SamplingParams  # with the model's defaults filled in
    # The rest is the LLM's own.
    syntax: Syntax = field(repr=False)
    grammar: Grammar | None = field(repr=False)
    checked_for: tuple[int, int] = field(repr=False)  # a vocabulary's size, and a context's

    def with_seed(self, seed: int | None) -> Request:
        return replace(self, params=replace(self.params, seed=seed))


class Handle(Protocol):
    """A submitted request."""

    def cancel(self) -> None:
        """Stop it, from any thread. It may be over already."""


@dataclass(frozen=True)
class TokenLogprob:
    """One token, scored by the model itself: before penalties, bias and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens taken from the prefix cache
    first_token_seconds: float = field(compare=False)  # from submission
    decode_seconds: float = field(compare=False)  # from the first token to the last
    reasoning_tokens: int = 0  # part of completion_tokens
    drafted_tokens: int = field(default=0, compare=False)  # guessed ahead, and verified
    accepted_tokens: int = field(default=0, compare=False)  # of those, the right ones

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Completion:
    text: str  # empty if the model has no tokenizer
    token_ids: list[int]  # an end token is listed here, and left out of the text
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    usage: Usage
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape
    stop_string: str | None = None  # the one that ended the answer
    prompt_logprobs: list[TokenLogprob | None] | None = None  # nothing predicts the first token


@dataclass(frozen=True)
class ToolCallDelta:
    """Part of a streamed tool call. Only a call's first part has its id and name."""

    index: int
    id: str | None
    name: str | None
    arguments: str  # more of a JSON string


@dataclass(frozen=True)
class Piece:
    """What is new in a streamed answer. The pieces join to the completion, which the last one carries."""

    text: str
    completion: Completion | None = None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
