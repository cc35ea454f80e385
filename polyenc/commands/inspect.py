"""`polyenc inspect`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from finetune.formats import INDEX, ONNX, RANKER, SENTENCE_TRANSFORMERS
from finetune.sources import open_source
from polyenc.cli import Command
from polyenc.commands.comparing import compare_runs, goodput_rows, show_comparison
from polyenc.commands.inspect_input import describe_input
from polyenc.flags import add_settings, given_settings
from polyenc_core.console import say, show_table
from polyenc_core.errors import UserError
from polyenc_core.storage import Json
from polyenc_core.urls import is_url, redact
from pretrain.engine.lifecycle.reports import describe_run
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import CHECKPOINT, ENCODER, RUN
from pretrain.model.model_files import read_model_config
from shards.formats import SHARDS, TOKENIZER
from shards.report import describe_shards, show_contents, show_counts
from shards.shard_set import ShardSet
from shards.text.files.inputs import is_saved_dataset
from shards.text.files.splits import parts_of
from shards.text.options import ReadOptions
from shards.tokenizer import TextTokenizer

_SHOWN_CHARACTERS = 300
_TOWER_KEYS = ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")


def _describe_model(folder: Path, verify: bool) -> Json:
    kind = next((kind for kind in (RANKER, ONNX, SENTENCE_TRANSFORMERS) if kind.is_at(folder)), ENCODER)
    facts = kind.read(folder) if (folder / kind.marker).exists() else {}
    shown: Json = {key: facts[key] for key in ("to", "design", "step", "tokens", "validation") if key in facts}
    if kind in (RANKER, ENCODER):
        config = read_model_config(folder / "context" if kind is RANKER else folder, str(folder))
        shown = {key: config[key] for key in _TOWER_KEYS if key in config} | shown
    if verify and kind in (RANKER, ONNX):
        open_source(folder).check()
    return {"type": {ENCODER: "encoder", SENTENCE_TRANSFORMERS: "export"}.get(kind, "ranker"), **shown}


def _describe_index(folder: Path, verify: bool) -> Json:
    from finetune.search.index import check_files

    check_files(folder, verify)
    stored = INDEX.read(folder)
    size = sum(size for size, _ in stored["checksums"].values())
    return {
        "type": "index",
        **{key: stored.get(key) for key in ("candidates", "width", "approximate", "model")},
        "bytes": size,
    }


def _describe(path: Path, given: Json, verify: bool) -> Json:
    if not path.is_dir() or parts_of(path) or is_saved_dataset(path):
        return describe_input(path, given)
    if (path / RUN.marker).exists():
        return describe_run(RunFolder(path), verify)
    if (path / INDEX.marker).exists():
        return _describe_index(path, verify)
    if TOKENIZER.is_at(path):
        return {"type": "tokenizer", "vocab_size": TextTokenizer.read(path).size}
    if (path / RANKER.marker).exists() or (path / "config.json").exists():
        return _describe_model(path, verify)
    if CHECKPOINT.is_at(path):
        raise UserError(f"{path} is a checkpoint. Inspect its run, {path.absolute().parent.parent}.")
    if any(path.glob("[!.]*")):
        return describe_input(path, given)
    raise UserError(f"{path} is no finished shard set, run, model or index. Finish the command that writes it.")


def _shown(value: object) -> str:
    if isinstance(value, list):
        return " | ".join(map(str, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _rows(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "special":
                yield from _rows(item, f"{name} {key}".strip())
    elif value is not None and value != []:
        limit = None if name.startswith("refused") else _SHOWN_CHARACTERS
        yield name, value if type(value) is int else _shown(value)[:limit]


def _define(parser: argparse.ArgumentParser) -> None:
    text = "An input file, shard set (or its URL), run, model or index. Several runs, or a folder of them, are ranked."
    parser.add_argument("paths", nargs="+", metavar="PATH", help=text)
    parser.add_argument("--json", action="store_true", help="Print a JSON object for each path, or comparison.")
    parser.add_argument("--verify", action="store_true", help="Check the checksums, which reads everything.")
    add_settings(parser, ReadOptions)


def _runs_to_compare(paths: list[Path]) -> list[Path]:
    """Several runs, or those in a folder such as a sweep's."""
    if len(paths) > 1:
        return paths if all(map(RUN.is_at, paths)) else []
    markers = [] if RUN.is_at(paths[0]) or not paths[0].is_dir() else sorted(paths[0].glob(f"[!.]*/{RUN.marker}"))
    return [marker.parent for marker in markers if RUN.is_at(marker.parent)]


def _run(args: argparse.Namespace) -> None:
    paths = list(map(Path, args.paths))
    if runs := _runs_to_compare(paths):
        comparison = compare_runs(runs, args.verify)
        if args.json:
            say(json.dumps(comparison, ensure_ascii=False))
        else:
            show_comparison(comparison)
        return
    for number, name in enumerate(args.paths):
        if len(paths) > 1 and not args.json:
            say("\n" * bool(number) + f"{redact(name)}:")
        _inspect(name, args)


def _inspect(name: str, args: argparse.Namespace) -> None:
    path = Path(name)
    shard_set = ShardSet(name) if is_url(name) or (path / SHARDS.marker).exists() else None
    if shard_set:
        (shard_set.verify if args.verify else shard_set.check_present)()
    description = (
        describe_shards(shard_set) if shard_set else _describe(path, given_settings(args, ReadOptions), args.verify)
    )
    if args.json:
        say(json.dumps(description, ensure_ascii=False))
        return
    if shard_set:
        show_counts(shard_set)
        show_contents(shard_set)
    else:
        goodput = goodput_rows(description.pop("goodput", None))
        show_table(_rows({**description, **goodput}))
    if args.verify and description["type"] in ("shards", "ranker", "index"):
        say("All checksums match.")


INSPECT = Command(_define, _run)
