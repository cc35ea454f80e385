"""How much of `--init` a run keeps, and what it leaves out."""

from dataclasses import fields, replace
from pathlib import Path

from finetune.config import FinetuneConfig, text_room
from finetune.formats import has_seen_held_out
from finetune.model.head_config import HeadConfig
from finetune.model.prompts import Prompts
from finetune.model.texts import TextFormat
from finetune.sources import open_source
from finetune.sources.source import Source
from polyenc_core.errors import UserError
from pretrain.engine.recipes import Values
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.formats import RUN
from pretrain.model.model_files import describe_weights, usable_positions

# The scale was calibrated for these, so a change of one calibrates it again.
_SCALE_KEYS = ("reduction", "normalize", "keep_modules")
_DESIGN_KEYS = {key.name for key in fields(HeadConfig)} & FinetuneConfig.model_fields.keys()


def continued_values(start: Source, asked: Values) -> Values:
    """The keys that continue a fine-tuned model as it is. Under another head, only its towers continue."""
    if (design := start.design) is None:
        return {}
    if design.arch != asked["arch"]:
        return {} if design.head.reads_pairs else {"shared_tower": design.shared_tower}
    values = {key: getattr(design, key) for key in _DESIGN_KEYS} | design.extras
    values |= {"keep_head": design.classifier is not None, "keep_modules": bool(design.modules)}
    values["turns"] = design.text_format.turns
    if any(asked.get(key, values[key]) != values[key] for key in _SCALE_KEYS):
        del values["output_scale"]
    if asked.get("keep_head", True) or not values["keep_head"]:  # Only a reranker's two texts share one limit.
        values |= {key: getattr(design.text_format, key) for key in ("max_context_tokens", "max_candidate_tokens")}
    return values


def data_for_recalibration(asked: FinetuneConfig) -> Values:
    """In place of a missing --train. A model that matches questions needs those that it is served with."""
    start, values = open_source(str(asked.init)), {"train": asked.valid}
    if start.description.get("settings", {}).get("redact") and not asked.redact:
        raise UserError(f"{start.name} was trained with --redact patterns, which it does not store. Give them again.")
    if asked.candidates or not (start.design and start.answers.matches_questions):
        return values
    run = RunFolder(start.folder.parent)
    last = run.last_settings() if RUN.is_at(run.path) else {}
    name = None if last.get("columns") else last.get("candidates") or last.get("train")
    if not name or not (served := Path(run.description().get("started_in", ""), name)).exists():
        raise UserError(
            f"{start.name} finds answers by their stored questions. Give the FAQ that it serves as --candidates."
        )
    return values | {"candidates": str(served)}


def may_know_held_out(start: Source, config: FinetuneConfig) -> bool:
    """Whether the start has trained on all rows of a file, which may be this run's."""
    return bool(start.design) and has_seen_held_out(start.description) and not config.has_validation_set


def _check(start: Source, config: FinetuneConfig) -> None:
    if config.is_only_fitted and may_know_held_out(start, config):
        raise UserError(
            f"{start.name} may have trained on every row of --train. Give other rows to fit on, as --valid."
        )
    if config.keep_head and not start.parts.classifier:
        raise UserError("keep_head needs an --init that is a reranker with one output. Leave it out.")
    if "+" in config.reduction and config.uses("reduction") and not config.uses("keep_modules"):
        raise UserError(f"--arch {config.arch} has no use for several poolings. Give one as the reduction.")
    if config.keep_modules and start.parts.modules and not start.parts.has_modules_for(config.reduction):
        raise UserError(
            f"The modules of {start.name} take the vectors of reduction={start.parts.reduction}, and those of "
            f"{config.reduction} have another width. Leave out reduction, or set keep_modules=false."
        )


