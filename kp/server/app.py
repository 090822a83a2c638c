"""The routes, behind the guard."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from kp.errors import KpError
from kp.server import tokens
from kp.server.batch import CALLS
from kp.server.exchange import Exchange
from kp.server.fields import Fields
from kp.server.guard import Guard
from kp.server.history import History
from kp.server.metrics import Metrics
from kp.server.relay import Relay
from kp.server.responses import ResponsesCall
from kp.server.service import Service
from kp.server.settings import Settings
from kp.server.web import error_response, json_response, read_body
from kp.server.wire import Json, loads

if TYPE_CHECKING:
    from kp.llm import LLM

_PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def build(settings: Settings, service: Service) -> ASGIApp:
    app = _App(settings, service)
    if not settings.origins:
        return app
    return CORSMiddleware(app, settings.origins, allow_methods=["GET", "POST"], allow_headers=["*"])


class _App:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._settings, self._service = settings, service
        self._guard, self._metrics = Guard(settings), Metrics(service)
        self._started = time.time()
        self._reading_load = asyncio.Lock()  # that waits for a step, so pollers could take every thread
        relay = Relay()
        protocols = CALLS | {"/v1/responses": partial(ResponsesCall, history=History())}
        posts: dict[str, Callable[..., Awaitable[Response | None]]] = {
            **{
                url: Exchange(call, settings, service, relay, self._metrics)
                for url, call in protocols.items()
            },
            "/v1/messages/count_tokens": self._text_job(tokens.count),
            "/tokenize": self._text_job(tokens.tokenize),
            "/detokenize": self._text_job(tokens.detokenize),
        }
        gets = {
            "/v1/models": self._models,
            "/v1/models/{name:path}": self._models,
            "/health": self._health,
            "/stats": self._stats,
            "/metrics": self._prometheus,
            "/": _page,
            "/page/{name}": _page,
        }
        routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
        self._router = Router([*routes, *(Route(*pair) for pair in gets.items())], redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope), scope["path"]
        scope["app"] = self  # so that the router raises its 404 and 405
        try:
            self._guard.check_site(request.headers)
            if path not in ("/", "/health") and not path.startswith("/page/"):
                self._guard.check_key(request.headers)
            await self._router(scope, receive, send)
        except ClientDisconnect:
            self._metrics.disconnects.inc()
        except Exception as error:
            response = error_response(request, error)
            self._metrics.errors.labels(response.status_code).inc()
            await response(scope, receive, send)

    def _text_job(self, job: Callable[[LLM, Fields], Json]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            llm = self._service.ready()
            with self._service.places(1):
                body = await read_body(request)
                return await asyncio.to_thread(lambda: json_response(job(llm, Fields(loads(body)))))

        return endpoint

    async def _models(self, request: Request) -> Response:
        """With the fields of both OpenAI and Anthropic. The one model answers to any name."""
        name, context = self._settings.name, self._service.ready().max_context
        model = {"id": name, "object": "model", "created": int(self._started), "owned_by": "kp"}
        model |= {"type": "model", "display_name": name, "lifecycle": "active", "max_model_len": context}
        model["created_at"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        return json_response(model if request.path_params else listing)

    async def _health(self, request: Request) -> Response:
        state = self._service.state
        return json_response({"status": state}, 200 if state == "ok" else 503)

    async def _stats(self, request: Request) -> Response:
        llm, state = self._service.llm, self._service.state
        stats: Json = {"model": self._settings.name, "state": state, "expert_load": None}
        stats |= asdict(llm.stats()) if llm else {}
        if llm and state == "ok":
            async with self._reading_load:
                stats["expert_load"] = await asyncio.to_thread(_expert_load, llm)
        return json_response(stats)

    async def _prometheus(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _expert_load(llm: LLM) -> Json | None:
    with suppress(KpError):  # the engine may have ended meanwhile
        if load := llm.expert_load():
            return {"by_worker": load.by_worker.tolist(), "by_expert": load.by_expert.tolist()}
    return None


async def _page(request: Request) -> Response:
    files = {path.name: path for path in _PAGE.glob("*.*")}
    if not (path := files.get(request.path_params.get("name", "index.html"))):
        raise HTTPException(404)
    return FileResponse(path, headers=_PAGE_HEADERS)
