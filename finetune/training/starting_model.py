"""The model that a fine-tuning run trains: its head config, its starting weights, and which of them learn."""

import copy
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from finetune.config import FinetuneConfig
from finetune.data.example_set import ExampleSet
from finetune.model.head_config import HeadConfig
from finetune.model.texts import Tokens
from finetune.model.towers import DualEncoder, Model, build_model
from finetune.sources.source import Source
from finetune.starting_point import keeps_trained_head
from polyenc_core.draws import key_of, permutation
from polyenc_core.errors import UserError
from polyenc_core.storage import new_folder, write_json
from pretrain.engine.job import ModelShape
from pretrain.model.encoder import runs_padded, set_dropout, token_flops
from pretrain.model.model_files import usable_positions
from pretrain.model.start_files import keep_start_files

DESIGN_FILE = "design.json"
# At the start, the score of a context with a candidate that points the same way.
SCORE_RANGE = 20.0
_CALIBRATION_EXAMPLES, _CALIBRATION_SEED = 32, 7


def _freeze(tower: Any, top_layers: int | None, embeddings: bool) -> None:
    if top_layers:
        depth = tower.config.num_hidden_layers
        layers = next(
            (part for part in tower.modules() if isinstance(part, nn.ModuleList) and len(part) == depth), None
        )
        if layers is None:
            raise UserError(f"The layers of a {tower.config.model_type} cannot be trained apart. Leave out top_layers.")
        tower.requires_grad_(False)
        layers[-top_layers:].requires_grad_(True)
    if embeddings:
        getattr(tower, "embeddings", tower.get_input_embeddings()).requires_grad_(False)
    # No head reads the pooler. It stays, so that the tower loads with Hugging Face's class.
    if getattr(tower, "pooler", None) is not None:
        tower.pooler.requires_grad_(False)


def assemble(
    head_config: HeadConfig, tower: Any, top_layers: int | None, freeze_embeddings: bool, code_range: float = 1.0
) -> Model:
    """Both towers start as `tower`."""
    _freeze(tower, top_layers, freeze_embeddings)
    # A multilingual model is mostly its table of words. Frozen, one copy serves both towers.
    words = tower.get_input_embeddings()
    shared = {} if words.weight.requires_grad or head_config.separate_embeddings else {id(words): words}
    copies = [copy.deepcopy(tower, shared) for _ in head_config.tower_names[1:]]
    return build_model(head_config, [tower, *copies], code_range)


def starting_model(start: Source, design: HeadConfig, tower: Any, config: FinetuneConfig) -> Model:
    """With all that it keeps of `start`: a second tower, a head, modules."""
    (first, *others), _ = start.load_towers(tower)
    model = assemble(design, first, config.top_layers, config.freeze_embeddings, config.code_range)
    start.load_head(model, keeps_trained_head(start, design))
    for new, trained in zip(list(model.towers.values())[1:], others, strict=False):
        new.load_state_dict(trained.state_dict())
    return model


def calibrated_scale(start: Source, design: HeadConfig, examples: ExampleSet, tokens: Tokens) -> float:
    """The paper's 0.06 belongs to its weights. This finds the scale for any others from their outputs' length."""
    last_turn = dataclasses.replace(design.text_format, turns=design.text_format.turns and 1)
    plain = dataclasses.replace(design, arch="bi", shared_tower=True, output_scale=1.0, text_format=last_turn)
    model = DualEncoder(plain, start.load_towers(start.tower_config())[0][:1]).eval()
    start.load_head(model, with_head=False)
    rows = permutation(key_of(_CALIBRATION_SEED), len(examples))[:_CALIBRATION_EXAMPLES]
    contexts = model.encode_contexts(tokens, examples.contexts.take(rows)).vectors
    candidates = model.encode_candidates(tokens, examples.responses.take(rows).values).rows
    reach = float(contexts.norm(dim=-1).mean() * candidates.norm(dim=-1).mean())
    if not 0 < reach < np.inf:
        raise UserError("The outputs of --init are zero or not finite. Choose another model.")
    # Three digits, so that rounding on another machine does not make another run.
    return float(f"{math.sqrt(SCORE_RANGE / reach):.3g}")


def write_configs(folder: Path, head_config: HeadConfig, start: Source, config: FinetuneConfig) -> None:
    set_dropout(tower := start.tower_config(), *config.dropouts)
    with new_folder(folder) as tmp_folder:
        tower.save_pretrained(tmp_folder)
        start.tokenizer.save(tmp_folder, usable_positions(start.encoder))
        keep_start_files(start.encoder_folder, tmp_folder)
        write_json(tmp_folder / DESIGN_FILE, head_config.to_json())


def read_configs(folder: Path) -> tuple[HeadConfig, Any]:
    head_config = HeadConfig.from_json(json.loads((folder / DESIGN_FILE).read_bytes()))
    return head_config, AutoConfig.from_pretrained(folder)


def shape_of(head_config: HeadConfig, tower: Any, config: FinetuneConfig) -> ModelShape:
    with torch.device("meta"):
        empty = AutoModel.from_config(copy.deepcopy(tower))
        model = assemble(head_config, empty, config.top_layers, config.freeze_embeddings)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    head_floats = 4 * tower.hidden_size + head_config.head.token_floats(head_config)
    layers, width, longest = tower.num_hidden_layers, tower.hidden_size, head_config.longest_text
    return ModelShape(parameters, layers, width, longest, head_floats, runs_padded(tower), token_flops(tower, longest))
