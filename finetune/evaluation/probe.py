"""`polyenc pretrain --probe`: how well the encoder ranks a task while it is still being pre-trained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from finetune.data.evaluation_set import EvaluationSet, read_evaluation_set
from finetune.data.examples import TaskOptions
from finetune.model.head_config import PLAIN_ENCODER
from finetune.model.prompts import Prompts
from finetune.sources.hugging_face import trained_text_format
from finetune.sources.sentence_transformer import SentenceTransformer
from finetune.sources.source import StoredModel
from polyenc_core.errors import UserError
from polyenc_core.fingerprints import content_fingerprint, fingerprint
from pretrain.model.locating import locate_model
from pretrain.model.start_files import module_folders
from shards.text.files.inputs import expand_inputs
from shards.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pretrain.engine.cluster.ranks import Ranks


def _exporter(model_config: Path, init: str | None, ranks: Ranks) -> Callable[[Any], StoredModel]:
    """Gives a function from the encoder in training to the model that its export would be."""
    from finetune.model.towers import build_model, cosine_encoder

    if not (init and module_folders(model_config)):
        tokenizer = TextTokenizer.read(model_config)
        text_format = trained_text_format(model_config, tokenizer)
        return lambda encoder: StoredModel(cosine_encoder(encoder, text_format), tokenizer, "", PLAIN_ENCODER)
    start = SentenceTransformer(locate_model(init), init)
    prompts = Prompts.of(start.tokenizer, *start.parts.prompts)
    text_format = trained_text_format(model_config, start.tokenizer, prompts)
    config = replace(start.head_config(prompts), text_format=text_format)

    def with_modules(encoder: Any) -> StoredModel:
        start.load_head(model := build_model(config, [encoder]))
        model.head.to(ranks.device)
        return StoredModel(model, start.tokenizer, "", start.answers)

    return with_modules


@dataclass(frozen=True)
class RankingProbe:
    """It gives the R@1 that `polyenc evaluate` gives for the exported encoder."""

    task: EvaluationSet
    fingerprint: str

    @classmethod
    def read(cls, name: str) -> Self:
        try:
            task = read_evaluation_set(name, TaskOptions())
            task.check(name)
        except UserError as error:
            error.args = (f"--probe takes a file that `polyenc evaluate --data` reads without further flags. {error}",)
            raise
        return cls(task, fingerprint([content_fingerprint(path) for path in expand_inputs([name])]))

    def start(self, model_config: Path, init: str | None, ranks: Ranks) -> Callable[[Any, int], dict[str, float]]:
        from finetune.evaluation.baselines import best_bm25
        from finetune.evaluation.report import collect, mean_metrics
        from finetune.evaluation.scoring import ModelScorer

        task, as_exported = replace(self.task, ranks=ranks), _exporter(model_config, init, ranks)
        bm25 = best_bm25(task)["recall@1"]

        def measure(encoder: Any, micro_batch_tokens: int) -> dict[str, float]:
            batch_tokens = micro_batch_tokens if ranks.device.type == "cuda" else None
            scored = ModelScorer(as_exported(encoder), batch_tokens)(task)
            recall = mean_metrics(collect(scored, task), task)["recall@1"]
            return {"probe_recall@1": recall, "probe_bm25_recall@1": bm25}

        return measure
