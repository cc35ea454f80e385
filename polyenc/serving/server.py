"""Running the app under uvicorn until a signal stops it."""

import asyncio
import gc
import logging
import signal
import socket
from functools import partial

import uvicorn
from fastapi import FastAPI
from starlette.routing import Route

from polyenc.serving.addresses import url_of
from polyenc.serving.config import ServeConfig
from polyenc_core.console import log, say
from pretrain.engine.cluster.stopping import SIGNALS


def _without_client_text(paths: set[str], record: logging.LogRecord) -> bool:
    """A client may put its token or its context anywhere in the URL, so only the server's routes are logged."""
    assert isinstance(record.args, tuple)
    client, method, target, *rest = record.args
    path = str(target).partition("?")[0]
    record.args = (client, method, path if path in paths else "(another path)", *rest)
    return True


async def _serve(server: uvicorn.Server, app: FastAPI, listener: socket.socket) -> None:
    # After a second Ctrl-C, uvicorn would cancel the lifespan with a traceback instead of ending it.
    async with app.router.lifespan_context(app):
        await server.serve([listener])


def run_until_stopped(app: FastAPI, listener: socket.socket, settings: ServeConfig, verbose: bool) -> None:
    if verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        paths = {settings.root_path + route.path for route in app.routes if isinstance(route, Route)}
        logging.getLogger("uvicorn.access").addFilter(partial(_without_client_text, paths))
    # h11 limits the size of the headers, whichever other parsers are installed.
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=verbose,
        timeout_graceful_shutdown=settings.stop_seconds,
        root_path=settings.root_path,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped. With these handlers, the exit code is then 0.
    for number in SIGNALS:
        signal.signal(number, server.handle_exit)
    gc.freeze()  # A full collection would otherwise walk the libraries' million objects, while requests wait.
    say(url_of(listener))
    asyncio.run(_serve(server, app, listener))
    log("Stopped.")
