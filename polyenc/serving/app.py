"""The HTTP interface."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finetune.ranking.ranker import DEFAULT_TOP
from finetune.ranking.results import Result
from polyenc import __version__
from polyenc.answering import NO_CONTEXT, answer_json, error_json, turns_of
from polyenc.serving.addresses import is_loopback
from polyenc.serving.batching import Batcher
from polyenc.serving.config import TOKEN_VARIABLE, ServeConfig
from polyenc.serving.live_index import LiveIndex
from polyenc_core.console import warn
from polyenc_core.errors import UserError, suggestion

_PAGE = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")


class RankRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        json_schema_extra={"examples": [{"context": "How do I reset my password?", "top": 3}]},
    )

    context: str | list[str | dict[str, Any]] = Field(description="A text, or turns with the oldest first.")
    top: int | None = Field(default=None, ge=1, description=f"The most results. Default: {DEFAULT_TOP}.")
    min_score: float | None = Field(default=None, description="Give no result with a lower score.")
    min_confidence: float | None = Field(
        default=None, ge=0, le=1, description="Give no result that is less likely than this to be right."
    )


class Answer(BaseModel):
    results: list[Result] = Field(description="The best first. Empty if none is good enough.")


class Refusal(BaseModel):
    results: list[Result] = Field(max_length=0, examples=[[]])
    error: str = Field(description="The cause and the cure.")


class Health(BaseModel):
    status: str = "ok"
    candidates: int
    index_is_current: bool = Field(description="False if the index's folder has changed, and could not be reloaded.")


def _refusals(config: ServeConfig) -> dict[int, str]:
    return {
        400: f"The body is not valid, or top is above {config.max_top:,}.",
        401: "The token is missing or wrong. Send the header: Authorization: Bearer TOKEN",
        403: f"Without a token, only requests to localhost are answered. Behind a proxy, set {TOKEN_VARIABLE}.",
        413: f"The body is larger than {config.max_body_bytes:,} bytes. Send only the conversation's last turns.",
        503: f"{config.max_waiting:,} requests are waiting already. Try again in a moment.",
    }


def _json(text: str, status: int = 200, headers: Any = None) -> Response:
    return Response(text, status, headers, "application/json")


def _has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), token.encode())


async def _body(request: Request, most_bytes: int) -> bytes | None:
    """None as soon as it is known to be too large."""
    if int(request.headers.get("content-length", 0)) > most_bytes:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            return None
    return bytes(body)


def _parsed(body: bytes, max_top: int) -> RankRequest:
    """Whatever its content type, so that a bare `curl -d` works."""
    try:
        asked = RankRequest.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])[:100] if problem["loc"] else None
        if problem["type"] == "extra_forbidden":
            raise UserError(f"There is no key '{key}'. {suggestion(str(key), RankRequest.model_fields)}") from None
        if key is None:
            raise UserError(f'{problem["msg"]}. Send JSON in UTF-8, such as {{"context": "hi"}}.') from None
        if key == "context":
            raise UserError(NO_CONTEXT) from None
        raise UserError(f"{key}: {problem['msg']}.") from None
    if asked.top and asked.top > max_top:
        raise UserError(f"top is above this server's limit. Ask for {max_top:,} or fewer.")
    return asked


def build_app(
    batcher: Batcher, live: LiveIndex, clean: Callable[[str], str], config: ServeConfig, token: str | None, local: bool
) -> FastAPI:
    """`local` says that it listens on loopback."""
    refusals = _refusals(config)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with live.watching(config.reload_seconds):
            async with batcher.running():
                yield

    app: FastAPI = FastAPIOffline(title="polyenc", version=__version__, redoc_url=None, lifespan=lifespan)

    def refuse(status: int, headers: dict[str, str] | None = None) -> Response:
        return _json(error_json(refusals[status]), status, headers)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return _json(error_json(f"{error.detail}. Use POST /rank, or see /docs."), error.status_code, error.headers)

    # The body is read by hand, so that the token and the size are checked first.
    schema = {"application/json": {"schema": RankRequest.model_json_schema()}}

    @app.post(
        "/rank",
        response_model=Answer,
        responses={status: {"model": Refusal, "description": text} for status, text in refusals.items()},
        openapi_extra={"requestBody": {"required": True, "content": schema}},
        dependencies=[Security(HTTPBearer(auto_error=False))] if token else [],
    )
    async def rank(request: Request) -> Response:
        """The best candidates for a context."""
        if token and not _has_token(request, token):
            return refuse(401, {"WWW-Authenticate": "Bearer"})
        # Any web page can point a name of its own at 127.0.0.1, and would then be allowed to read the answers.
        if local and not token and not is_loopback(request.url.hostname or "", config.host):
            return refuse(403)
        try:
            if (body := await _body(request, config.max_body_bytes)) is None:
                return refuse(413)
            asked = _parsed(body, config.max_top)
            turns = turns_of(asked.context, clean)
        except (UserError, ClientDisconnect) as error:
            return _json(error_json(str(error)), 400)
        try:
            results = await batcher.rank(turns, asked.top or min(DEFAULT_TOP, config.max_top), request.is_disconnected)
        except asyncio.QueueFull:
            return refuse(503, {"Retry-After": "1"})
        except UserError as error:  # Such as a damaged index, whose path is not for clients.
            warn(str(error))
            return _json(error_json("The server cannot rank. Its log says why."), 500)
        return _json(answer_json([own for own in results if own.reaches(asked.min_score, asked.min_confidence)]))

    @app.get("/health")
    async def health() -> Health:
        """Answers once the model is ready."""
        return Health(candidates=live.index.candidate_count, index_is_current=live.is_current)

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(_PAGE)

    return app
