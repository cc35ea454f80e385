"""The command line. Only the chosen command's module is imported, which keeps `--help` quick."""

import argparse
import importlib
import io
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from polyenc import __version__
from polyenc_core.console import log, log_error, say
from polyenc_core.errors import EXIT_UNFINISHED, STARTS_OVER, UserError, explained, suggestion
from polyenc_core.urls import redact_text
from pretrain.model.cpu_kernels import limit_onednn_cache

# A command's module, and its line of help. The module holds a `Command` under the command's name in capitals.
COMMANDS = {
    "demo": ("demo", "Run the whole pipeline at tiny size, from raw text to ranked replies."),
    "tokenizer": ("data", "Train a byte-level BPE tokenizer."),
    "shard": ("data", "Turn raw corpora into WebDataset shards."),
    "pretrain": ("training", "Pre-train an encoder on shards, from scratch or from a model."),
    "finetune": ("training", "Train a model that ranks candidates for a context."),
    "export": ("export", "Write a run's checkpoint as a model; convert a model; upload it to the Hub."),
    "evaluate": ("evaluation", "Measure models on a task file, beside chance and BM25."),
    "index": ("ranking", "Encode candidates once, for ranking."),
    "rank": ("ranking", "Rank candidates for each context on standard input."),
    "serve": ("serving", "Rank over HTTP, with a page to try questions in."),
    "mine": ("evaluation", "Write a task file with hard negatives that a model finds."),
    "import-parlai": ("importing", "Convert one of ParlAI's models, such as those released with the paper."),
    "submit": ("cluster", "Submit any of these commands to Slurm."),
    "inspect": ("inspect", "Describe an input file, shard set, run, model or index; or compare runs."),
    "doctor": ("cluster", "Check this machine or allocation."),
}
# The Python API gives a command its keys here, as JSON. The ranks inherit them, and `ps` does not show them.
KEYS_VARIABLE = "POLYENC_KEYS"
# What a newcomer needs. `--help` puts these first, with the arguments that a command requires.
_FIRST_FLAGS = {
    "tokenizer": "--vocab-size",
    "shard": "--tokenizer --columns --max-tokens",
    "pretrain": "--data --init --size --max-hours --dry-run",
    "finetune": "--train --valid --init --arch --columns --dry-run",
    "export": "--to",
    "evaluate": "--data --candidates --mistakes",
    "index": "--columns --fields",
    "rank": "--index --candidates --top",
    "serve": "--host --port",
    "submit": "--nodes --gpus-per-node --time --partition --dry-run",
    "doctor": "--train",
}


@dataclass(frozen=True)
class Command:
    define: Callable[[argparse.ArgumentParser], None]
    # Returns the exit code, or None for success.
    run: Callable[[argparse.Namespace], int | None]
    # What it says after Ctrl-C.
    interrupted: str = STARTS_OVER


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        flags = _FIRST_FLAGS.get(self.prog.split()[-1], "").split()
        first = [action for action in self._actions if not action.option_strings or action.required]
        first += [self._option_string_actions[flag] for flag in flags]
        sections = {group.title: group._group_actions for group in self._action_groups}
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, first, self._mutually_exclusive_groups)
        formatter.add_text(self.description)
        for title, actions in {"start here": first, **sections}.items():
            formatter.start_section(title)
            formatter.add_arguments(action for action in actions if actions is first or action not in first)
            formatter.end_section()
        return formatter.format_help()

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            flags = [flag for flag in self._option_string_actions if flag.startswith("--")]
            raise UserError(f"{self.prog} has no flag {unknown[1]}. {suggestion(unknown[1], flags)}")
        raise UserError(f"{message}. See: {self.prog} --help")


def _overview() -> str:
    lines = "\n".join(f"  {name:<13} {text}" for name, (_, text) in COMMANDS.items())
    return f"usage: polyenc COMMAND ...\n\n{lines}\n\n`polyenc COMMAND --help` lists a command's flags and keys."


def parse(argv: Sequence[str]) -> tuple[Command, argparse.Namespace]:
    name = argv[0]
    if name not in COMMANDS:
        raise UserError(f"There is no command '{name}'. {suggestion(name, COMMANDS)}")
    module, text = COMMANDS[name]
    command: Command = getattr(importlib.import_module(f"polyenc.commands.{module}"), name.upper().replace("-", "_"))
    parser = _Parser(f"polyenc {name}", description=text, allow_abbrev=False)
    command.define(parser)
    parser.add_argument("--verbose", action="store_true", help="Show other libraries' messages, and tracebacks.")
    return command, parser.parse_args(argv[1:], argparse.Namespace(command=name, argv=list(argv)))


def _quieten_libraries() -> None:
    import warnings

    warnings.simplefilter("ignore")
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "POLYENC_QUIET": "1",
    }.items():
        os.environ.setdefault(name, value)


def main(arguments: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if arguments is None else arguments)
    if argv and argv[0].startswith("--local_rank="):  # The deepspeed launcher adds this, and sets LOCAL_RANK too.
        del argv[0]
    if argv[:1] == ["--verbose"]:
        argv[:2] = argv[1::-1]
    if not argv or argv[0] in ("-h", "--help", "--version"):
        say(f"polyenc {__version__}" if argv == ["--version"] else _overview())
        return 0
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # polyenc and its libraries set variables that suit only this machine, and a submitted job must not get them.
    shell_environment = dict(os.environ)
    limit_onednn_cache()
    if "--verbose" not in argv:
        _quieten_libraries()
    command = None
    try:
        command, args = parse(argv)
        args.shell_environment = shell_environment
        return command.run(args) or 0
    except Exception as raised:
        if (error := explained(raised)) is None:
            raise
        keys = json.loads(os.environ.get(KEYS_VARIABLE, "{}")).values()
        words = [str(word) for value in (argv, *keys) for word in (value if isinstance(value, list) else [value])]
        if "--verbose" in argv:
            import traceback

            log(redact_text(traceback.format_exc().rstrip(), words))
        if str(error):  # Empty where another rank has said it.
            log_error(redact_text(str(error), words))
        return error.exit_code
    except KeyboardInterrupt:
        log(f"Interrupted. {command.interrupted if command else 'Nothing was done.'}")
        return EXIT_UNFINISHED
