"""kp runs DeepSeek-class mixture-of-experts models, and Llama-class dense ones, on CPUs."""

from kp.errors import ContextError, KpError, WorkerError
from kp.request import Completion, Handle, Piece, Request, SamplingParams, TokenLogprob, ToolCallDelta, Usage
lazy from kp.llm import LLM  # `kp --help` and the workers do not pay for the front end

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
