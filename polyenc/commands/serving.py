"""`polyenc serve`."""

import argparse
import os
import re

from polyenc.cli import Command
from polyenc.commands.ranking import add_search_flags, check_search_flags
from polyenc.flags import add_precision, add_prompts, add_settings, given_prompts, given_settings, path
from polyenc.serving.addresses import is_loopback, listen
from polyenc.serving.config import TOKEN_VARIABLE, ServeConfig
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, check_extra
from pretrain.engine.cluster import stopping
from shards.text.options import ReadOptions


def _define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A ranker or an encoder: a run, a folder or a Hub id.")
    text = "What `polyenc index` wrote. It is reloaded when it changes."
    parser.add_argument("--index", type=path, required=True, metavar="INDEX", help=text)
    add_search_flags(parser)
    add_precision(parser)
    add_prompts(parser)
    text = "Remove whatever this pattern matches from each context. May be repeated."
    parser.add_argument("--redact", action="append", default=[], metavar="REGEX", help=text)
    add_settings(parser, ServeConfig)
    parser.epilog = f"{parser.epilog}\n\nIf {TOKEN_VARIABLE} is set, each request needs it as a bearer token."


def _token() -> str | None:
    if TOKEN_VARIABLE not in os.environ:
        return None
    # An empty one is usually a secret that was not found, and must not leave the server open.
    if not re.fullmatch(r"[!-~]+", token := os.environ[TOKEN_VARIABLE].strip()):
        raise UserError(f"{TOKEN_VARIABLE} must be ASCII without spaces, and not empty. Give it a secret, or unset it.")
    return token


def _run(args: argparse.Namespace) -> None:
    stopping.interrupt_at_once()
    check_search_flags(args)
    config, token = ServeConfig.build(given_settings(args, ServeConfig)), _token()
    patterns = ReadOptions.build({"redact": args.redact}).redact
    check_extra("serve", "serve", "fastapi", "fastapi_offline", "prometheus_client", "uvicorn")
    with listen(config.host, config.port) as listener:
        if not (local := is_loopback(listener.getsockname()[0])) and not token:
            warn(f"Anyone who can reach {config.host} can read the candidates. Set {TOKEN_VARIABLE} to need a token.")

        from finetune.search.index import Index
        from finetune.search.ranker import Ranker
        from finetune.search.results import Result
        from polyenc.serving.app import build_app, front_page
        from polyenc.serving.batching import Options
        from polyenc.serving.live_index import LiveIndex
        from polyenc.serving.server import run_until_stopped

        ranker = Ranker.load(args.model, precision=args.precision, **given_prompts(args))
        second = Ranker.load(args.rerank, precision=args.precision) if args.rerank else None
        (second or ranker).warn_if_uncalibrated()
        given = {name: value for name in ("rerank_top", "search_share") if (value := getattr(args, name))}

        def rank(index: Index, contexts: list[list[str]], options: Options) -> list[list[Result]]:
            top, where = options
            return ranker.rank(contexts, index, top, rerank=second, fields=args.fields, where=where, **given)

        live = LiveIndex(args.index, lambda index: rank(index, [["hello"]], Options(1, {})))
        page = front_page(ranker.reads_conversations, (second or ranker).is_calibrated)
        log(f"Ranking {live.index.contents}. Open the URL in a browser, or POST to /rank. Ctrl-C stops it.")
        app = build_app(lambda *request: rank(live.index, *request), live, page, patterns, config, token, local)
        run_until_stopped(app, listener, config, args.verbose)


SERVE = Command(_define, _run, "The server had not started.")
