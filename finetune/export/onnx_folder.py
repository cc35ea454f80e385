"""An ONNX export: a graph for each tower, the tokenizer and a card."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune.export.checks import SAMPLES, check_same
from finetune.export.int8 import quantize
from finetune.export.tracing import named_outputs, sides_of, trace
from finetune.model.texts import Texts
from finetune.model.towers import pack
from finetune.ragged import Ragged
from finetune.sources.fine_tuned import StoredModel
from finetune.sources.onnx import Graph, disable_telemetry, export_checksums
from polyenc_core.console import log, warn
from polyenc_core.storage import Json, fingerprint
from pretrain.model_card import write_card

# Longer than the window of the released ModernBERTs, and short enough to check in seconds.
_LONG_SAMPLE_REPEATS = 4
# all-MiniLM-L6-v2's vectors move by about 10%, which costs it little.
_LARGE_INT8_ERROR = 0.25
_USE = """from polyenc import Ranker  # pip install 'polyenc[onnx]'

ranker = Ranker.load(folder)
ranker.rank(["an earlier turn", "the last turn"], ["one reply", "another reply"], top=1)"""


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


def write_onnx(stored: StoredModel, origin: Json, folder: Path, int8: bool) -> Json:
    disable_telemetry()
    config = stored.model.config
    for tower in config.tower_names:
        _write_graph(stored, tower, folder / f"{tower}.onnx", int8)
    stored.tokenizer.save(folder)
    summary = f"A {config} that ranks candidate texts for a context, in ONNX{' with int8 towers' * int8}."
    note = "`docs/export.md` in polyenc shows how to run it with onnxruntime and tokenizers alone."
    write_card(folder, "library_name: onnx\npipeline_tag: text-ranking", summary, _USE, origin, [note])
    checksums = export_checksums(folder)
    context_tower: Any = stored.model.towers["context"]
    return {
        "design": config.to_json(),
        "tower_width": context_tower.config.hidden_size,
        # In fp32 the vectors are the model's own, so the two can share an index.
        "fingerprint": fingerprint([stored.fingerprint, checksums]) if int8 else stored.fingerprint,
        "checksums": checksums,
    }
