"""OpenAI's /v1/completions."""

from typing import Any

from kp.errors import KpError
from kp.request import MAX_LOGPROBS, Completion, Piece, Request
from kp.server.call import MAX_ANSWERS, read_sampling, read_schema
from kp.server.choices import ChoicesCall
from kp.server.fields import Fields
from kp.server.logprobs import Columns
from kp.server.wire import Json

_DEFAULT_MAX_TOKENS = 16  # this endpoint's, at OpenAI


class CompletionsCall(ChoicesCall):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _prepare(self, body: Fields) -> list[Request]:
        prompts = _read_prompts(body)
        if len(prompts) * self._n > MAX_ANSWERS:
            raise KpError(
                f"prompt and n ask for {len(prompts) * self._n:,} answers, and one request may ask for "
                f"{MAX_ANSWERS:,}; send several requests."
            )
        echo = body.get("echo", bool, False)
        top = None if body.raw("logprobs") is False else body.count("logprobs", 0, MAX_LOGPROBS)
        limits = [body.count(name, 0 if echo else 1) for name in ("max_completion_tokens", "max_tokens")]
        limit = next((limit for limit in limits if limit is not None), _DEFAULT_MAX_TOKENS)
        self._scores_prompt = echo and top is not None
        params = read_sampling(
            body,
            max_tokens=limit,
            logprobs=top,
            # The library writes no tokens only for a request that scores its prompt.
            prompt_logprobs=(top or 0) if self._scores_prompt or not limit else None,
            json_schema=read_schema(body.child("response_format"), nested=True),
        )
        bare = not body.get("add_special_tokens", bool, True)
        requests = []
        self._echoes: list[str] = []  # for each prompt
        for index, prompt in enumerate(prompts):
            is_text = isinstance(prompt, str)
            tokens = self.llm.tokenizer.encode(prompt, add_special_tokens=False) if is_text and bare else None
            try:
                requests.append(self.llm.prepare(tokens or prompt, params))
            except KpError as error:
                raise type(error)(f"in prompt[{index}], {error}") if prompts[1:] else error from None
            self._echoes.append("" if not echo else prompt if is_text else self._spell(prompt))
        self._tokenizer = None if top is None else self.llm.tokenizer  # a model with none is refused now
        self._streamed: dict[int, Columns | None] = {}
        return requests

    def opening(self) -> str:
        if self._scores_prompt:
            return ""
        self._streamed = {index: self._columns(index) for index in range(len(self.requests))}
        echoes = ((index, self._echoes[index // self._n]) for index in self._streamed)
        return "".join(self._chunk(self._choice(i, {"text": text}, [], None)) for i, text in echoes if text)

    def events(self, index: int, piece: Piece) -> str:
        if not self._scores_prompt:
            return super().events(index, piece)
        # The prompt's scores go first and arrive last, so such a choice is one chunk.
        if not (end := piece.completion):
            return ""
        return self._chunk(self._choice(index, self._whole(index, end), end.token_ids, end))

    def _whole(self, index: int, completion: Completion) -> Json:
        echo = self._echoes[index // self._n]
        if columns := self._columns(index):
            if self._scores_prompt:
                columns.add_prompt(echo, self.requests[index].token_ids, completion.prompt_logprobs or ())
            columns.add_answer(completion.logprobs or ())
        return {"text": echo + completion.text, "logprobs": columns and columns.take()}

    def _part(self, index: int, piece: Piece) -> Json:
        if columns := self._streamed[index]:
            columns.add_answer(piece.logprobs or ())
        return {"text": piece.text, "logprobs": columns and columns.take()}

    def _columns(self, index: int) -> Columns | None:
        skip = self.requests[index].params.skip_special_tokens
        return Columns(self._tokenizer, skip) if self._tokenizer else None

    def _spell(self, tokens: list[int]) -> str:
        return self.llm.tokenizer.decode(tokens, skip_special_tokens=False)


def _read_prompts(body: Fields) -> list[Any]:
    value = body.raw("prompt")
    prompts = value if value and type(value) is list and type(value[0]) is not int else [value]
    for prompt in prompts:
        if not (type(prompt) is str or (type(prompt) is list and all(type(t) is int for t in prompt))):
            raise body.wrong("prompt", "give a text, a list of token ids, or a list of either")
    return prompts
