"""A submitted request: turns the engine's tokens into the caller's pieces."""

import logging
from collections.abc import Callable

from kp.engine.sequence import Generation
from kp.request import Completion, Piece, Request
from kp.text.stream import TextStream
from kp.text.tokenizer import Tokenizer


class Reply:
    """Runs on the engine's thread, and lets no exception reach it."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        end_tokens: frozenset[int],
        max_context: int,
        on_piece: Callable[[Piece], object],
        on_error: Callable[[BaseException], object],
        stream: bool,
    ) -> None:
        params = request.params
        self._text = tokenizer and TextStream(tokenizer, params.stop_strings, params.skip_special_tokens)
        self._end_tokens = end_tokens
        self._on_piece, self._on_error, self._stream = on_piece, on_error, stream
        self._said: list[str] = []
        self._sent = 0  # tokens that pieces have carried
        self._error: BaseException | None = None
        self.sequence = Generation(request.token_ids, params, end_tokens, max_context, self._push, self._end)
        self.sequence.watched = stream

    def cancel(self) -> None:
        self.sequence.cancelled = True

    def _push(self, token: int) -> bool:
        if token in self._end_tokens:
            return True
        try:
            text = self._text.push(token) if self._text else ""
            self._said.append(text)
            if self._stream and (text or not self._text):
                self._on_piece(self._piece(text, None))
        except BaseException as error:
            self._error = error
        return bool(self._error or (self._text and self._text.stopped))

    def _end(self) -> None:
        sequence = self.sequence
        try:
            if error := self._error or sequence.error:
                self._on_error(error)
            elif not sequence.cancelled:
                rest = self._text.flush() if self._text else ""
                stop = self._text.stopped if self._text else None
                completion = Completion(
                    "".join(self._said) + rest,
                    sequence.output,
                    "stop" if stop else sequence.finish_reason,
                    sequence.logprobs,
                    sequence.usage,
                    stop_string=stop,
                    prompt_logprobs=sequence.prompt_logprobs,
                )
                self._on_piece(self._piece(rest if self._stream else completion.text, completion))
        except BaseException:
            logging.getLogger("kp").exception("kp: a request's last callback raised")

    def _piece(self, text: str, completion: Completion | None) -> Piece:
        sequence, start = self.sequence, self._sent
        tokens = sequence.tokens[sequence.prompt_length + start :].tolist()
        self._sent += len(tokens)
        logprobs = None if sequence.logprobs is None else sequence.logprobs[start:]
        return Piece(text, completion, token_ids=tokens, logprobs=logprobs)
