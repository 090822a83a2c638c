"""`kp generate`: one prompt, one answer."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from kp.cli.messages import checked, message, open_stdin, opening
from kp.cli.options import JsonFlag, ModelOptions, SamplingOptions, SystemFlag
from kp.cli.output import note_ending, write_answer, write_json
from kp.errors import KpError


def generate(
    model: ModelOptions,
    sampling: SamplingOptions,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", envvar="KP_PROMPT", help="Read from stdin if left out.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    system: SystemFlag = None,
    as_json: JsonFlag = False,
    logprobs: Annotated[
        int | None, Option(help="With --json: score each token and this many others.")
    ] = None,
) -> None:
    """Answer one prompt."""
    params = sampling.params(logprobs=logprobs)
    if raw and system is not None:
        raise KpError("--system needs the chat template, which --raw leaves out; drop one of them.")
    if logprobs is not None and not as_json:
        raise KpError("--logprobs shows only in JSON; add --json.")
    if prompt is None and sys.stdin and not sys.stdin.isatty():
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
