"""Perplexity, and divergence from the float model: in float64 and with one model in memory at a time."""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from kp.checkpoint.files import check_disk
from kp.errors import KpError
from kp.measure.agreement import divergence, log_softmax

if TYPE_CHECKING:
    from kp.llm import LLM

Load = Callable[..., "LLM"]  # takes options to override


@dataclass(frozen=True)
class Window:
    inputs: list[int]
    targets: list[int]  # what follows each of the last len(targets) inputs


def cut_windows(lead: list[int], ids: list[int], context: int) -> list[Window]:
    """Windows of at most `context` inputs, each opening with `lead`, that score ids[1:] once."""
    step = context - len(lead)
    inputs, targets = ids[:-1], ids[1:]
    return [
        Window(lead + inputs[at : at + step], targets[at : at + step]) for at in range(0, len(inputs), step)
    ]


def score(load: Load, reference: str | None, windows: list[Window]) -> dict[str, float]:
    """Perplexity and, given the reference's weights, KL(reference || model) in nats a token."""
    scores: list[tuple[float, ...]] = []
    with tempfile.TemporaryFile() as spill:  # the reference's logits: float32 [tokens, vocab]
        if reference:
            _spill_reference(load, reference, windows, spill)
            spill.flush()
        # A token's float64 takes longer than its prefill, so the workers' cores share it between windows.
        with load() as llm, ThreadPoolExecutor(llm.host.blueprint.design.capacity.threads) as pool:
            work = partial(_score_token, spill if reference else None)
            for logits, targets in _predictions(llm, windows, "Scoring"):
                scores += pool.map(work, count(len(scores)), logits, targets)

    losses, *compared = np.transpose(scores)
    result: dict[str, float] = {"tokens": len(losses), "perplexity": float(np.exp(np.mean(losses)))}
    if reference:
        reference_losses, divergences, agreements = compared
        result |= {
            "reference_perplexity": float(np.exp(np.mean(reference_losses))),
            "kl_divergence": float(np.mean(divergences)),
            "kl_standard_error": float(np.std(divergences) / np.sqrt(max(len(divergences) - 1, 1))),
            "top1_agreement": float(np.mean(agreements)),
        }
    return result


def _score_token(
    spill: IO[bytes] | None, index: int, logits: NDArray[np.float32], target: int
) -> tuple[float, ...]:
    """Its loss; and the reference's, their divergence, and whether they agree on the likeliest."""
    ours = log_softmax(logits)
    if not spill:
        return (-ours[target],)
    theirs = log_softmax(
        np.frombuffer(os.pread(spill.fileno(), logits.nbytes, index * logits.nbytes), np.float32)
    )
    return -ours[target], -theirs[target], divergence(theirs, ours), theirs.argmax() == ours.argmax()


def _spill_reference(load: Load, weights: str, windows: list[Window], spill: IO[bytes]) -> None:
    # A function of its own, so that nothing refers to this model when the next one loads.
    with load(weights=weights, kv=None, record_load=None) as llm:
        needed = 4 * llm.vocab_size * sum(len(window.targets) for window in windows)
        remedy = "lower --tokens, or set TMPDIR to a larger disk"
        check_disk("keeping the reference's logits", Path(tempfile.gettempdir()), needed, remedy)
        for logits, _ in _predictions(llm, windows, f"Scoring in {weights}"):
            spill.write(logits.data)


def _predictions(
    llm: LLM, windows: list[Window], label: str
) -> Iterator[tuple[NDArray[np.float32], list[int]]]:
    """Each window's logits [targets, vocab], with the targets that they predict."""
    if len(windows[0].inputs) > llm.max_context:
        raise KpError(f"the model's context is {llm.max_context:,} tokens; give a --context within that.")
    for window in track(windows, label, console=Console(stderr=True)):
        yield llm.logits(window.inputs)[-len(window.targets) :], window.targets
