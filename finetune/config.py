"""The settings of `polyenc finetune`."""

from typing import Self

from pydantic import model_validator

from finetune.ranking.head_config import Arch, CodeKind, Reduction
from finetune.tasks.examples import TaskOptions
from polyenc_core.settings import setting
from pretrain.engine.config import TrainingConfig

# Small enough for a CPU, trained to match sentences, and it knows some fifty languages, Korean among them.
DEFAULT_INIT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class FinetuneConfig(TaskOptions, TrainingConfig):
    train: str | None = setting(None, "The task file to train on.", flag="FILE", runtime=True)
    valid: str | None = setting(
        None, "The task file to validate on. Default: a share of --train.", flag="FILE", runtime=True
    )
    init: str | None = setting(
        None, f"A pre-training run or Hugging Face encoder. Default: {DEFAULT_INIT}.", flag="MODEL", runtime=True
    )
    arch: Arch = setting("poly", "bi, poly or cross.", flag="NAME")
    codes: int = setting(64, "A poly-encoder's number of context vectors.", flag="M", ge=1, le=4096)
    global_batch_size: int = setting(64, "Examples in a step, over all ranks.", flag="N", ge=1)
    max_context_tokens: int = setting(360, "A context keeps its last N tokens.", flag="N", ge=1)
    max_candidate_tokens: int = setting(72, "A candidate keeps its first N tokens.", flag="N", ge=1)

    code_kind: CodeKind = setting("learnt", "learnt codes; or the first, last or last-and-first M outputs.")
    code_range: float = setting(1.0, "Learnt codes start uniform on [0, this). Larger ones attend more sharply.", gt=0)
    reduction: Reduction = setting("mean", "A text's vector: the first output, the mean, or mean-first.")
    reduction_tokens: int = setting(16, "mean-first takes this many outputs.", ge=1, le=4096)
    shared_tower: bool = setting(False, "One tower for contexts and candidates, instead of two.")
    freeze_embeddings: bool = setting(False, "Keep the embeddings as they are.")
    top_layers: int | None = setting(None, "Train only this many of the top layers.", ge=1)
    output_scale: float | None = setting(None, "Multiplies the towers' outputs. Default: calibrated.", gt=0)

    hard_negatives: int | None = setting(
        None, "The most supplied negatives that an example uses in a step; null for all.", ge=0
    )
    drawn_negatives: int = setting(15, "A cross-encoder draws this many where none are supplied.", ge=1)
    augment: bool = setting(False, "A context's earlier turns become examples of their own.")

    valid_share: float = setting(0.1, "Without --valid, the share of examples held out, up to 5,000.", gt=0, lt=1)
    valid_epochs: float = setting(0.5, "Validate after each such share of an epoch.", gt=0)
    valid_examples: int | None = setting(None, "The most examples that a validation uses; null for all.", ge=1)
    patience: int | None = setting(None, "Stop after this many validations without a better R@1.", ge=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.train:
            raise ValueError("--train is missing. Give a file of contexts and their responses")
        if self.arch != "cross" and self.global_batch_size < 2 and self.hard_negatives == 0:
            raise ValueError("A batch of one example has no negatives. Raise --global-batch-size")
        return self
