"""A submitted request: turns the engine's tokens into the caller's pieces."""

import logging
from collections.abc import Callable
from dataclasses import replace

from kp.engine.sequence import Generation
from kp.errors import KpError
from kp.prepare import Preparer
from kp.request import Completion, FinishReason, Piece, Request
from kp.text.budget import Budget
from kp.text.parser import Parser, join_deltas
from kp.text.stream import TextStream
from kp.text.tokenizer import Tokenizer


class Reply:
    """Runs on the engine's thread, and lets no exception reach it. Streamed or not, the work is the same."""

    def __init__(
        self,
        model: Preparer,
        request: Request,
        on_piece: Callable[[Piece], object],
        on_error: Callable[[BaseException], object],
        stream: bool,
    ) -> None:
        if not isinstance(request, Request) or request.checked_for != model.limits:
            raise KpError("this request was not made for this LLM; make one with its `prepare`.")
        params = request.params
        self._on_piece, self._on_error, self._stream = on_piece, on_error, stream
        self._ends = frozenset(params.stop_token_ids or ()) | (
            set() if params.ignore_eos else model.end_tokens
        )
        self._text = model.tokenizer and _text_stream(model.tokenizer, request)
        self._parser = Parser(request.syntax, params.stop_strings)
        self._grammar = request.grammar and request.grammar.copy()
        self._budget = None
        if params.thinking_token_budget and request.syntax.reasoning in ("open", "possible"):
            self._budget = Budget(params.thinking_token_budget, model.require_tokenizer(), model.vocab_size)
        self._reasoning_tokens = 0
        self._sent = 0, 0, 0, 0  # how many tokens, and items of the parser's three lists, pieces have carried
        self._error: BaseException | None = None
        self.sequence = Generation(
            request.token_ids, params, self._ends, model.max_context, self._push, self._end
        )
        self.sequence.watched = stream
        if self._grammar or self._budget:
            self.sequence.guide = self
            self.sequence.restrict([self._grammar.mask if self._grammar else b""])

    @staticmethod
    def masks(replies: list[Reply]) -> list[list[bytes]]:
        """The engine's `Masks`."""
        drafts = {reply: reply._draft() for reply in replies}
        masks = {reply: [b""] * (1 + len(draft)) for reply, draft in drafts.items()}
        if held := {reply: reply._grammar for reply in replies if reply._grammar}:
            grammars = [*held.values()]
            masks |= zip(held, grammars[0].masks(grammars, [drafts[reply] for reply in held]), strict=True)
        return [reply._settle(masks[reply]) for reply in replies]

    def _draft(self) -> list[int]:
        """The guesses up to where a budget may step in."""
        budget, parser, sequence = self._budget, self._parser, self.sequence
        if budget and (parser.thinking or not (parser.text or parser.deltas)):
            spent = len(sequence.tokens) - sequence.prompt_length
            return sequence.draft[: max(budget.tokens - spent - 1, 0)]
        return sequence.draft

    def _settle(self, masks: list[bytes]) -> list[bytes]:
        if self._grammar and not masks:
            try:
                self._grammar.check()
            except KpError as error:
                self._error = error
        return [self._budget.mask] if masks and self._budget and self._budget.mask else masks

    def _push(self, token: int) -> bool:
        """True if the answer is over."""
        parser, sequence = self._parser, self.sequence
        if token in self._ends:
            return True
        try:
            was_thinking = parser.thinking
            parser.push(self._text.push(token) if self._text else "")
            if was_thinking or parser.thinking:
                self._reasoning_tokens = len(sequence.tokens) - sequence.prompt_length
            if self._budget and self._text:
                may_close = parser.thinking and self._text.between_characters
                self._budget.advance(token, self._reasoning_tokens, may_close)
            if self._stream and not sequence.cancelled and (self._has_news() or not self._text):
                self._on_piece(self._piece(None))
            if parser.done or not self._grammar:
                return parser.done
            self._grammar.advance(token)
            self._grammar.check()
            return self._grammar.over
        except BaseException as error:
            self._error = error
            return True

    def _end(self) -> None:
        sequence, last = self.sequence, None
        try:
            if not (self._error or sequence.error or sequence.cancelled):
                last = self._piece(self._completion())
        except BaseException as error:
            self._error = error
        try:
            if last:
                self._on_piece(last)
            elif failure := self._error or sequence.error:
                self._on_error(failure)
        except BaseException:  # the caller has been told of the end, and must not be told twice
            logging.getLogger("kp").exception("kp: a request's last callback raised")
        del self.sequence  # the two refer to each other, and a grammar is too large to await the collector

    def _has_news(self) -> bool:
        parser = self._parser
        return self._sent[1:] != (len(parser.text), len(parser.reasoning), len(parser.deltas))

    def _piece(self, completion: Completion | None) -> Piece:
        parser, sequence = self._parser, self.sequence
        tokens, texts, thoughts, deltas = self._sent
        new = sequence.tokens[sequence.prompt_length + tokens :].tolist()
        self._sent = tokens + len(new), len(parser.text), len(parser.reasoning), len(parser.deltas)
        return Piece(
            "".join(parser.text[texts:]),
            completion,
            "".join(parser.reasoning[thoughts:]),
            join_deltas(parser.deltas[deltas:]),
            new,
            None if sequence.logprobs is None else sequence.logprobs[tokens:],
        )

    def _completion(self) -> Completion:
        parser, sequence = self._parser, self.sequence
        parser.push(self._text.flush() if self._text else "", last=True)
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in join_deltas(parser.deltas)
        ]
        reason: FinishReason = "tool_calls" if calls else "stop"
        if parser.cut or (sequence.finish_reason == "length" and not parser.stop_string):
            reason = "length"
        return Completion(
            "".join(parser.text),
            sequence.output,
            reason,
            sequence.logprobs,
            replace(sequence.usage, reasoning_tokens=self._reasoning_tokens),
            "".join(parser.reasoning) or None,
            calls,
            parser.stop_string,
            sequence.prompt_logprobs,
        )


def _text_stream(tokenizer: Tokenizer, request: Request) -> TextStream:
    """Special tokens are left out as asked, but for the markers that a parser or a grammar reads."""
    hidden = tokenizer.special if request.params.skip_special_tokens else frozenset()
    if request.syntax.tools or request.grammar:
        hidden -= tokenizer.chat.markers
    elif request.syntax.reasoning:
        hidden -= tokenizer.chat.think_markers
    return TextStream(tokenizer, hidden, trim=not (request.grammar or request.syntax.verbatim))
