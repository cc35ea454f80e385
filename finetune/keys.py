"""The keys of `polyenc finetune` that belong to no head or objective, and what the rules of all keys know."""

import math
from dataclasses import dataclass
from typing import Self

from pydantic import field_validator, model_validator

from finetune.data.example_set import TaskShape
from finetune.data.examples import RowOptions
from finetune.data.splitting import MAIN_HEADING, SplitOptions, TaskFiles
from finetune.model.heads import HEADS
from finetune.model.heads.head import Head
from finetune.sources.source import Source
from polyenc_core.settings import Settings, one_of, setting
from pretrain.engine.config import TrainingConfig

# Small enough for a CPU, trained to match sentences, and it knows some fifty languages, Korean among them.
DEFAULT_INIT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# Of a start whose vectors were not trained to match.
DEFAULT_ARCH = "late"
FEW_EXAMPLES = 50_000


@dataclass(frozen=True)
class Facts:
    start: Source
    shape: TaskShape
    # Those that are trained on. They are counted after `MODEL_RULES` are applied, since splitting needs those keys.
    examples: int = 0


class _ModelKeys(Settings):
    heading = MAIN_HEADING

    init: str | None = setting(
        DEFAULT_INIT,
        "A pre-training run, Hugging Face encoder, reranker or fine-tuned model.",
        flag="MODEL",
        runtime=True,
    )
    arch: str = one_of(
        HEADS,
        DEFAULT_ARCH,
        "The head, which scores a candidate for a context.",
        flag="NAME",
        auto="turns if --init was trained to match texts, or else late; bi for FAQ data, cross for a reranker, "
        "and that of a fine-tuned --init",
    )
    global_batch_size: int = setting(64, "Examples in a step, over all ranks.", flag="N", ge=1)
    max_context_tokens: int = setting(360, "A context keeps its last N tokens.", flag="N", ge=1)
    max_candidate_tokens: int = setting(72, "A candidate keeps its first N tokens.", flag="N", ge=1)
    context_prompt: str = setting("", "Stands before each context, such as e5's 'query: '.", flag="TEXT")
    candidate_prompt: str = setting("", "Stands before each candidate, such as e5's 'passage: '.", flag="TEXT")
    lexical: bool = setting(False, "Add BM25 to the score, with weights that are fitted on the held-out rows.")
    passages: bool = setting(False, "Score a longer candidate by its best passage. Training reads only the first.")
    start_competes: bool = setting(False, "Deliver the untrained start, if it ranks the held-out rows better.")
    freeze_embeddings: bool = setting(False, "Keep the embeddings as they are.")
    top_layers: int | None = setting(None, "Train only this many of the top layers.", ge=1)
    output_scale: float | None = setting(None, "Multiplies the towers' outputs.", auto="by head and data", gt=0)

    @field_validator("init")
    @classmethod
    def _null_is_the_default(cls, init: str | None) -> str:
        return init or DEFAULT_INIT


class CommonKeys(SplitOptions, TrainingConfig, _ModelKeys, TaskFiles):
    heading = SplitOptions.heading

    steps: int | None = setting(
        None, "Train for this many steps. 0 only fits the score and the confidence.", flag="N", ge=0, runtime=True
    )
    beta2: float = TrainingConfig.with_default("beta2", 0.999)
    weight_decay: float = TrainingConfig.with_default("weight_decay", 0.01)
    clip_norm: float = TrainingConfig.with_default("clip_norm", 1.0)
    schedule: str = TrainingConfig.with_default("schedule", "linear")

    valid_epochs: float = setting(0.5, "Validate every N epochs.", gt=0)
    patience: int | None = setting(6, "Stop after this many validations without a better R@1; null for never.", ge=1)

    @property
    def head(self) -> Head:
        return HEADS[self.arch]

    @property
    def is_only_fitted(self) -> bool:
        return self.steps == 0

    def held_out_keys(self, is_given: bool) -> list[object]:
        reading = self.model_dump(mode="json", include=RowOptions.model_fields.keys() - {"redact"})
        return [reading, self.candidate_count, self.all_answers, self.valid_examples, is_given or self.valid_share]

    def held_out_fingerprint(self, inputs: dict[str, str]) -> str:
        return super().held_out_fingerprint(
            inputs | ({"answers": inputs.get("--train", "")} if self.all_answers else {})
        )

    def length_in_steps(self, facts: Facts) -> float:
        return self.steps or (self.epochs or 1) * (facts.examples / self.global_batch_size)

    def epochs_for(self, steps: int, facts: Facts) -> int:
        """From 4 to 20."""
        return min(20, max(4, math.ceil(steps / (facts.examples / self.global_batch_size))))

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.train and not (self.is_only_fitted and self.valid):
            raise ValueError("--train is missing. Give a file of contexts and their responses")
        return self
