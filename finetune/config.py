"""The settings of `polyenc finetune`, and the rules of those that follow the encoder and the data.

The defaults suit a few thousand pairs; docs/benchmarks.md says how they were chosen.
"""

import math
from dataclasses import dataclass
from typing import Self

from pydantic import field_validator, model_validator

from finetune.data.examples import TaskOptions
from finetune.data.readers import has_random_negatives, has_validation_split
from finetune.data.shape import FEW_ANSWERS, TaskShape
from finetune.model.heads import HEADS
from finetune.model.heads.head import POOLINGS, CodeKind, Head, Reduction
from finetune.sources.source import USUAL_LENGTH, ContrastivePretraining, TrainedParts
from polyenc_core.settings import Rule, one_of, setting
from pretrain.engine.config import ENGINE_RULES, TrainingConfig

# Small enough for a CPU, trained to match sentences, and it knows some fifty languages, Korean among them.
DEFAULT_INIT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FEW_EXAMPLES = 50_000
# A rule of thumb: released encoders have seen many times more tokens than this.
_FEW_TOKENS = 1_000_000_000
# A cross-encoder needs a pass for each answer and example.
_FEW_ANSWERS_FOR_PAIRS = 100
# A sheet's held-out rows join for the last third of its run, and then come three times as often as the others.
CATCHING_UP = 3


@dataclass(frozen=True)
class Facts:
    """What the rules know of the encoder and the data."""

    width: int
    # The encoder's positions, less the special tokens that the head adds.
    text_tokens: int
    parts: TrainedParts
    contrastive: ContrastivePretraining | None
    shape: TaskShape
    # Counted after `ENCODER_RULES` are applied, since splitting the data needs their keys.
    examples: int = 0

    @property
    def is_lightly_trained(self) -> bool:
        """Such an encoder has most of its learning still ahead."""
        return bool(self.contrastive and self.contrastive.from_scratch and self.contrastive.tokens < _FEW_TOKENS)


def _by_head(key: str) -> str:
    return ", ".join(f"{name} {head.defaults[key]:,}" for name, head in HEADS.items())


