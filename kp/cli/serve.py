"""`kp serve`: the model over HTTP."""

import logging
import re
from typing import Annotated

from typer import Option

from kp.cli.options import ModelOptions
from kp.errors import KpError
lazy from kp.server.run import run
lazy from kp.server.settings import Settings


def serve(
    model: ModelOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="KP_API_KEY", help="The key that clients must send.")
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Let other machines in with no key.")] = False,
    allow_origin: Annotated[
        list[str] | None, Option(help="A site whose pages may call the server, or *; repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="With no key: another name that clients use for it; repeatable.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in replies; unset, MODEL.")] = None,
    max_requests: Annotated[
        int, Option(min=1, help="Most requests running or waiting; the next gets 429.")
    ] = 1024,
    keep_alive: Annotated[
        float, Option(min=0, help="Seconds between a stream's keep-alives; 0 sends none.")
    ] = 10,
    drain: Annotated[float, Option(min=0, help="Seconds that open requests get after SIGTERM.")] = 30,
) -> None:
    """Serve the OpenAI and Anthropic APIs, and a chat page."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise KpError("the API key is empty or cannot go in a header; use ASCII characters with no spaces.")
    if api_key and no_auth:
        raise KpError("--no-auth contradicts the key in --api-key or KP_API_KEY; drop one of them.")
    origins = tuple(origin.lower().removesuffix("/") for origin in allow_origin or ())
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise KpError(
                f"--allow-origin is {origin!r}; give a scheme and a host, as in https://example.com."
            )
    settings = Settings(
        name=name or model.model,
        host=host,
        port=port,
        api_key=api_key,
        no_auth=no_auth,
        origins=origins,
        host_names=tuple(allow_host or ()),
        max_requests=max_requests,
        keep_alive_seconds=keep_alive,
        drain_seconds=drain,
    )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kp").setLevel(logging.INFO)
    run(model.load, settings)
