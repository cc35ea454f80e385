"""The defaults of `polyenc pretrain` that follow the data and the model.

A new ModernBERT gets those of the ladder (docs/reference/benchmarks.md). A new BERT, and any model from --init, gets
the paper's, scaled down where the corpus or the model is small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polyenc_core.settings import Rule
from pretrain.engine.config import ENGINE_RULES
from pretrain.objectives import OBJECTIVES, trained_by

Config = Any  # `PretrainConfig`, which holds these rules.
_EPOCHS, _MOST_STEPS, _MOST_READINGS = 10, 2_000_000, 50
# At 10, the contrastive objective cost MiniLM nearly 4 points on short questions.
_ANCHOR = 100.0
# With Adam, by width. At 768 it is the paper's.
_ADAM_RATES = {128: 2e-3, 256: 1e-3, 512: 5e-4, 768: 2e-4, 1024: 1e-4}


@dataclass(frozen=True)
class Facts:
    """What the rules know of the shards and the model."""

    tokens: int
    text_tokens: int  # Without the repeats of a text in several pairs.
    mean_pair: float  # In the set where it is longest, but for those of long texts.
    longest_pair: int
    only_long_texts: bool
    width: int
    predicts_next: bool  # Whether the encoder has a head for that.
    is_sentence_encoder: bool  # Whether --init is.
    was_contrastive: bool  # Whether polyenc pre-trained --init so.


def _encoder(config: Config, _: object) -> str | None:
    if config.init:
        return None
    named = trained_by(config.objectives) if "objectives" in config.model_fields_set else []
    return "bert" if any(OBJECTIVES[name].head == "next" for name in named) else "modernbert"


def _is_new_modernbert(config: Config) -> bool:
    return not config.init and config.encoder == "modernbert"


def _is_contrastive(config: Config, facts: Facts) -> bool:
    """By default. Without that loss, a model that had it would lose its vectors."""
    return _is_new_modernbert(config) or (facts.was_contrastive and not config.anchor)


def _objectives(config: Config, facts: Facts) -> str:
    if _is_contrastive(config, facts):
        return "mlm" if facts.only_long_texts else "contrastive"
    return "alternate" if facts.predicts_next and not config.anchor else "mlm"


def _by_model(text: str, new: Any, other: Any) -> Rule[Config, Facts]:
    """A value or a function for a new ModernBERT, and one for any other model."""

    def value(config: Config, facts: Facts) -> object:
        chosen: Callable[[Config, Facts], object] = new if _is_new_modernbert(config) else other
        return chosen(config, facts) if callable(chosen) else chosen

    return Rule(text, value)


def _fixed(new: object, other: object) -> Rule[Config, Facts]:
    return _by_model(f"{new} for a new ModernBERT, or else {other}", new, other)


def _usual_epochs(config: Config, facts: Facts) -> int:
    if config.weigh_by == "pairs":  # As in every run of an earlier release, whose length must stay.
        return _EPOCHS
    return max(1, min(_EPOCHS, _MOST_READINGS * facts.text_tokens // facts.tokens))


def _usual_steps(config: Config, facts: Facts) -> int:
    return int(_usual_epochs(config, facts) * facts.tokens // config.global_batch_tokens)


def _steps(config: Config, facts: Facts) -> int:
    """A run that is made longer later keeps the warm-up and the learning rate that it began with."""
    return int(config.steps or (config.epochs or 1) * facts.tokens / config.global_batch_tokens)


def _ladder_batch(config: Config, facts: Facts) -> int:
    """--steps does not move it, or else twice the steps would be four times the tokens."""
    by_length = math.sqrt((config.epochs or _usual_epochs(config, facts)) * facts.tokens)
    fewest = max(2048, 4 * facts.longest_pair, 32 * facts.mean_pair)
    return int(2 ** max(round(math.log2(by_length)), math.ceil(math.log2(fewest))))


def _scaled_paper_rate(config: Config, facts: Facts) -> float:
    from_scratch = _ADAM_RATES[min(_ADAM_RATES, key=lambda width: abs(width - facts.width))]
    return from_scratch / (20 if config.anchor else 4 if config.init else 1)


def _ladder_rate(config: Config, facts: Facts) -> float:
    if config.optimizer != "muon":
        return _scaled_paper_rate(config, facts)
    # The ladder ends near 0.6. With a floor of 0.5, a long run at width 768 gets about Ettin's and NexteraBERT's rate.
    by_length = min(1, max(0.5, (300 / max(1, _steps(config, facts))) ** 0.25))
    return float(f"{8.5e-3 * 128 / facts.width * by_length:.2g}")


def _ladder_schedule(config: Config, _: Facts) -> str:
    """A decay must know the last step."""
    return "inverse_sqrt" if config.max_hours and not (config.steps or config.epochs) else "wsd"


# Each sees the results of those before it.
RULES: dict[str, Rule[Config, Any]] = {
    **ENGINE_RULES,
    "weigh_by": Rule("text", lambda *_: "text"),
    "exclude_self": Rule("true", lambda *_: True),
    "anchor": Rule(
        f"{_ANCHOR:g} if --init is a sentence-transformers model, or else 0",
        lambda _, facts: _ANCHOR if facts.is_sentence_encoder else 0.0,
    ),
    "encoder": Rule("modernbert; bert for next prediction; or that of --init", _encoder),
    "size": Rule("base, or that of --init", lambda config, _: None if config.init else "base"),
    "objectives": Rule(
        "contrastive for a new ModernBERT and for an --init that had it, but mlm if all texts are long; alternate for "
        "any other BERT; mlm with an anchor, and for other encoders",
        _objectives,
    ),
    # Measured. In a mixed batch, most negatives can be told apart by their source alone.
    "one_set": Rule(
        "true for a new ModernBERT and for a contrastive --init, unless sets are weighed by pairs",
        lambda config, facts: _is_contrastive(config, facts) and config.weigh_by == "text",
    ),
    "optimizer": _fixed("muon", "adam"),  # Measured.
    # As good as cosine, and open in length until the decay (arXiv 2405.18392).
    "schedule": _by_model(
        "wsd for a new ModernBERT, unless only --max-hours sets the length; or else inverse_sqrt",
        _ladder_schedule,
        "inverse_sqrt",
    ),
    # As in transformers' ModernBertConfig.
    "dropout": _by_model(
        "0 for a new ModernBERT and with an anchor, or else 0.1", 0.0, lambda config, _: 0.0 if config.anchor else 0.1
    ),
    "clip_norm": _fixed(1.0, 5.0),  # As in transformers' Trainer.
    "epsilon": _fixed(1e-5, 1e-8),  # Every run of the ladder has it. It keeps rare words from becoming alike.
    "weight_decay": _fixed(0.1, 0.0),  # NexteraBERT's. On the ladder it does no harm.
    "mask_share": _fixed(0.3, 0.15),  # Measured, and Ettin's.
    # Measured at width 128. At 768 it is the usual 0.02.
    "embedding_std": _by_model(
        "for a new ModernBERT 0.05 at width 128, falling with its square root",
        lambda _, facts: round(0.05 * math.sqrt(128 / facts.width), 3),
        None,
    ),
    "global_batch_tokens": _by_model(
        "for a new ModernBERT the power of two nearest the square root of all epochs' tokens, from 2,048 and 32 pairs; "
        "or else a thousandth of the corpus, from 4,096 to 32,000",
        _ladder_batch,
        lambda _, facts: min(32_000, max(4096, facts.tokens // 1000, 4 * facts.longest_pair)),
    ),
    "epochs": Rule(
        f"{_EPOCHS}, or fewer so that a text is read at most {_MOST_READINGS} times",
        lambda config, facts: _usual_epochs(config, facts) if _usual_steps(config, facts) < _MOST_STEPS else None,
    ),
    "steps": Rule(
        f"set by --epochs, but at most {_MOST_STEPS:,}",
        lambda config, facts: None if _usual_steps(config, facts) < _MOST_STEPS else _MOST_STEPS,
    ),
    "lr": _by_model(
        "for a new ModernBERT with muon 1.1 over the width, and down to half of that in a long run; or else by "
        "width, from 2e-3 for tiny to 1e-4 for large, and a quarter of that with --init or a twentieth with an anchor",
        _ladder_rate,
        _scaled_paper_rate,
    ),
    "warmup_steps": Rule(
        "2% of the run, from 20 to 4,000 steps, but at most a tenth of it",
        lambda config, facts: min(4000, max(20, _steps(config, facts) // 50), _steps(config, facts) // 10),
    ),
    "valid_steps": Rule(
        "5% of the default length, from 100 to 1,000",
        lambda config, facts: min(1000, max(100, _usual_steps(config, facts) // 20)),
    ),
}
