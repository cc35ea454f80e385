"""A ParlAI bi-, poly- or cross-encoder as a fine-tuned model, or as an encoder if it is only pre-trained."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.formats import RANKER, is_finished
from finetune.model.head_config import HeadConfig
from finetune.model.texts import TextFormat
from finetune.sources.fine_tuned import seal_ranker
from finetune.sources.parlai.files import checked_options, read_beside, read_options, read_weights
from finetune.sources.parlai.towers import bert_of
from finetune.sources.parlai.vocabulary import LINE_BREAK, read_vocabulary
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, first_line
from polyenc_core.fingerprints import fingerprint, sha256_of
from polyenc_core.storage import Json, staged
from pretrain.formats import ENCODER
from shards.tokenizer import TextTokenizer


@dataclass(frozen=True)
class _Agent:
    """The prefixes of an agent's weights."""

    towers: tuple[str, ...]
    head: tuple[str, ...] = ()
    # Other names for weights of the towers.
    copies: tuple[str, ...] = ()


_AGENTS = {
    "poly": _Agent(("encoder_ctxt.", "encoder_cand."), ("codes",)),
    "bi": _Agent(("context_encoder.", "cand_encoder."), (), ("memory_transformer.", "embeddings.", "cand_embeddings.")),
    "cross": _Agent(("encoder.",), ("linear_layer.",)),
}
_COMPANIONS = (".opt", ".dict", ".dict.codecs")


def _arch(weights: dict[str, Tensor], model: Path) -> str:
    """Detected from the weights, since the options of a pre-trained model need not name its agent."""
    for arch, agent in _AGENTS.items():
        if f"{agent.towers[0]}embeddings.weight" in weights:
            known = (*agent.towers, *agent.head, *agent.copies)
            # With --share-encoders, candidates go through further layers.
            if other := [name for name in weights if not name.startswith(known) or ".mlp." in name]:
                raise UserError(
                    f"{model} has weights that polyenc has no place for, such as {other[0]}. "
                    "Choose a model with the options of the paper."
                )
            return arch
    raise UserError(f"{model} is none of ParlAI's transformer/biencoder, polyencoder and crossencoder. Choose one.")


def _text_format(arch: str, options: Json, tokenizer: TextTokenizer, positions: int) -> TextFormat:
    """ParlAI cuts a context before it wraps it in special tokens, and a candidate after."""
    special, truncate = tokenizer.special_tokens, options.get("truncate")
    context, candidate = (
        limit if (limit := options.get(key) or truncate) and limit > 0 else positions
        for key in ("text_truncate", "label_truncate")
    )
    room = positions - (special.pair_specials if arch == "cross" else special.single_specials)
    candidate = min(candidate - len(special.prefix), room // 2 if arch == "cross" else room)
    context = min(context, room - candidate if arch == "cross" else room)
    return TextFormat(special, context, candidate, cuts_candidate_suffix=True)


def _head(arch: str, options: Json, weights: dict[str, Tensor], text_format: TextFormat) -> tuple[HeadConfig, Json]:
    head, offset = {name: weights[name] for name in weights.keys() & {"codes"}}, 0.0
    if arch == "cross":
        head, offset = {"weight": weights["linear_layer.weight"].squeeze(0)}, float(weights["linear_layer.bias"])
    normalize = arch == "bi" and bool(options.get("normalize_sent_emb"))
    config = HeadConfig(
        arch,
        codes=len(head["codes"]) if "codes" in head else int(options["poly_n_codes"]),
        code_kind="first" if options["polyencoder_type"] == "n_first" else "learnt",
        reduction=options.get("reduction_type") or ("first" if arch == "cross" else "mean"),
        reduction_tokens=16,
        shared_tower=False,
        output_scale=1.0 if normalize else float(options["output_scaling"]),
        text_format=text_format,
        normalize=normalize,
        score_offset=offset,
    )
    return HeadConfig.from_json(config.to_json()), head


def _convert(model: Path) -> tuple[list[Any], TextTokenizer, HeadConfig | None, Json]:
    """The towers and the tokenizer; and unless it is only pre-trained, its head and the weights of that."""
    stored, weights = read_options(model), read_weights(model)
    arch = _arch(weights, model)
    sides = [
        {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        for prefix in _AGENTS[arch].towers
    ]
    has_head = any(name.startswith(_AGENTS[arch].head) for name in weights)
    # The released pre-trained models hold one encoder twice, and no codes.
    if not has_head and all(torch.equal(value, sides[0][name]) for name, value in sides[-1].items()):
        arch, sides = "encoder", sides[:1]
    options = checked_options(stored, arch, model)
    if arch == "poly" and not has_head and options["polyencoder_type"] == "codes":
        warn(f"{model} has no codes, so it becomes a bi-encoder. `polyenc finetune --arch poly` gives it new ones.")
        arch = "bi"
    vocabulary = read_vocabulary(model, options)
    towers, tokenizer = [bert_of(side, options, vocabulary) for side in sides], vocabulary.tokenizer
    if tokenizer.encode(["\n"])[0].tolist() != [tokenizer.special_tokens.separator]:
        warn(f"{model}.dict has no token {LINE_BREAK}, so a context of several turns will not score as in ParlAI.")
    if arch == "encoder":
        return towers, tokenizer, None, {}
    text_format = _text_format(arch, options, tokenizer, towers[0].config.max_position_embeddings)
    return towers, tokenizer, *_head(arch, options, weights, text_format)


def import_model(file: Path, out: Path, overwrite: bool) -> None:
    """`file` has the weights, or is a folder in which they are named `model`."""
    model = file / "model" if file.is_dir() else file
    if not model.is_file():
        raise UserError(f"{model} does not exist. Give the file with a ParlAI model's weights, usually named model.")
    companions = [read_beside(model, suffix).hex() for suffix in _COMPANIONS]
    identity = fingerprint([sha256_of(model), *companions])
    wanted = {"checkpoint": identity}
    if any(is_finished(out, kind, overwrite, wanted, f"other weights than {model}") for kind in (RANKER, ENCODER)):
        return
    try:
        with torch.random.fork_rng([]):
            towers, tokenizer, config, head = _convert(model)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"{error} is missing or unknown." if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"The files of {model} do not fit together: {cause} Give a whole ParlAI model.") from None
    origin = {**wanted, "imported_from": "ParlAI", "step": 0, "tokens": 0}
    with staged(out, RANKER if config else ENCODER) as folder:
        for name, tower in zip(config.tower_names if config else [""], towers, strict=True):
            tower.save_pretrained(folder / name)
            tokenizer.save(folder / name, tower.config.max_position_embeddings)
        if config:
            seal_ranker(folder, config, head, origin)
        else:
            ENCODER.seal(folder, origin)
    if config:
        log(f"Wrote a {config} to {out}. Rank with it, or train it further with --init {out}.")
    else:
        log(f"Wrote a pre-trained encoder to {out}. Fine-tune it: polyenc finetune --init {out} --train FILE --out RUN")
