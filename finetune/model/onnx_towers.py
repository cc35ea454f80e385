"""An ONNX export as a ranking model. Each graph holds a tower and its side of the head, and runs in ONNX Runtime."""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from finetune.model.heads.head import ContextVectors
from finetune.model.towers import CrossEncoder, DualEncoder, RankingModel
from polyenc_core.console import warn
from polyenc_core.errors import UserError, check_extra, first_line
from pretrain.model.packing import Packed

# On a CPU, this fused kernel is several times slower than the two that it replaces.
_SLOW_FUSIONS = ["SkipLayerNormFusion"]


def disable_telemetry() -> None:
    """From version 1.29, ONNX Runtime reports to Microsoft unless this is set before it starts."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _open_session(path: Path) -> Any:
    disable_telemetry()
    check_extra(path, "onnx", "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Between runs its threads would spin, on the cores that the tokenizer and the search need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOW_FUSIONS)
    except Exception as error:  # Its errors share no base class.
        raise UserError(f"Cannot load {path} ({first_line(error)[:200]}). Upgrade onnxruntime.") from None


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

    def for_inference(self, device: torch.device, *_: Any, **__: Any) -> Self:
        if device.type != "cpu":
            warn(f"A model in ONNX runs on the CPU. To use {device}, rank with the model that it was made from.")
        return self


class OnnxDualEncoder(_OnCpu, DualEncoder):
    def _run(self, tower: int, packed: Packed, head: Callable[..., Any]) -> Any:
        graph = self.towers[self.config.tower_names[tower]]
        return ContextVectors(*graph(packed, "context_")) if tower == 0 else graph(packed, "candidate_")[0]


class OnnxCrossEncoder(_OnCpu, CrossEncoder):
    def _run(self, tower: int, packed: Packed, head: Callable[..., Any]) -> Any:
        return self.towers["context"](packed, "scores")[0]
