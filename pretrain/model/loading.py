"""Loading a Hugging Face model, and comparing the weights of its folder with those that it took."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, MODEL_FOR_PRETRAINING_MAPPING
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from polyenc_core.errors import UserError, first_line
from pretrain.model.model_files import WRAPPER_PREFIX

# DPR's two encoders are BERTs under other names.
_RENAMED = {WRAPPER_PREFIX: "", r"^.*encoder\.bert_model\.": ""}
# Left by pre-training, although no class of transformers has a place for them: DeBERTa-v3 has all but the pooler.
_LEFTOVERS = re.compile(r"(^|\.)(pooler|(lm|mask)_predictions|embeddings\.(word|position)_embeddings)\.")


class Loaded(NamedTuple):
    model: Any
    # The model's weights that the folder lacks.
    missing: list[str]
    # The folder's weights that the model has no place for. Those of pre-training heads are not counted.
    unused: list[str]


def _beyond_pretraining(names: set[str], config: Any) -> list[str]:
    """Modules are compared, since old checkpoints have other names for a layer norm's weight and bias."""
    left = sorted(name for name in names if not _LEFTOVERS.search(name))
    for classes in (MODEL_FOR_MASKED_LM_MAPPING, MODEL_FOR_PRETRAINING_MAPPING):
        if left and type(config) in classes:
            with torch.device("meta"):
                modules = {name.rpartition(".")[0] for name in classes[type(config)](config).state_dict()}
            left = [name for name in left if name.rpartition(".")[0] not in modules]
    return left


def load_pretrained(model_class: Any, folder: Path, **options: Any) -> Loaded:
    """In fp32, from safetensors, and without remote code."""
    # Its progress bar would leave a thread in the caller's process, and fix multiprocessing's start method.
    earlier_hook = set_tqdm_hook(lambda _, args, keywords: EmptyTqdm(*args, **keywords))
    try:
        model, report = model_class.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            disable_mmap=True,  # Mapped weights would change, or crash, when a `cp` writes into their file.
            trust_remote_code=False,
            use_kernels=False,  # By default a CUDA model would fetch kernels from the Hub, and run them.
            key_mapping=_RENAMED,
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # transformers, safetensors and json each have their own kinds.
        raise UserError(
            f"Cannot load the model in {folder}: {first_line(error)} It needs a whole config.json and "
            "model.safetensors."
        ) from None
    finally:
        set_tqdm_hook(earlier_hook)
    return Loaded(model, sorted(report["missing_keys"]), _beyond_pretraining(report["unexpected_keys"], model.config))


def load_encoder(model_class: Any, folder: Path, name: str, **options: Any) -> Loaded:
    """Only its pooler and its heads may be missing."""
    model, missing, unused = loaded = load_pretrained(model_class, folder, **options)
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if lost := [key for key in missing if key.startswith(prefix) and not key.startswith(f"{prefix}pooler.")]:
        if renamed := [key for key in unused if key.endswith(lost[0].removeprefix(prefix))]:
            raise UserError(f"{name} has {renamed[0]} in place of {lost[0]}. Save its weights without that prefix.")
        raise UserError(f"{name} lacks weights of the encoder, such as {lost[0]}. Choose a whole encoder.")
    return loaded
