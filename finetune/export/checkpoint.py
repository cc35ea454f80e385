"""A checkpoint as a model that `Ranker` loads."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoModel

from finetune.model.head_config import AnswerConfig
from finetune.training.model_folder import write_ranker
from finetune.training.starting_model import assemble, read_configs
from polyenc_core.storage import Json
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.saving.tensors import StoredTensors, load_weights
from pretrain.model_card import provenance


def _findings(run: RunFolder, origin: Json) -> Json:
    """What the run's final report found, if that was of this checkpoint."""
    with suppress(OSError, ValueError):
        if (report := json.loads(run.report.read_bytes()))["checkpoint"] == origin["checkpoint"]:
            return dict(report)
    matches_questions = run.description().get("matches_questions", origin["settings"].get("faq", False))
    return {"answers": AnswerConfig(matches_questions, passages=origin["settings"].get("passages", False)).to_json()}


def export_ranker(run: RunFolder, checkpoint: Path, out: Path) -> None:
    (head_config, tower), origin = read_configs(run.model_config), provenance(run, checkpoint)
    frozen = origin["settings"]["top_layers"], origin["settings"]["freeze_embeddings"]
    model = assemble(head_config, AutoModel.from_config(tower, dtype=torch.float32), *frozen)
    load_weights(model, StoredTensors(checkpoint))
    write_ranker(run, model, origin | _findings(run, origin), out)
