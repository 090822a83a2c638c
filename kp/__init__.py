"""kp runs DeepSeek-class mixture-of-experts models, and Llama-class dense ones, on CPUs."""

from typing import TYPE_CHECKING, Any

from kp.errors import ContextError, KpError, WorkerError
from kp.request import Completion, Handle, Piece, Request, SamplingParams, TokenLogprob, ToolCallDelta, Usage

if TYPE_CHECKING:
    from kp.llm import LLM

__all__ = [
    "LLM",
    "Completion",
    "ContextError",
    "Handle",
    "KpError",
    "Piece",
    "Request",
    "SamplingParams",
    "TokenLogprob",
    "ToolCallDelta",
    "Usage",
    "WorkerError",
]


if not TYPE_CHECKING:  # a checker would let any misspelt name through

    def __getattr__(name: str) -> Any:
        # Imported on first use, so that `kp --help` and the workers do not pay for the front end.
        if name == "LLM":
            from kp.llm import LLM

            return LLM
        raise AttributeError(f"module 'kp' has no attribute {name!r}")
