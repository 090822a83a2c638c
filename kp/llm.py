"""The library's face, which the command line uses too."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import astuple, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.config import Config
from kp.checkpoint.formats import refuse_declared_format
from kp.checkpoint.hub import locate
from kp.checkpoint.store import stored_weights
from kp.engine import cost
from kp.engine.blueprint import Options, check_choice
from kp.engine.host import Host, WorkerReport
from kp.engine.load_file import add_load
from kp.engine.loop import Engine, Hosts
from kp.engine.sequence import Scoring
from kp.engine.spreading import routers_of
from kp.engine.stats import ExpertLoad, Stats
from kp.errors import ContextError, KpError
from kp.program import Format
from kp.reply import Reply
from kp.request import Completion, Handle, Messages, Piece, Prompt, Request, SamplingParams, check_number
from kp.text.tokenizer import Tokenizer

# No token is this long on average, so a longer text is refused without tokenizing it.
_MOST_CHARACTERS_PER_TOKEN = 128


class ChatOptions(TypedDict, total=False):
    """The keywords of `LLM.prepare`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    template_options: Mapping[str, Any] | None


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
        hosts: Sequence[str] | None = None,
        expert_load: str | os.PathLike[str] | None = None,
        expert_copies: int | None = None,
        record_load: str | os.PathLike[str] | None = None,
        _uniform_routing: bool = False,  # for `kp bench` alone: answers are wrong
    ) -> None:
        options = Options(
            weights, kv, placement, max_context, cache_tokens, expert_load, expert_copies, _uniform_routing
        )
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
        if not Path(model).expanduser().is_dir():  # in a folder, converters often leave a stale declaration
            refuse_declared_format(self._config.values)
        options = replace(options, weights=stored_weights(folder, weights))
        if record_load is not None:  # found now if it cannot be written
            layers = routers_of(self._config)
            record_load = add_load(record_load, {name: [0] * layers[name].experts for name in layers})
        self.host: Hosts
        if hosts is None:
            self.host = Host.alone(model, self._config, options, workers, threads)
        else:
            from kp.cluster.cluster import Cluster

            self.host = Cluster(model, self._config, options, workers, threads, hosts)
        self._engine = Engine(self.host, bool(prefix_cache))
        self._close = weakref.finalize(self, self._engine.close, record_load)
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

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool = True,
        template_options: Mapping[str, Any] | None = None,
    ) -> Request:
        """Check, render and tokenize a raw text, token ids or a conversation. Nothing starts."""
        params = self._complete(params)
        if tools or params.json_schema is not None or params.regex is not None:
            raise KpError("tools, json_schema and regex are not supported; leave them out.")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = self.tokenizer.encode_chat(prompt, **template_options or {})
        return Request(self._tokens(prompt, "the prompt", room=params.max_tokens != 0), params)

    def submit(
        self,
        request: Request,
        on_piece: Callable[[Piece], object],
        on_error: Callable[[BaseException], object],
        stream: bool = True,
    ) -> Handle:
        """Start a request, and return at once. The callbacks run on the engine's thread, so must be quick.

        It ends with a piece that has a completion, or with `on_error`, or if cancelled perhaps with neither.
        """
        reply = self._reply(request, on_piece, on_error, stream)
        try:
            self._engine.submit([reply.sequence])
        except Exception as error:  # the engine has ended, and has no thread to say so on
            on_error(error)
        return reply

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
        names = [f"prompt {index}" for index in range(len(prompts))] if len(prompts) != 1 else ["the prompt"]
        room = params.max_tokens != 0
        return self._run(
            [Request(self._tokens(*pair, room), params) for pair in zip(prompts, names, strict=True)]
        )

    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        if isinstance(messages, str) or not messages:
            self.tokenizer.encode_chat(messages)
        return self._run([self.prepare(messages, params, **options)])[0]

    def stream(
        self, messages: Prompt, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[Piece, None, None]:
        """Answer a conversation, or continue a raw prompt, piece by piece. Closing the generator cancels."""
        return self._pieces(self.prepare(messages, params, **options))

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary], through the kernels that generate."""
        ends: SimpleQueue[None] = SimpleQueue()
        sequence = Scoring(
            self._tokens(token_ids, "the prompt", room=0), self.vocab_size, lambda: ends.put(None)
        )
        try:
            self._engine.submit([sequence])
            ends.get()
        finally:  # as on Ctrl-C
            sequence.cancelled = True
        if sequence.error:
            raise sequence.error
        return sequence.logits

    def stats(self) -> Stats:
        """The queue, the cache and the tokens so far. It does not wait for the engine."""
        return self._engine.stats()

    def expert_load(self) -> ExpertLoad | None:
        """How often each routed expert has been chosen; None for a dense model."""
        return self._engine.expert_load()

    def describe_workers(self) -> list[list[WorkerReport]]:
        """Of each host: its workers' cores, memory and measured page placement."""
        return self._engine.ask("workers")

    def take_profile(self) -> dict[str, float]:
        """Seconds spent in each kind of op since the last call."""
        return self._engine.take_profile()

    def measure_limits(self) -> cost.Limits:
        """The bandwidth and arithmetic of the cores that this model runs on: of several hosts, their mean."""
        return cost.Limits(*np.mean([*map(astuple, self._engine.ask("limits"))], axis=0).tolist())

    def ceiling(self, limits: cost.Limits, batch: int, context: int, new_tokens: int) -> float:
        """The tokens a second that the limits allow when each request adds new_tokens to a cached context."""
        load = cost.Load(batch, context, new_tokens, self.host.blueprint.design.spread.hosts)
        return cost.ceiling(self.host.blueprint.whole_layout, limits, load)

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
            _ = self.tokenizer
        return params

    def _tokens(self, prompt: Prompt, name: str, room: int) -> tuple[int, ...]:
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
        tokens: list[Any] = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                check_number(f"a token id in {name}", token, Integral, 0, self.vocab_size - 1)
        return tuple(tokens)

    def _too_long(self, name: str, size: str) -> ContextError:
        longest = self._config.size("max_position_embeddings")
        blueprint = self.host.blueprint
        option = (
            "max_context" if self.max_context < blueprint.cache_tokens else "cache_tokens and max_context"
        )
        remedy = f", or raise {option} up to {longest:,}" if self.max_context < longest else ""
        return ContextError(
            f"{name} has {size}, and the context holds {self.max_context:,} tokens with the answer; "
            f"shorten it{remedy}."
        )

    def _reply(
        self,
        request: Request,
        on_piece: Callable[[Piece], object],
        on_error: Callable[[BaseException], object],
        stream: bool,
    ) -> Reply:
        params = request.params
        ending = frozenset(params.stop_token_ids or ()) | (
            frozenset() if params.ignore_eos else self._end_tokens
        )
        return Reply(request, self._tokenizer, ending, self.max_context, on_piece, on_error, stream)

    def _run(self, requests: Sequence[Request]) -> list[Completion]:
        """Start them in one step, and wait for all."""
        ends: SimpleQueue[tuple[int, Piece | BaseException]] = SimpleQueue()

        def end(index: int, result: Piece | BaseException) -> None:
            ends.put((index, result))

        replies = [self._reply(r, partial(end, i), partial(end, i), False) for i, r in enumerate(requests)]
        try:
            self._engine.submit([reply.sequence for reply in replies])
            results = dict(ends.get() for _ in replies)
        finally:  # as on Ctrl-C
            for reply in replies:
                reply.cancel()
        return [done for index in sorted(results) if (done := _or_raise(results[index]).completion)]

    def _pieces(self, request: Request) -> Generator[Piece, None, None]:
        results: SimpleQueue[Piece | BaseException] = SimpleQueue()
        handle = self.submit(request, results.put, results.put)
        try:
            while not (piece := _or_raise(results.get())).completion:
                yield piece
        finally:
            handle.cancel()
        yield piece


def _or_raise(result: Piece | BaseException) -> Piece:
    if isinstance(result, BaseException):
        raise result
    return result
