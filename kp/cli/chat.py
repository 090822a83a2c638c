"""`kp chat`: a conversation in the terminal."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from kp.cli.messages import message, open_stdin, opening
from kp.cli.options import ModelOptions, SamplingOptions, SystemFlag
from kp.cli.output import note, note_ending, write_answer
from kp.errors import KpError, WorkerError
from kp.request import SamplingParams

if TYPE_CHECKING:
    from kp.llm import LLM

START_OVER = "type `clear` to start a new chat"


def chat(model: ModelOptions, sampling: SamplingOptions, system: SystemFlag = None) -> None:
    """Talk with a model, turn by turn."""
    params = sampling.params()
    history = opening(system)
    model.require_tokenizer()
    with model.load() as llm:
        note("`clear` starts a new chat, Ctrl-C stops an answer, and `quit`, `exit` or Ctrl-D leaves.")
        for line in _read_lines():
            match line.strip():
                case "quit" | "exit":
                    break
                case "clear":
                    history = opening(system)
                    note("[new chat]")
                case "":
                    pass
                case _:
                    history += _take_turn(llm, params, history, line)


def _read_lines() -> Iterator[str]:
    typing = open_stdin().isatty()
    editing = typing and sys.stdout.isatty()  # only then does input() draw its prompt on the terminal
    if editing:
        with suppress(ImportError):  # Python can be built without it
            importlib.import_module("readline")
    with suppress(EOFError):
        while True:
            if typing and not editing:
                print("> ", end="", file=sys.stderr, flush=True)
            try:
                line = input("> " if editing else "")
            except KeyboardInterrupt:  # perhaps meant for an answer that has just ended
                if not typing:
                    raise
                note("")
            else:
                yield line
    if typing:
        note("")


def _take_turn(
    llm: LLM, params: SamplingParams, history: list[dict[str, str]], line: str
) -> list[dict[str, str]]:
    """Answer a line. Returns the two messages to remember, or none if no answer began."""
    said: list[str] = []
    try:
        completion = write_answer(llm.stream([*history, message("user", line)], params), said)
        note_ending(completion, llm.max_context, when_full=START_OVER)
    except KeyboardInterrupt:
        note("[stopped]")
    except WorkerError:
        raise
    except KpError as error:  # usually a chat that has outgrown the context
        note(f"kp: {error} Or {START_OVER}.")
    return [message("user", line), message("assistant", "".join(said))] if said else []
