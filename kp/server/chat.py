"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence

from kp.request import MAX_LOGPROBS, Completion, Piece, Request, TokenLogprob, ToolCallDelta
from kp.server import logprobs
from kp.server.call import read_budget, read_effort, read_sampling, read_schema, read_thinking, tool_call
from kp.server.choices import ChoicesCall
from kp.server.fields import Fields
from kp.server.wire import Json


class ChatCall(ChoicesCall):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _prepare(self, body: Fields) -> list[Request]:
        messages, options = read_chat(body)
        top = body.count("top_logprobs", 0, MAX_LOGPROBS) or 0
        self._scored = body.get("logprobs", bool, False)
        if top and not self._scored:
            raise body.wrong("top_logprobs", "set logprobs to true as well")
        older = body.count("max_tokens", 1)
        params = read_sampling(
            body,
            max_tokens=body.count("max_completion_tokens", 1) or older,
            thinking_token_budget=read_budget(body, read_effort(body, "reasoning_effort")),
            logprobs=top if self._scored else None,
            json_schema=read_schema(body.child("response_format"), nested=True),
        )
        return [self.llm.prepare(messages, params, **options)]

    def opening(self) -> str:
        content = {"delta": {"role": "assistant", "content": ""}}
        return "".join(self._chunk(self._choice(index, content, [], None)) for index in range(self._n))

    def _whole(self, index: int, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message |= {"content": completion.text or None, "tool_calls": completion.tool_calls}
        return {"message": message, "logprobs": self._logprobs(completion.logprobs)}

    def _part(self, index: int, piece: Piece) -> Json:
        delta: Json = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": call.index, **_tool_delta(call)} for call in piece.tool_calls]
        return {"delta": delta, "logprobs": self._logprobs(piece.logprobs)}

    def _logprobs(self, steps: Sequence[TokenLogprob] | None) -> Json | None:
        if not self._scored:
            return None
        return {"content": logprobs.entries(self.llm.tokenizer, steps or ()), "refusal": None}


def read_chat(body: Fields) -> tuple[list[Json], Json]:
    """The messages, and the options of `LLM.prepare` that shape their prompt."""
    if not body.children("messages"):
        raise body.wrong("messages", "give at least one message")
    return body.raw("messages"), {
        "tools": body.get("tools", list) or None,
        "tool_choice": body.raw("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls", bool, True),
        "template_options": read_thinking(body, read_effort(body, "reasoning_effort"), insist=True),
    }


def _tool_delta(call: ToolCallDelta) -> Json:
    if call.id and call.name:
        return tool_call(call.id, call.name, call.arguments)
    return {"function": {"arguments": call.arguments}}