def _text_format(start: Source, config: FinetuneConfig) -> TextFormat:
    context, candidate = config.max_context_tokens, config.max_candidate_tokens
    trained = start.design.text_format if start.design else TextFormat(start.tokenizer.special_tokens, 1, 1)
    texts = config.context_prompt, config.candidate_prompt
    prompts = trained.prompts if texts == trained.prompts.texts else Prompts.of(start.tokenizer, *texts)
    text_format = replace(trained, max_context_tokens=context, max_candidate_tokens=candidate, max_pair_tokens=None)
    text_format = replace(text_format, prompts=prompts, turns=config.turns)
    excess = text_format.longest_pair - usable_positions(start.encoder)
    if config.keep_head and 0 < excess <= min(context, candidate):  # Each fits alone.
        return replace(text_format, max_pair_tokens=context + candidate - excess)
    return text_format


def starting_design(start: Source, config: FinetuneConfig) -> HeadConfig:
    """Its scale is 1 until it is calibrated."""
    _check(start, config)
    text_format, pools_prompt = _text_format(start, config), start.parts.pools_prompt or not config.uses("keep_modules")
    has_two_towers = start.design is not None and len(start.design.tower_names) == 2
    design = HeadConfig(
        **config.model_dump(include=_DESIGN_KEYS - {"output_scale"}),
        output_scale=config.output_scale or 1.0,
        text_format=text_format,
        extras=config.model_dump(mode="json", include=config.head.key_names - FinetuneConfig.model_fields.keys()),
        classifier=start.parts.classifier if config.keep_head else None,
        modules=start.parts.modules if config.keep_modules else (),
        unpooled_tokens=(0, 0) if pools_prompt else text_format.prompts.unpooled_tokens(start.tokenizer),
        separate_embeddings=has_two_towers and not (config.shared_tower or config.head.reads_pairs),
    )
    if design.longest_text > (positions := usable_positions(start.encoder)):
        raise UserError(
            f"--max-context-tokens {config.max_context_tokens} and --max-candidate-tokens "
            f"{config.max_candidate_tokens} do not fit the {positions} positions of {start.name}. "
            f"Lower them to {text_room(config, start)} {'together' if config.head.reads_pairs else 'each'}."
        )
    if start.design and keeps_trained_head(start, design):
        return replace(design, score_offset=start.design.score_offset)
    return design


def keeps_trained_head(start: Source, new: HeadConfig) -> bool:
    """Whether the run continues a reranker's head, or the codes or other such weights of a fine-tuned model."""
    if start.design is None:
        return new.classifier is not None
    return all(getattr(start.design, key) == getattr(new, key) for key in ("arch", "extras", *new.head.weight_keys))


def unused_parts(start: Source, new: HeadConfig) -> list[str]:
    """In words, what the model was trained with and the run leaves out."""
    parts, (towers, weights) = start.parts, start.load_towers(start.tower_config())
    unused = [*parts.unsupported, *describe_weights([*weights, *parts.unread_files])]
    if start.design and not keeps_trained_head(start, new):
        unused.append(f"its head (it is a {start.design})")
    elif parts.classifier and not new.classifier:
        unused.append("its trained head (--arch cross keeps it, with keep_head=true)")
    elif "reduction" not in new.head.key_names:
        unused += [f"its pooling ({parts.reduction}; a {new} has none)"] if parts.reduction and not start.design else []
    elif parts.reduction not in (None, new.reduction):
        unused.append(f"its pooling ({parts.reduction}; the reduction is {new.reduction})")
    if len(towers) > len(new.tower_names):
        unused.append("its candidate tower")
    if parts.modules and not new.modules:
        unused.append(f"its modules after the pooling ({', '.join(module.kind for module in parts.modules)})")
    if parts.normalizes and "normalize" in new.head.key_names and not new.normalize:
        unused.append("its unit vectors (normalize=true keeps them)")
    prompts = zip(parts.prompts, new.text_format.prompts.texts, strict=True)
    return unused + [f"its prompt {old!r}" for old, used in prompts if old not in ("", used)]
