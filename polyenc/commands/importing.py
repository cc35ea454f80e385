"""`polyenc import-parlai`."""

import argparse

from polyenc.cli import Command
from polyenc.flags import add_output, path
from pretrain.engine.saving.run_files import check_not_of_a_run


def _define(parser: argparse.ArgumentParser) -> None:
    text = "The weights, such as model_poly/model, with its .opt, .dict and .dict.codecs beside it."
    parser.add_argument("file", type=path, metavar="FILE", help=text)
    add_output(parser, "DIR", "The model's folder.")


def _run(args: argparse.Namespace) -> None:
    from finetune.sources.parlai.models import import_model

    check_not_of_a_run(args.out)
    import_model(args.file, args.out, args.overwrite)


IMPORT_PARLAI = Command(_define, _run)
