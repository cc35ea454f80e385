"""A tower and its side of the head as an ONNX graph. The head's own code is traced, so every row of `HEADS` exports."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel

from finetune.model.heads.head import Dual
from finetune.model.outputs import Outputs
from finetune.model.towers import RankingModel
from polyenc_core.errors import UserError, first_line
from pretrain.model.packing import Packed

OPSET = 20  # The first with an operator for GELU.
# The tower's last hidden states. It marks where the head starts, and is removed before a graph is saved.
HIDDEN = "hidden"


@dataclass(frozen=True)
class PaddedOutputs(Outputs):
    """Each text's rows are followed by its padding. No size depends on the mask, so any runtime can plan for them."""

    @classmethod
    def of(cls, hidden: Tensor, mask: Tensor) -> Self:
        """From [texts, longest, width] and [texts, longest]."""
        texts, longest = mask.shape
        positions, bounds = torch.arange(longest).repeat(texts), torch.arange(texts + 1) * longest
        unread = torch.zeros_like(positions)
        packed = Packed(unread, unread, positions, bounds, (), longest)
        return cls(hidden.flatten(0, 1), packed, bounds[:-1], mask.sum(1))

    def _pool(self, pooling: str, first_m: int, skipped: int) -> Tensor:
        if pooling in ("first", "last"):
            return super()._pool(pooling, first_m, skipped)
        rows: Tensor = self.rows.unflatten(0, (self.lengths.shape[0], self.packed.longest))
        positions, last = self.first_positions(self.packed.longest), self.lengths[:, None] - 1
        kept = (positions >= last.clamp(max=skipped)) & (positions <= last)
        if pooling == "max":
            return rows.masked_fill(~kept[:, :, None], -torch.inf).amax(1)
        if pooling == "mean-first":
            kept = kept & (positions < skipped + first_m)
        weights = kept.float() * (positions + 1) if pooling == "weighted-mean" else kept.float()
        totals = weights.sum(1, keepdim=True)
        return (weights[:, None] @ rows)[:, 0] / (totals.sqrt() if pooling == "mean-sqrt" else totals)


def unpacked(tower: Any) -> Any:
    """Hugging Face's own model, with the same weights."""
    plain = AutoModel.from_config(copy.deepcopy(tower.config), attn_implementation="eager")
    plain.load_state_dict(tower.state_dict(), assign=True)
    return plain.eval().requires_grad_(False)


def sides_of(model: RankingModel, tower_name: str) -> dict[str, Any]:
    """The functions of the head that read this tower, by the start of their outputs' names."""
    scoring, names = model.scoring, model.config.tower_names
    if not isinstance(scoring, Dual):
        return {"scores": scoring.scores}
    context = {"context_": scoring.context_vectors} if tower_name == names[0] else {}
    return context | ({"candidate_": scoring.candidate_vectors} if tower_name == names[-1] else {})


def named_outputs(prefix: str, result: Any) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {f"{prefix}vectors" if prefix.endswith("_") else prefix: result}
    return {prefix + name: field for name, field in result._asdict().items() if field is not None}


class _Padded(nn.Module):
    def __init__(self, model: RankingModel, tower_name: str) -> None:
        super().__init__()
        self.tower, self.head = unpacked(model.towers[tower_name]), model.head
        self._config, self._sides = model.config, sides_of(model, tower_name)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Any:
        has_segments = token_type_ids is not None and getattr(self.tower.config, "type_vocab_size", 0) > 1
        segments = {"token_type_ids": token_type_ids} if has_segments else {}
        hidden = self.tower(input_ids=input_ids, attention_mask=attention_mask, **segments).last_hidden_state
        outputs = PaddedOutputs.of(hidden * self._config.output_scale, attention_mask)
        results: dict[str, Tensor] = {}
        for prefix, side in self._sides.items():
            results |= named_outputs(prefix, self.head(side, outputs, self._config))
        return {**results, HIDDEN: hidden}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of libraries that we do not use, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def trace(model: RankingModel, tower_name: str) -> Any:
    """An `ONNXProgram` for any number of texts, of any length."""
    module = _Padded(model, tower_name).eval()
    # Sizes of 0 and 1, and equal ones, would be taken for constants. So would a mask without padding.
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    inputs = {"input_ids": torch.full_like(mask, model.text_format.special.separator), "attention_mask": mask}
    if model.config.head.reads_pairs:
        inputs["token_type_ids"] = torch.zeros_like(mask)
    try:
        with _quietly(), torch.no_grad():
            program: Any = torch.onnx.export(
                module,
                kwargs=inputs,
                output_names=list(module(**inputs)),
                dynamic_shapes={name: {0: "texts", 1: "tokens"} for name in inputs},
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export this {module.tower.config.model_type} {model.config} to ONNX "
            f"({first_line(error.__cause__ or error)[:200]}). Rank with the model itself, or choose another encoder."
        ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    return program
