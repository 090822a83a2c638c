"""Anthropic's /v1/messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kp.errors import KpError
from kp.request import Completion, Request, Usage
from kp.server.blocks import Block, BlocksCall, blocks_of
from kp.server.call import (
    function_tool,
    join_text,
    read_budget,
    read_effort,
    read_sampling,
    read_schema,
    read_thinking,
    tool_call,
)
from kp.server.fields import Fields
from kp.server.wire import Json, loads, named_event
from kp.text.chat import SWITCHES
from kp.text.formats import END_THINK, to_json

if TYPE_CHECKING:
    from kp.llm import LLM

_BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
}
# kind -> the type of its deltas, and their field
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool": ("input_json_delta", "partial_json"),
}
_ERRORS = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class MessagesCall(BlocksCall):
    id_prefix = "msg_"
    keep_alive = named_event("ping")

    def _read(self, body: Fields) -> list[Request]:
        messages, options = read_conversation(self.llm, body)
        for edit in body.child("context_management").children("edits"):
            edit.choice("type", ("clear_thinking_20251015",))  # the chat template decides about old thinking
        output = body.child("output_config")
        shape = output.child("format") or body.child("output_format")
        params = read_sampling(
            body,
            "stop_sequences",
            max_tokens=body.count("max_tokens", 1),
            thinking_token_budget=read_budget(body, read_effort(output)),
            json_schema=read_schema(shape),
        )
        if messages[-1]["role"] != "assistant":
            return [self.llm.prepare(messages, params, **options)]
        # A last turn of the assistant's is the start of its answer.
        *messages, start = messages
        thinks = any(options["template_options"].get(name) for name in SWITCHES)
        if options["tools"] or thinks or shape or start.get("tool_calls"):
            raise KpError(
                "messages ends with the assistant's turn, which kp cannot continue along with tools, "
                "thinking or an output format; end with the user's turn."
            )
        asked = self.llm.prepare(messages, **options)
        closing = f"{END_THINK}\n\n" if asked.syntax.reasoning == "open" else ""  # as R1's prompts leave it
        begun = self.llm.tokenizer.encode(closing + start["content"], add_special_tokens=False)
        return [self.llm.prepare([*asked.token_ids, *begun], replace(params, thinking_token_budget=None))]

    def response(self, completions: Sequence[Completion]) -> Json:
        [end] = completions
        return self._message([_content(block) for block in blocks_of(end)], _usage(end.usage)) | _ending(end)

    def closing(self, completions: Sequence[Completion]) -> str:
        [end] = completions
        delta = named_event("message_delta", delta=_ending(end), usage=_usage(end.usage))
        return delta + named_event("message_stop")

    def failing(self, status: int, error: BaseException) -> str:
        return named_event("error", error=self.error(status, error)["error"])

    @classmethod
    def error(cls, status: int, error: BaseException) -> Json:
        details = super().error(status, error)["error"]
        kind = _ERRORS.get(status, details["type"])
        return {"type": "error", "error": {"type": kind, "message": details["message"]}}

    def _begun(self) -> str:
        usage = {"input_tokens": len(self.requests[0].token_ids), "output_tokens": 0}
        return named_event("message_start", message=self._message([], usage))

    def _opened(self, block: Block) -> str:
        return named_event("content_block_start", index=block.index, content_block=_content(block))

    def _grown(self, block: Block, added: str) -> str:
        kind, name = _DELTAS[block.kind]
        return named_event("content_block_delta", index=block.index, delta={"type": kind, name: added})

    def _closed(self, block: Block, end: Completion | None) -> str:
        return named_event("content_block_stop", index=block.index)

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}


def read_conversation(llm: LLM, body: Fields) -> tuple[list[Json], Json]:
    """What `read_chat` gives for the same conversation."""
    system = join_text(body.parts("system"))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    turns: list[tuple[str, list[Fields]]] = []
    for message in body.children("messages"):
        role = message.choice("role", _BLOCKS_OF_ROLE)
        if not turns or turns[-1][0] != role:  # consecutive messages of one role are one turn
            turns.append((role, []))
        turns[-1][1].extend(message.parts("content"))
    if not turns:
        raise body.wrong("messages", "give at least one message")
    for role, blocks in turns:
        messages += _turn(role, blocks)

    tools = body.children("tools")
    for tool in tools:
        tool.choice("type", ("custom",), "custom")  # the others run on Anthropic's servers
    choice = body.child("tool_choice")
    kind = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
    named = kind == "tool" and {"type": "function", "function": {"name": choice.need("name", str)}}
    variables = read_thinking(body)
    if llm.tokenizer.chat.switches_thinking and not variables.keys() & SWITCHES:
        variables["thinking"] = False
    return messages, {
        "tools": [function_tool(tool, "input_schema") for tool in tools] or None,
        "tool_choice": named or ("required" if kind == "any" else kind),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use", bool),
        "template_options": variables,
    }


def _turn(role: str, blocks: list[Fields]) -> list[Json]:
    """One turn as chat messages, in which each tool result is a message of its own."""
    kinds: dict[str, list[Fields]] = {"text": [], "thinking": [], "tool_use": [], "tool_result": []}
    for block in blocks:
        kinds[block.choice("type", _BLOCKS_OF_ROLE[role])].append(block)
    results = [
        {
            "role": "tool",
            "tool_call_id": block.need("tool_use_id", str),
            "content": ("Error: " if block.get("is_error", bool) else "") + join_text(block.parts("content")),
        }
        for block in kinds["tool_result"]
    ]
    message: Json = {"role": role, "content": join_text(kinds["text"])}
    if kinds["thinking"]:
        message["reasoning_content"] = "\n\n".join(block.need("thinking", str) for block in kinds["thinking"])
    if kinds["tool_use"]:
        message["tool_calls"] = [
            tool_call(block.need("id", str), block.need("name", str), to_json(block.need("input", dict)))
            for block in kinds["tool_use"]
        ]
    return results if results and not kinds["text"] else [*results, message]


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.content}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.content, "signature": ""}
    try:
        arguments = loads(block.content)
    except KpError:  # not begun, or cut short by max_tokens
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _ending(end: Completion) -> Json:
    reason = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}[end.finish_reason]
    if reason == "end_turn" and end.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
