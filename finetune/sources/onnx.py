"""An ONNX export as a ranking model. Each graph holds a tower and its side of the head, and runs in ONNX Runtime."""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from finetune.formats import ONNX
from finetune.model.head_config import HeadConfig, damaged
from finetune.model.heads.head import ContextVectors
from finetune.model.towers import CrossEncoder, DualEncoder, RankingModel
from polyenc_core.console import warn
from polyenc_core.errors import UserError, first_line, reading
from polyenc_core.storage import Json, sha256_of
from pretrain.model.packing import Packed
from shards.tokenizer import FILES, TextTokenizer

# On a CPU, this fused kernel is several times slower than the two that it replaces.
_SLOW_FUSIONS = ["SkipLayerNormFusion"]


def disable_telemetry() -> None:
    """From version 1.29, ONNX Runtime reports to Microsoft unless this is set before it starts."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _open_session(path: Path) -> Any:
    disable_telemetry()
    try:
        import onnxruntime
    except ImportError:
        raise UserError(f"{path} needs a library that is not installed: pip install 'polyenc[onnx]'") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Between runs its threads would spin, on the cores that the tokenizer and the search need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOW_FUSIONS)
    except Exception as error:  # Its errors share no base class.
        raise UserError(f"Cannot load {path} ({first_line(error)[:200]}). Upgrade onnxruntime.") from None


def export_checksums(folder: Path) -> dict[str, str]:
    """Of the graphs, the files of weights that a graph of over 1.5 GB has, and the tokenizer."""
    names = ("context.onnx", "context.onnx.data", "candidate.onnx", "candidate.onnx.data", FILES[0])
    return {name: sha256_of(folder / name) for name in names if (folder / name).exists()}


def _joined(parts: list[Tensor]) -> Tensor:
    """Where there is a vector for each token, shorter texts are padded with zeros."""
    if parts[0].dim() == 3:
        longest = max(part.shape[1] for part in parts)
        parts = [nn.functional.pad(part, (0, 0, 0, longest - part.shape[1])) for part in parts]
    return torch.cat(parts)


class Graph(nn.Module):
    """It stands in for a tower."""

    def __init__(self, path: Path, width: int) -> None:
        super().__init__()
        self.config, self._session = SimpleNamespace(model_type="onnx", hidden_size=width), _open_session(path)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def run_padded(self, inputs: dict[str, Tensor], prefix: str) -> list[Tensor]:
        """The outputs whose names start with `prefix`."""
        names = [name for name in self._outputs if name.startswith(prefix)]
        arrays = {name: inputs[name].numpy() for name in self._inputs}
        return list(map(torch.from_numpy, self._session.run(names, arrays)))

    def forward(self, packed: Packed, prefix: str) -> list[Tensor]:
        """Texts of one length run together, so no work goes into padding, and no rounding depends on it."""
        results = [
            self.run_padded({"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": types}, prefix)
            for ids, types in zip(packed.by_run(packed.tokens), packed.by_run(packed.segments), strict=True)
        ]
        return [_joined(list(parts)) for parts in zip(*results, strict=True)]


class _OnCpu(RankingModel):
    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def for_inference(self, *_: Any, **__: Any) -> Self:
        return self


class OnnxDualEncoder(_OnCpu, DualEncoder):
    def _run(self, tower: int, packed: Packed, head: Callable[..., Any]) -> Any:
        graph = self.towers[self.config.tower_names[tower]]
        return ContextVectors(*graph(packed, "context_")) if tower == 0 else graph(packed, "candidate_")[0]


class OnnxCrossEncoder(_OnCpu, CrossEncoder):
    def _run(self, tower: int, packed: Packed, head: Callable[..., Any]) -> Any:
        return self.towers["context"](packed, "scores")[0]


def check_graphs(folder: Path) -> Json:
    """The export's description, if its files are whole."""
    description = ONNX.read(folder)
    with reading(folder):
        found, expected = export_checksums(folder), description.get("checksums")
    width, identity = description.get("tower_width"), description.get("fingerprint")
    if not (isinstance(expected, dict) and isinstance(width, int) and width > 0 and isinstance(identity, str)):
        raise damaged(folder, f"its {ONNX.marker} describes no model")
    for name in {**expected, **found}:
        if found.get(name) != expected.get(name):
            raise damaged(folder, f"{name} is missing or does not match its checksum")
    return description


def load_onnx(
    folder: Path, config: HeadConfig, device: torch.device
) -> tuple[DualEncoder | CrossEncoder, TextTokenizer, str]:
    """The model, its tokenizer and its fingerprint."""
    description = check_graphs(folder)
    if device.type != "cpu":
        warn(f"{folder} is in ONNX, which runs on the CPU. To use {device}, rank with the model that it was made from.")
    graphs = [Graph(folder / f"{name}.onnx", description["tower_width"]) for name in config.tower_names]
    model_class = OnnxCrossEncoder if config.head.reads_pairs else OnnxDualEncoder
    return model_class(config, graphs, config.head.scoring), TextTokenizer.read(folder), description["fingerprint"]
