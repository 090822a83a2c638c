"""The list of commands, and how their failures reach the user."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, cast
lazy from importlib.metadata import version

import typer

from kp.cli.bench import bench
from kp.cli.chat import chat
from kp.cli.convert import convert
from kp.cli.eval import evaluate
from kp.cli.generate import generate
from kp.cli.info import info
from kp.cli.numa_test import numa_test
from kp.cli.options import DEFAULT_MODEL, expand_groups
from kp.cli.output import note, write
from kp.cli.plan import plan
from kp.cli.serve import serve
from kp.cli.train import train
from kp.errors import KpError

COMMANDS: dict[str, Callable[..., None]] = {
    "serve": serve,
    "generate": generate,
    "chat": chat,
    "convert": convert,
    "train": train,
    "eval": evaluate,
    "bench": bench,
    "info": info,
    "plan": plan,
    "numa-test": numa_test,
}
_QUESTION = "In two sentences, what is a mixture-of-experts language model?"


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status. Typer itself ends quietly on a closed pipe."""
    if arguments[:1] == ["--from-run-sh"]:
        arguments = _with_command(arguments[1:])
    app = typer.Typer(
        callback=_program,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in COMMANDS.items():
        app.command(name)(expand_groups(command))
    # A model may say more than the locale can.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")
    try:
        return app(arguments or ["--help"], prog_name="kp", standalone_mode=False) or 0
    except typer.TyperException as error:
        topic = f"kp {arguments[0]}" if arguments[0] in COMMANDS else "kp"
        message, status = f"{error.format_message()} (see `{topic} --help`)", error.exit_code
    except (KpError, OSError) as error:
        message, status = str(error), 1
    note(f"kp: {message}")
    return status


def _with_command(arguments: list[str]) -> list[str]:
    """What run.sh is given needs neither a command, nor a model, nor a prompt."""
    if arguments and arguments[0] in (*COMMANDS, "-h", "--help", "--version"):
        return arguments
    os.environ["KP_PROMPT"] = os.environ.get("KP_PROMPT") or _QUESTION
    return ["generate", os.environ.get("MODEL_PATH") or DEFAULT_MODEL, *arguments]


def _write_version(asked: bool) -> None:
    if asked:
        write(f"kp {version('kp')}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_write_version, help="Print the version.")
    ] = False,
) -> None:
    """Run mixture-of-experts and dense language models on CPUs."""
