"""The one request type under every protocol, and the options that the protocols share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from kp.errors import ContextError
from kp.request import Completion, Piece, Request, SamplingParams, bias_from_json
from kp.server.fields import Fields
from kp.server.wire import Json, event
from kp.text.chat import IF_ABLE

if TYPE_CHECKING:
    from kp.llm import LLM

MAX_N = 128
MAX_ANSWERS = 1024  # prompts times n
_MOST_ERROR_CHARACTERS = 2000  # a message may quote the value that it refuses

# Fields of SamplingParams that every protocol takes under their own names.
_NUMBERS = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# Models have one level of thinking, so an effort is a budget of tokens for it.
_EFFORTS = {"minimal": 512, "low": 2048, "medium": 8192, **dict.fromkeys(("high", "xhigh", "max", "none"))}
# Labels, billing and caching hints: none changes an answer.
_HARMLESS = {
    *("user", "metadata", "client_metadata", "safety_identifier", "user_profile_id", "workspace_id"),
    *("store", "service_tier", "speed", "inference_geo", "prediction", "stream_options", "diagnostics"),
    *("cache_control", "cache_prompt", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Options of OpenAI, Anthropic and other engines that would change an answer, with their neutral values.
_UNSUPPORTED: Json = {
    **dict.fromkeys(("audio", "functions", "function_call", "moderation", "web_search_options", "suffix")),
    **dict.fromkeys(("conversation", "max_tool_calls", "container", "mcp_servers", "compaction", "thread")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")),
    **dict.fromkeys(("grammar", "chat_template", "documents", "bad_words", "allowed_token_ids", "lora")),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds", "logits_processors")),
    **dict.fromkeys(("n_predict", "max_new_tokens", "samplers", "cache_salt")),
    **dict.fromkeys(("do_sample", "enable_thinking", "thinking_budget", "stop_regex", "ebnf")),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "continue_final_message"), False),
    **dict.fromkeys(("min_tokens", "mirostat", "n_probs", "top_a", "priority", "min_new_tokens"), 0),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("length_penalty", "repeat_penalty", "typical_p", "tfs_z", "num_beams"), 1),
    "top_n_sigma": -1,
    "add_generation_prompt": True,
    "background": False,
    "modalities": ["text"],
    "truncation": "disabled",
    "verbosity": "medium",
}
# What some protocols honour. The others refuse it, rather than take it for an unknown extra.
_ELSEWHERE: Json = {
    **dict.fromkeys(("prompt", "messages", "input", "system", "instructions", "previous_response_id")),
    **dict.fromkeys(("tools", "response_format", "stop", "stop_sequences", "chat_template_kwargs")),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "context_management")),
    **dict.fromkeys(("reasoning", "reasoning_effort", "thinking", "add_special_tokens")),
    **dict.fromkeys(("text", "output_config", "output_format")),
    **dict.fromkeys(("echo", "logprobs", "top_logprobs", "return_token_ids"), False),
    "n": 1,
    "best_of": 1,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


class Call(ABC):
    """One body's requests to the library, and how to write their answers in its protocol.

    Creating one tokenizes and compiles grammars. A stream is `opening`, `events` for each piece, and then
    `closing` or `failing`.
    """

    id_prefix: ClassVar[str]
    keep_alive: ClassVar[str] = ": keep-alive\n\n"

    def __init__(self, llm: LLM, body: Any, model: str | None = None) -> None:
        fields = Fields(body)
        asked = fields.get("model", str, "kp")
        self.llm, self.model = llm, model or asked
        self.id, self.created = new_id(self.id_prefix), int(time.time())
        self.stream = fields.get("stream", bool, False)
        fields.refuse(_UNSUPPORTED)
        self.requests = self._read(fields)
        fields.refuse({name: neutral for name, neutral in _ELSEWHERE.items() if not fields.was_read(name)})
        fields.finish(_HARMLESS)

    @abstractmethod
    def _read(self, body: Fields) -> list[Request]: ...

    @abstractmethod
    def response(self, completions: Sequence[Completion]) -> Json:
        """The body of an unstreamed reply, given a completion for each request."""

    def opening(self) -> str:
        return ""

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str:
        """What a piece of this request's answer adds to the stream; perhaps nothing."""

    @abstractmethod
    def closing(self, completions: Sequence[Completion]) -> str: ...

    def failing(self, status: int, error: BaseException) -> str:
        return event(self.error(status, error))

    @classmethod
    def error(cls, status: int, error: BaseException) -> Json:
        """An error's body, in OpenAI's shape."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        return {
            "error": {
                "message": str(error)[:_MOST_ERROR_CHARACTERS],
                "type": kinds.get(status, "server_error" if status >= 500 else "invalid_request_error"),
                "param": None,
                "code": "context_length_exceeded" if isinstance(error, ContextError) else None,
            }
        }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def read_sampling(body: Fields, stop: str = "stop", **decided: Any) -> SamplingParams:
    """`decided` holds the fields that the protocol spells in a way of its own."""
    values = body.present(*_NUMBERS, "stop_token_ids", "json_schema", "regex")
    values |= {name: value for name, value in decided.items() if value is not None}
    return SamplingParams(
        **values | body.present("thinking_token_budget"),
        logit_bias=bias_from_json(body.get("logit_bias", dict, {})) or None,
        stop=body.raw(stop) or None,
        ignore_eos=body.get("ignore_eos", bool, False),
        skip_special_tokens=body.get("skip_special_tokens", bool, True),
    )


def read_schema(shape: Fields, nested: bool = False) -> Json | None:
    """The schema that an output format asks for. Chat nests it under the name of the format's type."""
    kind = shape.choice("type", ("text", "json_object", "json_schema"), None if shape else "text")
    if kind == "json_schema":
        return (shape.child(kind) if nested else shape).need("schema", dict)
    return shape.get("schema", dict, {"type": "object"}) if kind == "json_object" else None


def read_effort(holder: Fields, name: str = "effort") -> str | None:
    return None if holder.raw(name) is None else holder.choice(name, _EFFORTS)


def read_budget(body: Fields, effort: str | None) -> int | None:
    return body.child("thinking").count("budget_tokens", 1) or _EFFORTS.get(effort or "")


def read_thinking(body: Fields, effort: str | None = None, insist: bool = False) -> Json:
    """Template options. Agents ask every model to think, so in their protocols that is only a wish."""
    on = True if insist else IF_ABLE
    options: Json = {}
    if effort is not None:
        options["thinking"] = effort != "none" and on
    if thinking := body.child("thinking"):
        options["thinking"] = (
            thinking.choice("type", ("enabled", "adaptive", "disabled")) != "disabled" and on
        )
    own = body.get("chat_template_kwargs", dict, {})
    return own if "enable_thinking" in own else options | own


def function_tool(tool: Fields, schema: str) -> Json:
    """A flat description of a tool, in the chat shape that the library takes."""
    function = {"name": tool.need("name", str), **tool.present("description")}
    if (parameters := tool.get(schema, dict)) is not None:
        function["parameters"] = parameters
    if tool.get("strict", bool):
        function["strict"] = True
    return {"type": "function", "function": function}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def join_text(parts: Sequence[Fields], kinds: Sequence[str] = ("text",)) -> str:
    """Blocks are paragraphs. Any part that is not text is refused."""
    for part in parts:
        part.choice("type", kinds)
    return "\n\n".join(part.need("text", str) for part in parts)
