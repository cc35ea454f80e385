"""The HTTP interface."""

import asyncio
import json
import secrets
import traceback
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from string import Template
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finetune.data.faq import conditions
from finetune.search.ranker import DEFAULT_TOP
from finetune.search.records import UnknownField
from finetune.search.results import Result
from polyenc import __version__
from polyenc.answering import answer_json, error_json
from polyenc.serving.addresses import host_in, is_loopback
from polyenc.serving.batching import Batcher, Options, RankBatch
from polyenc.serving.config import TOKEN_VARIABLE, ServeConfig
from polyenc.serving.live_index import LiveIndex
from polyenc.serving.metrics import Metrics
from polyenc.serving.requests import RankRequest, RequestReader
from polyenc_core.console import warn
from polyenc_core.errors import UserError


def front_page(reads_conversations: bool, is_calibrated: bool) -> str:
    page = Template((Path(__file__).parent / "page.html").read_text(encoding="utf-8"))
    return page.substitute(model=json.dumps({"conversation": reads_conversations, "calibrated": is_calibrated}))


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
        408: f"The body did not arrive within {config.body_seconds:g} seconds. Send it again.",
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


def _answer(results: list[Result], asked: RankRequest) -> Response:
    return _json(answer_json([result for result in results if result.reaches(asked.min_score, asked.min_confidence)]))


def build_app(
    rank_batch: RankBatch,
    live: LiveIndex,
    page: str,
    redact: Sequence[str],
    config: ServeConfig,
    token: str | None,
    local: bool,
) -> FastAPI:
    """`local` says that it listens on loopback."""
    refusals, read_request = _refusals(config), RequestReader(redact, config.max_top)
    metrics = Metrics(live)

    def measured(contexts: list[list[str]], options: Options) -> list[list[Result]]:
        metrics.batch_size.observe(len(contexts))
        for results in (ranked := rank_batch(contexts, options)):
            metrics.confidence.observe(results[0].confidence if results else 0)
        return ranked

    batcher = Batcher(measured, config.max_batch, config.max_waiting)
    # The event loop only waits, so that /health always answers. More threads would compete with it for the GIL.
    text_thread, reading = ThreadPoolExecutor(1, "text"), asyncio.Semaphore(config.max_waiting)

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

    async def answer(request: Request) -> Response:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, text_thread)
        try:
            async with asyncio.timeout(config.body_seconds):
                if (body := await _body(request, config.max_body_bytes)) is None:
                    return refuse(413)
            if reading.locked():
                return refuse(503, {"Retry-After": "1"})
            async with reading:
                asked, turns = await in_thread(read_request, body)
                options = Options(
                    asked.top or min(DEFAULT_TOP, config.max_top), await in_thread(conditions, asked.where)
                )
        except TimeoutError:
            return refuse(408, {"Connection": "close"})
        except (UserError, ClientDisconnect) as error:
            return _json(error_json(str(error)), 400)
        try:
            results = await batcher.rank(turns, options, request.is_disconnected)
        except UnknownField as error:
            return _json(error_json(str(error)), 400)
        except asyncio.QueueFull:
            return refuse(503, {"Retry-After": "1"})
        except Exception as error:  # Such as a damaged index, whose path is not for clients.
            warn(str(error) if isinstance(error, UserError) else traceback.format_exc())
            return _json(error_json("The server cannot rank. Its log says why."), 500)
        return await in_thread(_answer, results, asked)

    async def guarded(request: Request) -> Response:
        if token and not _has_token(request, token):
            return refuse(401, {"WWW-Authenticate": "Bearer"})
        # Any web page can point a name of its own at 127.0.0.1, and would then be allowed to read the answers.
        if local and not token and not is_loopback(host_in(request.headers.get("host", "localhost")), config.host):
            return refuse(403)
        try:
            return await answer(request)
        except asyncio.CancelledError:  # By a stop that can wait no longer. uvicorn would log it as a crash.
            return _json(error_json("The server is stopping. Try again in a moment."), 503, {"Retry-After": "1"})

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
        with metrics.in_progress.track_inprogress(), metrics.seconds.time():
            response = await guarded(request)
        metrics.requests.labels(response.status_code).inc()
        return response

    @app.get("/health")
    async def health() -> Health:
        """Answers once the model is ready."""
        return Health(candidates=live.index.candidate_count, index_is_current=live.is_current)

    @app.get("/metrics", response_class=Response)
    async def scrape(request: Request) -> Response:
        """For Prometheus."""
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    @app.get("/", include_in_schema=False)
    async def front() -> HTMLResponse:
        return HTMLResponse(page)

    return app
