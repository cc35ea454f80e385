"""All settings of `polyenc finetune`, and the rules of those that follow the starting model and the data.

The defaults suit a few thousand pairs, and were chosen on held-out rows. A rule applies only to a key that
the run uses, and gives way to the `defaults` of the run's head and objective.
"""

import math
from functools import cache
from typing import Any

from finetune.data.example_set import FEW_ANSWERS
from finetune.data.readers import has_random_negatives
from finetune.data.splitting import MOST_HELD_OUT
from finetune.keys import FEW_EXAMPLES, CommonKeys, Facts
from finetune.model.heads import HEADS
from finetune.model.heads.cross import CrossKeys
from finetune.model.heads.head import PoolingKeys, TowerKeys
from finetune.model.heads.late import LateKeys
from finetune.model.heads.poly import PolyKeys
from finetune.model.heads.turns import TurnKeys
from finetune.model.heads.vector_modules import ModuleKeys
from finetune.objectives import OBJECTIVES
from finetune.objectives.cross import DrawnNegativeKeys
from finetune.objectives.faq import FaqKeys, all_rows_from
from finetune.objectives.sampling import NegativeKeys
from finetune.sources.source import Source
from polyenc_core.errors import UserError
from polyenc_core.settings import Rule, Settings, one_of
from pretrain.engine.config import ENGINE_RULES
from pretrain.engine.recipes import Values
from pretrain.model.model_files import USUAL_LENGTH, usable_positions
from shards.text.options import valid_unicode

# A rule of thumb: released encoders have seen many times more tokens than this.
_FEW_TOKENS = 1_000_000_000
# A cross-encoder needs a pass for each answer and example.
_FEW_ANSWERS_FOR_PAIRS = 100
_FITTING_ROWS = 500


def text_room(config: CommonKeys, start: Source) -> int:
    """The encoder's positions, less the special tokens and both prompts."""
    special, positions = start.tokenizer.special_tokens, usable_positions(start.encoder)
    prompts = [valid_unicode(text).rstrip(" ") for text in (config.context_prompt, config.candidate_prompt)]
    specials = special.pair_specials if config.head.reads_pairs else special.single_specials
    if (room := positions - specials - len(start.tokenizer.encode_flat(prompts)[0])) < 2:
        raise UserError(f"The prompts leave no room in the {positions} positions of {start.name}. Shorten them.")
    return room


