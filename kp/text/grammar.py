"""Holds an answer to a grammar, token by token, through llguidance. Imported only when one is asked for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kp.text import lark
from kp.text.parser import Syntax
from kp.text.schema import Schema
from kp.text.tokenizer import Tokenizer

_MOST_THREADS = 32  # four masks each, in a full step
_KEPT_RULES, _KEPT_SPELLINGS = 32, 1024  # requests repeat their schemas, and answers the schemas' keys


class Grammar:
    """A place in a grammar. A request's own is never advanced: each run of it takes a copy."""

    def __init__(self, matcher: LLMatcher, mask: bytes, pool: LLExecutor) -> None:
        self._matcher, self._pool, self._mask_bytes = matcher, pool, len(mask)
        self.mask = mask  # a bit for each token that may come next; after `advance`, empty until `masks`

    def copy(self) -> Grammar:
        """Copies share a lexer, with its limits and its lock, so their masks are computed one at a time."""
        return Grammar(self._matcher.deep_copy(), self.mask, self._pool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.mask = b""

    @property
    def over(self) -> bool:
        """Nothing more may follow. That may show only once the next mask has been sought."""
        return self._matcher.is_stopped()

    def check(self) -> None:
        """Refuse an answer that is over without being whole."""
        matcher = self._matcher
        if matcher.is_error() or (self.over and not matcher.is_accepting()):
            why = matcher.get_error().replace("<non-verbose/>", "")
            stuck = not why or why.startswith("NoExtension")
            raise lark.refusal("the answer's format", "no text fits it" if stuck else why)

    @staticmethod
    def masks(grammars: Sequence[Grammar], drafts: Sequence[list[int]]) -> list[list[bytes]]:
        """Of each that is not over: the next token's, and one after each guess while they are allowed.

        Nothing advances. Equal masks are one object, which a step's message then holds once.
        """
        masks: list[list[bytes]] = [[] for _ in grammars]
        places, seen, depth = dict(enumerate(grammars)), dict[bytes, bytes](), 0
        while reached := places:
            Grammar._fill([place for place in reached.values() if not place.mask])
            places = {}
            for index, place in reached.items():
                if place.over:  # after a guess, a failure comes again if the model does go that way
                    continue
                masks[index].append(seen.setdefault(place.mask, place.mask))
                for token in drafts[index][depth : depth + 1]:
                    if place.mask[token // 8] >> token % 8 & 1:
                        places[index] = place if depth else place.copy()
                        places[index].advance(token)
            depth += 1
        return masks

    @staticmethod
    def _fill(grammars: list[Grammar]) -> None:
        """In one call, since each gives up the GIL, which a busy thread then keeps for a whole turn."""
        if grammars:
            pool, size = grammars[0]._pool, grammars[0]._mask_bytes
            masks = np.zeros((len(grammars), size // 4), np.uint32)
            rows = [(grammar._matcher, row) for row, grammar in enumerate(grammars)]
            pool.unsafe_compute_mask_ptr(rows, masks.ctypes.data, size, len(masks))
            for grammar, mask in zip(grammars, masks, strict=True):
                grammar.mask = mask.tobytes()


@dataclass(frozen=True)
class _Source:
    spelled: str  # the other three, which cannot be hashed
    syntax: Syntax = field(compare=False)
    schema: Schema | None = field(compare=False)
    regex: str | None = field(compare=False)


class Compiler:
    """Makes grammars for one model. Threads may share it."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int], threads: int
    ) -> None:
        """`threads` compute masks, between steps, when the workers' cores have nothing else to do."""
        ends = sorted(token for token in end_tokens if token < vocab_size) or [vocab_size]
        spell = lru_cache(_KEPT_SPELLINGS)(_Vocabulary(tokenizer, vocab_size, ends))  # keeps its attributes
        self._vocabulary = LLTokenizer(TokenizerWrapper(spell), eos_token=ends)
        self._pool = LLExecutor(min(threads, _MOST_THREADS))
        self._rules = lru_cache(_KEPT_RULES)(_rules)

    def compile(self, syntax: Syntax, schema: Schema | None, regex: str | None) -> Grammar:
        if regex is not None and syntax.reasoning:
            self.compile(Syntax(), None, regex)  # that nothing matches shows only where it begins
        rules = self._rules(_Source(repr((syntax, schema, regex)), syntax, schema, regex))
        matcher = LLMatcher(self._vocabulary, rules, log_level=0, limits=LLParserLimits(verbose_errors=False))
        grammar = Grammar(matcher, matcher.compute_bitmask(), self._pool)
        grammar.check()
        return grammar


def _rules(source: _Source) -> str:
    """A grammar itself is not kept: its lexer would grow with every answer, until it failed them all."""
    return lark.write(source.syntax, source.schema, source.regex)


class _Vocabulary:
    """What llguidance asks of a tokenizer. Markers count as text, so a grammar sees what the parser sees."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int]) -> None:
        self.bos_token_id, self.eos_token_id = None, ends[0]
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
