"""`polyenc pretrain --probe`: how well the encoder ranks a task while it is still being pre-trained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from finetune.data.evaluation_set import EvaluationSet, read_evaluation_set
from finetune.data.examples import TaskOptions
from finetune.model.head_config import PLAIN_ENCODER
from finetune.sources.hugging_face import trained_text_format
from finetune.sources.source import StoredModel
from polyenc_core.errors import UserError
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks


@dataclass(frozen=True)
class RankingProbe:
    """It gives the R@1 that `polyenc evaluate` gives for the exported encoder."""

    task: EvaluationSet

    @classmethod
    def read(cls, name: str) -> Self:
        try:
            task = read_evaluation_set(name, TaskOptions())
            task.check(name)
        except UserError as error:
            error.args = (f"--probe takes a file that `polyenc evaluate --data` reads without further flags. {error}",)
            raise
        return cls(task)

    def start(self, model_config: Path, ranks: Ranks) -> Callable[[Any, int], dict[str, float]]:
        from finetune.evaluation.baselines import best_bm25
        from finetune.evaluation.report import collect, mean_metrics
        from finetune.evaluation.scoring import ModelScorer
        from finetune.model.towers import cosine_encoder

        task, tokenizer = replace(self.task, ranks=ranks), TextTokenizer.read(model_config)
        text_format = trained_text_format(model_config, tokenizer)
        bm25 = best_bm25(task)["recall@1"]

        def measure(encoder: Any, micro_batch_tokens: int) -> dict[str, float]:
            batch_tokens = micro_batch_tokens if ranks.device.type == "cuda" else None
            stored = StoredModel(cosine_encoder(encoder, text_format), tokenizer, "", PLAIN_ENCODER)
            scored = ModelScorer(stored, batch_tokens)(task)
            recall = mean_metrics(collect(scored, task), task)["recall@1"]
            return {"probe_recall@1": recall, "probe_bm25_recall@1": bm25}

        return measure
