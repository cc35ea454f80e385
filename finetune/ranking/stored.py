"""Opening a model to rank with: a fine-tuned one, or a plain encoder."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import load_file
from transformers import AutoModel

from finetune.formats import RANKER
from finetune.ragged import Ragged
from finetune.ranking.cosine_encoder import cosine_encoder, own_text_format
from finetune.ranking.head_config import HeadConfig, InferencePrecision
from finetune.ranking.model import CrossEncoder, DualEncoder, build_model
from finetune.ranking.trained_parts import own_reduction, part_beyond_pooling, pooling_modes
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import fingerprint, sha256_of
from pretrain.devices import default_device
from pretrain.formats import ENCODER
from pretrain.model.encoder import load_pretrained
from pretrain.model.model_files import check_vocabulary, model_fingerprint, read_encoder_config, usable_positions
from shards.locating import locate_model
from shards.tokenizer import TextTokenizer

HEAD_FILE = "head.safetensors"


@dataclass(frozen=True)
class StoredModel:
    model: DualEncoder | CrossEncoder
    tokenizer: TextTokenizer
    # Differs between any two models that could give different vectors.
    fingerprint: str

    def tokenize(self, texts: Iterable[str]) -> Ragged:
        return self.model.text_format.tokenize(self.tokenizer, texts)


def weight_checksums(folder: Path, head_config: HeadConfig) -> dict[str, str]:
    paths = [
        *folder.glob(HEAD_FILE),
        *(path for name in head_config.tower_names for path in (folder / name).glob("*.safetensors")),
    ]
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in sorted(paths)}


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return default_device()
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"The device '{device}' cannot be used ({first_line(error)[:100]}). Choose cpu, or a GPU such as cuda:0."
        ) from None


def _damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"The model {folder} is damaged: {cause}. Copy it again, or export it again from its run.")


def _check_plain_encoder(folder: Path, name: str) -> None:
    if ENCODER.is_at(folder):
        ENCODER.read(folder)  # Refuses a newer format.
    config = read_encoder_config(folder, name)
    part = part_beyond_pooling(folder, config)
    if (modes := pooling_modes(folder)) and not own_reduction(folder, config):
        part = f"a pooling by {' and '.join(modes)}"
    if part:
        raise UserError(
            f"{name} has {part}, which ranking by the cosine of its outputs would leave out. Choose another model, "
            f"or train a ranking head on its encoder: polyenc finetune --init {name} --train FILE --out RUN"
        )


def locate_ranker(model: str | Path) -> tuple[Path, HeadConfig | None]:
    """Its folder, checked, and its head. A plain encoder has none."""
    folder = locate_model(model)
    if not RANKER.is_at(folder) and (folder / "config.json").exists():
        _check_plain_encoder(folder, str(model))
        return folder, None
    description = RANKER.read(folder)
    try:
        return folder, HeadConfig.from_json(description.get("design"))
    except UserError as error:
        raise UserError(f"Cannot load {model}. {error}") from None
    except ValueError:
        raise _damaged(folder, f"its {RANKER.marker} describes no model") from None


def check_weights(folder: Path, head_config: HeadConfig) -> dict[str, str]:
    try:
        found, expected = weight_checksums(folder, head_config), RANKER.read(folder).get("checksums")
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    if found != expected:
        expected = expected if isinstance(expected, dict) else {}
        name = next((name for name in {**expected, **found} if found.get(name) != expected.get(name)), HEAD_FILE)
        raise _damaged(folder, f"{name} is missing or does not match its checksum")
    return found


def _tower(folder: Path, head_config: HeadConfig) -> Any:
    tower, missing = load_pretrained(AutoModel, folder)
    if missing or head_config.longest_text > usable_positions(tower.config.to_dict()):
        raise _damaged(folder.parent, f"{folder.name}/config.json does not fit its weights")
    return tower


def _fine_tuned(folder: Path, head_config: HeadConfig) -> StoredModel:
    checksums = check_weights(folder, head_config)
    tokenizer = TextTokenizer.read(folder / "context")
    model = build_model(head_config, [_tower(folder / tower, head_config) for tower in head_config.tower_names])
    try:
        model.head.load_state_dict(load_file(folder / HEAD_FILE))
    except RuntimeError:
        raise _damaged(folder, f"{HEAD_FILE} does not fit its {RANKER.marker}") from None
    identity = fingerprint([RANKER.read(folder)["design"], checksums, sha256_of(folder / "context" / "tokenizer.json")])
    return StoredModel(model, tokenizer, identity)


def _plain_encoder(folder: Path) -> StoredModel:
    tower, missing = load_pretrained(AutoModel, folder)
    if lost := sorted(name for name in missing if not name.startswith("pooler.")):
        raise UserError(f"{folder} lacks weights of the encoder, such as {lost[0]}. Choose a whole encoder.")
    tokenizer, config = TextTokenizer.open(str(folder)), read_encoder_config(folder, str(folder))
    check_vocabulary(config, tokenizer.size, str(folder))
    text_format, pooling = own_text_format(folder, tokenizer), own_reduction(folder, config) or "mean"
    identity = fingerprint([model_fingerprint(folder), tokenizer.fingerprint, asdict(text_format), pooling])
    return StoredModel(cosine_encoder(tower, text_format, pooling), tokenizer, identity)


def load_model(
    name: str | Path,
    device: str | torch.device | None = None,
    precision: InferencePrecision = "auto",
    cpu_kernels: bool = True,
) -> StoredModel:
    if precision not in get_args(InferencePrecision):
        raise UserError(f"There is no precision {precision!r} for ranking. Choose auto or fp32.")
    target = choose_device(device)
    folder, head_config = locate_ranker(name)
    # The caller's random numbers must not depend on whether a model was loaded.
    with torch.random.fork_rng([]):
        stored = _fine_tuned(folder, head_config) if head_config else _plain_encoder(folder)
    stored.model.for_inference(target, precision, cpu_kernels)
    return stored
