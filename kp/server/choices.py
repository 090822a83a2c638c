"""What chat and text completions share: n answers to each prompt, their envelope, and their usage."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from kp.request import Completion, Piece, Request
from kp.server.call import MAX_N, Call
from kp.server.fields import Fields
from kp.server.wire import Json, dumps, event


class ChoicesCall(Call):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def _prepare(self, body: Fields) -> list[Request]:
        """A request for each prompt."""

    @abstractmethod
    def _whole(self, index: int, completion: Completion) -> Json:
        """The fields of a choice that hold its content."""

    @abstractmethod
    def _part(self, index: int, piece: Piece) -> Json:
        """The same, in a chunk."""

    def _read(self, body: Fields) -> list[Request]:
        self._n = body.count("n", 1, MAX_N) or 1
        body.refuse({"best_of": self._n})
        self._with_usage = body.child("stream_options").get("include_usage", bool, False)
        self._with_ids = body.get("return_token_ids", bool, False)
        return [_variant(request, i) for request in self._prepare(body) for i in range(self._n)]

    def response(self, completions: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, self._whole(index, completion), completion.token_ids, completion)
            for index, completion in enumerate(completions)
        ]
        return self._envelope(self.whole_object) | {"choices": choices, "usage": self._usage(completions)}

    def events(self, index: int, piece: Piece) -> str:
        said = piece.text or piece.reasoning or piece.tool_calls or piece.logprobs
        if not (said or piece.completion or self._with_ids):
            return ""
        return self._chunk(self._choice(index, self._part(index, piece), piece.token_ids, piece.completion))

    def closing(self, completions: Sequence[Completion]) -> str:
        last = self._envelope(self.chunk_object) | {"choices": [], "usage": self._usage(completions)}
        return (event(last) if self._with_usage else "") + "data: [DONE]\n\n"

    def _choice(self, index: int, content: Json, tokens: Sequence[int], end: Completion | None) -> Json:
        choice = {"index": index, "logprobs": None, **content, "finish_reason": end and end.finish_reason}
        return choice | {"token_ids": tokens} if self._with_ids else choice

    def _chunk(self, choice: Json) -> str:
        return f'{self._chunk_head},"choices":[{dumps(choice)}]}}\n\n'

    @cached_property
    def _chunk_head(self) -> str:
        """The same in every chunk, so written once."""
        envelope = self._envelope(self.chunk_object) | ({"usage": None} if self._with_usage else {})
        return "data: " + dumps(envelope).removesuffix("}")

    def _envelope(self, name: str) -> Json:
        return {"id": self.id, "object": name, "created": self.created, "model": self.model}

    def _usage(self, completions: Sequence[Completion]) -> Json:
        answers = [completion.usage for completion in completions]
        prompts = answers[:: self._n]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(usage.completion_tokens for usage in answers)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(u.reasoning_tokens for u in answers)},
        }


def _variant(request: Request, index: int) -> Request:
    seed = request.params.seed
    return request if seed is None or not index else request.with_seed((seed + index) % 2**64)
