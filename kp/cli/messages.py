"""The user's words, from the command line or stdin."""

import io
import sys
from typing import cast

from kp.errors import KpError


def open_stdin() -> io.TextIOWrapper:
    """stdin as UTF-8. Bad bytes survive, as they do in arguments, until `checked` refuses them."""
    stdin = cast(io.TextIOWrapper, sys.stdin)
    stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return stdin


def checked(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise KpError(f"the {what} is not UTF-8 text; convert it, with iconv for example.") from None
    return text


def message(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": checked(text, f"{role} message")}


def opening(system: str | None) -> list[dict[str, str]]:
    """The messages that come before the user's first."""
    return [] if system is None else [message("system", system)]
