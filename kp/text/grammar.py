"""Holds an answer to a grammar, token by token, through llguidance. Imported only when one is asked for."""

from collections.abc import Collection
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kp.errors import KpError
from kp.text import lark
from kp.text.parser import Syntax
from kp.text.schema import Schema
from kp.text.tokenizer import Tokenizer


class Grammar:
    """A place in a grammar. A request's own is never advanced: each run of it takes a copy."""

    def __init__(self, matcher: LLMatcher, mask: bytes = b"") -> None:
        self._matcher = matcher
        self.mask = mask or self._next_mask()  # a bit for each token that may come next

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.mask)

    def advance(self, token: int) -> bool:
        """True if nothing more may follow."""
        self._matcher.consume_token(token)
        self.mask = self._next_mask()
        return self._matcher.is_stopped()

    def masks(self, draft: list[int]) -> list[bytes]:
        """The next token's, and one after each of these guesses while they are allowed. Nothing advances."""
        masks, ahead = [self.mask], self.copy() if draft else self
        with suppress(KpError):  # it comes again if the model does go that way
            for token in draft:
                if not ahead.mask[token // 8] >> token % 8 & 1 or ahead.advance(token):
                    break
                masks.append(ahead.mask)
        return masks

    def _next_mask(self) -> bytes:
        matcher = self._matcher
        mask = matcher.compute_bitmask()
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            why = matcher.get_error().replace("<non-verbose/>", "")
            stuck = not why or why.startswith("NoExtension")
            raise lark.refusal("the answer's format", "no text fits it" if stuck else why)
        return mask


class Compiler:
    """Makes grammars for one model. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        ends = sorted(token for token in end_tokens if token < vocab_size) or [vocab_size]
        vocabulary = _Vocabulary(tokenizer, vocab_size, ends)
        self._vocabulary = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)

    def compile(self, syntax: Syntax, schema: Schema | None, regex: str | None) -> Grammar:
        if regex is not None and syntax.reasoning:
            self.compile(Syntax(), None, regex)  # that nothing matches shows only where it begins
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(
            LLMatcher(self._vocabulary, lark.write(syntax, schema, regex), log_level=0, limits=limits)
        )


class _Vocabulary:
    """What llguidance asks of a tokenizer. Markers count as text, so a grammar sees what the parser sees."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int]) -> None:
        self.eos_token_id = ends[0]
        # One more than the model has, to end with if it has no end token.
        self.tokens = [*map(tokenizer.token_bytes, range(size)), b"end"]
        barred = {*(tokenizer.special - tokenizer.chat.markers), *ends, size}
        self.special_token_ids = [token for token in barred if token <= size and self.tokens[token]]
        self._ids = {data: token for token, data in enumerate(self.tokens) if data and token not in barred}
        self._longest = max(map(len, self._ids))
        self._tokenizer = tokenizer

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar dictates: the usual ones, unless those spell something else."""
        usual = self._tokenizer.encode(data.decode(), add_special_tokens=False)
        parts = list(map(self._tokenizer.token_bytes, usual))
        if b"".join(parts) == data and all(part in self._ids for part in parts):
            return usual
        tokens = []
        while data:
            length = next(n for n in range(min(len(data), self._longest), 0, -1) if data[:n] in self._ids)
            tokens.append(self._ids[data[:length]])
            data = data[length:]
        return tokens
