"""A sentence-transformers model, read without that library, which would import whatever its JSON names."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.model.heads.head import Activation, VectorModule
from finetune.model.heads.vector_modules import weight_name
from finetune.sources.hugging_face import HuggingFace, trained_text_format
from finetune.sources.source import TrainedParts
from polyenc_core.errors import UserError, first_line
from polyenc_core.fingerprints import sha256_of
from polyenc_core.storage import Json, is_plain_name
from pretrain.model.model_files import USUAL_LENGTH, read_json, unread_weight_files

if TYPE_CHECKING:
    from torch import Tensor

SETTINGS_FILE = "config_sentence_transformers.json"
WEIGHTS_FILE = "model.safetensors"
# Our name for each pooling, and its two names there. Where flags turn on several, they are joined in this order.
POOLING_NAMES = {
    "first": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean-sqrt": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "weighted-mean": ("weightedmean", "weightedmean_tokens"),
    "last": ("lasttoken", "lasttoken"),
}
# By the name of torch's class.
ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid"
}  # fmt: skip
_WEIGHT_NAMES = {
    "linear.weight": "weight",
    "linear.bias": "bias",
    "residual.weight": "residual",
    "norm.weight": "weight",
    "norm.bias": "bias",
}
_POOLED = "sentence_embedding"
# The usual names of the prompts for contexts, and for candidates.
_PROMPT_NAMES = (("query",), ("document", "passage", "corpus"))


def stored_prompts(folder: Path) -> tuple[str, str]:
    settings = read_json(folder / SETTINGS_FILE)
    named, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
    context, candidate = (
        next((str(named[name]) for name in (*names, default) if named.get(name)), "") for names in _PROMPT_NAMES
    )
    return context, candidate


def _listed(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder."""
    if not (entries := read_json(folder / "modules.json", list)):
        named = (path for path in sorted(folder.iterdir()) if re.fullmatch(r"\d_[A-Z]\w+", path.name) and path.is_dir())
        return [(path.name[2:], path) for path in named]
    if not all(entry["path"] == "" or is_plain_name(entry["path"]) for entry in entries):
        raise ValueError("a module lies outside the folder")
    # A class from elsewhere keeps its whole name, since it may do anything.
    return [
        (re.sub(r"^sentence_transformers\.(\w+\.)*", "", entry["type"]), folder / entry["path"]) for entry in entries
    ]


def _reduction(pooling: Json) -> str | None:
    if named := pooling.get("pooling_mode"):
        ours = {name: reduction for reduction, names in POOLING_NAMES.items() for name in names}
        modes = [named] if isinstance(named, str) else named
        return "+".join(ours[mode] for mode in modes) if all(mode in ours for mode in modes) else None
    return "+".join(ours for ours, (_, flag) in POOLING_NAMES.items() if pooling.get(f"pooling_mode_{flag}")) or "mean"


def _module(name: str, config: Json, width: int) -> VectorModule | None:
    if any(config.get(key) not in (None, _POOLED) for key in ("module_input_name", "module_output_name")):
        return None
    if name == "Normalize":
        return VectorModule("normalize", width)
    if name == "LayerNorm":
        return VectorModule("layer_norm", width)
    package, _, activation = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if name == "Dense" and package.startswith("torch.") and activation in ACTIVATIONS:
        bias, residual = bool(config.get("bias", True)), bool(config.get("use_residual"))
        return VectorModule("dense", int(config["out_features"]), ACTIVATIONS[activation], bias, residual)
    return None


class SentenceTransformer(HuggingFace):
    # Of each module that has weights, by its index.
    _weight_files: dict[int, Path]

    @staticmethod
    def recognises(folder: Path) -> bool:
        return any([(folder / SETTINGS_FILE).exists(), (folder / "modules.json").exists(), *folder.glob("[0-9]_*")])

    def read_parts(self) -> TrainedParts:
        try:
            return self._read_modules()
        except UserError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"The sentence-transformers modules of {self.folder} cannot be read ({first_line(error)}). "
                "Download or save the model again."
            ) from None

    def _read_modules(self) -> TrainedParts:
        reduction, pools_prompt, width, settings = None, True, self.width, read_json(self.folder / SETTINGS_FILE)
        modules, unsupported, self._weight_files = list[VectorModule](), [], {}
        for name, path in _listed(self.folder):
            if name in ("Transformer", "Dropout"):
                continue
            config = read_json(path / "config.json")
            if name == "Pooling":
                if not config:
                    raise ValueError(f"{path.name}/config.json is missing")
                reduction, pools_prompt = _reduction(config), config.get("include_prompt") is not False
                if reduction is None:
                    unsupported.append(f"its pooling by {config['pooling_mode']}")
                width *= len((reduction or "").split("+"))
            elif (module := _module(name, config, width)) is None or reduction is None:
                unsupported.append(f"its {name} module")
            elif module.kind != "normalize" and not (path / WEIGHTS_FILE).is_file():
                unsupported.append(f"its {name} module, whose weights are not in {path.name}/{WEIGHTS_FILE}")
            else:
                if module.kind != "normalize":
                    self._weight_files[len(modules)] = path / WEIGHTS_FILE
                modules.append(module)
                width = module.width
        if (kept := int(settings.get("truncate_dim") or width)) < width:
            modules.append(VectorModule("truncate", kept))
        if normalizes := bool(modules) and modules[-1].kind == "normalize":
            modules.pop()
        if unsupported and modules:  # They would get other inputs than they were trained on.
            unsupported.append("its other modules after the pooling")
            modules, self._weight_files = [], {}
        return TrainedParts(
            reduction or super().read_parts().reduction,
            tuple(modules),
            normalizes,
            stored_prompts(self.folder),
            pools_prompt,
            similarity=str(settings.get("similarity_fn_name") or "cosine"),
            unsupported=tuple(unsupported),
            unread_files=tuple(unread_weight_files(self.folder, [path.parent for path in self._weight_files.values()])),
        )

    @property
    def matches_texts(self) -> bool:
        return self.parts.reduction is not None

    def candidate_limit(self) -> int | None:
        limit = trained_text_format(self.encoder_folder, self.tokenizer).max_candidate_tokens
        return min(USUAL_LENGTH, limit) if self.matches_texts else None

    def weight_fingerprints(self) -> list[str]:
        return [self.fingerprint(), *map(sha256_of, self._weight_files.values())]

    def head_weights(self) -> dict[str, Tensor]:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        weights: dict[str, Tensor] = {}
        for number, path in self._weight_files.items():
            try:
                stored = load_file(path)
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {path} ({first_line(error)}). Download or save it again.") from None
            weights |= {weight_name(number, _WEIGHT_NAMES.get(name, name)): value for name, value in stored.items()}
        return weights
