"""An ONNX export: each tower and its side of the head as a graph. The head's code is traced, so every head exports."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from finetune.export.checks import SAMPLES, check_same, unpacked
from finetune.export.int8 import quantize
from finetune.model.heads.head import Dual
from finetune.model.onnx_towers import Graph, disable_telemetry
from finetune.model.outputs import Outputs
from finetune.model.texts import Texts
from finetune.model.towers import RankingModel, pack
from finetune.ragged import Ragged
from finetune.sources.fine_tuned import RANKER_USE
from finetune.sources.source import StoredModel
from polyenc_core.console import log, warn
from polyenc_core.errors import UserError, first_line
from polyenc_core.fingerprints import fingerprint, sha256_of
from polyenc_core.storage import Json
from pretrain.model.packing import Packed
from pretrain.model_card import write_card
from shards.tokenizer import FILES

OPSET = 20  # The first with an operator for GELU.
# The tower's last hidden states. It marks where the head starts, and is removed before a graph is saved.
HIDDEN = "hidden"
# Longer than the window of the released ModernBERTs, and short enough to check in seconds.
_LONG_SAMPLE_REPEATS = 4
# all-MiniLM-L6-v2's vectors move by about 10%, which costs it little.
_LARGE_INT8_ERROR = 0.25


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


def _samples(stored: StoredModel, prefix: str) -> Texts:
    """Of several lengths, for the side whose outputs start with `prefix`."""
    tokens = stored.tokenize([*SAMPLES, " ".join(SAMPLES * _LONG_SAMPLE_REPEATS)])
    text_format, rows = stored.model.text_format, np.arange(len(tokens))
    alone = Ragged.from_rows(list(rows[:, None]))
    if prefix == "scores":
        return text_format.pairs(tokens, alone, alone.take(np.roll(rows, 1)))
    return text_format.contexts(tokens, alone) if prefix == "context_" else text_format.candidates(tokens, rows)


@torch.no_grad()
def _results(stored: StoredModel, tower: str, path: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """Each output of the graph on a padded batch, and what the model itself gives for it."""
    model, graph = stored.model, Graph(path, 0)
    for prefix, side in sides_of(model, tower).items():
        texts = _samples(stored, prefix)
        packed = pack(texts, model.device)
        rows = {"input_ids": packed.tokens, "attention_mask": torch.ones_like(packed.tokens)}
        inputs = {
            name: pad_sequence(list(row.split(texts.lengths.tolist())), batch_first=True)
            for name, row in (rows | {"token_type_ids": packed.segments}).items()
        }
        expected = named_outputs(prefix, model._run(model.config.tower_names.index(tower), packed, side))
        yield from zip(graph.run_padded(inputs, prefix), expected.values(), strict=True)


def _write_graph(stored: StoredModel, tower: str, path: Path, int8: bool) -> None:
    log(f"Exporting the {tower} tower.")
    program = trace(stored.model, tower)
    hidden = program.model.graph.outputs.pop()
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        exact = Path(scratch) / path.name if int8 else path
        program.save(exact, external_data=False)  # Weights get a file of their own only where they must.
        for found, expected in _results(stored, tower, exact):
            check_same(found, expected, "ONNX")
    if int8:
        quantize(program.model, hidden)
        program.save(path, external_data=False)
        pairs = [(found, expected) for found, expected in _results(stored, tower, path) if found.is_floating_point()]
        error = max(float(((found - expected).norm() / expected.norm()).nan_to_num(1)) for found, expected in pairs)
        report = warn if error > _LARGE_INT8_ERROR else log
        report(f"int8 moves its outputs by {error:.1%} on sample texts. Measure the cost with `polyenc evaluate`.")


def write_onnx(stored: StoredModel, origin: Json, folder: Path, int8: bool = False) -> Json:
    disable_telemetry()
    config = stored.model.config
    for tower in config.tower_names:
        _write_graph(stored, tower, folder / f"{tower}.onnx", int8)
    stored.tokenizer.save(folder)
    summary = f"A {config} that ranks candidate texts for a context, in ONNX{' with int8 towers' * int8}."
    note = "That needs `polyenc[onnx]`. Its `docs/examples/onnx_scores.py` runs it without polyenc."
    if stored.answers.lexicon:
        note += " The graphs give the neural part of a score. The lexical part's weights are in `polyenc.json`."
    write_card(folder, "library_name: onnx\npipeline_tag: text-ranking", summary, RANKER_USE, origin, [note])
    # A graph of over 1.5 GB has its weights in a second file.
    checksums = {path.name: sha256_of(path) for path in (*sorted(folder.glob("*.onnx*")), folder / FILES[0])}
    context_tower: Any = stored.model.towers["context"]
    return {
        "design": config.to_json(),
        "tower_width": context_tower.config.hidden_size,
        # In fp32 the vectors are the model's own, so the two can share an index.
        "fingerprint": fingerprint([stored.fingerprint, checksums]) if int8 else stored.fingerprint,
        "checksums": checksums,
    }


write_int8 = partial(write_onnx, int8=True)
