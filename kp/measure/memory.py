"""The memory that a loaded model really takes."""

import os
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from kp.llm import LLM


def pss_bytes(llm: "LLM") -> list[int]:
    """The front end's, then each worker's. Processes divide the pages that they share, so these add up."""
    return [psutil.Process(pid).memory_full_info().pss for pid in (os.getpid(), *llm.host.group.pids)]
