"""Log probabilities in OpenAI's two shapes."""

import codecs
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kp.request import LEAST_LOGPROB, TokenLogprob
from kp.server.wire import Json

if TYPE_CHECKING:
    from kp.text.tokenizer import Tokenizer


def entries(tokenizer: Tokenizer, steps: Iterable[TokenLogprob]) -> list[Json]:
    """The shape of chat and of responses: an object for each token."""

    def entry(token: int, logprob: float) -> Json:
        spelling = tokenizer.token_bytes(token)
        return {"token": _name(spelling), "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(spelling)}

    return [
        entry(step.token_id, step.logprob) | {"top_logprobs": [entry(*pair) for pair in step.top.items()]}
        for step in steps
    ]


class Columns:
    """The shape of completions: parallel lists. One follows one choice, to count its text's offsets."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add_prompt(self, text: str, tokens: Sequence[int], steps: Sequence[TokenLogprob | None]) -> None:
        for token, step in zip(tokens, steps, strict=True):
            added = self._add(token, step)
            # The text lacks what the tokenizer put in: a BOS, or SentencePiece's first space.
            forms = (added, added.removeprefix(" "), "")
            self._offset += next(len(form) for form in forms if text.startswith(form, self._offset))
        self._offset = len(text)
        self._decoder.reset()

    def add_answer(self, steps: Iterable[TokenLogprob]) -> None:
        for step in steps:
            added = self._add(step.token_id, step)
            if self._tokenizer.shows(step.token_id, self._skip):
                self._offset += len(added)

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token: int, step: TokenLogprob | None) -> str:
        """The characters that the token completes."""
        spell = self._tokenizer.token_bytes
        logprob = None
        top: dict[str, float] | None = None
        if step:
            logprob, top = max(LEAST_LOGPROB, step.logprob), {}
            for other, value in (step.top | {token: step.logprob}).items():  # best first, if two spell alike
                top.setdefault(_name(spell(other)), max(LEAST_LOGPROB, value))
        self._rows.append((_name(spell(token)), logprob, top, self._offset))
        return self._decoder.decode(spell(token))


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
