"""What an engine reports of itself."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _gauge(text: str) -> Any:
    return field(default=0, metadata={"kind": "gauge", "help": text})


def _counter(text: str) -> Any:
    return field(default=0, metadata={"kind": "counter", "help": text})


@dataclass(frozen=True)
class Stats:
    """Over all hosts, as the last step left them. Counters run from the load."""

    running: int = _gauge("Requests that hold cache pages.")
    waiting: int = _gauge("Requests in the queue.")
    cache_tokens: int = _gauge("Tokens that the cache has room for.")
    held_tokens: int = _gauge("Of those, in pages that requests hold.")
    reusable_tokens: int = _gauge("Of those, in finished pages that are kept for later prompts.")
    prompt_tokens: int = _counter("Prompt tokens of the requests that have started.")
    cached_tokens: int = _counter("Of those, taken from the prefix cache.")
    generated_tokens: int = _counter("Tokens generated.")
    drafted_tokens: int = _counter("Tokens guessed ahead, and verified.")
    accepted_tokens: int = _counter("Of those, the right ones.")
    preemptions: int = _counter("Times that a request gave up its pages because the cache was full.")
    failure: str | None = None  # why the engine has stopped, if it has


@dataclass(frozen=True)
class ExpertLoad:
    """How often routed experts were chosen since the load."""

    by_expert: NDArray[np.int64]  # [layers, experts]
    by_worker: NDArray[np.int64]  # [layers, the workers of every host]; a slice counts by its width
