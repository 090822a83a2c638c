"""Bodies in, and JSON and errors out."""

import asyncio
import logging

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from kp.errors import KpError
from kp.server.call import Call
from kp.server.messages import MessagesCall
from kp.server.settings import HttpError
from kp.server.wire import Json, dumps

MAX_BODY_BYTES = 16 * 2**20
BODY_SECONDS = 60  # so that a client that stops sending gives up its place in the queue

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "2"}}


async def read_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
    except TimeoutError:
        raise HttpError(408, f"the body took more than {BODY_SECONDS} seconds; send it again.") from None
    return bytes(body)


def _too_large() -> HttpError:
    return HttpError(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB; send less at a time.")


def json_response(body: Json, status: int = 200) -> Response:
    return Response(dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


def explain(error: BaseException) -> HttpError:
    """What to tell the client. Anything that kp did not raise on purpose goes to the log."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, KpError):
        return HttpError(400, str(error))
    logging.getLogger("kp").error("kp: a request failed unexpectedly.", exc_info=error)
    return HttpError(500, f"the server failed with {type(error).__name__}; its log has the details.")


def error_response(request: Request, error: BaseException) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):  # from the router
        error = HttpError(
            error.status_code, f"kp does not serve {request.method} {path}; see docs/server.md."
        )
    status = (told := explain(error)).status
    protocol = MessagesCall if path.startswith("/v1/messages") else Call
    return json_response(protocol.error(status, error if status == 400 else told), status)
