"""`kp train`: pre-train a trimmed DeepSeek in emulated low precision."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kp.cli.options import JsonFlag
from kp.cli.output import note, write, write_json
from kp.errors import KpError
lazy from kp.train.settings import load

_EXTRA = ("torch", "transformers", "pyarrow", "matplotlib")


def train(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A TOML file, such as those in examples/.")],
    steps: Annotated[
        int | None,
        Option(min=0, help="Stop after this step. The rate's schedule stays.", show_default="train.steps"),
    ] = None,
    output: Annotated[
        Path | None, Option(help="A new or empty folder, or a run to resume.", show_default="runs/CONFIG")
    ] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Change a setting. Repeatable.")
    ] = None,
    compare: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Another run, to draw in the loss plot. Repeatable.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Pre-train a trimmed DeepSeek in bf16, MXFP8 or HiF8. Run it again to resume."""
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise KpError(
            f"training needs {', '.join(missing)}; run `pip install '.[train]'` in kp's folder, "
            "or use `./run.sh train`."
        )
    settings = load(config, changes or ())
    # transformers imports whichever of its extras it finds, and some chatter.
    logging.disable(logging.WARNING)
    from kp.train import run  # takes seconds, so it follows the checks

    logging.disable(logging.NOTSET)

    result = run.train(
        settings, (output or Path("runs", config.stem)).expanduser(), steps, compare or (), note
    )
    if result is None:
        return
    if as_json:
        write_json(result)
        return
    write(f"held-out loss   {result['held_out_loss']:.4f} over {result['held_out_tokens']:,} tokens")
    write(f"perplexity      {result['perplexity']:.4f}")
    if result["draft_accuracy"] is not None:
        write(f"draft accuracy  {result['draft_accuracy']:.1%}")
    write(f"plot            {result['plot']}\nmodel           {result['model']}")
