"""A checkpoint as a model that `Ranker` loads."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoModel

from finetune.formats import RANKER
from finetune.model.head_config import AnswerConfig
from finetune.sources.fine_tuned import RANKER_USE, seal_ranker
from finetune.training.starting_model import assemble, read_configs
from polyenc_core.storage import Json, staged
from pretrain.engine.saving.run_folder import RunFolder
from pretrain.engine.saving.tensors import StoredTensors, load_weights
from pretrain.model.start_files import restore_start_files
from pretrain.model_card import provenance, save_with_tokenizer, write_card


def _findings(run: RunFolder, origin: Json) -> Json:
    """What the run's final report found, if that was of this checkpoint."""
    with suppress(OSError, ValueError):
        if (report := json.loads(run.report.read_bytes()))["checkpoint"] == origin["checkpoint"]:
            return dict(report)
    matches_questions = run.description().get("matches_questions", origin["settings"].get("faq", False))
    return {"answers": AnswerConfig(matches_questions).to_json()}


def export_ranker(run: RunFolder, checkpoint: Path, out: Path) -> None:
    (head_config, tower), origin = read_configs(run.model_config), provenance(run, checkpoint)
    frozen = origin["settings"]["top_layers"], origin["settings"]["freeze_embeddings"]
    model = assemble(head_config, AutoModel.from_config(tower, dtype=torch.float32), *frozen)
    load_weights(model, StoredTensors(checkpoint))
    summary = f"A {head_config} that ranks candidate texts for a context. Each tower is a {tower.model_type} model."
    findings = _findings(run, origin)
    with staged(out, RANKER) as folder:
        for name, weights in model.towers.items():
            save_with_tokenizer(weights, run, folder / name)
            restore_start_files(run.model_config, folder / name)
        write_card(folder, "library_name: polyenc\npipeline_tag: text-ranking", summary, RANKER_USE, origin)
        seal_ranker(folder, head_config, model.head.state_dict(), origin | findings)
