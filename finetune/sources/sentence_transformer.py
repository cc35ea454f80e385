"""Reading a sentence-transformers folder without that library, which would import whatever its JSON names."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.model.heads.head import Activation, VectorModule
from finetune.model.heads.vector_modules import weight_name
from polyenc_core.errors import UserError, first_line
from polyenc_core.storage import Json, is_plain_name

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


def read_json(path: Path, kind: type[Any] = dict) -> Any:
    """Empty if there is no such file."""
    if not path.is_file():
        return kind()
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Download or save the model again.") from None
    if not isinstance(content, kind):
        raise UserError(f"{path} is damaged: it holds no {kind.__name__}. Download or save the model again.")
    return content


@dataclass
class SentenceModules:
    """What follows the transformer. All is empty for a folder that sentence-transformers did not write."""

    reduction: str | None = None
    pools_prompt: bool = True
    modules: list[VectorModule] = field(default_factory=list)
    # Of each module that has weights, by its index.
    weight_files: dict[int, Path] = field(default_factory=dict)
    # Whether it ends with a Normalize module, which is then not among the `modules`.
    normalizes: bool = False
    # In words, the parts that polyenc cannot run.
    unsupported: list[str] = field(default_factory=list)

    def weights(self) -> dict[str, Tensor]:
        """By their names in a head."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        weights: dict[str, Tensor] = {}
        for number, path in self.weight_files.items():
            try:
                stored = load_file(path)
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {path} ({first_line(error)}). Download or save it again.") from None
            weights |= {weight_name(number, _WEIGHT_NAMES.get(name, name)): value for name, value in stored.items()}
        return weights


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


def _read(folder: Path, width: int) -> SentenceModules:
    found = SentenceModules()
    for name, path in _listed(folder):
        if name in ("Transformer", "Dropout"):
            continue
        config = read_json(path / "config.json")
        if name == "Pooling":
            if not config:
                raise ValueError(f"{path.name}/config.json is missing")
            found.reduction, found.pools_prompt = _reduction(config), config.get("include_prompt") is not False
            if found.reduction is None:
                found.unsupported.append(f"its pooling by {config['pooling_mode']}")
            width *= len((found.reduction or "").split("+"))
        elif (module := _module(name, config, width)) is None or found.reduction is None:
            found.unsupported.append(f"its {name} module")
        elif module.kind != "normalize" and not (path / WEIGHTS_FILE).is_file():
            found.unsupported.append(f"its {name} module, whose weights are not in {path.name}/{WEIGHTS_FILE}")
        else:
            if module.kind != "normalize":
                found.weight_files[len(found.modules)] = path / WEIGHTS_FILE
            found.modules.append(module)
            width = module.width
    if (kept := int(read_json(folder / SETTINGS_FILE).get("truncate_dim") or width)) < width:
        found.modules.append(VectorModule("truncate", kept))
    if found.modules and found.modules[-1].kind == "normalize":
        found.normalizes = True
        found.modules.pop()
    if found.unsupported and found.modules:  # They would get other inputs than they were trained on.
        found.unsupported.append("its other modules after the pooling")
        found.modules, found.weight_files = [], {}
    return found


def read_modules(folder: Path, width: int) -> SentenceModules:
    """`width` is the transformer's."""
    try:
        return _read(folder, width)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"The sentence-transformers modules of {folder} cannot be read ({first_line(error)}). "
            "Download or save the model again."
        ) from None
