"""The model that a fine-tuning run trains: its head config, its starting weights, and which of them learn."""

import copy
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from finetune.config import FinetuneConfig
from finetune.data.example_set import ExampleSet
from finetune.model.head_config import HeadConfig
from finetune.model.heads import bi
from finetune.model.heads.vector_modules import is_module_weight
from finetune.model.towers import CrossEncoder, DualEncoder, build_model
from finetune.ragged import Ragged
from finetune.sources.fine_tuned import HEAD_FILE, check_weights
from finetune.sources.hugging_face import load_head_weights, own_head_weights, read_tower_config
from finetune.starting_point import StartingPoint
from polyenc_core.draws import key_of, permutation
from polyenc_core.errors import UserError
from polyenc_core.storage import new_folder, write_json
from pretrain.engine.job import ModelShape
from pretrain.model.encoder import runs_padded, set_dropout
from pretrain.model.loading import load_encoder, load_pretrained
from pretrain.model.model_files import usable_positions
from pretrain.model.start_files import keep_start_files
from shards.tokenizer import TextTokenizer

HEAD_CONFIG_FILE = "design.json"
# At the start, the score of a context with a candidate that points the same way.
SCORE_RANGE = 20.0
_CALIBRATION_EXAMPLES, _CALIBRATION_SEED = 32, 7


def tower_config(config: FinetuneConfig) -> Any:
    tower = read_tower_config(StartingPoint.open(str(config.init)).encoder_folder, f"--init {config.init}")
    set_dropout(tower, *config.dropouts)
    return tower


def starting_tower(init: str, tower: Any) -> Any:
    """Of a fine-tuned model, the context's."""
    start = StartingPoint.open(init)
    if start.fine_tuned:
        check_weights(start.folder, start.fine_tuned)
    return load_encoder(AutoModel, start.encoder_folder, f"--init {init}", config=tower).model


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
    # No head reads the pooler. It stays, so that the tower loads with Hugging Face's own class.
    if getattr(tower, "pooler", None) is not None:
        tower.pooler.requires_grad_(False)


def assemble(
    head_config: HeadConfig, tower: Any, top_layers: int | None, freeze_embeddings: bool, code_range: float = 1.0
) -> DualEncoder | CrossEncoder:
    """Both towers start as `tower`."""
    _freeze(tower, top_layers, freeze_embeddings)
    # A multilingual model is mostly its table of words. Frozen, one copy serves both towers.
    words = tower.get_input_embeddings()
    shared = {} if words.weight.requires_grad or head_config.separate_embeddings else {id(words): words}
    copies = [copy.deepcopy(tower, shared) for _ in head_config.tower_names[1:]]
    return build_model(head_config, [tower, *copies], code_range)


def _head_weights(start: StartingPoint, new: HeadConfig) -> dict[str, Tensor]:
    if not start.fine_tuned:
        return own_head_weights(start.folder, start.encoder, new)
    return {
        name: value
        for name, value in load_file(start.folder / HEAD_FILE).items()
        if (new.modules if is_module_weight(name) else start.keeps_trained_head(new))
    }


def load_trained_parts(model: DualEncoder | CrossEncoder, init: str) -> None:
    """What `init` has besides the `starting_tower`, as far as the model keeps it: a head, modules, a second tower."""
    start = StartingPoint.open(init)
    load_head_weights(model, _head_weights(start, model.config), start.folder)
    if start.has_two_towers and "candidate" in model.towers:
        model.towers["candidate"].load_state_dict(
            load_pretrained(AutoModel, start.folder / "candidate").model.state_dict()
        )


def calibrated_scale(head_config: HeadConfig, config: FinetuneConfig, examples: ExampleSet, tokens: Ragged) -> float:
    """The paper's 0.06 belongs to its weights. This finds the scale for any others from their outputs' length."""
    tower = starting_tower(str(config.init), tower_config(config))
    if head_config.head.output_scale:
        return head_config.head.output_scale
    plain = dataclasses.replace(head_config, arch="bi", shared_tower=True, output_scale=1.0)
    model = DualEncoder(plain, [tower], bi.SCORING).eval()
    load_trained_parts(model, str(config.init))
    rows = permutation(key_of(_CALIBRATION_SEED), len(examples))[:_CALIBRATION_EXAMPLES]
    contexts = model.encode_contexts(tokens, examples.contexts.take(rows)).vectors
    candidates = model.encode_candidates(tokens, examples.responses.take(rows).values)
    assert isinstance(candidates, torch.Tensor)
    reach = float(contexts.norm(dim=-1).mean() * candidates.norm(dim=-1).mean())
    if not 0 < reach < np.inf:
        raise UserError("The outputs of --init are zero or not finite. Choose another model.")
    # Three digits, so that rounding on another machine does not make another run.
    return float(f"{math.sqrt(SCORE_RANGE / reach):.3g}")


def write_configs(folder: Path, head_config: HeadConfig, tower: Any, tokenizer: TextTokenizer) -> None:
    with new_folder(folder) as tmp_folder:
        tower.save_pretrained(tmp_folder)
        tokenizer.save(tmp_folder, usable_positions(tower.to_dict()))
        keep_start_files(Path(tower.name_or_path), tmp_folder)
        write_json(tmp_folder / HEAD_CONFIG_FILE, head_config.to_json())


def read_configs(folder: Path) -> tuple[HeadConfig, Any]:
    head_config = HeadConfig.from_json(json.loads((folder / HEAD_CONFIG_FILE).read_bytes()))
    return head_config, AutoConfig.from_pretrained(folder)


def shape_of(head_config: HeadConfig, tower: Any, config: FinetuneConfig) -> ModelShape:
    with torch.device("meta"):
        empty = AutoModel.from_config(copy.deepcopy(tower))
        model = assemble(head_config, empty, config.top_layers, config.freeze_embeddings)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    head_floats = 4 * tower.hidden_size + (3 * head_config.codes if head_config.head.uses_codes else 0)
    layers, width = tower.num_hidden_layers, tower.hidden_size
    return ModelShape(parameters, layers, width, head_config.longest_text, head_floats, runs_padded(tower))
