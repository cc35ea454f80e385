"""`polyenc evaluate` and `polyenc mine`."""

import argparse
import filecmp
import json
from pathlib import Path

from finetune.data.candidates import read_pool
from finetune.data.example_set import ExampleSet
from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from finetune.data.readers.pairs import write_native
from finetune.model.prompts import GivenPrompts
from finetune.sources import load_model
from polyenc.cli import Command
from polyenc.commands.ranking import add_rerank, add_search_share, check_search_flags, number
from polyenc.flags import (
    add_output,
    add_precision,
    add_prompts,
    add_settings,
    given_prompts,
    given_settings,
    not_negative,
    path,
    positive,
)
from polyenc_core.console import log, say
from polyenc_core.errors import UserError, writing
from polyenc_core.storage import check_writable, replacing
from pretrain.engine.cluster import stopping
from pretrain.engine.cluster.launcher import launch
from pretrain.engine.cluster.placement import ALONE, find_placement

# Ranks may finish hours apart when a cross-encoder meets a large pool.
_TIMEOUT_MINUTES = 24 * 60


def _check_output_file(out: Path, inputs: list[str | None]) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder, and a file is to be written. Choose another name.")
    if out.exists() and any(name and Path(name).exists() and out.samefile(name) for name in inputs):
        raise UserError(f"{out} is also an input, and would be lost. Choose another name.")
    check_writable(out, out.absolute().parent, "Choose another path")


def _define_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="Rankers or encoders: runs, folders or Hub ids.")
    parser.add_argument("--data", metavar="FILE", help="A task file. Default: the run's own validation set.")
    add_precision(parser)
    add_prompts(parser)
    add_settings(parser, TaskOptions)
    add_rerank(parser)
    parser.add_argument("--json", action="store_true", help="Print a JSON line for each model.")
    parser.add_argument(
        "--rankings", type=path, metavar="FILE", help="Write each example's ranking here, as JSON Lines."
    )
    parser.add_argument(
        "--mistakes", type=path, metavar="FILE", help="Write the wrong answers here, as .xlsx, .csv or .tsv."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing --rankings or --mistakes file.")
    parser.add_argument("--nproc", type=positive, default=1, metavar="N", help="Ranks to start on this machine.")


def _run_evaluate(args: argparse.Namespace) -> int:
    options, placement = TaskOptions.build(given_settings(args, TaskOptions)), find_placement()
    if args.mistakes and args.mistakes.suffix.lower() not in (".xlsx", ".csv", ".tsv"):
        raise UserError(f"--mistakes writes a spreadsheet, and {args.mistakes} is none. End it in .xlsx, .csv or .tsv.")
    if args.mistakes and args.rankings and args.mistakes.resolve() == args.rankings.resolve():
        raise UserError("--mistakes and --rankings name the same file. Choose two.")
    for flag, out in (("--rankings", args.rankings), ("--mistakes", args.mistakes)):
        if out:
            _check_output_file(out, [args.data, options.answers, options.candidates])
            if out.exists() and not args.overwrite:
                raise UserError(f"{out} exists. Choose another {flag}, or add --overwrite.")
    if placement is ALONE and args.nproc > 1:
        return launch(args.argv, args.nproc)
    stopping.listen()  # The launcher holds signals back until a rank is ready for them.
    stopping.interrupt_at_once()

    from finetune.evaluation.evaluate import evaluate
    from finetune.evaluation.report import show_comparison, show_thresholds
    from finetune.search.ranker import DEFAULT_RERANK_TOP
    from pretrain.engine.cluster.ranks import Ranks

    prompts = GivenPrompts(**given_prompts(args))
    with Ranks.join(placement, _TIMEOUT_MINUTES) as ranks:
        results, baselines = evaluate(
            args.models,
            args.data,
            options,
            ranks,
            args.rankings,
            args.precision,
            prompts,
            args.mistakes,
            args.rerank,
            args.rerank_top or DEFAULT_RERANK_TOP,
        )
    ranks.leave()
    if ranks.is_first and args.json:
        for result in results:
            say(json.dumps({**result, "baselines": baselines}, ensure_ascii=False))
    elif ranks.is_first:
        show_comparison(results, baselines)
        for result in results:
            show_thresholds(result.get("reranked", result))
    return 0


def _margin(text: str) -> float | None:
    return None if text == "none" else number(text)


def _define_mine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A ranker or an encoder, but no cross-encoder.")
    parser.add_argument("--data", required=True, metavar="FILE", help="The task file to find negatives for.")
    add_output(parser, "FILE", "The new task file, in JSON Lines.")
    parser.add_argument("--negatives", type=positive, default=15, metavar="N", help="For each example. Default: 15.")
    parser.add_argument(
        "--skip-top", type=not_negative, default=0, metavar="N", help="Skip the N best, which may be right too."
    )
    text = (
        "Drop those that score within this fraction of the right answer, or above it; none keeps them. Default: 0.05."
    )
    parser.add_argument("--margin", type=_margin, default=0.05, metavar="FRACTION", help=text)
    add_search_share(parser, "How much of the candidates is searched; 1 is exact. Default: less of a larger file.")
    add_precision(parser)
    add_prompts(parser)
    add_settings(parser, TaskOptions)


def _run_mine(args: argparse.Namespace) -> None:
    check_search_flags(args)
    options = TaskOptions.build(given_settings(args, TaskOptions))
    _check_output_file(args.out, [args.data, options.answers, options.candidates])
    examples = ExampleSet.of(read_examples(args.data, options), *read_pool(options))

    from finetune.evaluation.mining import with_hard_negatives

    stored = load_model(args.model, precision=args.precision, prompts=GivenPrompts(**given_prompts(args)))
    with writing(args.out):
        args.out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(args.out) as temporary:
        write_native(
            with_hard_negatives(stored, examples, args.negatives, args.skip_top, args.margin, args.search_share),
            temporary,
        )
        # A file cannot say how it was made, so its content tells whether this is the same command again.
        if args.out.exists() and not args.overwrite and not filecmp.cmp(temporary, args.out, shallow=False):
            raise UserError(f"{args.out} holds something else. Choose another --out, or add --overwrite.")
    log(f"{args.out} is finished: {len(examples):,} examples with up to {args.negatives} hard negatives each.")


EVALUATE = Command(_define_evaluate, _run_evaluate)
MINE = Command(_define_mine, _run_mine)