def _candidate_tokens(config: "FinetuneConfig", facts: Facts) -> int:
    if config.keep_head:  # A reranker's two texts share its positions.
        return min(USUAL_LENGTH, facts.text_tokens)
    return min(config.max_candidate_tokens, facts.text_tokens // 2 if config.head.reads_pairs else facts.text_tokens)


def _context_tokens(config: "FinetuneConfig", facts: Facts) -> int:
    if config.keep_head:
        return _candidate_tokens(config, facts)
    taken = _candidate_tokens(config, facts) if config.head.reads_pairs else 0
    # An encoder that has only ever read short texts makes little of much longer ones.
    known = 2 * facts.contrastive.longest_pair if facts.contrastive and facts.contrastive.from_scratch else math.inf
    return int(min(config.max_context_tokens, facts.text_tokens - taken, known))


def _reduction(config: "FinetuneConfig", facts: Facts) -> Reduction:
    own = facts.parts.reduction or "mean"
    is_unused = (facts.parts.classifier and not config.keep_head) or ("+" in own and not config.head.uses_modules)
    return "mean" if is_unused else own


def _learning_rate(_: "FinetuneConfig", facts: Facts) -> float:
    return float(f"{5e-4 * min(1, 128 / facts.width) ** 1.5:.2g}")


def _normalize(config: "FinetuneConfig", facts: Facts) -> bool:
    has_learnt_cosines = facts.contrastive is not None or (facts.parts.normalizes and not config.head.uses_codes)
    return config.head.uses_modules and has_learnt_cosines


def _code_range(_: "FinetuneConfig", facts: Facts) -> float:
    # Small codes attend almost evenly, so the model starts near the mean vectors that pre-training has matched.
    return float(f"{0.1 * math.sqrt(128 / facts.width):.2g}") if facts.contrastive else 8.0


def _hard_negatives(config: "FinetuneConfig", _: Facts) -> int:
    # Random negatives add nothing to those of the batch, and tempt the model to learn which texts are never right.
    if not config.head.reads_pairs and has_random_negatives(str(config.train), config):
        return 0
    return config.head.defaults["hard_negatives"]


def _steps_per_epoch(config: "FinetuneConfig", facts: Facts) -> float:
    return facts.examples / config.global_batch_size


def _epochs(config: "FinetuneConfig", facts: Facts) -> int:
    steps = 80 if config.faq and facts.shape.shares_answers else 60
    return min(20, max(4, math.ceil(steps / _steps_per_epoch(config, facts))))


def _steps(config: "FinetuneConfig", facts: Facts) -> float:
    return config.steps or (config.epochs or 1) * _steps_per_epoch(config, facts)


def _all_answers(config: "FinetuneConfig", facts: Facts) -> bool:
    if config.candidates or config.candidate_count:
        return False
    are_few = facts.shape.answers <= (_FEW_ANSWERS_FOR_PAIRS if config.head.reads_pairs else FEW_ANSWERS)
    return config.faq or (are_few and facts.shape.has_few_shared_answers)


def _all_rows_from(config: "FinetuneConfig", facts: Facts) -> int | None:
    if not config.faq or config.valid or has_validation_split(str(config.train), config):
        return None
    return max(1, math.floor(_steps(config, facts) * (1 - 1 / CATCHING_UP)))


def _valid_epochs(config: "FinetuneConfig", facts: Facts) -> float:
    per_epoch = _steps_per_epoch(config, facts)
    if config.all_rows_from:  # No checkpoint is picked, and each validation encodes the whole sheet.
        return math.ceil(config.all_rows_from / 2) / per_epoch
    return max(0.5, math.floor(10 / per_epoch))


ENCODER_RULES: dict[str, Rule["FinetuneConfig", Facts]] = {
    "keep_head": Rule(
        "true for a cross-encoder whose --init is a reranker",
        lambda config, facts: config.head.reads_pairs and facts.parts.classifier is not None,
    ),
    "max_candidate_tokens": Rule("72, or what the encoder has room for; 512 with keep_head", _candidate_tokens),
    "max_context_tokens": Rule(
        "360, or what the encoder has room for; 512 with keep_head; after contrastive pre-training from scratch, "
        "at most twice its pairs",
        _context_tokens,
    ),
    "reduction": Rule("the pooling that --init was trained with, or else mean", _reduction),
    "keep_modules": Rule(
        "true for a bi- or poly-encoder whose --init has such modules",
        lambda config, facts: config.head.uses_modules and facts.parts.has_modules_for(config.reduction),
    ),
    "normalize": Rule(
        "true for a bi-encoder whose --init has a Normalize module, and for bi and poly after contrastive pre-training",
        _normalize,
    ),
    "context_prompt": Rule("the query prompt of --init, if it has one", lambda _, facts: facts.parts.prompts[0]),
    "candidate_prompt": Rule("the document prompt of --init, if it has one", lambda _, facts: facts.parts.prompts[1]),
    "lr": Rule("by width: 5e-4 up to 128, 9.6e-5 at 384, 3.4e-5 at 768", _learning_rate),
    # Its one tower has learnt to match the two sides, and two would drift apart.
    "shared_tower": Rule(
        f"true for {', '.join(name for name, head in HEADS.items() if head.defaults['shared_tower'])}, "
        "and after contrastive pre-training",
        lambda config, facts: bool(config.head.defaults["shared_tower"]) or facts.contrastive is not None,
    ),
    "code_range": Rule("8; after contrastive pre-training, 0.1 at width 128 and 0.041 at 768", _code_range),
    "hard_negatives": Rule(
        f"{_by_head('hard_negatives')}; 0 for a dual encoder if the data set drew them at random", _hard_negatives
    ),
    "valid_examples": Rule(_by_head("valid_examples"), lambda config, _: config.head.defaults["valid_examples"]),
    "all_answers": Rule(
        f"true for a sheet, or up to {FEW_ANSWERS:,} answers that examples share ({_FEW_ANSWERS_FOR_PAIRS} for cross)",
        _all_answers,
    ),
}
DATA_RULES: dict[str, Rule["FinetuneConfig", Facts]] = {
    **ENGINE_RULES,
    "global_batch_size": Rule(
        f"{_by_head('global_batch_size')}; at most all examples",
        lambda config, facts: min(config.head.defaults["global_batch_size"], facts.examples),
    ),
    "epochs": Rule("4, or up to 20 if that is needed for 60 steps, or for 80 where a sheet shares answers", _epochs),
    "warmup_steps": Rule(
        "5% of the run, at most 1,000 steps", lambda config, facts: min(1000, round(0.05 * _steps(config, facts)))
    ),
    "all_rows_from": Rule("two thirds of the run for a sheet without --valid, or else never", _all_rows_from),
    "valid_epochs": Rule("0.5, or as many whole epochs as fit in 10 steps; twice before all_rows_from", _valid_epochs),
    # Where most words come only a few times, the towers would memorise them, and drift apart.
    "freeze_embeddings": Rule(
        f"true below {FEW_EXAMPLES:,} examples, except for a lightly trained encoder",
        lambda _, facts: facts.examples < FEW_EXAMPLES and not facts.is_lightly_trained,
    ),
    "token_dropout": Rule("0.2 for a sheet, or else 0", lambda config, _: 0.2 if config.faq else 0.0),
    # A few hundred steps are over before dropout helps.
    "dropout": Rule(
        f"0 below {FEW_EXAMPLES:,} examples, or else 0.1",
        lambda _, facts: 0.0 if facts.examples < FEW_EXAMPLES else 0.1,
    ),
}


class FinetuneConfig(TaskOptions, TrainingConfig):
    rules = ENCODER_RULES | DATA_RULES

    beta2: float = TrainingConfig.with_default("beta2", 0.999)
    weight_decay: float = TrainingConfig.with_default("weight_decay", 0.01)
    clip_norm: float = TrainingConfig.with_default("clip_norm", 1.0)
    schedule: str = TrainingConfig.with_default("schedule", "linear")

    train: str | None = setting(None, "The task file to train on.", flag="FILE", runtime=True)
    valid: str | None = setting(
        None, "The task file to validate on. Default: part of --train.", flag="FILE", runtime=True
    )
    init: str | None = setting(
        DEFAULT_INIT,
        "A pre-training run, Hugging Face encoder, reranker or fine-tuned model.",
        flag="MODEL",
        runtime=True,
    )
    arch: str = one_of(
        HEADS,
        "poly",
        "The head, which scores a candidate for a context.",
        flag="NAME",
        auto="poly; bi for a sheet, cross for a reranker, and a fine-tuned model's own",
    )
    faq: bool = setting(
        False,
        "Train a sheet's questions against each other, and match its stored questions when ranking.",
        auto="true if each row holds one question, unless --arch, --codes or a recipe is given",
    )
    codes: int = setting(64, "A poly-encoder's number of context vectors.", flag="M", ge=1, le=4096)
    global_batch_size: int = setting(64, "Examples in a step, over all ranks.", flag="N", ge=1)
    max_context_tokens: int = setting(360, "A context keeps its last N tokens.", flag="N", ge=1)
    max_candidate_tokens: int = setting(72, "A candidate keeps its first N tokens.", flag="N", ge=1)
    context_prompt: str = setting("", "Stands before each context, such as e5's 'query: '.", flag="TEXT")
    candidate_prompt: str = setting("", "Stands before each candidate, such as e5's 'passage: '.", flag="TEXT")

    code_kind: CodeKind = setting("learnt", "learnt codes; or the first, last or last-and-first M outputs.")
    # At 8, each code picks out a word or two, which a candidate can match.
    code_range: float = setting(8.0, "Learnt codes start uniform on [0, this). Larger ones attend more sharply.", gt=0)
    reduction: Reduction = setting("mean", f"The pooling: {', '.join(POOLINGS)}; or several, as in first+mean.")
    reduction_tokens: int = setting(16, "mean-first takes this many outputs.", ge=1, le=4096)
    token_width: int = setting(128, "A late-encoder projects wider token vectors to this width.", ge=1, le=4096)
    keep_head: bool = setting(False, "A cross-encoder continues the head of the reranker that --init names.")
    keep_modules: bool = setting(False, "Continue the modules that follow the pooling in --init, such as Dense.")
    normalize: bool = setting(False, "Use unit vectors times output_scale, so that a bi-encoder scores by cosine.")
    shared_tower: bool = setting(False, "One tower for contexts and candidates, instead of two.")
    freeze_embeddings: bool = setting(False, "Keep the embeddings as they are.")
    top_layers: int | None = setting(None, "Train only this many of the top layers.", ge=1)
    output_scale: float | None = setting(None, "Multiplies the towers' outputs.", auto="calibrated", gt=0)

    hard_negatives: int | None = setting(
        None, "The most supplied negatives that an example uses in a step; null for all.", ge=0
    )
    drawn_negatives: int = setting(15, "A cross-encoder draws this many where none are supplied.", ge=1)
    token_dropout: float = setting(
        0.0, "The chance that training leaves out a token of a sheet's question.", ge=0, lt=1
    )
    augment: bool = setting(False, "A context's earlier turns become examples of their own.")

    valid_share: float = setting(0.1, "Without --valid, the fraction of examples held out, up to 5,000.", gt=0, lt=1)
    all_answers: bool = setting(False, "Validate against all the answers of --train, instead of 20.")
    all_rows_from: int | None = setting(None, "After this step, a sheet's held-out rows are trained on too.", ge=1)
    valid_epochs: float = setting(0.5, "Validate every N epochs.", gt=0)
    valid_examples: int | None = setting(None, "The most examples that a validation uses; null for all.", ge=1)
    patience: int | None = setting(6, "Stop after this many validations without a better R@1; null for never.", ge=1)

    @property
    def head(self) -> Head:
        return HEADS[self.arch]

    @field_validator("init")
    @classmethod
    def _null_is_the_default(cls, init: str | None) -> str:
        return init or DEFAULT_INIT

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.train:
            raise ValueError("--train is missing. Give a file of contexts and their responses")
        return self
