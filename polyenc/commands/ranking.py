"""`polyenc index` and `polyenc rank`."""

import argparse
import math
import sys
from functools import partial

from finetune.data.candidates import read_candidates
from finetune.data.examples import RowOptions
from finetune.data.faq import Id, conditions, field_names
from finetune.formats import INDEX as INDEX_FOLDER
from finetune.model.prompts import GivenPrompts
from finetune.sources import load_model, open_source
from polyenc.cli import Command
from polyenc.flags import (
    add_output,
    add_precision,
    add_prompts,
    add_settings,
    given_prompts,
    given_settings,
    path,
    positive,
)
from polyenc_core.errors import UserError
from polyenc_core.storage import check_target

_CANDIDATES = "Text lines, JSON Lines, a table, or a task file."


def add_fields(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--fields", type=field_names, action="extend", metavar="NAME,...", help=text)


def _define_index(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A ranker or an encoder: a run, a folder or a Hub id.")
    parser.add_argument("candidates", metavar="CANDIDATES", help=_CANDIDATES)
    add_output(parser, "INDEX", "The index's folder. The same command brings it up to date.")
    parser.add_argument(
        "--min-count", type=positive, default=1, metavar="N", help="Keep only texts that come N times or more."
    )
    parser.add_argument(
        "--approximate", action="store_true", help="Cluster and compress the candidates, for a quicker search."
    )
    add_fields(parser, "The columns to store, and to return with each result. Default: none.")
    add_precision(parser)
    add_prompts(parser)
    add_settings(parser, RowOptions)


def _candidates(args: argparse.Namespace, options: RowOptions, fields: list[str], min_count: int = 1) -> dict[Id, str]:
    with_questions = open_source(args.model).answers.matches_questions
    return read_candidates(args.candidates, options, min_count, fields, with_questions)


def _run_index(args: argparse.Namespace) -> None:
    check_target(args.out, INDEX_FOLDER)
    candidates = _candidates(
        args, RowOptions.build(given_settings(args, RowOptions)), args.fields or [], args.min_count
    )

    from finetune.search.indexing import write_index

    stored = load_model(args.model, precision=args.precision, prompts=GivenPrompts(**given_prompts(args)))
    write_index(stored, candidates, args.out, args.approximate, args.overwrite)


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number")


def add_search_share(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--search-share", type=number, metavar="FRACTION", help=text)


def add_rerank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rerank", metavar="CROSS_MODEL", help="This model reorders the best results, and gives the scores."
    )
    parser.add_argument("--rerank-top", type=positive, metavar="N", help="How many it reorders. Default: 50.")


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    add_rerank(parser)
    add_search_share(parser, "How much of an approximate index is searched; 1 is exact. Default: 0.2.")
    add_fields(parser, "The columns that each result carries. Default: those that `index --fields` named.")


def check_search_flags(args: argparse.Namespace) -> None:
    if args.search_share is not None and not 0 < args.search_share <= 1:
        raise UserError("--search-share must be above 0 and at most 1.")


def _condition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and (names := field_names([name]))):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    return names[0], value


def _define_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A ranker or an encoder: a run, a folder or a Hub id.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--index", type=path, metavar="INDEX", help="What `polyenc index` wrote.")
    source.add_argument("--candidates", metavar="FILE", help=_CANDIDATES)
    parser.add_argument("--top", type=positive, metavar="K", help="The most results for a context. Default: 5.")
    parser.add_argument(
        "--min-score", type=number, metavar="S", help="Give no result below this; `evaluate` helps to choose."
    )
    parser.add_argument(
        "--min-confidence", type=number, metavar="P", help="Give no result that is less likely than this to be right."
    )
    text = "Rank only the rows whose field has this value. Repeat it for further fields, or further values of one."
    parser.add_argument("--where", type=_condition, action="append", default=[], metavar="NAME=VALUE", help=text)
    add_search_flags(parser)
    add_precision(parser)
    add_prompts(parser)
    add_settings(parser, RowOptions)


def _run_rank(args: argparse.Namespace) -> None:
    check_search_flags(args)
    if args.min_confidence is not None and not 0 <= args.min_confidence <= 1:
        raise UserError("--min-confidence must be from 0 to 1, such as 0.9.")
    options = RowOptions.build(given_settings(args, RowOptions))
    where = {name: [value for key, value in args.where if key == name] for name, _ in args.where}
    candidates = None
    if args.candidates:  # A column that only --where names is not returned.
        args.fields = args.fields or []
        candidates = _candidates(args, options, field_names([*args.fields, *where]))

    from finetune.search.index import Index
    from finetune.search.ranker import Ranker
    from polyenc.answering import answer_lines, chat

    index = None if candidates else Index.open(args.index)
    ranker = Ranker.load(args.model, precision=args.precision, **given_prompts(args))
    second = Ranker.load(args.rerank, precision=args.precision) if args.rerank else None
    index = index or ranker.index(candidates or {})
    ranker.check_index(index)
    # A misspelt name is refused before any input comes.
    index.records.check_filter(conditions(where), index.records.returned_fields(args.fields))
    (second or ranker).warn_if_uncalibrated()
    given = {
        name: value
        for name in ("top", "min_score", "min_confidence", "rerank_top", "search_share", "fields")
        if (value := getattr(args, name)) is not None
    }
    rank = partial(ranker.rank, candidates=index, rerank=second, where=where, **given)
    if sys.stdin.isatty() and sys.stdout.isatty():
        chat(rank, options.clean, remembers=ranker.reads_conversations)
    else:  # With --candidates, --encoding is that file's.
        answer_lines(rank, options.clean, None if args.candidates else options.encoding)


INDEX = Command(_define_index, _run_index, "The same command resumes, and reuses the vectors encoded so far.")
RANK = Command(_define_rank, _run_rank)
