"""The library's face, which the command line uses too."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import astuple, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.config import Config
from kp.checkpoint.formats import refuse_download
from kp.checkpoint.hub import locate
from kp.checkpoint.store import stored_weights
from kp.engine import cost
from kp.engine.host import Host, WorkerReport
from kp.engine.load_file import add_load
from kp.engine.loop import Engine, Hosts
from kp.engine.options import Options
from kp.engine.sequence import Scoring
from kp.engine.spreading import routers_of
from kp.engine.stats import ExpertLoad, Stats
from kp.errors import KpError
from kp.ops import Format, Precision
from kp.prepare import Preparer
from kp.reply import Reply
from kp.request import Completion, Handle, Messages, Piece, Prompt, Request, SamplingParams
from kp.text.messages import check as check_messages
from kp.text.tokenizer import Tokenizer
from kp.text.tools import Tools
lazy from kp.cluster.cluster import Cluster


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
        weights: Precision | None = None,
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
        balancing = expert_load, expert_copies, record_load, _uniform_routing
        options = Options(weights, kv, placement, max_context, cache_tokens, *balancing, speculate)
        folder = locate(model)
        self._config = Config.load(folder)
        self._config.check_generation()
        tokenizer = Tokenizer.load(folder)
        refuse_download(model, self._config.values)
        options = replace(options, weights=stored_weights(folder, weights))
        if record_load is not None:  # found now if it cannot be written
            layers = routers_of(self._config).items()
            record_load = add_load(record_load, {name: np.zeros((r.experts,) * 2, int) for name, r in layers})
        self.host: Hosts
        if hosts is None:
            self.host = Host.alone(model, self._config, options, workers, threads)
        else:
            self.host = Cluster(model, self._config, options, workers, threads, hosts)
        self._engine = Engine(self.host, bool(prefix_cache), Reply.masks)
        self._close = weakref.finalize(self, self._engine.close, record_load)
        self.vocab_size = self.host.blueprint.vocab_size
        self.max_context = self.host.blueprint.max_context
        self._preparer = Preparer(self._config, tokenizer, self.host.blueprint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers and free their memory. Open requests fail."""
        self._close()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._preparer.require_tokenizer()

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
        offered = Tools.check(tools, tool_choice, parallel_tool_calls)
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self._preparer.conversation(prompt, params, offered, template_options)
        if offered or template_options:
            raise KpError("tools and template_options need the chat template; give a list of messages.")
        return self._preparer.raw([prompt], params)[0]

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
        sequence = Reply(self._preparer, request, on_piece, on_error, stream).sequence
        try:
            self._engine.submit([sequence])
        except Exception as error:  # the engine has ended, and has no thread to say so on
            on_error(error)
        return sequence

    def generate(
        self, prompts: str | Iterable[Prompt], params: SamplingParams | None = None
    ) -> list[Completion]:
        """Continue raw prompts or token ids, all at once. The completions are in the prompts' order."""
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | Set):
            raise KpError(
                f"prompts is {type(prompts).__name__}; give a list of texts or of lists of token ids."
            )
        return self._run(self._preparer.raw([prompts] if isinstance(prompts, str) else list(prompts), params))

    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        check_messages(messages)  # `prepare` would take a text as a raw prompt
        return self._run([self.prepare(messages, params, **options)])[0]

    def stream(
        self, messages: Prompt, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[Piece]:
        """Answer a conversation, or continue a raw prompt, piece by piece. Closing the generator cancels."""
        return self._pieces(self.prepare(messages, params, **options))

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary], through the kernels that generate."""
        ends: SimpleQueue[None] = SimpleQueue()
        sequence = Scoring(
            self._preparer.tokens(token_ids, "the prompt", room=0), self.vocab_size, lambda: ends.put(None)
        )
        try:
            self._engine.submit([sequence])
            ends.get()
        finally:  # as on Ctrl-C
            sequence.cancel()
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

    def _run(self, requests: Sequence[Request]) -> list[Completion]:
        """Start them in one step, and wait for all."""
        ends: SimpleQueue[tuple[int, Piece | BaseException]] = SimpleQueue()

        def end(index: int, result: Piece | BaseException) -> None:
            ends.put((index, result))

        sequences = [
            Reply(self._preparer, request, partial(end, index), partial(end, index), stream=False).sequence
            for index, request in enumerate(requests)
        ]
        try:
            self._engine.submit(sequences)
            results = dict(ends.get() for _ in sequences)
        finally:  # as on Ctrl-C
            for sequence in sequences:
                sequence.cancel()
        return [done for index in sorted(results) if (done := _or_raise(results[index]).completion)]

    def _pieces(self, request: Request) -> Generator[Piece]:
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