def _candidate_tokens(config: "FinetuneConfig", facts: Facts) -> int:
    room = text_room(config, facts.start)
    if config.keep_head:  # A reranker's two texts share its positions.
        return min(USUAL_LENGTH, room)
    if config.head.reads_pairs:
        return min(config.max_candidate_tokens, room // 2)
    return min(max(config.max_candidate_tokens, facts.start.candidate_limit() or 0), room)


def _context_tokens(config: "FinetuneConfig", facts: Facts) -> int:
    if config.keep_head:
        return _candidate_tokens(config, facts)
    taken, earlier = _candidate_tokens(config, facts) if config.head.reads_pairs else 0, facts.start.contrastive
    # An encoder that has only ever read short texts makes little of much longer ones.
    known = 2 * earlier.longest_pair if earlier and earlier.from_scratch else math.inf
    return int(min(config.max_context_tokens, text_room(config, facts.start) - taken, known))


def _reduction(config: "FinetuneConfig", facts: Facts) -> str:
    trained = facts.start.parts.reduction or "mean"
    is_of_another_head = facts.start.parts.classifier and not config.keep_head
    return "mean" if is_of_another_head or ("+" in trained and not config.uses("keep_modules")) else trained


def _normalize(config: "FinetuneConfig", facts: Facts) -> bool:
    start = facts.start
    if start.contrastive or (config.shared_tower and start.matches_texts and start.parts.similarity == "cosine"):
        return True
    # Two towers with codes make other vectors than those whose cosines the start has learnt.
    return start.parts.normalizes and (config.shared_tower or not config.uses("codes"))


def _code_range(_: "FinetuneConfig", facts: Facts) -> float:
    # Small codes attend almost evenly, so the model starts near the mean vectors that it has learnt to match.
    return float(f"{0.1 * math.sqrt(128 / facts.start.width):.2g}") if facts.start.matches_texts else 8.0


def _all_answers(config: "FinetuneConfig", facts: Facts) -> bool:
    are_few = facts.shape.answers <= (_FEW_ANSWERS_FOR_PAIRS if config.head.reads_pairs else FEW_ANSWERS)
    return are_few and facts.shape.has_few_shared_answers and not (config.candidates or config.candidate_count)


def _valid_share(config: "FinetuneConfig", facts: Facts) -> float:
    """Without training, the other rows are needed only as stored questions. A fine-tuned start may have seen them."""
    if not config.is_only_fitted or facts.start.design or (facts.shape.is_faq and not config.candidates):
        return config.valid_share
    return round(min(0.5, max(config.valid_share, _FITTING_ROWS / facts.shape.examples)), 2)


def _valid_epochs(config: "FinetuneConfig", facts: Facts) -> float:
    per_epoch = facts.examples / config.global_batch_size
    if config.all_rows_from:  # No checkpoint is picked, and each validation encodes all stored questions.
        return math.ceil(config.all_rows_from / 2) / per_epoch
    return max(0.5, math.floor(10 / per_epoch))


def _freeze_embeddings(_: "FinetuneConfig", facts: Facts) -> bool:
    """Where most words come only a few times, the towers would memorise them, and drift apart."""
    earlier = facts.start.contrastive
    return facts.examples < FEW_EXAMPLES and not (earlier and earlier.from_scratch and earlier.tokens < _FEW_TOKENS)


Rules = dict[str, Rule["FinetuneConfig", Facts]]
MODEL_RULES: Rules = {
    "context_prompt": Rule("the query prompt of --init, if any", lambda _, facts: facts.start.parts.prompts[0]),
    "candidate_prompt": Rule("the document prompt of --init, if any", lambda _, facts: facts.start.parts.prompts[1]),
    "keep_head": Rule("true if --init is a reranker", lambda _, facts: facts.start.parts.classifier is not None),
    "max_candidate_tokens": Rule(
        "72, or a sentence encoder's own limit up to 512, within the encoder's room; 512 with keep_head",
        _candidate_tokens,
    ),
    "max_context_tokens": Rule(
        "360, or what the encoder has room for; 512 with keep_head; after contrastive pre-training from scratch, "
        "at most twice its pairs",
        _context_tokens,
    ),
    "reduction": Rule("the pooling that --init was trained with, or else mean", _reduction),
    "keep_modules": Rule(
        "true if --init has such modules", lambda config, facts: facts.start.parts.has_modules_for(config.reduction)
    ),
    # Its one tower has learnt to match the two sides, and two would drift apart.
    "shared_tower": Rule(
        "true for turns, late and FAQ data, and if --init was trained to match texts",
        lambda _, facts: facts.start.matches_texts,
    ),
    "normalize": Rule("true for FAQ data, and if --init was trained on cosines", _normalize),
    **dict.fromkeys(("lexical", "passages", "start_competes"), Rule("true", lambda *_: True)),
    "lr": Rule(
        "by width: 5e-4 up to 128, 9.6e-5 at 384, 3.4e-5 at 768",
        lambda _, facts: float(f"{5e-4 * min(1, 128 / facts.start.width) ** 1.5:.2g}"),
    ),
    "turns": Rule("4", lambda *_: 4),
    "code_range": Rule("8; if --init was trained to match texts, 0.1 at width 128 and 0.041 at 768", _code_range),
    # Random negatives add nothing to those of the batch, and tempt the model to learn which texts are never right.
    "hard_negatives": Rule(
        "4, or 0 if the data set drew them at random; 15 for cross",
        lambda config, _: 0 if has_random_negatives(str(config.train), config) else 4,
    ),
    "valid_share": Rule(f"0.1; with --steps 0, up to 0.5 where that is needed for {_FITTING_ROWS} rows", _valid_share),
    "valid_examples": Rule("5,000; 1,000 for FAQ data, and 500 for cross", lambda *_: MOST_HELD_OUT),
    "all_answers": Rule(
        f"true for FAQ data, or up to {FEW_ANSWERS:,} answers that examples share ({_FEW_ANSWERS_FOR_PAIRS} for cross)",
        _all_answers,
    ),
}
DATA_RULES: Rules = {
    **ENGINE_RULES,
    "global_batch_size": Rule(
        "64, or 16 for cross; at most all examples",
        lambda config, facts: min(config.row_defaults.get("global_batch_size", 64), facts.examples),
    ),
    "epochs": Rule(
        "4, or up to 20 if that is needed for 60 steps, or for 80 where FAQ data shares answers",
        lambda config, facts: config.epochs_for(60, facts),
    ),
    "warmup_steps": Rule(
        "5% of the run, at most 1,000 steps",
        lambda config, facts: min(1000, round(0.05 * config.length_in_steps(facts))),
    ),
    "all_rows_from": Rule("two thirds of the run, or never with --valid", all_rows_from),
    "valid_epochs": Rule("0.5, or as many whole epochs as fit in 10 steps; twice before all_rows_from", _valid_epochs),
    "freeze_embeddings": Rule(
        f"true below {FEW_EXAMPLES:,} examples, unless --init was pre-trained from scratch on under 1B tokens",
        _freeze_embeddings,
    ),
    # A few hundred steps are over before dropout helps.
    "dropout": Rule(
        f"0 below {FEW_EXAMPLES:,} examples, or else 0.1",
        lambda _, facts: 0.0 if facts.examples < FEW_EXAMPLES else 0.1,
    ),
}


class FinetuneConfig(
    CrossKeys, LateKeys, PolyKeys, TurnKeys, PoolingKeys, ModuleKeys, TowerKeys, FaqKeys, DrawnNegativeKeys
):
    """Every run has the keys of all rows, so that runs can be compared. `with_added_rows` has those of later ones."""

    rules = MODEL_RULES | DATA_RULES
    heading = NegativeKeys.heading

    objective: str = one_of(
        OBJECTIVES, "in-batch", "What training minimises.", auto="in-batch; cross for that head, and faq for FAQ data"
    )

    @property
    def row_defaults(self) -> Values:
        return {**OBJECTIVES[self.objective].defaults, **self.head.defaults}

    def uses(self, key: str) -> bool:
        is_common = key in CommonKeys.model_fields or key == "objective"
        return is_common or key in self.head.key_names | OBJECTIVES[self.objective].key_names

    @classmethod
    def upgraded(cls, stored: Values) -> Values:
        """Earlier releases did not name the objective."""
        head = HEADS.get(stored.get("arch", ""))
        objective = "faq" if stored.get("faq") else "cross" if head and head.reads_pairs else "in-batch"
        return {"objective": objective, **stored}

    @classmethod
    def inheritable(cls, parent: Values, given: Values) -> Values:
        if parent.get("redact") and "redact" not in given:
            raise UserError("The parent run had --redact patterns, which a run does not store. Give them again.")
        return parent

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that `with_added_rows` made has no name under which another rank could find it."""
        return _unpickled, (self.model_dump(exclude_unset=True),)


def _unpickled(values: Values) -> FinetuneConfig:
    return with_added_rows().model_validate(values)


@cache
def _extended(added: tuple[type[Settings], ...]) -> type[FinetuneConfig]:
    return type("FinetuneConfig", (FinetuneConfig, *added), {"__module__": __name__}) if added else FinetuneConfig


def with_added_rows() -> type[FinetuneConfig]:
    """With the keys of every head and objective that the tables have now."""
    classes = [*(keys for head in HEADS.values() for keys in head.keys), *(row.keys for row in OBJECTIVES.values())]
    return _extended(tuple(keys for keys in dict.fromkeys(classes) if not issubclass(FinetuneConfig, keys)))
