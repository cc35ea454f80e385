"""Running the app under uvicorn until a signal stops it."""

import gc
import logging
import signal
import socket

import uvicorn
from fastapi import FastAPI

from polyenc.serving.addresses import url_of
from polyenc_core.console import log, say
from pretrain.engine.cluster.stopping import SIGNALS


def run_until_stopped(app: FastAPI, listener: socket.socket, stop_seconds: int, verbose: bool) -> None:
    if verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    # h11 limits the size of the headers, whichever other parsers are installed.
    config = uvicorn.Config(
        app, http="h11", ws="none", log_config=None, access_log=verbose, timeout_graceful_shutdown=stop_seconds
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped. With these handlers, the exit code is then 0.
    for number in SIGNALS:
        signal.signal(number, server.handle_exit)
    gc.freeze()  # A full collection would otherwise walk the libraries' million objects, while requests wait.
    say(url_of(listener))
    server.run([listener])
    log("Stopped.")
