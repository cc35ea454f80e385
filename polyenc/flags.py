"""Flags from typed settings, and back."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polyenc.cli import KEYS_VARIABLE
from polyenc_core.errors import UserError
from polyenc_core.settings import Settings
from polyenc_core.urls import local_path

# Several values follow these flags. Other list flags are repeated, so that they cannot swallow an input.
_SEVERAL_VALUES = ("data", "weights", "valid")


def help_of(settings: type[Settings], key: str) -> str:
    field = settings.model_fields[key]
    parts = [str(field.description)]
    if choices := settings.trait(key, "choices"):
        parts.append(f"One of: {', '.join(choices())}.")
    if rule := settings.rule_text(key):
        parts.append(f"Default: auto ({rule}).")
    elif field.default not in (None, [], "") and field.default is not False:
        parts.append(f"Default: {field.default}.")
    return " ".join(parts)


def add_settings(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    """A flag for each common key, and `--set` if there are others. The help lists both under their headings."""
    has_flag = {key: settings.trait(key, "flag") is not None for key in settings.model_fields}
    headings = dict.fromkeys(map(settings.heading_of, settings.model_fields))
    groups = {heading: parser.add_argument_group(heading) for heading in headings}
    for key in sorted(has_flag, key=lambda key: not has_flag[key]):
        group, text = groups[settings.heading_of(key)], help_of(settings, key).replace("%", "%%")
        if not has_flag[key]:
            group._group_actions.append(argparse.Action([key], key, nargs=0, help=text))  # Only for the help.
            continue
        shape: dict[str, Any] = {"metavar": name} if (name := settings.trait(key, "flag")) else {"action": "store_true"}
        if settings.is_list(key):
            shape.update({"action": "extend", "nargs": "+"} if key in _SEVERAL_VALUES else {"action": "append"})
        group.add_argument(settings.spelling(key), dest=f"key:{key}", default=argparse.SUPPRESS, help=text, **shape)
    if not all(has_flag.values()):
        text = "Set any key, such as those listed below without dashes."
        parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)


def given_settings(args: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    """The keys that the command line sets."""
    values: dict[str, Any] = json.loads(os.environ.get(KEYS_VARIABLE, "{}"))
    values |= {name.removeprefix("key:"): value for name, value in vars(args).items() if name.startswith("key:")}
    for assignment in getattr(args, "set", []):
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, and got '{assignment}'.")
        key = key.strip().replace("-", "_")
        values[key] = settings.from_text(key, text)
    return values


def path(text: str) -> Path:
    try:
        return local_path(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def add_output(parser: argparse.ArgumentParser, name: str, text: str, kind: Callable[[str], object] = path) -> None:
    parser.add_argument("--out", type=kind, required=True, metavar=name, help=text)
    parser.add_argument("--overwrite", action="store_true", help="Replace what polyenc wrote there before.")


def add_precision(parser: argparse.ArgumentParser) -> None:
    text = "auto runs the model in fp16 on a GPU, and in fp32 on a CPU. Default: auto."
    parser.add_argument("--precision", choices=("auto", "fp32"), default="auto", help=text)


def add_prompts(parser: argparse.ArgumentParser) -> None:
    for side, example in (("context", "query: "), ("candidate", "passage: ")):
        text = f"For a MODEL that is not fine-tuned: stands before each {side}, as e5's '{example}'. Default: its own."
        parser.add_argument(f"--{side}-prompt", metavar="TEXT", help=text)


def given_prompts(args: argparse.Namespace) -> dict[str, Any]:
    """As `Ranker.load` takes them."""
    return {"context_prompt": args.context_prompt, "candidate_prompt": args.candidate_prompt}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def not_negative(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 0 or more")
    return int(text)
