"""`polyenc tokenizer` and `polyenc shard`."""

import argparse
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from finetune.data.examples import TaskOptions
from finetune.data.readers import read_examples
from polyenc.cli import Command
from polyenc.flags import add_output, add_settings, given_settings, path
from polyenc_core.errors import RunFailed, UserError
from pretrain.engine.cluster import stopping
from pretrain.model.locating import locate_model
from shards.build.stages import ARRAY_STAGES, STAGES, Build
from shards.build.vocabulary import train_tokenizer
from shards.config import ShardConfig, TokenizerConfig
from shards.object_stores import uses_fsspec
from shards.readers import check_filters
from shards.report import show_counts
from shards.shard_set import ShardSet
from shards.text.files.splits import TEST


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    text = "Files, folders, globs, URLs or brace ranges such as 'RC_2019-{01..12}.zst', compressed or not."
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=text)


def _define_tokenizer(parser: argparse.ArgumentParser) -> None:
    _add_inputs(parser)
    add_output(parser, "DIR", "The tokenizer's folder.")
    add_settings(parser, TokenizerConfig)


def _run_tokenizer(args: argparse.Namespace) -> None:
    config = TokenizerConfig.build(given_settings(args, TokenizerConfig))
    check_filters(args.inputs, config)
    train_tokenizer(args.inputs, args.out, config, args.overwrite)


def _task(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"'{text}' is not I/N with I from 0 to N-1")
    return int(match[1]), int(match[2])


def _folder_or_url(text: str) -> Path | str:
    return text if uses_fsspec(text) else path(text)


def _define_shard(parser: argparse.ArgumentParser) -> None:
    _add_inputs(parser)
    add_output(parser, "SHARDS", "The shard set's folder, or a URL such as s3://bucket/name.", _folder_or_url)
    add_settings(parser, ShardConfig)
    parser.add_argument("--stage", choices=STAGES, help="Run one stage only, as `submit --array` does.")
    parser.add_argument(
        "--task", type=_task, default=(0, 1), metavar="I/N", help="This task's part of scatter or build."
    )


def shard_config(args: argparse.Namespace) -> ShardConfig:
    config = ShardConfig.build(given_settings(args, ShardConfig))
    if args.task != (0, 1) and args.stage not in ARRAY_STAGES:
        raise UserError(f"--task divides the work of --stage {' or '.join(ARRAY_STAGES)}. Name one of those.")
    if config.tokenizer and {"vocab_size", "cased"} & config.model_fields_set:
        raise UserError(
            "--vocab-size and --cased shape a new tokenizer, and --tokenizer names a finished one. Drop one."
        )
    if "exclude_min_words" in config.model_fields_set and not config.exclude:
        raise UserError("exclude_min_words applies only to --exclude. Name a test file, or leave the key out.")
    return config


def _test_texts(name: str, encoding: str | None) -> Iterator[str]:
    try:
        for example in read_examples(name, TaskOptions.build({"encoding": encoding}), TEST):
            yield from (*example.context, *example.responses, *example.negatives)
    except RunFailed:
        raise
    except UserError as error:
        raise UserError(
            f"--exclude: {error}\nFlags such as --columns and --format apply only to the corpus. If the test file "
            "needs one, save it as JSON Lines with the keys context and response."
        ) from None


def shard_build(args: argparse.Namespace, config: ShardConfig) -> Build:
    """A build reads its tokenizer from a folder, and --tokenizer may name a run or a Hub id."""
    if config.tokenizer:
        config = config.replace(tokenizer=str(locate_model(config.tokenizer, weights=False)))
    return Build(args.inputs, args.out, config, args.overwrite, partial(_test_texts, encoding=config.encoding))


def _run_shard(args: argparse.Namespace) -> None:
    stopping.interrupt_at_once()  # Slurm's warning then ends it with 75, as it ends a training.
    config = shard_config(args)
    check_filters(args.inputs, config)
    shard_build(args, config).run(args.stage, *args.task)
    if args.stage in (None, "merge"):
        show_counts(ShardSet(str(args.out)))


TOKENIZER = Command(_define_tokenizer, _run_tokenizer)
SHARD = Command(_define_shard, _run_shard, "The work so far is kept, and the same command resumes from it.")
