"""Makes requests: all that can be checked or worked out before one starts, on its caller's thread."""

import threading
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from kp.checkpoint.config import Config
from kp.engine.blueprint import STEP_OUTPUTS, Blueprint
from kp.errors import ContextError, KpError
from kp.request import Prompt, Request, SamplingParams, check_number
from kp.text.parser import Syntax
from kp.text.schema import plain_json
from kp.text.tokenizer import Tokenizer
from kp.text.tools import Tools
lazy from kp.text.grammar import Compiler, Grammar

# No token is this long on average, so a longer text is refused without tokenizing it.
_MOST_CHARACTERS_PER_TOKEN = 128
_SHARERS = 4  # prompts of a step to a grammar, which takes milliseconds to make, and one thread to mask


class Preparer:
    """Threads may share one."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, blueprint: Blueprint) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = config.eos_token_ids
        if tokenizer and tokenizer.eos_token_id is not None:
            self.end_tokens |= {tokenizer.eos_token_id}
        self.limits = self.vocab_size, self.max_context = blueprint.vocab_size, blueprint.max_context
        self._cache_tokens = blueprint.cache_tokens
        self._config = config
        self._threads = blueprint.design.capacity.threads
        self._compiler: Compiler | None = None  # takes a second to make, so waits for the first grammar
        self._making_compiler = threading.Lock()

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise KpError("this model has no tokenizer.json; add that file, or give token ids.")
        return self.tokenizer

    def raw(self, prompts: Sequence[Prompt], params: SamplingParams | None) -> list[Request]:
        """What continues a raw prompt is never parsed."""
        params, syntax = self._complete(params), Syntax(verbatim=True)
        if params.thinking_token_budget:
            raise KpError("thinking_token_budget needs the chat template; give messages, or leave it out.")
        names = [f"prompt {index}" for index in range(len(prompts))] if len(prompts) != 1 else ["the prompt"]
        ids = [self.tokens(*named, room=params.max_tokens != 0) for named in zip(prompts, names, strict=True)]
        grammars = [self._grammar(syntax, params) for _ in ids[:STEP_OUTPUTS:_SHARERS]]
        return [
            Request(tokens, params, syntax, grammars[index // _SHARERS % len(grammars)], self.limits)
            for index, tokens in enumerate(ids)
        ]

    def conversation(
        self, messages: object, params: SamplingParams | None, tools: Tools | None, options: object
    ) -> Request:
        params, chat = self._complete(params), self.require_tokenizer().chat
        text = chat.render(messages, tools, options)
        tokens = self.tokens(text, "the prompt", room=params.max_tokens != 0, raw=False)
        verbatim = params.regex is not None
        if tools and verbatim:
            raise KpError("regex cannot be combined with tools; use json_schema, or drop one of them.")
        syntax = Syntax(
            chat.reasoning_after(text), tools, chat.format, params.json_schema is not None, verbatim
        )
        return Request(tokens, params, syntax, self._grammar(syntax, params), self.limits)

    def _grammar(self, syntax: Syntax, params: SamplingParams) -> Grammar | None:
        schema, tools = params.json_schema, syntax.tools
        if schema is None and params.regex is None and not (tools and (tools.required or tools.strict)):
            return None
        with self._making_compiler:
            if self._compiler is None:
                self._compiler = Compiler(
                    self.require_tokenizer(), self.vocab_size, self.end_tokens, self._threads
                )
        plain = None if schema is None else plain_json(schema, "json_schema")
        return self._compiler.compile(syntax, plain, params.regex)

    def _complete(self, params: SamplingParams | None) -> SamplingParams:
        if not isinstance(params, SamplingParams | None):
            raise KpError(f"params is {type(params).__name__}; give a SamplingParams.")
        params = (params or SamplingParams()).with_defaults(self._config.generation)
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(params, name) or ():
                check_number(f"a token id in {name}", token, Integral, 0, self.vocab_size - 1)
        if sum(bias < -1e30 for bias in (params.logit_bias or {}).values()) == self.vocab_size:
            raise KpError("logit_bias forbids every token; allow at least one.")
        if params.stop_strings:
            self.require_tokenizer()
        return params

    def tokens(self, prompt: Prompt, name: str, room: int, raw: bool = True) -> tuple[int, ...]:
        """Checked token ids that leave this much room in the context."""
        if isinstance(prompt, str):
            if len(prompt) > self.max_context * _MOST_CHARACTERS_PER_TOKEN:
                raise self._too_long(name, f"{len(prompt):,} characters")
            prompt = self.require_tokenizer().encode(prompt, add_special_tokens=raw)
        if isinstance(prompt, bytes | Mapping | Set) or not hasattr(prompt, "__len__"):
            raise KpError(
                f"{name} is {type(prompt).__name__}; give a text or a list of token ids, in a list."
            )
        if not len(prompt):
            raise KpError(f"{name} is empty; give at least one token.")
        if len(prompt) + room > self.max_context:
            raise self._too_long(name, f"{len(prompt):,} tokens")
        tokens: list[Any] = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                check_number(f"a token id in {name}", token, Integral, 0, self.vocab_size - 1)
        return tuple(tokens)

    def _too_long(self, name: str, size: str) -> ContextError:
        longest = self._config.size("max_position_embeddings")
        option = "max_context" if self.max_context < self._cache_tokens else "cache_tokens and max_context"
        remedy = f", or raise {option} up to {longest:,}" if self.max_context < longest else ""
        return ContextError(
            f"{name} has {size}, and the context holds {self.max_context:,} tokens with the answer; "
            f"shorten it{remedy}."
        )
