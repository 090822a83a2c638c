"""The library's face, which the command line uses too."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.config import Config
from kp.checkpoint.hub import locate
from kp.engine import cost
from kp.engine.blueprint import Options, check_choice
from kp.engine.host import Host
from kp.engine.loop import Engine
from kp.engine.sequence import Generation, Scoring
from kp.engine.sequence import Sequence as Running
from kp.errors import KpError
from kp.program import Format
from kp.request import Completion, Piece, SamplingParams, check_number
from kp.text.stream import TextStream
from kp.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

# No token is this long on average, so a longer text is refused without tokenizing it.
_MOST_CHARACTERS_PER_TOKEN = 128


class LLM:
    """A model loaded into worker processes. Threads may share it; their requests are batched together."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        weights: Format | None = None,
        workers: int | None = None,
        threads: int | None = None,
        *,
        kv: Format | None = None,
        max_context: int | None = None,
        cache_tokens: int | None = None,
        prefix_cache: bool = True,
        speculate: str = "auto",
        placement: str = "auto",
    ) -> None:
        options = Options(weights, kv, placement, max_context, cache_tokens)
        check_choice("speculate", speculate, ("auto", "off"))
        folder = locate(model)
        self._config = Config.load(folder)
        try:
            SamplingParams().with_defaults(self._config.generation)
        except KpError as error:
            raise KpError(f"in {folder / 'generation_config.json'}, {error}") from None
        self._tokenizer = Tokenizer.load(folder)
        self._end_tokens = self._config.eos_token_ids
        if self._tokenizer and self._tokenizer.eos_token_id is not None:
            self._end_tokens |= {self._tokenizer.eos_token_id}
        self.host = Host(model, self._config, options, workers, threads)
        self._engine = Engine(self.host, bool(prefix_cache))
        self._close = weakref.finalize(self, self._engine.close)
        self.vocab_size = self.host.blueprint.vocab_size
        self.max_context = self.host.blueprint.max_context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers and free their memory. Open requests fail."""
        self._close()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise KpError("this model has no tokenizer.json; add that file, or give token ids.")
        return self._tokenizer

    def generate(
        self, prompts: str | Iterable[Prompt], params: SamplingParams | None = None
    ) -> list[Completion]:
        """Continue raw prompts or token ids, all at once. The completions are in the prompts' order."""
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | Set):
            raise KpError(
                f"prompts is {type(prompts).__name__}; give a list of texts or of lists of token ids."
            )
        params = self._complete(params)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        ends: SimpleQueue[None] = SimpleQueue()
        sequences = []
        for index, prompt in enumerate(prompts):
            tokens = self._tokens(prompt, f"prompt {index}" if len(prompts) > 1 else "the prompt", room=1)
            text = self._text_stream(params) if params.stop_strings else None
            sequences.append(self._generation(tokens, params, text, lambda _: None, lambda: ends.put(None)))
        self._wait(sequences, ends)
        return [self._completion(sequence, params) for sequence in sequences]

    def chat(self, messages: Messages, params: SamplingParams | None = None) -> Completion:
        """Answer a conversation, through the model's chat template."""
        return self.generate([self.tokenizer.encode_chat(messages)], params)[0]

    def stream(
        self, messages: Messages | str, params: SamplingParams | None = None
    ) -> Generator[Piece, None, None]:
        """Answer a conversation, or continue a raw prompt, piece by piece. Closing the generator cancels."""
        params = self._complete(params)
        prompt = messages if isinstance(messages, str) else self.tokenizer.encode_chat(messages)
        return self._pieces(self._tokens(prompt, "the prompt", room=1), params)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary], through the kernels that generate."""
        ends: SimpleQueue[None] = SimpleQueue()
        sequence = Scoring(
            self._tokens(token_ids, "the prompt", room=0), self.vocab_size, lambda: ends.put(None)
        )
        self._wait([sequence], ends)
        return sequence.logits

    def take_profile(self) -> dict[str, float]:
        """Seconds spent in each kind of op since the last call."""
        return self._engine.take_profile()

    def measure_limits(self) -> cost.Limits:
        """The bandwidth and arithmetic of the cores that this model runs on. Call it while they are idle."""
        return cost.measure_limits([cpu for seat in self.host.blueprint.seats for cpu in seat.cpus])

    def ceiling(self, limits: cost.Limits, batch: int, context: int, new_tokens: int) -> float:
        """The tokens a second that the limits allow when each request adds new_tokens to a cached context."""
        return cost.ceiling(self.host.blueprint.whole_layout, limits, cost.Load(batch, context, new_tokens))

    def _complete(self, params: SamplingParams | None) -> SamplingParams:
        if not isinstance(params, SamplingParams | None):
            raise KpError(f"params is {type(params).__name__}; give a SamplingParams.")
        params = (params or SamplingParams()).with_defaults(self._config.generation)
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(params, name) or ():
                check_number(f"a token id in {name}", token, Integral, 0, self.vocab_size - 1)
        if sum(bias < -1e30 for bias in (params.logit_bias or {}).values()) == self.vocab_size:
            raise KpError("logit_bias forbids every token; allow at least one.")
        return params

    def _tokens(self, prompt: Prompt, name: str, room: int) -> list[int]:
        """Checked token ids that leave this much room in the context."""
        if isinstance(prompt, str):
            if len(prompt) > self.max_context * _MOST_CHARACTERS_PER_TOKEN:
                raise self._too_long(name, f"{len(prompt):,} characters")
            prompt = self.tokenizer.encode(prompt)
        if isinstance(prompt, bytes | Mapping | Set) or not hasattr(prompt, "__len__"):
            raise KpError(
                f"{name} is {type(prompt).__name__}; give a text or a list of token ids, in a list."
            )
        if not len(prompt):
            raise KpError(f"{name} is empty; give at least one token.")
        if len(prompt) + room > self.max_context:
            raise self._too_long(name, f"{len(prompt):,} tokens")
        tokens: list[int] = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                check_number(f"a token id in {name}", token, Integral, 0, self.vocab_size - 1)
        return tokens

    def _too_long(self, name: str, size: str) -> KpError:
        longest = self._config.size("max_position_embeddings")
        blueprint = self.host.blueprint
        option = (
            "max_context" if self.max_context < blueprint.cache_tokens else "cache_tokens and max_context"
        )
        remedy = f", or raise {option} up to {longest:,}" if self.max_context < longest else ""
        return KpError(
            f"{name} has {size}, and the context holds {self.max_context:,} tokens with the answer; "
            f"shorten it{remedy}."
        )

    def _text_stream(self, params: SamplingParams) -> TextStream:
        return TextStream(self.tokenizer, params.stop_strings, params.skip_special_tokens)

    def _ending(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids or ()) | (
            frozenset() if params.ignore_eos else self._end_tokens
        )

    def _generation(
        self,
        tokens: list[int],
        params: SamplingParams,
        text: TextStream | None,
        on_text: Callable[[str], None],
        on_end: Callable[[], None],
    ) -> Generation:
        def on_token(token: int) -> bool:
            assert text
            on_text(text.push(token))
            return text.stopped

        watch = on_token if text else None
        return Generation(tokens, params, self._ending(params), self.max_context, watch, on_end)

    def _wait(self, sequences: Sequence[Running], ends: "SimpleQueue[None]") -> None:
        try:
            self._engine.submit(sequences)
            for _ in sequences:
                ends.get()
        finally:  # as on Ctrl-C
            for sequence in sequences:
                sequence.cancelled = True
        for sequence in sequences:
            if sequence.error:
                raise sequence.error

    def _pieces(self, tokens: list[int], params: SamplingParams) -> Generator[Piece, None, None]:
        texts: SimpleQueue[str | None] = SimpleQueue()
        stream = self._text_stream(params)
        sequence = self._generation(tokens, params, stream, texts.put, lambda: texts.put(None))
        try:
            self._engine.submit([sequence])
            yield from map(Piece, filter(None, iter(texts.get, None)))
        finally:
            sequence.cancelled = True
        if sequence.error:
            raise sequence.error
        yield Piece(stream.flush(), self._completion(sequence, params))

    def _completion(self, sequence: Generation, params: SamplingParams) -> Completion:
        tokens = sequence.output
        completion = Completion("", tokens, sequence.finish_reason, sequence.logprobs, sequence.usage)
        if self._tokenizer is None:
            return completion
        stream = self._text_stream(params)
        shown = tokens[:-1] if tokens[-1] in self._ending(params) else tokens
        text = "".join(map(stream.push, shown)) + stream.flush()
        return replace(
            completion, text=text, finish_reason="stop" if stream.stopped else sequence.finish_reason
        )
