"""Opening a model to rank with: a fine-tuned one, an ONNX export, a reranker or a plain encoder."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import load_file
from transformers import AutoModel

from finetune.formats import ONNX, RANKER, ranker_kind
from finetune.model.answer_config import AnswerConfig, answer_config_for
from finetune.model.head_config import HeadConfig, InferencePrecision, damaged, read_head_config
from finetune.model.prompts import OWN_PROMPTS, GivenPrompts
from finetune.model.towers import CrossEncoder, DualEncoder, build_model
from finetune.ragged import Ragged
from finetune.sources.hugging_face import checked_parts, load_hub_model
from finetune.sources.onnx import load_onnx
from polyenc_core.console import warn
from polyenc_core.errors import UserError
from polyenc_core.storage import fingerprint, sha256_of
from pretrain.devices import choose_device
from pretrain.model.loading import load_pretrained
from pretrain.model.locating import locate_model
from pretrain.model.model_files import usable_positions
from shards.tokenizer import TextTokenizer

HEAD_FILE = "head.safetensors"


@dataclass(frozen=True)
class StoredModel:
    model: DualEncoder | CrossEncoder
    tokenizer: TextTokenizer
    # Differs between any two models that could give different vectors.
    fingerprint: str
    answers: AnswerConfig = field(default_factory=AnswerConfig)

    def tokenize(self, texts: Iterable[str]) -> Ragged:
        return self.model.text_format.tokenize(self.tokenizer, texts)


def weight_checksums(folder: Path, head_config: HeadConfig) -> dict[str, str]:
    paths = [
        *folder.glob(HEAD_FILE),
        *(path for name in head_config.tower_names for path in (folder / name).glob("*.safetensors")),
    ]
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in sorted(paths)}


def locate_ranker(model: str | Path) -> tuple[Path, HeadConfig | None]:
    """Its folder, checked, and its head. A Hugging Face model has none."""
    folder = locate_model(model)
    if not ranker_kind(folder).is_at(folder) and (folder / "config.json").exists():
        checked_parts(folder, str(model))
        return folder, None
    return folder, read_head_config(folder, str(model))


def check_weights(folder: Path, head_config: HeadConfig) -> dict[str, str]:
    try:
        found, expected = weight_checksums(folder, head_config), RANKER.read(folder).get("checksums")
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    if found != expected:
        expected = expected if isinstance(expected, dict) else {}
        name = next((name for name in {**expected, **found} if found.get(name) != expected.get(name)), HEAD_FILE)
        raise damaged(folder, f"{name} is missing or does not match its checksum")
    return found


def _tower(folder: Path, head_config: HeadConfig) -> Any:
    tower, missing, unused = load_pretrained(AutoModel, folder)
    if missing or unused or head_config.longest_text > usable_positions(tower.config.to_dict()):
        raise damaged(folder.parent, f"{folder.name}/config.json does not fit its weights")
    return tower


def _fine_tuned(folder: Path, head_config: HeadConfig) -> StoredModel:
    checksums = check_weights(folder, head_config)
    tokenizer = TextTokenizer.read(folder / "context")
    model = build_model(head_config, [_tower(folder / tower, head_config) for tower in head_config.tower_names])
    try:
        model.head.load_state_dict(load_file(folder / HEAD_FILE))
    except RuntimeError:
        raise damaged(folder, f"{HEAD_FILE} does not fit its {RANKER.marker}") from None
    identity = fingerprint([RANKER.read(folder)["design"], checksums, sha256_of(folder / "context" / "tokenizer.json")])
    return StoredModel(model, tokenizer, identity)


def load_model(
    name: str | Path,
    device: str | torch.device | None = None,
    precision: InferencePrecision = "auto",
    cpu_kernels: bool = True,
    prompts: GivenPrompts = OWN_PROMPTS,
) -> StoredModel:
    if precision not in get_args(InferencePrecision):
        raise UserError(f"There is no precision {precision!r} for ranking. Choose auto or fp32.")
    target = choose_device(device)
    folder, head_config = locate_ranker(name)
    if head_config:
        own = head_config.text_format.prompts.context, head_config.text_format.prompts.candidate
        if prompts.over(own) != own:
            warn(f"{name} is fine-tuned, so it keeps the prompts that it was trained with, and not the given ones.")
    # The caller's random numbers must not depend on whether a model was loaded.
    with torch.random.fork_rng([]):
        if head_config and ONNX.is_at(folder):
            stored = StoredModel(*load_onnx(folder, head_config, target))
        elif head_config:
            stored = _fine_tuned(folder, head_config)
        else:
            stored = StoredModel(*load_hub_model(folder, str(name), prompts))
    stored.model.for_inference(target, precision, cpu_kernels)
    return replace(stored, answers=answer_config_for(folder, stored.model.config))
