"""OpenAI's /v1/responses."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kp.request import MAX_LOGPROBS, Completion, Piece, Request
from kp.server import logprobs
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
from kp.server.history import History
from kp.server.wire import Json, named_event

if TYPE_CHECKING:
    from kp.llm import LLM

_TEXT_PARTS = ("input_text", "output_text", "text")
# kind -> the prefix of its item's id, and the stem of its events' names
_NAMES = {
    "reasoning": ("rs_", "reasoning_text"),
    "text": ("msg_", "output_text"),
    "tool": ("fc_", "function_call_arguments"),
}
# Options that a response repeats, with their defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
    "text": {"format": {"type": "text"}},
}


class ResponsesCall(BlocksCall):
    id_prefix = "resp_"

    def __init__(self, llm: LLM, body: Any, model: str | None = None, history: History | None = None) -> None:
        self._history = history or History(0)
        self._numbers = itertools.count()
        self._scores: list[Json] = []  # of every token so far
        self._scores_sent = 0
        self._items: list[Json] = []  # those that the stream has closed
        super().__init__(llm, body, model)

    def _read(self, body: Fields) -> list[Request]:
        self._repeated = _REPEATED | body.present(*_REPEATED)
        self._store = body.get("store", bool, True)
        earlier = body.get("previous_response_id", str)
        self._messages = (self._history.recall(earlier) if earlier else []) + _read_input(body)
        system = body.get("instructions", str)
        text = body.child("text")
        text.refuse({"verbosity": "medium"})
        top = body.count("top_logprobs", 0, MAX_LOGPROBS) or 0
        scored = top or "message.output_text.logprobs" in body.get("include", list, [])
        effort = read_effort(body.child("reasoning"))
        params = read_sampling(
            body,
            max_tokens=body.count("max_output_tokens", 1),
            thinking_token_budget=read_budget(body, effort),
            logprobs=top if scored else None,
            json_schema=read_schema(text.child("format")),
        )
        choice = body.raw("tool_choice") or "auto"
        if isinstance(choice, dict):
            named = body.child("tool_choice")
            choice = {"type": named.choice("type", ("function",)), "function": {"name": _full_name(named)}}
        messages = [{"role": "system", "content": system}, *self._messages] if system else self._messages
        request = self.llm.prepare(
            messages,
            params,
            tools=self._read_tools(body) or None,
            tool_choice=choice,
            parallel_tool_calls=body.get("parallel_tool_calls", bool, True),
            template_options=read_thinking(body, effort),
        )
        return [request]

    def _read_tools(self, body: Fields) -> list[Json]:
        self._namespaced: dict[str, Json] = {}  # by the name that the model sees
        tools = []
        for tool in body.children("tools"):
            # Codex offers this unasked. It may search only the server's own index, and kp has none.
            if tool.raw("type") == "web_search" and tool.raw("external_web_access") is False:
                continue
            if tool.choice("type", ("function", "namespace")) == "function":
                tools.append(function_tool(tool, "parameters"))
                continue
            for member in tool.children("tools"):
                member.choice("type", ("function",))
                names = {"namespace": tool.need("name", str), "name": member.need("name", str)}
                tools.append(function_tool(member, "parameters"))
                tools[-1]["function"]["name"] = name = _full_name(Fields(names))
                self._namespaced[name] = names
        return tools

    def response(self, completions: Sequence[Completion]) -> Json:
        [end] = completions
        self._scores = logprobs.entries(self.llm.tokenizer, end.logprobs or ())
        *blocks, last = blocks_of(end)
        self._items = [*(self._item(block, "completed") for block in blocks), self._item(last, _status(end))]
        return self._finished(end)

    def events(self, index: int, piece: Piece) -> str:
        if piece.logprobs:
            self._scores += logprobs.entries(self.llm.tokenizer, piece.logprobs)
        return super().events(index, piece)

    def closing(self, completions: Sequence[Completion]) -> str:
        [end] = completions
        return self._event(_status(end), response=self._finished(end))

    def failing(self, status: int, error: BaseException) -> str:
        # Some clients look for the first event, and some for the second.
        details = self.error(status, error)["error"]
        flat = {"code": "server_error", "message": details["message"]}
        first = named_event("error", sequence_number=next(self._numbers), **flat, param=None, error=details)
        return first + self._event("failed", response=self._response("failed") | {"error": flat})

    def _begun(self) -> str:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def _opened(self, block: Block) -> str:
        item = self._item(block, "in_progress")
        if block.kind == "tool":
            return self._event("output_item.added", output_index=block.index, item=item)
        added = self._event("output_item.added", output_index=block.index, item=item | {"content": []})
        return added + self._block_event("content_part.added", block, part=self._part(block, []))

    def _grown(self, block: Block, added: str) -> str:
        data: Json = {"delta": added}
        if block.kind == "text":
            data["logprobs"], self._scores_sent = self._scores[self._scores_sent :], len(self._scores)
        return self._block_event(f"{_NAMES[block.kind][1]}.delta", block, **data)

    def _closed(self, block: Block, end: Completion | None) -> str:
        self._items.append(item := self._item(block, _status(end) if end else "completed"))
        done = f"{_NAMES[block.kind][1]}.done"
        if block.kind == "tool":
            events = self._block_event(done, block, name=item["name"], arguments=item["arguments"])
        else:
            [part] = item["content"]
            events = self._block_event(done, block, text=part["text"], logprobs=part.get("logprobs", []))
            events += self._block_event("content_part.done", block, part=part)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, name: str, /, **data: Any) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **data)

    def _block_event(self, name: str, block: Block, /, **data: Any) -> str:
        if block.kind != "tool":
            data["content_index"] = 0
        return self._event(name, item_id=_item_id(block), output_index=block.index, **data)

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "tool":
            call = {"type": "function_call", "call_id": block.call_id, "arguments": block.content}
            return item | call | self._namespaced.get(block.name, {"name": block.name})
        item["content"] = [self._part(block, self._scores[:])]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, block: Block, scores: list[Json]) -> Json:
        part = {"type": _NAMES[block.kind][1], "text": block.content}
        return part if block.kind == "reasoning" else part | {"annotations": [], "logprobs": scores}

    def _response(self, status: str) -> Json:
        params = self.requests[0].params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": self._items,
            "usage": None,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": self._store,
            **self._repeated,
        }

    def _finished(self, end: Completion) -> Json:
        if self._store:
            self._history.keep(self.id, self._messages + _read_input(Fields({"input": self._items})))
        usage = end.usage
        return self._response(_status(end)) | {
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            }
        }


def _read_input(body: Fields) -> list[Json]:
    """Items as chat messages, in which one message holds a turn's reasoning, text and calls."""
    if isinstance(text := body.raw("input"), str) and text:
        return [{"role": "user", "content": text}]
    if not text:
        raise body.wrong("input", "give a text or a list of items")
    messages: list[Json] = []
    for item in body.children("input"):
        kind = item.choice(
            "type", ("message", "reasoning", "function_call", "function_call_output"), "message"
        )
        if kind == "function_call_output":
            output = join_text(item.parts("output"), _TEXT_PARTS)
            messages.append({"role": "tool", "tool_call_id": item.need("call_id", str), "content": output})
        elif kind == "message" and (role := item.need("role", str)) != "assistant":
            messages.append({"role": role, "content": join_text(item.parts("content"), _TEXT_PARTS)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _extend_turn(messages[-1], kind, item)
    return messages


def _extend_turn(turn: Json, kind: str, item: Fields) -> None:
    if kind == "function_call":
        call = tool_call(item.need("call_id", str), _full_name(item), item.need("arguments", str))
        turn.setdefault("tool_calls", []).append(call)
        return
    if kind == "reasoning":
        parts = item.children("content") or item.children("summary")
        name, text = "reasoning_content", join_text(parts, ("reasoning_text", "summary_text", "text"))
    else:
        name, text = "content", join_text(item.parts("content"), _TEXT_PARTS)
    turn[name] = "\n\n".join(filter(None, (turn.get(name), text)))


def _full_name(function: Fields) -> str:
    return "__".join(filter(None, (function.get("namespace", str), function.need("name", str))))


def _item_id(block: Block) -> str:
    return _NAMES[block.kind][0] + block.key


def _status(end: Completion) -> str:
    return "incomplete" if end.finish_reason == "length" else "completed"
