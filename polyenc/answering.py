"""The two modes of `polyenc rank`: a filter in a pipe, and a chat at a terminal."""

import contextlib
import io
import json
import re
import sys
from collections.abc import Callable, Iterator

import orjson

from finetune.search.ranker import context_turns
from finetune.search.results import Result
from polyenc_core.console import log, say, warn
from polyenc_core.errors import UserError
from shards.readers.turns import turn_of
from shards.text.files.opening import MARK_UNDECODABLE, MAX_RECORD_SIZE, too_large
from shards.text.read_stats import BadRecord

Rank = Callable[[list[str]], list[Result]]
Clean = Callable[[str], str]
NO_CONTEXT = 'It needs a "context" that is a text or a list of turns.'
_JSON_OPENING = re.compile(r"""\{\s*("|'|\}|$)|\[\s*["{]""")


def _lines(encoding: str | None) -> Iterator[bytes]:
    """Each line in UTF-8, as soon as it has come. Of one past the limit, the rest is read and dropped."""
    text = io.TextIOWrapper(sys.stdin.buffer, encoding, MARK_UNDECODABLE, "\n") if encoding else None

    def readline(size: int) -> bytes:
        return text.readline(size).encode(errors="surrogatepass") if text else sys.stdin.buffer.readline(size)

    while line := readline(MAX_RECORD_SIZE + 1):
        rest = line
        while len(rest) > MAX_RECORD_SIZE and not rest.endswith(b"\n"):
            rest = readline(MAX_RECORD_SIZE + 1)
        yield line


def answer_json(results: list[Result]) -> str:
    """`serve` answers in the same words."""
    return json.dumps({"results": [result.to_json() for result in results]}, ensure_ascii=False)


def error_json(message: str) -> str:
    return json.dumps({"results": [], "error": message})


def turns_of(context: object, clean: Clean) -> list[str]:
    """Of a context in JSON: a text, or a list of texts or of chat messages."""
    try:
        turns = [turn_of(turn).text for turn in (context if isinstance(context, list) else [context])]
    except BadRecord:
        raise UserError(NO_CONTEXT) from None
    return context_turns(list(map(clean, context_turns(turns))))


def _context_of(line: bytes) -> object:
    if len(line) > MAX_RECORD_SIZE:
        raise too_large("It")
    try:
        text = line.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError("It is not UTF-8 text. Convert the input, or give --encoding with --index.")
    if not _JSON_OPENING.match(text):
        return text
    try:
        request = orjson.loads(text)
        if isinstance(request, dict) and "where" in request:  # Ignoring it would give other tenants' rows.
            raise UserError('A line cannot have a "where". Give --where, or use `polyenc serve`.')
        return request if isinstance(request, list) else request["context"]
    except orjson.JSONDecodeError as error:
        raise UserError(f'It is not valid JSON ({error.msg}). Write {{"context": ...}}, or plain text.') from None
    except KeyError:
        raise UserError(NO_CONTEXT) from None


def answer_lines(rank: Rank, clean: Clean, encoding: str | None = None) -> None:
    """One line out for each line in, so that a caller can match answers to lines."""
    for number, line in enumerate(_lines(encoding), 1):
        try:
            turns = turns_of(_context_of(line), clean)
        except UserError as error:
            warn(f"line {number}: {error}")
            answer = error_json(str(error))
        else:
            answer = answer_json(rank(turns))
        if not say(answer):
            return


def chat(rank: Rank, clean: Clean, remembers: bool = True) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` line editing and history.)

    log("The best reply joins the conversation. /new forgets it, and Ctrl-D ends." if remembers else "Ctrl-D ends.")
    history: list[str] = []
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (turn := clean(input("you> "))) != "/quit":
            if turn == "/new":
                history = []
            elif turn:
                results = rank([*history, turn])
                history += [turn, *(result.text for result in results[:1])] if remembers else []
                for position, result in enumerate(results):
                    text = (result.passage or result.text).replace("\n", "\n" + " " * 20)
                    say(f"{'    ' if position else 'bot>'} {result.score:7.2f}  {result.confidence:4.0%}  {text}")
                if not results:
                    say("bot> (no candidate reaches --min-score or --min-confidence)")
    say()
