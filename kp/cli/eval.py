"""`kp eval`: how well a model predicts a text, and how far its number format moves it."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from kp.cli.options import JsonFlag, ModelOptions
from kp.cli.output import note, write, write_json
from kp.errors import KpError
lazy from kp.checkpoint.store import stored_weights
lazy from kp.measure.perplexity import cut_windows, score
lazy from kp.text.tokenizer import Tokenizer

CHARACTERS_PER_TOKEN = 32  # several times any usual text's, so --tokens is what ends the reading


def evaluate(
    model: ModelOptions,
    text: Annotated[Path, Argument(metavar="TEXT", help="A UTF-8 text file.")],
    context: Annotated[int, Option(min=2, help="Tokens in a window; each starts afresh.")] = 512,
    tokens: Annotated[int, Option(min=1, help="Most tokens to score, from the start of the text.")] = 2048,
    reference: Annotated[
        Literal["fp32", "bf16", "none"], Option(help="The float model's weights; bf16 takes half the memory.")
    ] = "fp32",
    as_json: JsonFlag = False,
) -> None:
    """Measure perplexity, and divergence from the float model."""
    if model.max_context is not None and context > model.max_context:
        raise KpError(f"--context {context} is above --max-context {model.max_context}; change one of them.")
    content, unread = _read_start(text, tokens + 1)
    folder = model.require_tokenizer()
    if reference != "none" and (held := stored_weights(folder, None)) not in (None, reference):
        raise KpError(
            f"{model.model} is packed in {held}, so it has no {reference} weights to compare with; "
            "give --reference none, or the original model."
        )
    tokenizer = Tokenizer.load(folder)
    assert tokenizer is not None
    lead = tokenizer.encode("")  # the start token, if the model has one: every window needs it
    ids = tokenizer.encode(content)[len(lead) :]
    if len(ids) < 2:
        raise KpError(f"{text} has fewer than two tokens; give a longer text.")
    if unread or len(ids) > tokens + 1:
        ids = ids[: tokens + 1]  # nothing predicts the first
        note(f"kp: the text was cut after {len(ids) - 1:,} scored tokens; raise --tokens for more.")

    result = score(model.load, None if reference == "none" else reference, cut_windows(lead, ids, context))
    if as_json:
        write_json(result)
        return
    write(f"tokens                {result['tokens']:,}\nperplexity            {result['perplexity']:.4f}")
    if reference != "none":
        error = result["kl_standard_error"]
        write(f"perplexity in {reference}    {result['reference_perplexity']:.4f}")
        write(f"KL divergence         {result['kl_divergence']:.6f} +/- {error:.6f}")
        write(f"top-1 agreement       {result['top1_agreement']:.2%}")


def _read_start(path: Path, tokens: int) -> tuple[str, bool]:
    """Enough of a file for this many tokens, and whether more follows."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            blocks = iter(lambda: file.read(CHARACTERS_PER_TOKEN), "")
            return "".join(islice(blocks, tokens)), bool(file.read(1))
    except UnicodeDecodeError:
        raise KpError(f"{path} is not UTF-8 text; convert it, with iconv for example.") from None
    except OSError as error:
        raise KpError(f"cannot read {path}: {error.strerror}; give the path of a text file.") from None
