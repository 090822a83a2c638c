"""`kp generate`: one prompt and its answer, or a file of them."""

import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from kp.batch.readers import Format
from kp.batch.rows import Settings
from kp.cli.messages import checked, message, open_stdin, opening
from kp.cli.options import JsonFlag, ModelOptions, SamplingOptions, SystemFlag
from kp.cli.output import note, note_ending, write_answer, write_json
from kp.errors import KpError
lazy from kp.batch.job import open_job

SOME_ROWS_FAILED = 3  # the exit status of a job that ran to its end, which 1 and 2 are not


def _file(name: str, text: str, **settings: Any) -> Any:
    return Option(name, help=text, rich_help_panel="A file of prompts", **settings)


@dataclass(frozen=True)
class FileOptions:
    source: Annotated[
        Path | None, _file("--input", "Text, JSON Lines, OpenAI's Batch format or CSV.", metavar="FILE")
    ] = None
    target: Annotated[
        Path | None, _file("--output", "Results as JSON Lines; run again to resume.", metavar="FILE")
    ] = None
    form: Annotated[Format | None, _file("--format", "The input's, if its name does not say.")] = None
    mix_settings: Annotated[
        bool, _file("--mix-settings", "Resume although the model or the flags have changed.")
    ] = False


def generate(
    model: ModelOptions,
    sampling: SamplingOptions,
    files: FileOptions,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", envvar="KP_PROMPT", help="Read from stdin if left out.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    system: SystemFlag = None,
    as_json: JsonFlag = False,
    logprobs: Annotated[
        int | None, Option(help="With --json or --input: score each token and this many others.")
    ] = None,
) -> None:
    """Answer one prompt, or a file of them."""
    params = sampling.params(logprobs=logprobs)
    if raw and system is not None:
        raise KpError("--system needs the chat template, which --raw leaves out; drop one of them.")
    given = prompt not in (None, os.environ.get("KP_PROMPT"))  # which run.sh sets for want of a prompt
    if files.source:
        if given:
            raise KpError("there is both a PROMPT and --input; drop one of them.")
        system = system and checked(system, "system message")
        return _answer_file(model, files, Settings(model.model, model.weights, raw, system, params))
    if files != FileOptions():
        raise KpError("--output, --format and --mix-settings are for a file of prompts; add --input FILE.")
    if logprobs is not None and not as_json:
        raise KpError("--logprobs shows only in JSON; add --json.")
    if prompt and not given:
        note(f"> {prompt}")
    elif prompt is None and sys.stdin and not sys.stdin.isatty():
        prompt = open_stdin().read().removesuffix("\n")
    if not prompt or not (raw or prompt.strip()):
        raise KpError("the prompt is empty; give one after MODEL, or pipe it in.")
    request = checked(prompt, "prompt") if raw else [*opening(system), message("user", prompt)]
    model.require_tokenizer()

    with model.load() as llm:
        if as_json:
            completion = (
                llm.generate([request], params)[0] if isinstance(request, str) else llm.chat(request, params)
            )
            write_json(asdict(completion))
        else:
            completion = write_answer(llm.stream(request, params), said=[])
        note_ending(completion, llm.max_context, when_full="shorten the prompt or raise --max-context")


def _answer_file(model: ModelOptions, files: FileOptions, settings: Settings) -> None:
    assert files.source
    with open_job(files.source, files.form, files.target, settings, files.mix_settings, note) as job:
        if job.unfinished:
            model.require_tokenizer()
            with model.load() as llm:
                job.run(llm)
    if job.progress.failed:
        raise Exit(SOME_ROWS_FAILED)
